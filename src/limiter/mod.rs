//! The limiter, and its verbs.

mod all;
mod change;
mod instalment_limit;
mod local;
mod reserving;
mod source;
mod waiting;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::arithmetic::{Reading, Rules, State};
use crate::atomic::AtomicState;
use crate::clock::{Clock, DefaultClock};
use crate::demand::Attempt;
use crate::error::Denied;
use crate::queue::Queue;
use crate::quota::Quota;
use crate::sync::Mutex;
use crate::units::Timestamp;
pub use all::try_acquire_all;
#[cfg(feature = "async")]
pub use all::{acquire_all_async, acquire_all_async_with};
use instalment_limit::InstalmentLimit;
pub use local::LocalLimiter;
pub use reserving::Reservation;
use source::{RulesSource, rules_on};

/// A rate limiter whose checks are lock-free. Share it by reference or in an [`Arc`].
///
/// | To | Call |
/// |---|---|
/// | refuse what is over the limit | [`try_acquire`](Self::try_acquire), [`try_acquire_n`](Self::try_acquire_n) |
/// | take what is there | [`try_acquire_up_to`](Self::try_acquire_up_to) |
/// | block until it is time | [`acquire`](Self::acquire), [`acquire_n`](Self::acquire_n), [`acquire_within`](Self::acquire_within) |
/// | wait in some other way | [`reserve`](Self::reserve), [`reserve_within`](Self::reserve_within), or `acquire_async` with the `async` feature |
/// | pay for work that is done | [`charge`](Self::charge) |
/// | give permits back | [`cancel`](Self::cancel), [`refund`](Self::refund) |
/// | change the limit | [`set_rate`](Self::set_rate), [`set_quota`](Self::set_quota), [`pause_for`](Self::pause_for), [`resume`](Self::resume) |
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
// The state is first, so that a check finds it with no addition.
#[repr(C)]
pub struct RateLimiter<C = DefaultClock> {
    pub(crate) state: AtomicState<C>,
    /// Tells this limiter's reservations and receipts from those of others.
    pub(crate) id: u64,
    rules_source: Mutex<RulesSource>,
    pub(crate) queue: Arc<Queue<C>>,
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

        let (rules, queue) = (rules_on(&clock, &quota, 0), Queue::new(clock.clone()));
        let initial = |rules: &Rules, tick| rules.initial_state(&quota, tick);
        let (state, writer) = AtomicState::new(rules, initial, clock, Arc::clone(&queue.claim));
        Self {
            state,
            // Relaxed: the ids need only differ.
            id: NEXT_ID.fetch_add(1, Relaxed),
            rules_source: Mutex::new(RulesSource::new(quota, writer)),
            queue,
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
            match self.state.attempt_in_full(reading, stored, Attempt::TRY) {
                Ok(state) if stored > 0 => (Some(state), stored),
                _ => (None, 0),
            }
        })
    }

    /// Gives back permits that were taken and not used, as far as the burst can hold them. In debt, it
    /// shortens the next caller's wait. It does not shorten a pause, or cool a warm-up.
    ///
    /// The limiter takes the caller's word for it: refunded permits are outside the rate's bound. Under a
    /// fixed window, a refund waits for a change of quota that is under way.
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
        self.give_back(permits, 0, Timestamp::from_nanos(u64::MAX));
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
        self.update(|reading| match permits == 0 || reading.rules.counts_calls {
            true => (None, Ok(())),
            false => {
                let charged = reading.charge(permits);
                (charged.ok(), charged.map(drop))
            }
        })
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

    /// Makes `attempt`, and shows `look` the bucket before it and the state after it.
    #[inline]
    pub(crate) fn take_and_look<T>(
        &self,
        permits: u64,
        attempt: Attempt,
        look: impl Fn(&Reading<'_>, State) -> T,
    ) -> (Result<(), Denied>, T) {
        self.update(|reading| {
            let taken = (permits > 0)
                .then(|| self.state.attempt_in_full(reading, permits, attempt))
                .transpose();
            let after = taken.ok().flatten();
            (after, (taken.map(drop), look(reading, after.unwrap_or(reading.found))))
        })
    }

    /// Gives back `permits`, or `calls` if the quota counts those, that were paid at the wall time `paid_at`.
    /// A fixed window that began after that gets nothing.
    pub(crate) fn give_back(&self, permits: u64, calls: u64, paid_at: Timestamp) {
        if permits == 0 {
            return;
        }
        let is_steady = self.update(|reading| match reading.rules.window {
            None => (Some(refunded(reading, counted(reading, permits, calls))), true),
            Some(_) => (None, false),
        });
        if !is_steady {
            self.give_back_to_window(permits, calls, paid_at);
        }
        self.queue.wake_first(1);
    }

    /// The wall time at which a payment that is made now counts.
    #[cfg(feature = "async")]
    pub(crate) fn wall_time(&self) -> Timestamp {
        self.state.wall_at(crate::clock::Ticks::ticks(&self.state.clock)).latest
    }

    #[inline]
    pub(crate) fn update<T>(&self, decide: impl FnMut(&Reading<'_>) -> (Option<State>, T)) -> T {
        self.state.update(decide)
    }

    pub(crate) fn inspect<T>(&self, look: impl Fn(&Reading<'_>) -> T) -> T {
        self.update(|reading| (None, look(reading)))
    }
}

/// Which of `permits` and `calls` the quota counts.
fn counted(reading: &Reading<'_>, permits: u64, calls: u64) -> u64 {
    if reading.rules.counts_calls { calls } else { permits }
}

/// The state after a refund, which goes to what was really used, whatever a pause holds back.
fn refunded(reading: &Reading<'_>, permits: u64) -> State {
    reading.rules.without_floor().read(reading.found, reading.tick).refunded(permits)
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
