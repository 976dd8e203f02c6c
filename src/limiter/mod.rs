//! The limiter, and its verbs.

mod all;
#[cfg(feature = "async")]
mod all_async;
mod change;
mod instalment_limit;
mod local;
mod queueing;
#[cfg(feature = "async")]
mod reopening;
mod reserving;
#[cfg(feature = "async")]
mod waiting;

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::arithmetic::{Reading, State};
use crate::atomic::AtomicState;
use crate::clock::{Clock, DefaultClock, Ticks};
use crate::error::Denied;
use crate::quota::Quota;
use crate::sync::{AtomicU64, Mutex};
use crate::waiting::{BucketClaim, Gains, Queue, QueuedBucket, Reservation, SharedBucket};
pub use all::try_acquire_all;
#[cfg(feature = "async")]
pub use all_async::acquire_all_async;
use change::{RulesSource, rules_on};
use instalment_limit::InstalmentLimit;
pub use local::LocalLimiter;
#[cfg(feature = "async")]
pub(crate) use reopening::Reopening;

/// A rate limiter whose checks are lock-free. Share it by reference or in an [`Arc`](std::sync::Arc).
///
/// | To | Call |
/// |---|---|
/// | refuse what is over the limit | [`try_acquire`](Self::try_acquire), [`try_acquire_n`](Self::try_acquire_n) |
/// | take what is there | [`try_acquire_up_to`](Self::try_acquire_up_to) |
/// | block until it is time | [`acquire`](Self::acquire), [`acquire_n`](Self::acquire_n), [`acquire_within`](Self::acquire_within) |
/// | wait in some other way | [`reserve`](Self::reserve), [`reserve_within`](Self::reserve_within), or `acquire_async` with the `async` feature |
/// | pay for work that is done | [`charge`](Self::charge) |
/// | give permits back | [`cancel`](Self::cancel), [`refund`](Self::refund) |
/// | change the limit | [`set_rate`](Self::set_rate), [`set_quota`](Self::set_quota), [`pause_for`](Self::pause_for) |
/// | check from many cores at once | [`local`](Self::local) |
///
/// A request for no permits always passes, and changes nothing. No argument causes a panic.
///
/// ```
/// use tickbucket::{Quota, RateLimiter};
///
/// let limiter = RateLimiter::new(Quota::per_second(100).with_burst(20));
/// match limiter.try_acquire() {
///     Ok(()) => println!("go"),
///     Err(denied) => println!("{denied}"),
/// }
/// ```
pub struct RateLimiter<C = DefaultClock> {
    state: AtomicState<C>,
    /// Tells this limiter's reservations from those of others.
    id: u64,
    rules_source: Mutex<RulesSource>,
    /// Made when it is first needed. Whoever also needs `rules_source` locks that first.
    queue: Mutex<Option<Box<Queue<BucketClaim>>>>,
    /// How many waiters the queue has. It is at least 1 while the lock is held.
    waiter_count: AtomicU64,
    gains: Gains,
    pub(crate) instalment_limit: InstalmentLimit,
}

impl RateLimiter {
    /// A limiter on the [`DefaultClock`].
    #[must_use]
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, DefaultClock::new())
    }
}

impl<C: Clock> RateLimiter<C> {
    /// A limiter on `clock`.
    #[must_use]
    pub fn with_clock(quota: Quota, clock: C) -> Self {
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

        let rules = rules_on(&clock, &quota, 0);
        let (state, writer) =
            AtomicState::new(&rules, &rules.initial_state(&quota, clock.ticks()), clock);
        Self {
            state,
            // Relaxed: the ids need only differ.
            id: NEXT_ID.fetch_add(1, Relaxed),
            rules_source: Mutex::new(RulesSource::new(quota, writer)),
            queue: Mutex::new(None),
            waiter_count: AtomicU64::default(),
            gains: Gains::default(),
            instalment_limit: InstalmentLimit::default(),
        }
    }

    /// Takes one permit if that needs no wait.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// assert!(limiter.try_acquire().is_ok());
    /// assert!(limiter.try_acquire().is_err());
    /// ```
    ///
    /// # Errors
    /// It would need a wait, or the quota can never grant it.
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<(), Denied> {
        self.try_acquire_n(1)
    }

    /// Takes all of `permits` if that needs no wait, or else none.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter, Reason};
    /// let limiter = RateLimiter::new(Quota::per_hour(10));
    /// assert!(limiter.try_acquire_n(7).is_ok());
    /// assert_eq!(limiter.try_acquire_n(7).unwrap_err().reason(), Reason::NotYet);
    /// assert_eq!(limiter.try_acquire_n(11).unwrap_err().reason(), Reason::ExceedsBurst);
    /// ```
    ///
    /// # Errors
    /// They would need a wait, or the quota can never grant that many.
    #[inline(always)]
    pub fn try_acquire_n(&self, permits: u64) -> Result<(), Denied> {
        self.state.check(permits)
    }

    /// Takes as many as are stored, up to `permits`, and returns how many that was. Warm-up and
    /// leaky quotas store none.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(10));
    /// assert_eq!(limiter.try_acquire_up_to(7), 7);
    /// assert_eq!(limiter.try_acquire_up_to(7), 3);
    /// ```
    #[must_use = "the permits are taken, and this is how many"]
    pub fn try_acquire_up_to(&self, permits: u64) -> u64 {
        self.update(|reading| {
            let stored = reading.available().min(permits);
            match reading.take(stored, Duration::ZERO) {
                Ok(grant) if stored > 0 => (Some(grant.state), stored),
                _ => (None, 0),
            }
        })
    }

    /// Blocks the thread until one permit is due, and returns the wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::smooth(2.0)?, ManualClock::new());
    /// assert_eq!(limiter.acquire()?, Duration::ZERO);
    /// assert_eq!(limiter.acquire()?, Duration::from_millis(500));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve), and at once.
    pub fn acquire(&self) -> Result<Duration, Denied> {
        self.acquire_n(1)
    }

    /// Blocks the thread until `permits` are due, and returns the wait.
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve), and at once.
    pub fn acquire_n(&self, permits: u64) -> Result<Duration, Denied> {
        self.acquire_within(permits, Duration::MAX)
    }

    /// Blocks the thread until `permits` are due, if that is within `max_wait`, and returns the wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// assert!(limiter.acquire_within(1, Duration::from_secs(1)).is_ok());
    /// assert!(limiter.acquire_within(1, Duration::from_secs(1)).is_err()); // without waiting
    /// ```
    ///
    /// # Errors
    /// At once: as for [`reserve_within`](Self::reserve_within), or the clock cannot block, as none
    /// of the real ones can in a browser or in Node.js.
    pub fn acquire_within(&self, permits: u64, max_wait: Duration) -> Result<Duration, Denied> {
        if self.try_acquire_n(permits).is_ok() {
            return Ok(Duration::ZERO);
        }
        Reservation::make_and_block(self, permits, max_wait)
    }

    /// Gives back permits that were taken and not used, as far as the burst can hold them. In debt, it
    /// shortens the next caller's wait. It does not shorten a pause, or cool a warm-up.
    ///
    /// The limiter takes the caller's word for it: refunded permits are outside the rate's bound.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let tokens = RateLimiter::new(Quota::per_day(1000));
    /// tokens.try_acquire_n(800)?; // an estimate
    /// tokens.refund(300); // only 500 were used
    /// assert_eq!(tokens.available(), 500);
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    pub fn refund(&self, permits: u64) {
        self.refund_permits(permits);
    }

    /// Records work that is already done, such as a cost that is known only from the reply. It never
    /// waits, and may go past the burst or a leaky bucket's queue, into debt that later callers
    /// wait out.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let tokens = RateLimiter::with_clock(Quota::per_second(100), ManualClock::new());
    /// tokens.try_acquire_n(100)?; // an estimate
    /// tokens.charge(199)?; // it was 299
    /// assert_eq!(tokens.acquire()?, Duration::from_secs(2));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    ///
    /// # Errors
    /// The debt is beyond the horizon, or the rate is zero. Nothing changes then.
    pub fn charge(&self, permits: u64) -> Result<(), Denied> {
        self.add_charge(permits)
    }

    /// The whole permits stored now, without taking any; `u64::MAX` when unlimited.
    ///
    /// The policies that pay later can grant a request while this is 0.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(5));
    /// limiter.try_acquire_n(2)?;
    /// assert_eq!(limiter.available(), 3);
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    #[must_use]
    pub fn available(&self) -> u64 {
        self.inspect(|reading| reading.available())
    }

    #[inline]
    pub(crate) fn update<T>(&self, decide: impl FnMut(&Reading<'_>) -> (Option<State>, T)) -> T {
        self.state.update(decide)
    }

    pub(crate) fn inspect<T>(&self, look: impl Fn(&Reading<'_>) -> T) -> T {
        self.update(|reading| (None, look(reading)))
    }
}

impl<C: Clock> fmt::Debug for RateLimiter<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter")
            .field("quota", &self.quota())
            .field("available", &self.available())
            .field("clock", &self.state.clock)
            .finish_non_exhaustive()
    }
}
