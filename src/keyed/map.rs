//! The shards together: finding a key's state, the cap, and forgetting keys that are idle.
//!
//! A key is read, changed and removed only under its shard's lock, so no debit can be lost.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::shard::{Ledger, Shard, Swept};
use crate::clock::{Clock, Ticks};
use crate::error::{Denied, Reason};
use crate::sync::{AtomicU64, KeyHasher, Mutex, MutexGuard, SHARDS, lock};

const DEFAULT_MAX_KEYS: usize = 1 << 20;
/// Clear of the low bits and the top seven, which the tables use.
const SHARD_HASH_SHIFT: u32 = 40;
const CALLS_BETWEEN_SWEEPS: u32 = 63;
/// How many shards an ordinary call considers for a step of sweeping.
const SHARDS_CONSIDERED: usize = SHARDS.div_ceil(8);
/// A step that forgets a key for this many slots has paid for itself, and the next call goes on.
const SLOTS_PER_WORTHWHILE_KEY: usize = 16;
/// The most steps of sweeping that a newcomer at the cap makes to find a place.
const MAX_STEPS_FOR_A_PLACE: usize = 64;
const LEAST_RETRY_AT_CAP: Duration = Duration::from_millis(1);

type LockableShard<K, L> = CachePadded<Mutex<Shard<K, L>>>;

/// The atomics are all Relaxed: they are counts and hints, and the locks order the keys.
pub(super) struct Map<K, L: Ledger, C> {
    shards: Box<[LockableShard<K, L>; SHARDS]>,
    /// Each shard's `earliest_tick`, kept apart from the locks because it is seldom written.
    earliest_ticks: Box<[AtomicU64; SHARDS]>,
    keys: CachePadded<AtomicU64>,
    pub(super) max_keys: usize,
    grace_ticks: u64,
    hasher: KeyHasher,
    pub(super) clock: C,
}

/// A shard whose keys may come and go. On drop it brings the map's count and hint up to date, so
/// that no place is lost if a key's `Hash` or `Drop` panics meanwhile.
struct Changing<'a, K, L: Ledger> {
    shard: &'a mut Shard<K, L>,
    /// How many of the map's count are this shard's.
    counted_keys: usize,
    keys: &'a AtomicU64,
    earliest_tick: &'a AtomicU64,
}

impl<K, L: Ledger, C> Map<K, L, C> {
    pub(super) fn len(&self) -> usize {
        self.keys.load(Relaxed) as usize
    }
}

impl<K: Hash + Eq, L: Ledger, C: Clock> Map<K, L, C> {
    pub(super) fn new(ledger: impl Fn() -> L, clock: C) -> Self {
        let shard = |index| CachePadded::new(Mutex::new(Shard::new(ledger(), index)));
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            earliest_ticks: Box::new(std::array::from_fn(|_| u64::MAX.into())),
            keys: CachePadded::default(),
            max_keys: DEFAULT_MAX_KEYS,
            grace_ticks: clock.tick_length().ticks(C::KEY_GRACE),
            hasher: KeyHasher::default(),
            clock,
        }
    }

    #[inline]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The common case of [`Self::update`], for a key that is held and a change that makes it idle no
    /// sooner. `None`, from here or from `change`, leaves the call to `update`.
    #[inline]
    pub(super) fn update_in_place<Q, T>(
        &self,
        key: &Q,
        hash: u64,
        change: impl FnOnce(&L, &mut L::Entry, u64) -> Option<T>,
    ) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let shard = &mut *self.lock(shard_index(hash));
        let calls_until_sweep = shard.calls_until_sweep.checked_sub(1)?;
        // The clock first: the CPU can then go on past a miss in the table.
        let tick = self.clock.ticks();
        let (_, entry) = shard.table.find_mut(hash, |(held, _)| held.borrow() == key)?;
        let outcome = change(&shard.ledger, entry, tick)?;
        shard.calls_until_sweep = calls_until_sweep;
        Some(outcome)
    }

    /// Runs `work` on the state of `key`. If that makes a new key need a place and none is free, it
    /// frees one and runs `work` again from the start, or fails.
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
        let mut steps_left = MAX_STEPS_FOR_A_PLACE;
        loop {
            let mut shard = self.lock(index);
            // Read under the lock, so that a key never meets a time older than its last one.
            let tick = self.clock.ticks();
            match self.try_update(&mut shard, (key, hash), tick, &mut work) {
                Some(outcome) => {
                    match shard.calls_until_sweep.checked_sub(1) {
                        Some(calls) => shard.calls_until_sweep = calls,
                        None => self.sweep_after_call(shard, index, tick),
                    }
                    return Ok(outcome);
                }
                None => {
                    drop(shard);
                    self.free_a_place(index, tick, &mut steps_left)?;
                }
            }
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
        let (key, entry) = (key(), changing.shard.ledger.close(open));
        let slot = changing.shard.insert(hash, key, entry, |key| self.hash(key));
        changing.shard.record_idle_time(slot);
        true
    }

    /// Forgets `key` if it is held and `may_go`. Returns whether it is gone.
    pub(super) fn remove<Q>(
        &self,
        key: &Q,
        hash: u64,
        may_go: impl FnOnce(&L, &L::Entry) -> bool,
    ) -> bool
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let mut shard = self.lock(shard_index(hash));
        let changing = self.changing(&mut shard, shard_index(hash));
        let Shard { table, ledger, .. } = &mut *changing.shard;
        let Ok(held) = table.find_entry(hash, |(held, _)| held.borrow() == key) else {
            return true;
        };
        let is_going = may_go(ledger, &held.get().1);
        if is_going {
            ledger.forget(&held.get().1, 0);
            held.remove();
        }
        is_going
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

    /// Each shard's calls sweep all shards, one after another, so one busy key is enough to clear them.
    #[cold]
    fn sweep_after_call(&self, mut shard: MutexGuard<'_, Shard<K, L>>, index: usize, tick: u64) {
        let (first, idle_tick) =
            (shard.next_to_sweep as usize, tick.saturating_sub(self.grace_ticks));
        let due = self.first_due(first, SHARDS_CONSIDERED, idle_tick);
        shard.next_to_sweep =
            (due.map_or(first + SHARDS_CONSIDERED, |due| due + 1) % SHARDS) as u32;
        shard.calls_until_sweep = CALLS_BETWEEN_SWEEPS;
        drop(shard);
        if let Some(Swept { slots, forgotten }) = due.map(|due| self.sweep(due, idle_tick))
            && forgotten * SLOTS_PER_WORTHWHILE_KEY > slots
        {
            self.lock(index).calls_until_sweep = 0;
        }
    }

    /// Sweeps with no grace until a key has gone, or refuses.
    #[cold]
    fn free_a_place(&self, first: usize, tick: u64, steps_left: &mut usize) -> Result<(), Denied> {
        while *steps_left > 0 {
            *steps_left -= 1;
            let Some(due) = self.first_due(first, SHARDS, tick) else { break };
            if self.sweep(due, tick).forgotten > 0 {
                return Ok(());
            }
        }
        // Another thread may have freed a place while this one found nothing to forget.
        if *steps_left > 0 && self.len() < self.max_keys {
            return Ok(());
        }
        let earliest_tick = self.earliest_ticks.iter().map(|tick| tick.load(Relaxed)).min();
        let until_a_place = earliest_tick.filter(|_| self.max_keys > 0).map(|earliest_tick| {
            let ticks =
                if earliest_tick == u64::MAX { 0 } else { earliest_tick.saturating_sub(tick) };
            self.clock.tick_length().duration(ticks.into()).max(LEAST_RETRY_AT_CAP)
        });
        Err(Denied::new(Reason::TooManyKeys, until_a_place))
    }

    /// The first of `count` shards from `first` on that may have a key that was idle at `tick`.
    fn first_due(&self, first: usize, count: usize, tick: u64) -> Option<usize> {
        (first..first + count)
            .map(|index| index % SHARDS)
            .find(|index| self.earliest_ticks[*index].load(Relaxed) <= tick)
    }

    fn sweep(&self, index: usize, idle_tick: u64) -> Swept {
        self.changing(&mut self.lock(index), index).shard.sweep(idle_tick, |key| self.hash(key))
    }

    fn changing<'a>(&'a self, shard: &'a mut Shard<K, L>, index: usize) -> Changing<'a, K, L> {
        Changing {
            counted_keys: shard.table.len(),
            shard,
            keys: &self.keys,
            earliest_tick: &self.earliest_ticks[index],
        }
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard<K, L>> {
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
