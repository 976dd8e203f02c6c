use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
// SeqCst throughout: every thread must see one time, as it would on a real clock.
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Clock, Ticks, nanosecond_ticks};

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
        let advanced = |nanos: u64| Some(nanos.saturating_add(nanosecond_ticks(by)));
        let _always_ok = self.nanos.fetch_update(SeqCst, SeqCst, advanced);
    }

    /// Sets the clock, forward or back.
    pub fn set(&self, elapsed: Duration) {
        self.nanos.store(nanosecond_ticks(elapsed), SeqCst);
    }

    /// What the clock reads.
    #[must_use]
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.ticks())
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.elapsed()).finish()
    }
}

impl Clock for ManualClock {}

impl Ticks for ManualClock {
    const FOR_TESTS: bool = true;

    #[inline]
    fn ticks(&self) -> u64 {
        self.nanos.load(SeqCst)
    }

    fn sleep(&self, from_tick: u64, wait: Duration) {
        self.nanos.fetch_max(from_tick.saturating_add(nanosecond_ticks(wait)), SeqCst);
    }

    fn jumps(&self) -> bool {
        true
    }
}
