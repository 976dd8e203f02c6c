//! Permits promised for later, and taking them back.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use super::{QueuedBucket, SharedBucket};
use crate::arithmetic::Debit;
use crate::clock::Ticks;
use crate::error::{Denied, Reason};

/// Permits that are the holder's once [`delay`](Self::delay) has passed.
///
/// Dropping it gives nothing back; [`RateLimiter::cancel`](crate::RateLimiter::cancel) may.
#[must_use = "the permits are taken, and may be used only after `delay()`"]
pub struct Reservation {
    permits: u64,
    delay: Duration,
    tick: u64,
    /// The limiter that handed the reservation to a user, and so may be asked to cancel it.
    limiter_id: Option<u64>,
    /// `None` if nothing was charged.
    pub(crate) debit: Option<Debit>,
}

impl Reservation {
    /// How long to wait, counted from the moment of reserving.
    #[must_use]
    pub fn delay(&self) -> Duration {
        self.delay
    }

    pub(crate) fn make(
        bucket: &impl SharedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Self, Denied> {
        let nothing =
            || Self { permits, delay: Duration::ZERO, tick: 0, limiter_id: None, debit: None };
        if permits == 0 {
            return Ok(nothing());
        }
        bucket.transact(|reading| {
            let grant = reading.take(permits, max_wait)?;
            let debit = reading.rules.keeps_count().then(|| reading.debit(permits, grant.state));
            let reservation = Self { delay: grant.wait, tick: reading.tick, debit, ..nothing() };
            Ok((Some(grant.state), reservation))
        })
    }

    /// Reserves `permits`, blocks until they are due, and returns the wait.
    pub(crate) fn make_and_block(
        bucket: &impl QueuedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied> {
        let clock = bucket.clock();
        // A clock that cannot block must take nothing that would need it to.
        let allowed_wait = if clock.can_block() { max_wait } else { Duration::ZERO };
        let blame_the_clock = |denied: Denied| {
            let wait = denied.retry_after().filter(|wait| *wait <= max_wait);
            let could_pass = denied.reason() == Reason::NotYet && wait.is_some();
            if could_pass { Denied::new(Reason::CannotWait, wait) } else { denied }
        };
        let reservation = Self::make(bucket, permits, allowed_wait).map_err(blame_the_clock)?;
        if !reservation.delay.is_zero() {
            clock.block(reservation.tick, reservation.delay)?;
        }
        Ok(reservation.delay)
    }

    /// Names the only limiter that may cancel this reservation.
    pub(crate) fn issued_by(self, limiter_id: u64) -> Self {
        Self { limiter_id: Some(limiter_id), ..self }
    }

    /// Undoes the reservation if nothing has changed the bucket since, and says whether it did.
    pub(crate) fn cancel(self, bucket: &impl QueuedBucket, limiter_id: u64) -> bool {
        let Some(debit) = self.debit else { return true };
        let was_last = Cell::new(false);
        self.limiter_id == Some(limiter_id)
            && bucket.store_gain(debit.permits, |reading| {
                // After long idleness, the first pass of this very call catches the word's time up. That
                // change is not another caller's, so it does not prevent the cancel.
                let caught_up = || reading.rules.read(debit.after, reading.tick).caught_up();
                was_last.set(
                    reading.found == debit.after
                        || (was_last.get() && reading.caught_up() == caught_up()),
                );
                reading.undone(&debit).filter(|_| was_last.get())
            })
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
