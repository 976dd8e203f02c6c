use std::time::Duration;

/// How a call of `acquire_async_with` waits. Needs the `async` feature.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::WaitOptions;
///
/// let urgent = WaitOptions::new().with_priority(1).with_max_wait(Duration::from_secs(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct WaitOptions {
    pub(super) priority: i8,
    /// `None` joins even a leaky bucket's full queue, as a throttled transfer must.
    pub(super) max_wait: Option<Duration>,
}

impl WaitOptions {
    pub(crate) const NEVER_TURNED_AWAY: Self = Self { priority: 0, max_wait: None };

    /// Priority 0, and no limit on the wait.
    pub const fn new() -> Self {
        Self { priority: 0, max_wait: Some(Duration::MAX) }
    }

    /// Goes ahead of every waiter with a lower `priority`, and behind those with the same or a
    /// higher one. A steady stream of higher priorities can keep a lower one waiting for ever.
    pub const fn with_priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// Refuses at once if the wait would be longer than `max_wait`. A waiter that higher priorities
    /// pass later is refused no later than `max_wait` after it came.
    pub const fn with_max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }

    /// The longest wait that is allowed, which is `Duration::MAX` unless one was set.
    #[inline]
    #[must_use]
    pub fn max_wait(&self) -> Duration {
        self.max_wait.unwrap_or(Duration::MAX)
    }
}

impl Default for WaitOptions {
    fn default() -> Self {
        Self::new()
    }
}
