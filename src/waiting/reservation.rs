//! Permits promised for later, and taking them back.

use std::fmt;
use std::time::Duration;

use super::SharedBucket;
use crate::arithmetic::{State, Version};
use crate::clock::Clock;
use crate::error::Denied;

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
    receipt: Option<Receipt>,
}

struct Receipt {
    version: Version,
    before: State,
    after: State,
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
            || Self { permits, delay: Duration::ZERO, tick: 0, limiter_id: None, receipt: None };
        if permits == 0 {
            return Ok(nothing());
        }
        bucket.transact(|reading| {
            let grant = reading.take(permits, max_wait)?;
            let receipt = reading.rules.keeps_count().then(|| Receipt {
                version: reading.rules.version,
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

    /// Marks this as the limiter's with that id, which alone may cancel it.
    pub(crate) fn issued_by(self, limiter_id: u64) -> Self {
        Self { limiter_id: Some(limiter_id), ..self }
    }

    /// Undoes this if it is the last thing that changed the bucket, and says whether it did.
    pub(crate) fn cancel(self, bucket: &impl SharedBucket, limiter_id: u64) -> bool {
        (self.receipt.is_none() || self.limiter_id == Some(limiter_id)) && self.undo(bucket, false)
    }

    /// [`Self::cancel`], or else as much of it as is safe. The permits must not have been
    /// released to anyone.
    pub(crate) fn roll_back(self, bucket: &impl SharedBucket) {
        self.undo(bucket, true);
    }

    fn undo(self, bucket: &impl SharedBucket, in_part: bool) -> bool {
        let Some(receipt) = self.receipt else { return true };
        let mut was_last = false;
        let outcome = bucket.transact(|reading| {
            let read = |state| reading.rules.read(state, reading.tick);
            // After long idleness our own first try catches the word up, which is no other caller.
            let is_last = reading.found == receipt.after
                || (was_last && reading.caught_up() == read(receipt.after).caught_up());
            was_last = is_last && reading.rules.version == receipt.version;
            let state = if was_last {
                Some(read(receipt.before).settled())
            } else {
                (in_part && !reading.rules.has_changed_since(receipt.version))
                    .then(|| reading.rolled_back(self.permits, self.tick))
            };
            Ok((state, state.is_some()))
        });
        let undone = outcome == Ok(true);
        if undone {
            bucket.wake_waiters();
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
