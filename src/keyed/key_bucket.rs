//! One key of a keyed limiter, as a bucket with a queue in front of it.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::key_ledger::{KeyLedger, LockedBucket, OpenKey};
use super::map::Map;
use crate::arithmetic::{Reading, State};
use crate::clock::Clock;
use crate::error::Denied;
use crate::sync::AtomicU64;
use crate::waiting::{Queue, QueuedBucket, SharedBucket};

pub(crate) struct KeyBucket<'a, K, C, Q: ?Sized> {
    map: &'a Map<K, KeyLedger, C>,
    /// Counts the pauses and resets of all keys. Relaxed: each is counted under its key's lock.
    restarts: &'a AtomicU64,
    key: &'a Q,
    hash: u64,
}

impl<'a, K, C, Q> KeyBucket<'a, K, C, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    #[inline]
    pub(super) fn new(map: &'a Map<K, KeyLedger, C>, restarts: &'a AtomicU64, key: &'a Q) -> Self {
        Self { map, restarts, key, hash: map.hash(key) }
    }

    #[inline]
    pub(super) fn try_acquire(&self, permits: u64) -> Result<(), Denied> {
        self.check(permits).unwrap_or_else(|| self.transact(|reading| take_now(reading, permits)))
    }

    /// The common try, and what `look` makes of the bucket after it. `None` leaves it to the full path.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn check_and_look<T>(
        &self,
        permits: u64,
        look: impl FnOnce(Result<(), Denied>, &Reading<'_>) -> T,
    ) -> Option<T> {
        self.map.update_in_place(self.key, self.hash, |ledger, offset, tick| {
            let answer = ledger.check(offset, permits, tick)?;
            Some(look(answer, &ledger.read(*offset, tick)))
        })
    }

    pub(super) fn pause(&self, pause_ticks: u64) -> Result<(), Denied> {
        self.restart(|key| key.pause(pause_ticks))
    }

    pub(super) fn reset(&self) {
        let is_gone = self.map.remove(self.key, self.hash, |ledger, entry| {
            self.restarts.fetch_add(1, Relaxed);
            !ledger.is_awaited(*entry)
        });
        if !is_gone {
            // If the waiters have gone meanwhile and the key with them, it is reset either way.
            let _at_cap = self.restart(OpenKey::reset);
        }
    }

    fn restart(&self, change: impl Fn(&mut OpenKey)) -> Result<(), Denied> {
        self.with_key(|key| {
            self.restarts.fetch_add(1, Relaxed);
            change(key);
        })
    }

    /// Runs `work` under the shard's lock, and then wakes the tasks that the key's queue chose.
    fn with_key<T>(&self, mut work: impl FnMut(&mut OpenKey) -> T) -> Result<T, Denied> {
        let (outcome, wakers) =
            self.map.update(self.key, self.hash, |key| (work(key), key.queue.take_wakers()))?;
        wakers.wake();
        Ok(outcome)
    }

    /// The common try. It passes no waiter, since it leaves a key that has any to the full path.
    #[inline]
    fn check(&self, permits: u64) -> Option<Result<(), Denied>> {
        self.map.update_in_place(self.key, self.hash, |ledger, offset, tick| {
            ledger.check(offset, permits, tick)
        })
    }
}

fn take_now(reading: &Reading<'_>, permits: u64) -> Result<(Option<State>, ()), Denied> {
    match permits {
        0 => Ok((None, ())),
        _ => Ok((Some(reading.take(permits, Duration::ZERO)?.state), ())),
    }
}

impl<K, C, Q> SharedBucket for KeyBucket<'_, K, C, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    fn transact<T>(
        &self,
        mut decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied> {
        self.map.update(self.key, self.hash, |key| key.bucket.transact(&mut decide))?
    }
}

impl<K, C, Q> QueuedBucket for KeyBucket<'_, K, C, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    type Clock = C;
    type Locked = LockedBucket;

    fn clock(&self) -> &C {
        &self.map.clock
    }

    fn with_queue<T>(
        &self,
        mut work: impl FnMut(&mut Queue, &LockedBucket) -> T,
    ) -> Result<T, Denied> {
        self.with_key(|key| work(&mut key.queue, &key.bucket))
    }

    fn has_waiters(&self) -> bool {
        self.with_queue(|queue, _| queue.has_waiters()) == Ok(true)
    }

    #[inline]
    fn try_acquire_unqueued(&self, permits: u64) -> bool {
        let Some(answer) = self.check(permits) else {
            return self.with_queue(|queue, bucket| {
                !queue.has_waiters()
                    && bucket.transact(|reading| take_now(reading, permits)).is_ok()
            }) == Ok(true);
        };
        answer.is_ok()
    }

    fn serve_waiters(&self) {
        let _adds_no_key = self.with_queue(|queue, bucket| queue.follow_gain(bucket));
    }

    fn restarts(&self) -> u64 {
        self.restarts.load(Relaxed)
    }

    fn give_back(&self, permits: u64) {
        if permits > 0 {
            let _at_cap = self.with_queue(|queue, bucket| {
                bucket.store(|reading| Some(reading.refunded(permits)));
                queue.follow_gain(bucket);
            });
        }
    }
}
