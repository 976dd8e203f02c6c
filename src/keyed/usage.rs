use std::time::Duration;

use crate::arithmetic::Reading;
use crate::bucket::{Bucket, PreparedQuota};
use crate::quota::{CENTURY, Quota, QuotaError};
use crate::units::Timestamp;

/// How far this process's clock may be behind that of the process which made a row.
const MAX_SKEW: Duration = Duration::from_secs(60);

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
/// fixed window that ended meanwhile starts afresh. A moment in the future counts as now, except that
/// a fixed window or a pause allows for a clock that is up to a minute behind.
///
/// A key's pause is a row of its own, whose quota is `0/ns` and whose permits are the nanoseconds left.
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
        Some(Self::of_any(quota, reading, at)).filter(|row| row.permits > 0)
    }

    pub(super) fn of_any(quota: Quota, reading: &Reading<'_>, at: Timestamp) -> Self {
        Self { quota, permits: reading.deficit_in(1), at }
    }

    /// `None` if the pause is over.
    pub(super) fn of_pause(left: Duration, at: Timestamp) -> Option<Self> {
        let permits = Timestamp::from(left).as_nanos();
        Some(Self { quota: pause_mark().filter(|_| permits > 0)?, permits, at })
    }

    /// What is left of the pause by `now`, if this row is one.
    pub(super) fn pause_left(&self, now: Timestamp) -> Option<Duration> {
        let resume_at = self.made_at(now, true).after(Duration::from_nanos(self.permits));
        (Some(self.quota) == pause_mark()).then(|| now.until(resume_at).min(CENTURY))
    }

    /// The bucket that this row has become by `now`. `quota` is this row's own.
    pub(super) fn bucket(&self, quota: &PreparedQuota, now: Timestamp) -> Bucket {
        let at = self.made_at(now, quota.rules.window.is_some());
        let deficit_units = self.permits.saturating_mul(quota.rules.permit_units());
        Bucket::with_deficit(quota, deficit_units, at).aged(quota, at, now.max(at))
    }

    /// The whole permits of this row's use that are not earned back by `now`, for a key under the quota `to`.
    pub(super) fn permits_under(&self, to: &PreparedQuota, now: Timestamp) -> u64 {
        let Ok(own) = self.quota.prepare_for_plan() else { return 0 };
        let carried_units = self.bucket(&own, now).read(&own, now).carried_units(&to.rules);
        let permits = carried_units.div_ceil(to.rules.permit_units().max(1));
        permits.min(to.rules.most_owed_permits())
    }

    fn made_at(&self, now: Timestamp, allows_skew: bool) -> Timestamp {
        if allows_skew && self.at <= now.after(MAX_SKEW) { self.at } else { self.at.min(now) }
    }
}

/// The quota of a row that is a pause. No key uses anything under a rate of zero, so no other row has
/// this quota.
fn pause_mark() -> Option<Quota> {
    Quota::new(0, Duration::from_nanos(1)).ok()
}
