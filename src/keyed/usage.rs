use crate::arithmetic::Reading;
use crate::bucket::{Bucket, PreparedQuota};
use crate::quota::{Quota, QuotaError};
use crate::units::Timestamp;

/// What a key had used of one quota at one moment. It is three plain values, to store in any way.
///
/// ```
/// use tickbucket::{Plan, PlanLimiter, Timestamp, Usage};
///
/// let plan: Plan = "1000/week fixed".parse()?;
/// let old = PlanLimiter::<String>::new();
/// old.try_acquire_n("ann", &plan, 400)?;
/// let rows: Vec<(String, String, u64, u64)> = (old.usage().into_iter())
///     .map(|(key, used)| (key, used.quota().to_string(), used.permits(), used.at().as_nanos()))
///     .collect();
///
/// let new = PlanLimiter::<String>::new(); // in the next process
/// for (key, quota, permits, at) in rows {
///     new.restore(&key, &Usage::new(quota.parse()?, permits, Timestamp::from_nanos(at))?)?;
/// }
/// assert_eq!(new.available("ann", &plan), 600);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The real clocks count from the Unix epoch, so the time between two processes is earned, and a
/// fixed window that ended meanwhile starts afresh. A moment in the future counts as now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    quota: Quota,
    permits: u64,
    at: Timestamp,
}

impl Usage {
    /// A key that was `permits` short of full under `quota`, at the moment `at`.
    ///
    /// # Errors
    /// The quota is one that no key can have: a warm-up, or one that does not start full.
    pub fn new(quota: Quota, permits: u64, at: Timestamp) -> Result<Self, QuotaError> {
        quota.check_forgettable().map(|()| Self { quota, permits, at })
    }

    /// The quota that the key was under.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// How many permits it was short of full, rounded up. In debt that is more than the burst.
    #[must_use]
    pub fn permits(&self) -> u64 {
        self.permits
    }

    /// When that was, by the limiter's clock.
    #[must_use]
    pub fn at(&self) -> Timestamp {
        self.at
    }

    /// `None` for a bucket that is full.
    pub(super) fn of(quota: Quota, reading: &Reading<'_>, at: Timestamp) -> Option<Self> {
        let permits = reading.deficit_in(1);
        (permits > 0).then_some(Self { quota, permits, at })
    }

    /// The bucket that this has become by `now`, with its quota.
    pub(super) fn bucket(&self, now: Timestamp) -> Option<(PreparedQuota, Bucket)> {
        let (quota, at) = (self.quota.prepare().ok()?, self.at.min(now));
        let deficit_units = self.permits.saturating_mul(quota.rules.permit_units());
        let bucket = Bucket::with_deficit(&quota, deficit_units, at).aged(&quota, at, now);
        Some((quota, bucket))
    }

    /// The whole permits that are left of this by `now`, for a key under the quota `to`.
    pub(super) fn permits_under(&self, to: &PreparedQuota, now: Timestamp) -> u64 {
        let carried =
            self.bucket(now).map(|(from, bucket)| bucket.read(&from, now).carried_units(&to.rules));
        carried.unwrap_or(0).div_ceil(to.rules.permit_units().max(1))
    }
}
