use crate::quota::{Quota, QuotaError};
use crate::units::Timestamp;

/// What a key had used of one quota at one moment. It is three plain values, to store in any way. With the
/// `serde` feature it is `Serialize` and `Deserialize`.
///
/// ```
/// use tickbucket::{Plan, PlanLimiter, Timestamp, Usage};
///
/// let plan: Plan = "1000/week".parse()?;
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
/// The moment is wall time, so the time between two processes is earned, and a fixed window that ended
/// meanwhile starts afresh. A moment in the future counts as now, except that a fixed window or a pause
/// allows for a clock that is up to an hour behind.
///
/// Store the quota's text as it is, since two kinds of row use it as a mark. A key's pause is a row whose
/// quota is `0/ns`, and whose permits are the nanoseconds that were left. A key with several counts of one
/// period, as after a move of its billing date, has rows with a `slack` of a few nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub(super) quota: Quota,
    pub(super) permits: u64,
    pub(super) at: Timestamp,
}

impl Usage {
    /// A key that had used `permits` under `quota`, at the moment `at`.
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

    /// How many permits it had used, rounded up. In debt that is more than the burst.
    #[must_use]
    pub fn permits(&self) -> u64 {
        self.permits
    }

    /// When that was, by the wall time of the limiter's clock. It may be earlier than the export.
    #[must_use]
    pub fn at(&self) -> Timestamp {
        self.at
    }
}
