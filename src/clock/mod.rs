//! Sources of time.

mod calibration;
mod default;
mod manual;
mod system;
#[cfg(feature = "tokio")]
mod tokio;

use std::fmt::Debug;
use std::thread;
use std::time::Duration;

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
#[cfg(feature = "tokio")]
pub(crate) use self::tokio::sleep_async;
use crate::arithmetic::TickLength;
pub use default::DefaultClock;
pub use manual::ManualClock;
pub use system::SystemClock;

/// A source of time for a limiter. It cannot be implemented outside this crate.
///
/// | Clock | Reads | Default slack |
/// |---|---|---|
/// | [`DefaultClock`] | the CPU's counter where it can be trusted, or else the OS clock | 100 µs |
/// | [`SystemClock`] | the OS clock | 100 µs |
/// | [`ManualClock`] | what a test has set | none |
/// | `TokioClock` | tokio's clock, which a test can pause | none |
pub trait Clock: Ticks + Clone + Debug + Send + Sync + 'static {}

/// What a limiter needs of a clock. Users cannot name this trait, which seals [`Clock`].
pub trait Ticks {
    /// Whether the clock is made for tests, which want exact answers more than speed.
    #[doc(hidden)]
    const FOR_TESTS: bool;

    #[doc(hidden)]
    fn ticks(&self) -> u64;

    #[doc(hidden)]
    #[inline]
    fn tick_length(&self) -> TickLength {
        TickLength::NANOSECOND
    }

    /// Returns once `wait` has passed since `from_tick`, by this clock and by the OS clock.
    #[doc(hidden)]
    fn sleep(&self, from_tick: u64, wait: Duration) {
        let due_tick = from_tick.saturating_add(self.tick_length().ticks(wait));
        let mut left = wait;
        while !left.is_zero() {
            thread::sleep(left);
            left = self.tick_length().duration(due_tick.saturating_sub(self.ticks()).into());
        }
    }

    /// Whether [`Self::sleep`] moves the clock rather than waiting for it.
    #[doc(hidden)]
    fn jumps(&self) -> bool {
        false
    }
}

/// The slack of a quota that does not set its own.
pub(crate) fn default_slack<C: Clock>() -> Duration {
    if C::FOR_TESTS { Duration::ZERO } else { Duration::from_micros(100) }
}

/// A duration as the ticks of a nanosecond clock, whose range ends after 584 years.
#[inline]
fn nanosecond_ticks(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}
