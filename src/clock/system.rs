use std::sync::LazyLock;
use std::time::Duration;

use super::os::{self, Instant, SystemTime};
use super::{Clock, Private, REAL_CLOCK_SLACK};
use crate::units::Timestamp;

/// One look at the wall clock for the whole process, so that all its clocks agree.
static PROCESS_CLOCK: LazyLock<SystemClock> =
    LazyLock::new(|| SystemClock { start: Instant::now(), start_timestamp: unix_time() });

/// The operating system's monotonic clock, through [`Instant`](std::time::Instant).
///
/// It is slower to read than [`DefaultClock`](crate::DefaultClock) and needs no calibration.
///
/// ```
/// use tickbucket::{Quota, RateLimiter, SystemClock};
///
/// let limiter = RateLimiter::with_clock(Quota::per_second(10), SystemClock::new());
/// assert!(limiter.try_acquire().is_ok());
/// ```
#[derive(Clone, Debug)]
pub struct SystemClock {
    start: Instant,
    start_timestamp: Timestamp,
}

impl SystemClock {
    /// The operating system's clock.
    #[must_use]
    pub fn new() -> Self {
        PROCESS_CLOCK.clone()
    }
}

impl Default for SystemClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for SystemClock {
    const DEFAULT_SLACK: Duration = REAL_CLOCK_SLACK;

    fn now(&self) -> Timestamp {
        self.start_timestamp.after(self.start.elapsed())
    }

    fn wall_time(&self) -> Timestamp {
        unix_time()
    }

    fn runs_in_real_time(&self, _: Private) -> bool {
        true
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        os::sleep_until(self, deadline)
    }

    #[cfg(feature = "async")]
    fn sleep_until_async(&self, deadline: Timestamp) -> Option<super::Sleep> {
        super::runtime::sleep_until(self, deadline)
    }
}

pub(super) fn unix_time() -> Timestamp {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into()
}
