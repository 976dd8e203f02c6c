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
    /// The limiter that handed it to a user, and so may be asked to cancel it.
    limiter_id: Option<u64>,
    /// `None` if nothing was charged.
    debit: Option<Debit>,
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
            Ok((
                Some(grant.state),
                Self { delay: grant.wait, tick: reading.tick, debit, ..nothing() },
            ))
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
        let reservation =
            Self::make(bucket, permits, allowed_wait).map_err(|denied| {
                match denied.retry_after() {
                    Some(wait) if denied.reason() == Reason::NotYet && wait <= max_wait => {
                        Denied::new(Reason::CannotWait, Some(wait))
                    }
                    _ => denied,
                }
            })?;
        if !reservation.delay.is_zero() {
            clock.block(reservation.tick, reservation.delay)?;
        }
        Ok(reservation.delay)
    }

    /// Marks this as the limiter's with that id, which alone may cancel it.
    pub(crate) fn issued_by(self, limiter_id: u64) -> Self {
        Self { limiter_id: Some(limiter_id), ..self }
    }

    /// Undoes this if it is the last thing that changed the bucket, and says whether it did.
    pub(crate) fn cancel(self, bucket: &impl QueuedBucket, limiter_id: u64) -> bool {
        let Some(debit) = self.debit else { return true };
        let was_last = Cell::new(false);
        self.limiter_id == Some(limiter_id)
            && bucket.store_gain(|reading| {
                // After long idleness our own first try catches the word up, which is no other caller.
                let caught_up = || reading.rules.read(debit.after, reading.tick).caught_up();
                was_last.set(
                    reading.found == debit.after
                        || (was_last.get() && reading.caught_up() == caught_up()),
                );
                reading.undone(&debit).filter(|_| was_last.get())
            })
    }

    /// Gives back what is safe. The permits must not have been released to anyone.
    pub(crate) fn roll_back(self, bucket: &impl QueuedBucket) {
        if let Some(debit) = self.debit {
            bucket.store_gain(|reading| reading.rolled_back(&debit));
        }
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
