use std::thread;
use std::time::Duration;

use tokio::time::Instant;

use super::{Clock, Ticks, nanosecond_ticks};

/// tokio's clock, which follows `tokio::time::pause` and `advance`. Use it in async tests.
///
/// Needs the `tokio` feature.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{Quota, RateLimiter, TokioClock};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tickbucket::Denied> {
/// let limiter = RateLimiter::with_clock(Quota::per_hour(1), TokioClock::new());
/// limiter.acquire_async(1).await?;
/// assert_eq!(limiter.acquire_async(1).await?, Duration::from_secs(3600));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TokioClock {
    origin: Instant,
}

impl TokioClock {
    /// The clock of the current runtime, or the OS clock outside one.
    #[must_use]
    pub fn new() -> Self {
        Self { origin: Instant::now() }
    }
}

impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for TokioClock {}

impl Ticks for TokioClock {
    const FOR_TESTS: bool = true;

    fn ticks(&self) -> u64 {
        nanosecond_ticks(self.origin.elapsed())
    }

    /// Sleeps once, since paused time would never reach the deadline while this thread blocks.
    fn sleep(&self, _from_tick: u64, wait: Duration) {
        thread::sleep(wait);
    }
}

/// Ends once `wait` has passed since `from_tick` by `clock`, which may run slower than the timer.
pub(crate) async fn sleep_async(clock: &impl Clock, from_tick: u64, wait: Duration) {
    if clock.jumps() {
        // Other tasks get to run at the old time first, as they would on any other clock.
        tokio::task::yield_now().await;
        return clock.sleep(from_tick, wait);
    }
    let due_tick = from_tick.saturating_add(clock.tick_length().ticks(wait));
    while let left_ticks @ 1.. = due_tick.saturating_sub(clock.ticks()) {
        tokio::time::sleep(clock.tick_length().duration(left_ticks.into())).await;
    }
}
