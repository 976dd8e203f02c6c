//! What reserving and queueing need of a limit: a limiter's own bucket, or a key's.

use super::Queue;
use crate::arithmetic::{Reading, State};
use crate::clock::Clock;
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

    /// Stores what `change` returns, and says whether that was anything.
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

/// A bucket with a clock, and a queue of async waiters in front of it.
pub(crate) trait QueuedBucket: SharedBucket {
    type Clock: Clock;
    /// The bucket as it is reached while the queue is locked.
    type Locked: SharedBucket;

    fn clock(&self) -> &Self::Clock;

    /// Runs `work` under the queue's lock, and then wakes the tasks that it chose. If there is no
    /// place for what `work` did to a new key, it may run again from the start, or this fails.
    fn with_queue<T>(&self, work: impl FnMut(&mut Queue, &Self::Locked) -> T) -> Result<T, Denied>;

    /// Whether a newcomer has to join the queue.
    fn has_waiters(&self) -> bool;

    /// Takes `permits` if nobody waits and they need no wait, and says whether it did.
    fn try_acquire_unqueued(&self, permits: u64) -> bool;

    /// Has the waiters follow a change that may have brought their permits nearer.
    fn serve_waiters(&self);

    /// How often the bucket may have been paused or reset with no new version of its rules. Permits
    /// that were taken before that must not come back after it. Exact under the queue's lock.
    fn restarts(&self) -> u64 {
        0
    }

    fn give_back(&self, permits: u64) {
        if permits > 0 && self.store(|reading| Some(reading.refunded(permits))) {
            self.serve_waiters();
        }
    }
}
