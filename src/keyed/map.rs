//! The shards together: finding a key's state, and adding keys up to the cap.
//!
//! A key is changed and removed only under its shard's lock, so no debit can be lost.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::flood::{Floods, KeyCopy};
use super::hashing::hash_key;
use super::shard::{Ledger, Shard};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::sync::{AtomicU64, Mutex, MutexGuard, SHARDS, lock, lock_contended, try_lock};
use crate::waiting::Wakers;

const DEFAULT_MAX_KEYS: usize = 1 << 20;
/// The bits of a hash that pick its shard are clear of the low bits and the top seven, which tables use.
const SHARD_HASH_SHIFT: u32 = 40;

type LockableShard<K, L> = CachePadded<Mutex<Shard<K, L>>>;

/// The atomics are all Relaxed: they are counts and hints, and the locks order the keys.
pub(super) struct Map<K, L: Ledger, C, S> {
    shards: Box<[LockableShard<K, L>; SHARDS]>,
    /// Each shard's `earliest_tick`, kept apart from the locks because it is seldom written.
    pub(super) earliest_ticks: Box<[AtomicU64; SHARDS]>,
    keys: CachePadded<AtomicU64>,
    pub(super) max_keys: usize,
    pub(super) grace_ticks: u64,
    pub(super) floods: Floods<K, L>,
    hasher: S,
    pub(super) clock: C,
}

/// A shard whose keys may come and go. Dropping this brings the map's `keys` and `earliest_ticks` up to
/// date, so that no place under the cap is lost if a key's `Hash` or `Drop` panics meanwhile.
pub(super) struct Changing<'a, K, L: Ledger> {
    pub(super) shard: &'a mut Shard<K, L>,
    /// How many of this shard's keys the map has counted.
    counted_keys: usize,
    keys: &'a AtomicU64,
    earliest_tick: &'a AtomicU64,
}

impl<K, L: Ledger, C, S> Map<K, L, C, S> {
    pub(super) fn len(&self) -> usize {
        self.keys.load(Relaxed) as usize
    }
}

impl<K: Hash + Eq, L: Ledger, C: Clock, S: BuildHasher> Map<K, L, C, S> {
    pub(super) fn new(ledger: impl Fn() -> L, clock: C, hasher: S) -> Self {
        let shard = |index| CachePadded::new(Mutex::new(Shard::new(ledger(), index)));
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            earliest_ticks: Box::new(std::array::from_fn(|_| u64::MAX.into())),
            keys: CachePadded::default(),
            max_keys: DEFAULT_MAX_KEYS,
            grace_ticks: clock.tick_length().ticks(C::KEY_GRACE),
            floods: Floods::new(),
            hasher,
            clock,
        }
    }

    /// The same keys, found by another hasher.
    pub(super) fn with_hasher<T: BuildHasher>(self, hasher: T) -> Map<K, L, C, T> {
        let (mut held, tick) = (Vec::with_capacity(self.len()), self.clock.ticks());
        for index in 0..SHARDS {
            self.lock(index).rearrange(|table, ledger| {
                for (key, mut entry) in std::mem::take(table) {
                    held.push((key, ledger.open(Some(&mut entry), tick)));
                }
            });
        }
        let Self { shards, earliest_ticks, keys, max_keys, grace_ticks, clock, .. } = self;
        let map = Map {
            shards,
            earliest_ticks,
            keys,
            max_keys,
            grace_ticks,
            floods: Floods::new(),
            hasher,
            clock,
        };
        for (key, open) in held {
            let hash = map.hash(&key);
            let mut shard = map.lock(shard_index(hash));
            map.changing(&mut shard, shard_index(hash))
                .shard
                .insert(hash, key, open, |key| map.hash(key));
        }
        map
    }

    #[inline]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        hash_key(&self.hasher, key)
    }

    /// The common case of [`Self::update`]: a try on a key that is held. If the key is flooding, `decide`
    /// runs on a copy of the key first. `None`, from here or from `decide`, leaves the call to `update`.
    #[inline]
    pub(super) fn check<Q>(
        &self,
        key: &Q,
        hash: u64,
        mut decide: impl FnMut(&L::View, &mut L::Entry, u64) -> Option<Result<(), Denied>>,
    ) -> Option<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let index = shard_index(hash);
        let mark = self.floods.mark_of(index, hash);
        if let Some(mark) = mark
            && let Some(denied) = self.refuse_from_copy(key, index, mark, &mut decide)
        {
            return Some(Err(denied));
        }
        let (mut shard, is_suspect) = match try_lock(&self.shards[index]) {
            Some(shard) => (shard, mark.is_some()),
            None => (lock_contended(&self.shards[index]), true),
        };
        shard.prefetch(hash);
        // The clock is read before the search, so that the CPU reads it while it waits for memory.
        let tick = self.clock.ticks();
        let Shard { table, ledger, .. } = &mut *shard;
        let (_, entry) = table.find_mut(hash, |(held, _)| held.borrow() == key)?;
        let answer = decide(ledger.view(), entry, tick)?;
        if answer.is_ok() {
            self.floods.unmark(index, hash);
        } else if is_suspect {
            self.copy_if_flooding(shard, key, hash);
            return Some(answer);
        }
        self.count_call(shard, index, tick);
        Some(answer)
    }

    #[inline(never)]
    fn refuse_from_copy<Q>(
        &self,
        key: &Q,
        index: usize,
        mark: u64,
        decide: &mut impl FnMut(&L::View, &mut L::Entry, u64) -> Option<Result<(), Denied>>,
    ) -> Option<Denied>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let (mut stripe, tick) = (self.floods.stripe(), self.clock.ticks());
        let place = stripe.place(index);
        let copy = place.as_mut().filter(|copy| copy.is_of(key, mark))?;
        let Some(Err(denied)) = decide(&copy.view, &mut copy.entry, tick) else {
            // Only the key itself can grant. The copy has now been charged, and is of no more use.
            *place = None;
            return None;
        };
        if let Some(due) = self.next_to_sweep(&mut stripe.sweep_cursor, tick) {
            drop(stripe);
            if self.sweep_in_passing(due, tick) {
                self.floods.stripe().sweep_cursor.calls_until_sweep = 0;
            }
        }
        Some(denied)
    }

    /// Gives this thread a copy of a key that has just been refused, if the key is flooding.
    #[cold]
    fn copy_if_flooding<Q>(&self, mut shard: MutexGuard<'_, Shard<K, L>>, key: &Q, hash: u64)
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let index = shard_index(hash);
        if let Some(mark) = self.floods.suspect(&mut shard.flood_watch, index, hash)
            && let Some((_, entry)) = shard.table.find(hash, |(held, _)| held.borrow() == key)
        {
            let (view, entry) = (shard.ledger.view().clone(), L::copy(entry));
            drop(shard);
            let copy = KeyCopy { mark, key: key.to_owned(), view, entry };
            *self.floods.stripe().place(index) = Some(copy);
        }
    }

    /// Runs `work` on the state of `key`. A new key needs a place under the cap only if `work` has changed
    /// its state. If no place is free, this frees one and runs `work` again from the start, or fails.
    #[inline(never)]
    pub(super) fn update<Q, T>(
        &self,
        key: &Q,
        hash: u64,
        mut work: impl FnMut(&mut L::Open) -> T,
    ) -> Result<T, Denied>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let index = shard_index(hash);
        loop {
            let mut shard = self.lock(index);
            // Read under the lock, so that no call on a key has an earlier time than the call before.
            let tick = self.clock.ticks();
            if let Some(outcome) = self.try_update(&mut shard, (key, hash), tick, &mut work) {
                self.count_call(shard, index, tick);
                return Ok(outcome);
            }
            drop(shard);
            self.free_a_place(index, tick)?;
        }
    }

    /// [`Self::update`], which then wakes the tasks that `work` chose.
    pub(super) fn update_and_wake<Q, T>(
        &self,
        key: &Q,
        hash: u64,
        mut work: impl FnMut(&mut L::Open, &mut Wakers) -> T,
    ) -> Result<T, Denied>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut wakers = Wakers::default();
        let outcome = self.update(key, hash, |open| work(open, &mut wakers));
        wakers.wake();
        outcome
    }

    /// Fails as a try would, if `key` is new and the cap leaves no place for it.
    pub(super) fn find_place<Q>(&self, key: &Q, hash: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let index = shard_index(hash);
        let is_held =
            || self.lock(index).table.find(hash, |(held, _)| held.borrow() == key).is_some();
        if self.len() < self.max_keys || is_held() {
            Ok(())
        } else {
            self.free_a_place(index, self.clock.ticks())
        }
    }

    /// `None` if the key needs a place and the map is at its cap.
    fn try_update<Q, T>(
        &self,
        shard: &mut Shard<K, L>,
        (key, hash): (&Q, u64),
        tick: u64,
        work: &mut impl FnMut(&mut L::Open) -> T,
    ) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let index = shard_index(hash);
        if shard.ledger.make_current(shard.table.iter_mut().map(|(_, entry)| entry), tick) {
            self.changing(shard, index).shard.index_idle_times();
        }
        let Ok(mut held) = shard.table.find_entry(hash, |(held, _)| held.borrow() == key) else {
            let mut open = shard.ledger.open(None, tick);
            let outcome = work(&mut open);
            let is_placed =
                shard.ledger.is_blank(&open) || self.insert(shard, hash, || key.to_owned(), open);
            return is_placed.then_some(outcome);
        };
        self.floods.unmark(index, hash);
        let mut open = shard.ledger.open(Some(&mut held.get_mut().1), tick);
        let outcome = work(&mut open);
        held.get_mut().1 = shard.ledger.close(open);
        let slot = held.bucket_index();
        if shard.record_idle_time(slot) {
            self.earliest_ticks[index].store(shard.earliest_tick(), Relaxed);
        }
        Some(outcome)
    }

    /// Adds a key, unless the map is at its cap.
    fn insert(
        &self,
        shard: &mut Shard<K, L>,
        hash: u64,
        key: impl FnOnce() -> K,
        open: L::Open,
    ) -> bool {
        let one_more = |keys| (keys < self.max_keys as u64).then(|| keys + 1);
        if self.keys.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return false;
        }
        let mut changing = self.changing(shard, shard_index(hash));
        changing.counted_keys += 1;
        changing.shard.insert(hash, key(), open, |key| self.hash(key));
        true
    }

    /// Runs `reset` on `key` if it is held. `reset` returns true if no waiter needs the key, which is then
    /// forgotten.
    pub(super) fn reset<Q>(
        &self,
        key: &Q,
        hash: u64,
        reset: impl FnOnce(&mut L::Open, &mut Wakers) -> bool,
    ) where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let (mut shard, mut wakers) = (self.lock(shard_index(hash)), Wakers::default());
        let (changing, tick) = (self.changing(&mut shard, shard_index(hash)), self.clock.ticks());
        let Shard { table, ledger, .. } = &mut *changing.shard;
        if let Ok(mut held) = table.find_entry(hash, |(held, _)| held.borrow() == key) {
            let mut open = ledger.open(Some(&mut held.get_mut().1), tick);
            match reset(&mut open, &mut wakers) {
                true => drop(held.remove()),
                false => held.get_mut().1 = ledger.close(open),
            }
        }
        drop(changing);
        drop(shard);
        wakers.wake();
    }

    /// Has `rewrite` change every entry and the ledger, one shard at a time.
    pub(super) fn rewrite(
        &self,
        mut rewrite: impl FnMut(&mut L, &mut dyn Iterator<Item = &mut L::Entry>, u64),
    ) {
        for index in 0..SHARDS {
            let mut shard = self.lock(index);
            let tick = self.clock.ticks();
            self.changing(&mut shard, index).shard.rearrange(|table, ledger| {
                rewrite(ledger, &mut table.iter_mut().map(|(_, entry)| entry), tick);
            });
        }
    }

    /// Shows `visit` every key, one shard at a time.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&K, &L, &L::Entry, u64)) {
        for index in 0..SHARDS {
            let shard = self.lock(index);
            let tick = self.clock.ticks();
            shard.table.iter().for_each(|(key, entry)| visit(key, &shard.ledger, entry, tick));
        }
    }

    pub(super) fn changing<'a>(
        &'a self,
        shard: &'a mut Shard<K, L>,
        index: usize,
    ) -> Changing<'a, K, L> {
        self.floods.unmark_any(index);
        Changing {
            counted_keys: shard.table.len(),
            shard,
            keys: &self.keys,
            earliest_tick: &self.earliest_ticks[index],
        }
    }

    #[inline]
    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, Shard<K, L>> {
        lock(&self.shards[index])
    }
}

impl<K, L: Ledger> Drop for Changing<'_, K, L> {
    fn drop(&mut self) {
        self.earliest_tick.store(self.shard.earliest_tick(), Relaxed);
        if self.counted_keys > self.shard.table.len() {
            self.keys.fetch_sub((self.counted_keys - self.shard.table.len()) as u64, Relaxed);
        }
    }
}

#[inline]
fn shard_index(hash: u64) -> usize {
    (hash >> SHARD_HASH_SHIFT) as usize % SHARDS
}
