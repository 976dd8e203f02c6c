use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
// SeqCst throughout: every thread must see one time, as it would on a real clock.
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Clock, Sleep};
use crate::units::Timestamp;

/// A clock for tests, which moves only when told to. Its clones share the time.
///
/// A sleep returns at once and moves the clock up to the sleeper's deadline, so two sleepers move
/// it to the later deadline rather than by the sum. It stops at 584 years.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{ManualClock, Quota, RateLimiter};
///
/// let clock = ManualClock::new();
/// let limiter = RateLimiter::with_clock(Quota::per_second(3), clock.clone());
/// limiter.try_acquire_n(3)?;
///
/// clock.advance(Duration::from_secs(1));
/// assert_eq!(limiter.available(), 3);
/// # Ok::<(), tickbucket::Denied>(())
/// ```
#[derive(Clone, Default)]
pub struct ManualClock {
    nanos: Arc<AtomicU64>,
}

impl ManualClock {
    /// A clock that reads zero.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the clock forward.
    pub fn advance(&self, by: Duration) {
        let advanced = |nanos: u64| Some(Timestamp::from_nanos(nanos).after(by).as_nanos());
        let _always_ok = self.nanos.fetch_update(SeqCst, SeqCst, advanced);
    }

    /// Sets the clock, forward or back.
    pub fn set(&self, elapsed: Duration) {
        self.nanos.store(Timestamp::from(elapsed).as_nanos(), SeqCst);
    }

    /// What the clock reads.
    #[must_use]
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.now().as_nanos())
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.elapsed()).finish()
    }
}

impl Clock for ManualClock {
    const KEY_GRACE: Duration = Duration::ZERO;
    const SLEEP_MOVES_TIME: bool = true;

    #[inline]
    fn now(&self) -> Timestamp {
        Timestamp::from_nanos(self.nanos.load(SeqCst))
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        self.nanos.fetch_max(deadline.as_nanos(), SeqCst);
        true
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        let clock = self.clone();
        Some(Box::pin(async move {
            // Other tasks get to run at the old time first, as they would on any other clock.
            #[cfg(feature = "async")]
            super::runtime::yield_now().await;
            clock.sleep_until(deadline);
        }))
    }
}
