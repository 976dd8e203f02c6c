use core::fmt;
use core::time::Duration;

use crate::arithmetic::{BucketCosts, Rules};
use crate::quota::{Policy, Quota, QuotaError};
use crate::units::TickLength;

/// A quota, worked out once for any number of [`Bucket`](crate::Bucket)s and `AtomicBucket`s. Made by
/// [`Quota::prepare`].
#[derive(Clone)]
pub struct PreparedQuota {
    /// For ticks of a nanosecond, with no lease and no pause.
    pub(crate) rules: Rules,
    pub(crate) quota: Quota,
    /// The quota's meter, which takes some work to find.
    #[cfg(feature = "keyed")]
    pub(crate) meter: crate::quota::Meter,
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
            #[cfg(feature = "keyed")]
            meter: self.meter(),
            costs,
            max_steady_request: rules.max_steady_request(),
        })
    }
}

impl fmt::Debug for PreparedQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PreparedQuota({})", self.quota)
    }
}
