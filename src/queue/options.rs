use std::time::Duration;

/// How a caller waits: its priority, its tenant, and for how long. Needs the `async` feature.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::WaitOptions;
///
/// let urgent = WaitOptions::new().with_priority(1).with_max_wait(Duration::from_secs(2));
/// let large_customer = WaitOptions::new().with_tenant(42).with_weight(3);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct WaitOptions {
    pub(super) priority: i8,
    pub(super) tenant: u64,
    pub(super) weight: u32,
    max_wait: Duration,
}

impl WaitOptions {
    /// Priority 0, tenant 0, weight 1, and no limit on the wait.
    pub const fn new() -> Self {
        Self { priority: 0, tenant: 0, weight: 1, max_wait: Duration::MAX }
    }

    /// Goes ahead of every waiter with a lower `priority`. A steady stream of higher priorities can keep
    /// a lower one waiting for ever.
    #[cfg(feature = "async")]
    pub const fn with_priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// Waits as one of `tenant`'s callers. Within a priority, the tenants that are waiting share the
    /// permits equally, however many callers each has. One tenant's callers go in their order of arrival.
    #[cfg(feature = "async")]
    pub const fn with_tenant(self, tenant: u64) -> Self {
        Self { tenant, ..self }
    }

    /// Gives the tenant `weight` shares in place of one. While tenants of weight 3 and 1 are both busy
    /// under `1000/s`, they get 750 and 250 permits a second. A weight of 0 counts as 1.
    #[cfg(feature = "async")]
    pub const fn with_weight(self, weight: u32) -> Self {
        Self { weight: if weight == 0 { 1 } else { weight }, ..self }
    }

    /// Waits no longer than `max_wait`. A wait that would plainly be longer is refused at once.
    pub const fn with_max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The limit on the wait, which is `Duration::MAX` if there is none.
    #[must_use]
    pub const fn max_wait(&self) -> Duration {
        self.max_wait
    }
}

impl Default for WaitOptions {
    fn default() -> Self {
        Self::new()
    }
}
