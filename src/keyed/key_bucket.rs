//! One key of a keyed limiter, as a bucket with a queue in front of it.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::key_ledger::{KeyLedger, OpenKey};
use super::map::Map;
use crate::arithmetic::{Reading, Rules, State};
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::{BucketClaim, Limit, Queue, QueuedBucket, QueuedLimit, SharedBucket};

pub(crate) struct KeyBucket<'a, K, C, S, Q: ?Sized> {
    map: &'a Map<K, KeyLedger, C, S>,
    key: &'a Q,
    hash: u64,
}

impl<'a, K, C, S, Q> KeyBucket<'a, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    #[inline]
    pub(super) fn new(map: &'a Map<K, KeyLedger, C, S>, key: &'a Q) -> Self {
        Self { map, key, hash: map.hash(key) }
    }

    #[inline]
    pub(super) fn try_acquire(&self, permits: u64) -> Result<(), Denied> {
        self.check(permits).unwrap_or_else(|| self.transact(|reading| take_now(reading, permits)))
    }

    /// The common try, which also shows `look` the bucket after the try. `look` may run twice,
    /// and then only the second run counts. `None` leaves the try to the full path.
    #[cfg(feature = "async")]
    #[inline]
    pub(crate) fn check_and_look(
        &self,
        permits: u64,
        mut look: impl FnMut(&Reading<'_>),
    ) -> Option<Result<(), Denied>> {
        self.map.check(self.key, self.hash, |timeline, offset, tick| {
            timeline.check(offset, permits, tick).inspect(|_| look(&timeline.read(*offset, tick)))
        })
    }

    /// The whole permits stored. A new key that the cap shuts out has none.
    pub(super) fn available(&self) -> u64 {
        match self.look(|reading| Ok((reading.available(), reading.rules.keeps_count()))) {
            Ok((stored, needs_place))
                if !needs_place || self.map.find_place(self.key, self.hash).is_ok() =>
            {
                stored
            }
            _ => 0,
        }
    }

    pub(super) fn pause(&self, pause_ticks: u64) -> Result<(), Denied> {
        self.with_key(|key| key.pause(pause_ticks))
    }

    /// Leaves the key at least `permits` short of full.
    pub(super) fn restore(&self, permits: u64) -> Result<(), Denied> {
        self.with_key(|key| {
            // An uncollected grant counts towards `permits`, so it must not be rolled back afterwards.
            key.queue.forget_debits();
            key.bucket.transact(|reading| {
                // A row holds any pause as a debt, so the key's own pause is read as a debt too.
                let rules = Rules { resume_tick: 0, ..*reading.rules };
                let reading = rules.read(reading.found, reading.tick);
                match permits.saturating_sub(reading.deficit_in(1)) {
                    0 => Ok((None, ())),
                    missing => Ok((Some(reading.charge(missing)?), ())),
                }
            })
        })?
    }

    pub(super) fn reset(&self) {
        self.map.reset(self.key, self.hash, |key, wakers| {
            key.reset();
            wakers.add(key.queue.take_wakers());
            key.queue.is_unused()
        });
    }

    /// Runs `work` under the shard's lock, and then wakes the tasks that the key's queue chose.
    fn with_key<T>(&self, mut work: impl FnMut(&mut OpenKey) -> T) -> Result<T, Denied> {
        self.map.update_and_wake(self.key, self.hash, |key, wakers| {
            let outcome = work(key);
            wakers.add(key.queue.take_wakers());
            outcome
        })
    }

    /// The common try. It passes no waiter, since a key with waiters is left to the full path.
    #[inline]
    fn check(&self, permits: u64) -> Option<Result<(), Denied>> {
        self.map.check(self.key, self.hash, |timeline, offset, tick| {
            timeline.check(offset, permits, tick)
        })
    }
}

fn take_now(reading: &Reading<'_>, permits: u64) -> Result<(Option<State>, ()), Denied> {
    match permits {
        0 => Ok((None, ())),
        _ => Ok((Some(reading.take(permits, Duration::ZERO)?.state), ())),
    }
}

impl<K, C, S, Q> SharedBucket for KeyBucket<'_, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    fn transact<T>(
        &self,
        mut decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied> {
        self.map.update(self.key, self.hash, |key| key.bucket.transact(&mut decide))?
    }
}

impl<K, C, S, Q> QueuedLimit for KeyBucket<'_, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    type Clock = C;
    type Claim = BucketClaim;

    fn clock(&self) -> &C {
        &self.map.clock
    }

    fn with_queue<T>(
        &self,
        mut work: impl FnMut(&mut Queue<BucketClaim>, &dyn Limit<BucketClaim>) -> T,
    ) -> Result<T, Denied> {
        self.with_key(|key| work(&mut key.queue, &key.bucket))
    }

    #[inline]
    fn try_acquire_unqueued(&self, permits: u64) -> bool {
        let take = |key: &mut OpenKey| {
            !key.queue.has_waiters()
                && key.bucket.transact(|reading| take_now(reading, permits)).is_ok()
        };
        self.check(permits).map_or_else(|| self.with_key(take) == Ok(true), |answer| answer.is_ok())
    }
}

impl<K, C, S, Q> QueuedBucket for KeyBucket<'_, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    fn has_waiters(&self) -> bool {
        self.with_key(|key| key.queue.has_waiters()) == Ok(true)
    }

    fn store_gain(&self, permits: u64, gain: impl Fn(&Reading<'_>) -> Option<State>) -> bool {
        let is_stored = self.with_key(|key| {
            let is_stored = key.bucket.gains.count(permits, || key.bucket.store(&gain));
            key.queue.follow(&key.bucket);
            is_stored
        });
        is_stored == Ok(true)
    }
}
