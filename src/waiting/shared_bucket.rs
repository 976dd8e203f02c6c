//! One bucket that callers share: a limiter's own, or a key's.

use super::{BucketClaim, Gains, QueuedLimit};
use crate::arithmetic::{Debit, Reading, State};
use crate::error::Denied;

/// A bucket whose state is read and replaced in one step.
pub(crate) trait SharedBucket {
    /// Runs `decide` on the current state, perhaps more than once, and stores the state that it
    /// returns, if any. Fails if `decide` does, or if there is nowhere to store that state.
    fn transact<T>(
        &self,
        decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied>;

    /// [`Self::transact`], storing nothing.
    fn look<T>(
        &self,
        mut read: impl FnMut(&Reading<'_>) -> Result<T, Denied>,
    ) -> Result<T, Denied> {
        self.transact(|reading| Ok((None, read(reading)?)))
    }

    /// Stores what `change` returns, and says whether `change` returned a state.
    fn store(&self, change: impl Fn(&Reading<'_>) -> Option<State>) -> bool {
        let stored = self.transact(|reading| {
            let next = change(reading);
            Ok((next, next.is_some()))
        });
        stored == Ok(true)
    }

    fn add_charge(&self, permits: u64) -> Result<(), Denied> {
        match permits {
            0 => Ok(()),
            _ => self.transact(|reading| Ok((Some(reading.charge(permits)?), ()))),
        }
    }
}

/// Gives back what is safe of `debit`, whose permits must not have been released to anyone.
pub(crate) fn roll_back(bucket: &(impl SharedBucket + AsRef<Gains>), debit: &Debit) -> bool {
    let gains = bucket.as_ref();
    let other_gains = || gains.since(debit.gains_stamp).wrapping_sub(debit.permits);
    gains.count(debit.permits, || bucket.store(|now| now.rolled_back(debit, other_gains())))
}

/// A bucket with a queue of async waiters in front of it.
pub(crate) trait QueuedBucket: SharedBucket + QueuedLimit<Claim = BucketClaim> {
    /// Whether a newcomer has to join the queue.
    fn has_waiters(&self) -> bool;

    /// Stores what `gain` returns, which gives back at most `permits`, and has the waiters follow.
    /// Says whether `gain` returned a state.
    fn store_gain(&self, permits: u64, gain: impl Fn(&Reading<'_>) -> Option<State>) -> bool;

    /// The caller's own refund, which is taken at its word.
    fn refund_permits(&self, permits: u64) {
        if permits > 0 {
            self.store_gain(permits, |reading| Some(reading.refunded(permits)));
        }
    }

    /// Gives back permits that were paid at `paid_tick` and released, but never used.
    fn return_permits(&self, permits: u64, paid_tick: u64) {
        if permits > 0 {
            self.store_gain(permits, |reading| reading.returned(permits, paid_tick));
        }
    }
}
