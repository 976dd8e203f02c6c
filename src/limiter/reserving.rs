//! The limiter's verbs that promise permits for later.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::{Debit, Reading, Rules};
use crate::clock::Clock;
use crate::error::Denied;

/// Permits that are the holder's once [`delay`](Self::delay) has passed. That time stands, whatever
/// happens to the limiter meanwhile.
///
/// Dropping it gives nothing back; [`RateLimiter::cancel`] may.
#[must_use = "the permits are taken, and may be used only after `delay()`"]
pub struct Reservation {
    permits: u64,
    delay: Duration,
    limiter_id: u64,
    /// `None` for a request of no permits.
    debit: Option<Debit>,
}

impl Reservation {
    /// How long to wait, counted from the moment of reserving.
    #[must_use]
    pub fn delay(&self) -> Duration {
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
    /// wait is beyond the horizon. Or the limiter is paused until `resume`, or an overdue waiter must go first.
    pub fn reserve(&self, permits: u64) -> Result<Reservation, Denied> {
        self.reserve_within(permits, Duration::MAX)
    }

    /// [`reserve`](Self::reserve), if the delay would be no more than `max_wait`.
    ///
    /// # Errors
    /// The delay would be longer, or as for [`reserve`](Self::reserve).
    pub fn reserve_within(&self, permits: u64, max_wait: Duration) -> Result<Reservation, Denied> {
        let made = |delay, debit| Reservation { permits, delay, limiter_id: self.id, debit };
        if permits == 0 {
            return Ok(made(Duration::ZERO, None));
        }
        let decide = |reading: &Reading<'_>| {
            let taken = reading.take(permits, max_wait)?;
            self.state.claim_refusal(reading).map_or(Ok(()), Err)?;
            Ok((taken.state, made(taken.wait, Some(reading.debit(taken.state)))))
        };
        let unpaused = self.update(|reading| match decide(reading) {
            Ok(_) if reading.drains_in_pause() => (None, None),
            Ok((state, reservation)) => (Some(state), Some(Ok(reservation))),
            Err(denied) => (None, Some(Err(denied))),
        });
        unpaused.unwrap_or_else(|| {
            // This reservation changes the rules too, and so can never be cancelled.
            let mut last = None;
            self.state.replace_rules(&mut self.rules_source().writer, |reading| {
                let (state, reservation) = decide(reading)?;
                let (rules, state) = match reading.drains_in_pause() {
                    true => reading.reserved_in_pause(permits)?,
                    false => (*reading.rules, state),
                };
                last = Some(reservation);
                Ok::<_, Denied>((Rules { version: rules.version.next(), ..rules }, state))
            })?;
            Ok(last.expect("the rules were replaced"))
        })
    }

    /// Undoes a reservation whose permits were not used, and says whether it could.
    ///
    /// It can only while the reservation is the last thing that changed this limiter. Giving back
    /// a place with others queued behind it would let two callers share a due time.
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
        reservation.debit.is_none_or(|debit| reservation.limiter_id == self.id && self.undo(&debit))
    }

    /// Undoes `debit` if nothing has changed the bucket since, and says whether it did.
    pub(super) fn undo(&self, debit: &Debit) -> bool {
        let was_last = Cell::new(false);
        let is_undone = self.update(|reading| {
            // After long idleness, the first pass of this very call catches the word's time up. That
            // change is not another caller's, so it does not prevent the undo.
            let caught_up = || reading.rules.read(debit.after, reading.tick).caught_up();
            was_last.set(
                reading.found == debit.after
                    || !reading.rules.keeps_count()
                    || (was_last.get() && reading.caught_up() == caught_up()),
            );
            let before = reading.undone(debit).filter(|_| was_last.get());
            (before, before.is_some())
        });
        if is_undone {
            self.queue.wake_first(1);
        }
        is_undone
    }
}
