//! Sources of time, and sleeping on them.

mod calibration;
mod counter_watch;
mod default;
mod manual;
mod os;
#[cfg(feature = "async")]
pub(crate) mod runtime;
mod system;
#[cfg(feature = "async")]
#[cfg_attr(all(target_family = "wasm", target_os = "unknown"), path = "js_timer.rs")]
mod timer;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(feature = "tokio")]
mod tokio_runtime;
mod wall;

use std::fmt::Debug;
use std::pin::Pin;
use std::time::Duration;

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
use crate::units::{TickLength, Timestamp};
pub use default::DefaultClock;
pub use manual::ManualClock;
pub use system::SystemClock;
#[cfg(feature = "keyed")]
pub(crate) use wall::MAX_STEP_BACK;
pub(crate) use wall::{WallClock, WallTime};

/// On the real clocks: long enough for leases at high rates, and shorter than a thread's wake-up.
const REAL_CLOCK_SLACK: Duration = Duration::from_micros(100);

pub(crate) type Sleep = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A source of time for a limiter. The rate's bound holds in the clock's own time.
///
/// | Clock | Reads | Default slack |
/// |---|---|---|
/// | [`DefaultClock`] | the CPU's counter where it can be trusted, or else the OS clock | 100 µs |
/// | [`SystemClock`] | the OS clock | 100 µs |
/// | [`ManualClock`] | what a test has set | none |
/// | `TokioClock` | tokio's clock, which a test can pause | none |
///
/// For a clock of your own, [`now`](Self::now) is enough for every call that does not wait. One
/// that has to wait is refused with [`CannotWait`](crate::Reason::CannotWait) until the clock also has a sleep.
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
/// use std::time::Duration;
/// use tickbucket::{Clock, Quota, RateLimiter, Timestamp};
///
/// #[derive(Clone, Debug, Default)]
/// struct Simulated(Arc<AtomicU64>);
///
/// impl Clock for Simulated {
///     const SLEEP_MOVES_TIME: bool = true;
///
///     fn now(&self) -> Timestamp {
///         Timestamp::from_nanos(self.0.load(SeqCst))
///     }
///
///     fn sleep_until(&self, deadline: Timestamp) -> bool {
///         self.0.fetch_max(deadline.as_nanos(), SeqCst);
///         true
///     }
/// }
///
/// let limiter = RateLimiter::with_clock(Quota::per_hour(1), Simulated::default());
/// limiter.try_acquire()?;
/// assert_eq!(limiter.acquire()?, Duration::from_secs(3600));
/// # Ok::<(), tickbucket::Denied>(())
/// ```
pub trait Clock: Clone + Debug + Send + Sync + 'static {
    /// The slack of a quota that does not set its own. Zero gives exact answers.
    const DEFAULT_SLACK: Duration = Duration::ZERO;

    /// How long a key is kept once it is full again. A busy key is full between its calls, and
    /// keeping it saves adding it each time. Answers are the same whatever this is.
    const KEY_GRACE: Duration = Duration::from_secs(1);

    /// Whether a sleep moves the clock to its deadline, rather than wait for it. Waiters then
    /// sleep no further than the time of the first in the queue, which would make that one late.
    const SLEEP_MOVES_TIME: bool = false;

    /// The time. It may stand still or step back, which delays grants and mints nothing. The real
    /// clocks count from the Unix epoch, as the wall clock had it when the process first used them.
    ///
    /// This is called on every check, sometimes under a lock, and must not call the limiter.
    fn now(&self) -> Timestamp;

    /// The time that fixed windows follow, and that rows of usage are dated by. The default is
    /// [`now`](Self::now). On the real clocks it is the system's wall clock, which goes on through a suspend,
    /// and may be set. A limiter reads it about once a second.
    fn wall_time(&self) -> Timestamp {
        self.now()
    }

    /// Blocks the thread until the clock reads `deadline`, which may have passed, and returns `true`.
    /// The default returns `false` at once, to say that this clock cannot block.
    fn sleep_until(&self, deadline: Timestamp) -> bool {
        let _ = deadline;
        false
    }

    /// A future that ends when the clock reads `deadline`. The default is `None`, to say that this
    /// clock has no timer. It may be called, and its future polled, from inside a waker.
    fn sleep_until_async(
        &self,
        deadline: Timestamp,
    ) -> Option<Pin<Box<dyn Future<Output = ()> + Send>>> {
        let _ = deadline;
        None
    }

    /// The reading that `now` is worked out from. Only this crate can name the argument.
    #[doc(hidden)]
    #[inline]
    fn raw_ticks(&self, _: Private) -> u64 {
        self.now().as_nanos()
    }

    /// Whether the clock runs at the speed of the OS clock, so that a thread may park for its waits.
    #[doc(hidden)]
    fn runs_in_real_time(&self, _: Private) -> bool {
        false
    }

    /// How long a tick is, and the timestamp's nanoseconds at tick zero.
    #[doc(hidden)]
    #[inline]
    fn raw_timebase(&self, _: Private) -> (TickLength, u64) {
        (TickLength::NANOSECOND, 0)
    }
}

/// A clock that ticks coarsely may not move in a short sleep. This is how much longer to sleep after
/// it did not move with `extra` added: 1 ms, then 2 ms, and so on. It is `None` once about a second has
/// been slept, when the clock has stopped, as at the end of its range.
pub(crate) fn longer_sleep(extra: Duration) -> Option<Duration> {
    Some((extra * 2).max(Duration::from_millis(1))).filter(|extra| *extra < Duration::from_secs(1))
}

/// Keeps a method of [`Clock`] to this crate.
#[derive(Debug)]
pub struct Private;

/// A clock as the limiters use it: in ticks, which a check need not turn into nanoseconds.
pub(crate) trait Ticks: Clock {
    #[inline]
    fn ticks(&self) -> u64 {
        self.raw_ticks(Private)
    }

    #[inline]
    fn tick_length(&self) -> TickLength {
        self.raw_timebase(Private).0
    }

    #[inline]
    fn origin_nanos(&self) -> u64 {
        self.raw_timebase(Private).1
    }

    #[inline]
    fn timestamp_at(&self, tick: u64) -> Timestamp {
        Timestamp::from_nanos(self.tick_length().nanos_at(tick).wrapping_add(self.origin_nanos()))
    }

    /// Whether [`Clock::sleep_until`] works.
    fn can_block(&self) -> bool {
        self.sleep_until(Timestamp::default())
    }

    fn is_real(&self) -> bool {
        self.runs_in_real_time(Private)
    }
}

impl<C: Clock> Ticks for C {}
