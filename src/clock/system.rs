use std::time::Instant;

use super::{Clock, Ticks, nanosecond_ticks};

/// The operating system's monotonic clock, through [`Instant`].
///
/// It is slower to read than [`DefaultClock`](crate::DefaultClock) and needs no calibration.
/// Choose it where the CPU's counter may restart after a suspend or a migration.
///
/// ```
/// use tickbucket::{Quota, RateLimiter, SystemClock};
///
/// let limiter = RateLimiter::with_clock(Quota::per_second(10), SystemClock::new());
/// assert!(limiter.try_acquire().is_ok());
/// ```
#[derive(Clone, Debug)]
pub struct SystemClock {
    origin: Instant,
}

impl SystemClock {
    /// The operating system's clock.
    #[must_use]
    pub fn new() -> Self {
        Self { origin: Instant::now() }
    }
}

impl Default for SystemClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for SystemClock {}

impl Ticks for SystemClock {
    const FOR_TESTS: bool = false;

    fn ticks(&self) -> u64 {
        nanosecond_ticks(self.origin.elapsed())
    }
}
