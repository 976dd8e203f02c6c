use std::thread;
use std::time::Duration;

use tokio::time::Instant;

use super::{Clock, Sleep, runtime, tokio_runtime};
use crate::units::Timestamp;

/// tokio's clock, which follows `tokio::time::pause` and `advance`. Use it in async tests.
///
/// Needs the `tokio` feature. It is the one clock whose waits use the runtime's own timer, so they
/// panic in a runtime that has none, and never end while the runtime's only thread is blocked.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{Quota, RateLimiter, TokioClock};
///
/// # async fn test() -> Result<(), tickbucket::Denied> {
/// // In a `#[tokio::test(start_paused = true)]`, this takes no real time.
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

impl Clock for TokioClock {
    const KEY_GRACE: Duration = Duration::ZERO;

    fn now(&self) -> Timestamp {
        self.origin.elapsed().into()
    }

    /// Sleeps once, since paused time would never reach the deadline while this thread blocks.
    fn sleep_until(&self, deadline: Timestamp) -> bool {
        thread::sleep(self.now().until(deadline));
        true
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        tokio_runtime::sleep_until(self, deadline).or_else(|| runtime::sleep_until(self, deadline))
    }
}
