//! Permits promised for later, and taking them back.

use std::fmt;
use std::time::Duration;

use super::{Gate, RateLimiter};
use crate::arithmetic::{Denied, State};
use crate::clock::Clock;
use crate::shell::PlanId;

/// Permits that are the holder's once [`delay`](Self::delay) has passed.
///
/// Dropping it gives nothing back; [`RateLimiter::cancel`] may.
#[must_use = "the permits are taken, and may be used only after `delay()`"]
pub struct Reservation {
    permits: u64,
    delay: Duration,
    tick: u64,
    /// The limiter that handed it to a user, and so may be asked to cancel it.
    limiter_id: Option<u64>,
    /// `None` if nothing was charged.
    receipt: Option<Receipt>,
}

struct Receipt {
    plan_id: PlanId,
    serial: u64,
    before: State,
    after: State,
}

impl Reservation {
    /// How long to wait, counted from the moment of reserving.
    #[must_use]
    pub fn delay(&self) -> Duration {
        self.delay
    }

    pub(crate) fn make(gate: &impl Gate, permits: u64, max_wait: Duration) -> Result<Self, Denied> {
        let nothing =
            || Self { permits, delay: Duration::ZERO, tick: 0, limiter_id: None, receipt: None };
        if permits == 0 {
            return Ok(nothing());
        }
        gate.transact(|reading, plan_id| {
            let grant = reading.take(permits, max_wait)?;
            let receipt = reading.plan.keeps_count().then(|| Receipt {
                plan_id,
                serial: reading.plan.serial,
                before: reading.settled(),
                after: grant.state,
            });
            Ok((
                Some(grant.state),
                Self { delay: grant.wait, tick: reading.tick, receipt, ..nothing() },
            ))
        })
    }

    /// Blocks until the permits are due, and returns the delay.
    pub(crate) fn sleep(&self, clock: &impl Clock) -> Duration {
        if !self.delay.is_zero() {
            clock.sleep(self.tick, self.delay);
        }
        self.delay
    }

    /// Ends when the permits are due.
    #[cfg(feature = "tokio")]
    pub(crate) fn sleep_async<C: Clock>(&self, clock: &C) -> impl Future<Output = ()> + use<C> {
        let (clock, tick, delay) = (clock.clone(), self.tick, self.delay);
        async move { crate::clock::sleep_async(&clock, tick, delay).await }
    }

    /// [`RateLimiter::cancel`], or else as much of it as is safe. The permits must not have been
    /// released to anyone.
    pub(crate) fn roll_back(self, gate: &impl Gate) {
        self.undo(gate, true);
    }

    fn undo(self, gate: &impl Gate, in_part: bool) -> bool {
        let Some(receipt) = self.receipt else { return true };
        let mut was_last = false;
        let outcome = gate.transact(|reading, plan_id| {
            let read = |state| reading.plan.read(state, reading.tick);
            // After long idleness our own first try catches the word up, which is no other caller.
            let is_last = reading.found == receipt.after
                || (was_last && reading.caught_up() == read(receipt.after).caught_up());
            was_last = is_last && plan_id == receipt.plan_id;
            let state = if was_last {
                Some(read(receipt.before).settled())
            } else {
                (in_part && reading.plan.serial == receipt.serial)
                    .then(|| reading.rolled_back(self.permits, self.tick))
            };
            Ok((state, state.is_some()))
        });
        let undone = outcome == Ok(true);
        if undone {
            gate.wake_waiters();
        }
        undone
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("permits", &self.permits)
            .field("delay", &self.delay)
            .finish_non_exhaustive()
    }
}

impl<C: Clock> RateLimiter<C> {
    /// Takes `permits` now, and says how long to wait before using them. It never sleeps.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::per_second(10), ManualClock::new());
    /// assert_eq!(limiter.reserve(10)?.delay(), Duration::ZERO);
    /// assert_eq!(limiter.reserve(5)?.delay(), Duration::from_millis(500));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    ///
    /// # Errors
    /// The rate is zero, the request exceeds the burst, a leaky bucket's queue is full, or the
    /// wait is beyond the horizon.
    pub fn reserve(&self, permits: u64) -> Result<Reservation, Denied> {
        self.reserve_within(permits, Duration::MAX)
    }

    /// [`reserve`](Self::reserve), if the delay would be no more than `max_wait`.
    ///
    /// # Errors
    /// The delay would be longer, or as for [`reserve`](Self::reserve).
    pub fn reserve_within(&self, permits: u64, max_wait: Duration) -> Result<Reservation, Denied> {
        let reservation = Reservation::make(self, permits, max_wait)?;
        Ok(Reservation { limiter_id: Some(self.id), ..reservation })
    }

    /// Undoes a reservation whose permits were not used, and says whether it could.
    ///
    /// It can only while the reservation is the last thing that changed this limiter. Giving back
    /// a place with others queued behind it would let two callers share a slot.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// let (first, second) = (limiter.reserve(1)?, limiter.reserve(1)?);
    /// let third = limiter.reserve(1)?;
    /// assert!(!limiter.cancel(first));
    /// assert!(limiter.cancel(third));
    /// assert!(limiter.cancel(second));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    pub fn cancel(&self, reservation: Reservation) -> bool {
        (reservation.receipt.is_none() || reservation.limiter_id == Some(self.id))
            && reservation.undo(self, false)
    }
}
