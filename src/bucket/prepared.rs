use core::fmt;
use core::time::Duration;

use super::Bucket;
use crate::arithmetic::{BucketCosts, Rules};
use crate::quota::{Meter, Policy, Quota, QuotaError};
use crate::units::{TickLength, Timestamp};

/// A quota, worked out once for any number of [`Bucket`]s and `AtomicBucket`s. Made by
/// [`Quota::prepare`].
#[derive(Clone)]
pub struct PreparedQuota {
    /// For ticks of a nanosecond, with no lease and no pause.
    pub(crate) rules: Rules,
    pub(crate) quota: Quota,
    /// The quota's meter, which takes some work to find.
    #[cfg_attr(not(feature = "keyed"), expect(dead_code, reason = "only plans read it"))]
    pub(crate) meter: Meter,
    /// Copied out of the rules, so that a check need not look at which algorithm they are for.
    pub(super) costs: BucketCosts,
    pub(super) max_steady_request: u64,
}

impl Quota {
    /// Works this quota out for bare buckets. Its slack plays no part: their answers are exact.
    ///
    /// # Errors
    /// The quota is a warm-up, whose store does not fit beside a plain time. Or it counts calls,
    /// which only a plan does.
    pub fn prepare(&self) -> Result<PreparedQuota, QuotaError> {
        self.check_alone()?;
        self.prepare_for_plan()
    }

    pub(crate) fn prepare_for_plan(&self) -> Result<PreparedQuota, QuotaError> {
        if matches!(self.policy, Policy::WarmUp { .. }) {
            return Err(QuotaError::new(
                "a bare bucket holds one time, and a warm-up needs a count too: use a RateLimiter",
            ));
        }
        let exact = self.with_slack(Duration::ZERO);
        let rules = Rules::new(&exact, TickLength::NANOSECOND, Duration::ZERO, 0);
        let costs = rules.bucket_for(1).copied().unwrap_or_default();
        Ok(PreparedQuota {
            rules,
            quota: *self,
            meter: self.meter(),
            costs,
            max_steady_request: rules.max_steady_request(),
        })
    }
}

impl PreparedQuota {
    /// A bucket as the quota starts at `now`: empty for [`Quota::smooth`], with the permits of
    /// [`Quota::with_initial`], or else full.
    ///
    /// ```
    /// use tickbucket::{Quota, Timestamp};
    ///
    /// let (quota, now) = (Quota::per_second(10).with_initial(3).prepare()?, Timestamp::from_nanos(0));
    /// assert_eq!(quota.bucket(now).available(&quota, now), 3);
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    #[must_use]
    pub fn bucket(&self, now: Timestamp) -> Bucket {
        let state = self.rules.initial_state(&self.quota, now.as_nanos());
        Bucket::from_state(self, state, now)
    }
}

impl fmt::Debug for PreparedQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PreparedQuota({})", self.quota)
    }
}
