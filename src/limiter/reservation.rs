//! Permits promised for later, and taking them back.

use std::fmt;
use std::time::Duration;

use super::RateLimiter;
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
    /// `None` if nothing was charged.
    receipt: Option<Receipt>,
}

struct Receipt {
    limiter_id: u64,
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

    /// Blocks until the permits are due, and returns the delay.
    pub(crate) fn sleep(&self, clock: &impl Clock) -> Duration {
        if !self.delay.is_zero() {
            clock.sleep(self.tick, self.delay);
        }
        self.delay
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
        if permits == 0 {
            return Ok(Reservation { permits, delay: Duration::ZERO, tick: 0, receipt: None });
        }
        self.shell.update(&self.clock, |reading, plan_id| match reading.take(permits, max_wait) {
            Ok(grant) => {
                let receipt = Receipt {
                    limiter_id: self.id,
                    plan_id,
                    serial: reading.plan.serial,
                    before: reading.settled(),
                    after: grant.state,
                };
                let receipt = reading.plan.keeps_count().then_some(receipt);
                (
                    Some(grant.state),
                    Ok(Reservation { permits, delay: grant.wait, tick: reading.tick, receipt }),
                )
            }
            Err(denied) => (None, Err(denied)),
        })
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
        self.undo(reservation, false)
    }

    /// [`cancel`](Self::cancel), or else as much of it as is safe. The permits must not have been
    /// released to anyone.
    pub(crate) fn roll_back(&self, reservation: Reservation) {
        self.undo(reservation, true);
    }

    fn undo(&self, reservation: Reservation, in_part: bool) -> bool {
        let Some(receipt) = reservation.receipt else { return true };
        if receipt.limiter_id != self.id {
            return false;
        }
        let undone = self.shell.update(&self.clock, |reading, plan_id| {
            if plan_id == receipt.plan_id && reading.found == receipt.after {
                (Some(reading.plan.read(receipt.before, reading.tick).settled()), true)
            } else if in_part && reading.plan.serial == receipt.serial {
                (Some(reading.rolled_back(reservation.permits, reservation.tick)), true)
            } else {
                (None, false)
            }
        });
        if undone {
            self.permits_returned();
        }
        undone
    }
}
