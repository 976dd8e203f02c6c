//! The limiter as a bucket with a queue in front of it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::RateLimiter;
use crate::arithmetic::{Reading, State};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::sync::{fence, lock};
use crate::waiting::{
    BucketClaim, Gains, Limit, Queue, QueuedBucket, QueuedLimit, SharedBucket, Wakers,
};

impl<C: Clock> RateLimiter<C> {
    /// Runs `work` under the queue's lock. The caller wakes the tasks once it holds no lock.
    pub(super) fn lock_queue<T>(
        &self,
        work: impl FnOnce(&mut Queue<BucketClaim>) -> T,
    ) -> (T, Wakers) {
        let mut queue = lock(&self.queue);
        let queue = queue.get_or_insert_with(|| {
            Box::new(Queue::new(self.state.clock.tick_length(), C::SLEEP_MOVES_TIME))
        });
        if !queue.has_waiters() {
            // Relaxed, and then a SeqCst fence that is paired with `serve_waiters`: either a refund
            // sees this, or `work` sees the refund.
            self.waiter_count.store(1, Relaxed);
            fence(SeqCst);
        }
        let outcome = work(queue);
        // Relaxed: the lock orders the stores, and nobody needs a zero at once.
        self.waiter_count.store(queue.waiter_count() as u64, Relaxed);
        (outcome, queue.take_wakers())
    }

    #[inline]
    pub(crate) fn waiter_count(&self) -> u64 {
        // Relaxed: a waiter that this misses is one whose arrival nothing ordered before ours.
        self.waiter_count.load(Relaxed)
    }

    /// Has the waiters follow a change that may have brought their permits nearer.
    pub(super) fn serve_waiters(&self) {
        // SeqCst, paired with `lock_queue`: either we see the waiter, or it sees our change.
        fence(SeqCst);
        if self.has_waiters() {
            self.lock_queue(|queue| queue.follow(self)).1.wake();
        }
    }
}

impl<C: Clock> SharedBucket for RateLimiter<C> {
    #[inline]
    fn transact<T>(
        &self,
        mut decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied> {
        self.update(|reading| match decide(reading) {
            Ok((next, outcome)) => (next, Ok(outcome)),
            Err(denied) => (None, Err(denied)),
        })
    }
}

impl<C> AsRef<Gains> for RateLimiter<C> {
    fn as_ref(&self) -> &Gains {
        &self.gains
    }
}

impl<C: Clock> QueuedLimit for RateLimiter<C> {
    type Clock = C;
    type Claim = BucketClaim;

    fn clock(&self) -> &C {
        &self.state.clock
    }

    fn with_queue<T>(
        &self,
        mut work: impl FnMut(&mut Queue<BucketClaim>, &dyn Limit<BucketClaim>) -> T,
    ) -> Result<T, Denied> {
        let (outcome, wakers) = self.lock_queue(|queue| work(queue, self));
        wakers.wake();
        Ok(outcome)
    }

    #[inline]
    fn try_acquire_unqueued(&self, permits: u64) -> bool {
        !self.has_waiters() && self.try_acquire_n(permits).is_ok()
    }
}

impl<C: Clock> QueuedBucket for RateLimiter<C> {
    #[inline]
    fn has_waiters(&self) -> bool {
        self.waiter_count() != 0
    }

    fn store_gain(&self, permits: u64, gain: impl Fn(&Reading<'_>) -> Option<State>) -> bool {
        let is_stored = self.gains.count(permits, || self.store(gain));
        if is_stored {
            self.serve_waiters();
        }
        is_stored
    }
}
