//! Per-thread handles.
//!
//! A handle has a *seat*: a part of the burst that the shared bucket stops refilling into. It
//! never holds more than its seat, so the bucket and all handles together never hold more than the
//! burst. Seats are part of the rules, so taking or leaving one is atomic with the permits that go
//! with it. Refilling a seat is an ordinary lock-free update.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::RateLimiter;
use super::source::{RulesSource, rules_on};
use crate::arithmetic::{Algorithm, Reading, Rules, State, Version};
use crate::clock::{Clock, DefaultClock};
use crate::error::Denied;

/// How many checks go to the shared word after a failed refill, so that a handle on a saturated
/// or slow limiter costs little more than the limiter itself.
const CHECKS_BETWEEN_FAILED_REFILLS: u32 = 64;
/// A handle asks for a larger seat when a request is this many times the one that its seat was sized for.
const SEAT_GROWTH: u64 = 8;

/// One thread's handle on a [`RateLimiter`], which spends from a private batch with no atomic and
/// no clock. Made by [`RateLimiter::local`] or [`RateLimiter::local_owned`].
///
/// The rate's bound holds over all handles and direct callers together, because batches come out
/// of the burst:
///
/// - All handles together have at most a quarter of the burst, and at most what the rate earns in
///   half the slack. No more can be stranded in idle ones. Until they are dropped, the bucket's burst,
///   and so the largest request, is smaller by what they have.
/// - A batch is a sixteenth of that, and at most 1,024 times the request that fetches it, so
///   requests for a packet's bytes are batched too. Without one, a handle makes the
///   shared check: at the default slack, below about 2.9 million permits a second, with a burst
///   under 64, under any policy but the token bucket, or when other handles have all there is.
/// - A handle follows a change of quota or a pause once its batch is spent, however long that takes. After a
///   pause it makes the shared check for as long as the burst takes to refill.
/// - Dropping it gives back its batch, unless the quota has changed or paused since it was taken.
///   That takes the lock that changes of quota use. A check never waits for it.
///
/// ```
/// use tickbucket::{Quota, RateLimiter};
///
/// let limiter = RateLimiter::new(Quota::per_second(50_000_000));
/// std::thread::scope(|scope| {
///     for _ in 0..2 {
///         scope.spawn(|| {
///             let mut local = limiter.local();
///             assert!((0..1000).all(|_| local.try_acquire().is_ok()));
///         });
///     }
/// });
/// ```
pub struct LocalLimiter<'a, C: Clock = DefaultClock> {
    held_permits: u64,
    seat_permits: u64,
    /// A request for more than this calls for a larger seat. 0 if there is no seat.
    outgrown_permits: u64,
    /// The version of the rules in which the seat was offered.
    version: Version,
    checks_until_refill: u32,
    limiter: Shared<'a, C>,
}

enum Shared<'a, C> {
    Borrowed(&'a RateLimiter<C>),
    Owned(Arc<RateLimiter<C>>),
}

enum Refill {
    Done,
    /// The handle's seat is missing, is too small, or belongs to an earlier quota.
    NeedsSeat,
    NotNow,
}

impl<C: Clock> RateLimiter<C> {
    /// A handle for one thread, which scales with the cores where one shared word cannot.
    #[must_use]
    pub fn local(&self) -> LocalLimiter<'_, C> {
        LocalLimiter::new(Shared::Borrowed(self))
    }

    /// [`local`](Self::local) for a spawned thread or a thread-local: it keeps the limiter alive.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = Arc::new(RateLimiter::new(Quota::per_second(50_000_000)));
    /// let mut local = limiter.local_owned();
    /// std::thread::spawn(move || local.try_acquire()).join().unwrap()?;
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    #[must_use]
    pub fn local_owned(self: &Arc<Self>) -> LocalLimiter<'static, C> {
        LocalLimiter::new(Shared::Owned(Arc::clone(self)))
    }
}

impl<'a, C: Clock> LocalLimiter<'a, C> {
    fn new(limiter: Shared<'a, C>) -> Self {
        Self {
            held_permits: 0,
            seat_permits: 0,
            outgrown_permits: 0,
            version: Version::default(),
            checks_until_refill: 0,
            limiter,
        }
    }

    /// Takes one permit if that needs no wait.
    ///
    /// # Errors
    /// As for [`RateLimiter::try_acquire`].
    #[inline]
    pub fn try_acquire(&mut self) -> Result<(), Denied> {
        self.try_acquire_n(1)
    }

    /// Takes all of `permits` if that needs no wait, or else none.
    ///
    /// # Errors
    /// As for [`RateLimiter::try_acquire_n`].
    #[inline]
    pub fn try_acquire_n(&mut self, permits: u64) -> Result<(), Denied> {
        match self.held_permits.checked_sub(permits) {
            Some(left) => {
                self.held_permits = left;
                Ok(())
            }
            None => self.acquire_shared(permits),
        }
    }

    #[cold]
    #[inline(never)]
    fn acquire_shared(&mut self, permits: u64) -> Result<(), Denied> {
        if self.checks_until_refill > 0 {
            self.checks_until_refill -= 1;
        } else if self.refill(permits) {
            return Ok(());
        } else {
            self.checks_until_refill = CHECKS_BETWEEN_FAILED_REFILLS;
        }
        self.limiter.try_acquire_n(permits - self.held_permits)?;
        self.held_permits = 0;
        Ok(())
    }

    /// Takes `permits` and a full batch, if that many are stored.
    fn refill(&mut self, permits: u64) -> bool {
        let limiter = &*self.limiter;
        let is_seat_large_enough = permits <= self.outgrown_permits;
        let total = permits.saturating_add(self.seat_permits - self.held_permits);
        if is_seat_large_enough && limiter.state.try_take_batch(total, self.version) {
            self.held_permits = self.seat_permits;
            return true;
        }
        let refill = limiter.update(|reading| {
            if limiter.state.claim_refusal(reading).is_some() {
                return (None, Refill::NotNow);
            }
            if self.seat_permits == 0 {
                let offered = offered_seat(reading, permits)
                    .and_then(|(seat, _)| take_stored(reading, permits, seat));
                return (None, if offered.is_some() { Refill::NeedsSeat } else { Refill::NotNow });
            }
            let can_grow = !is_seat_large_enough && offered_seat(reading, permits).is_some();
            if can_grow || reading.rules.has_changed_since(self.version) {
                return (None, Refill::NeedsSeat);
            }
            match take_stored(reading, permits - self.held_permits, self.seat_permits) {
                Some(state) => (Some(state), Refill::Done),
                None => (None, Refill::NotNow),
            }
        });
        let refilled = match refill {
            Refill::Done => true,
            Refill::NeedsSeat => self.change_seat(permits),
            Refill::NotNow => false,
        };
        if refilled {
            self.held_permits = self.seat_permits;
        }
        refilled
    }

    /// Leaves the seat, if any, and takes a new one along with `permits` and a batch.
    fn change_seat(&mut self, permits: u64) -> bool {
        let limiter = &*self.limiter;
        // A check must not wait. If a change is under way, the shared word will do for now.
        let Ok(mut rules_source) = limiter.rules_source.try_lock() else { return false };
        // A seat makes the largest request smaller, and a waiter may have asked for all of it.
        if limiter.queue.waiters() > 0 {
            return false;
        }
        self.leave_seat(&mut rules_source);
        (self.held_permits, self.seat_permits, self.outgrown_permits) = (0, 0, 0);

        let Some(((seat, is_largest), version)) = limiter
            .inspect(|reading| Some((offered_seat(reading, permits)?, reading.rules.version)))
        else {
            return false;
        };
        let lent_permits = rules_source.lent_permits + seat;
        let seated = limiter.lend(&mut rules_source, lent_permits, |reading, _| {
            take_stored(reading, permits, seat)
        });
        if seated {
            (self.seat_permits, self.version) = (seat, version);
            self.outgrown_permits =
                if is_largest { u64::MAX } else { permits.saturating_mul(SEAT_GROWTH) };
        }
        seated
    }

    fn leave_seat(&self, rules_source: &mut RulesSource) {
        if self.seat_permits > 0 {
            let lent_permits = rules_source.lent_permits - self.seat_permits;
            self.limiter.lend(rules_source, lent_permits, |reading, rules| {
                let unspent = if reading.rules.has_changed_since(self.version) {
                    0
                } else {
                    self.held_permits
                };
                // Settled under the old rules first: while the seat stood, nothing refilled it.
                Some(rules.read(reading.settled(), reading.tick).refunded(unspent))
            });
        }
    }
}

impl<C: Clock> RateLimiter<C> {
    /// Sets how much of the burst is lent, together with the state that `convert` gives, if any.
    fn lend(
        &self,
        rules_source: &mut RulesSource,
        lent_permits: u64,
        convert: impl Fn(&Reading<'_>, &Rules) -> Option<State>,
    ) -> bool {
        let algorithm = rules_on(&self.state.clock, &rules_source.quota, lent_permits).algorithm;
        let lend = |reading: &Reading<'_>| {
            let rules =
                Rules { algorithm, version: reading.rules.version.next(), ..*reading.rules };
            convert(reading, &rules).map(|state| (rules, state)).ok_or(())
        };
        let is_lent = self.state.replace_rules(&mut rules_source.writer, lend).is_ok();
        if is_lent {
            rules_source.lent_permits = lent_permits;
        }
        is_lent
    }
}

/// The seat on offer to a handle whose requests are for `permits`, and whether there is no larger.
fn offered_seat(reading: &Reading<'_>, permits: u64) -> Option<(u64, bool)> {
    let Algorithm::Bucket(rule) = reading.rules.algorithm else { return None };
    let seat = rule.batch_permits(permits);
    (1..=rule.lendable_permits).contains(&seat).then_some((seat, seat == rule.max_batch_permits))
}

/// The state after taking `permits` and a batch, if all of them are stored. There is no batch until the burst
/// that a pause took is earned back: a refund could fill the bucket up to that floor beside the batch.
fn take_stored(reading: &Reading<'_>, permits: u64, batch_permits: u64) -> Option<State> {
    if reading.tick < reading.rules.unpaused_tick() {
        return None;
    }
    let total = permits.checked_add(batch_permits).filter(|total| *total <= reading.available())?;
    reading.take(total, Duration::ZERO).ok().map(|grant| grant.state)
}

impl<C: Clock> Drop for LocalLimiter<'_, C> {
    fn drop(&mut self) {
        if self.seat_permits > 0 {
            self.leave_seat(&mut self.limiter.rules_source());
            self.limiter.queue.wake_first(1);
        }
    }
}

impl<C: Clock> fmt::Debug for LocalLimiter<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalLimiter")
            .field("held", &self.held_permits)
            .field("limiter", &*self.limiter)
            .finish_non_exhaustive()
    }
}

impl<C> Deref for Shared<'_, C> {
    type Target = RateLimiter<C>;

    fn deref(&self) -> &RateLimiter<C> {
        match self {
            Self::Borrowed(limiter) => limiter,
            Self::Owned(limiter) => limiter,
        }
    }
}
