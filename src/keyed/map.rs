//! The shards together: finding a key's state, and adding keys up to the cap.
//!
//! A key is changed and removed only under its shard's lock, so no debit can be lost.

use std::hash::{BuildHasher, Hash};
use std::mem::needs_drop;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::AsKey;
use super::flood::{Floods, KeyCopy};
use super::hashing::hash_key;
use super::ledger::{Ledger, OpenKey, TryTime, out_of_line};
use super::shard::Shard;
use crate::account::Now;
use crate::clock::{Clock, WallClock, WallTime};
use crate::error::Denied;
use crate::sync::{
    AtomicU64, Mutex, MutexGuard, SHARDS, last_flooded, lock, lock_contended, set_last_flooded,
    try_lock,
};

const DEFAULT_MAX_KEYS: usize = 1 << 20;
/// The bits of a hash that pick its shard are clear of the low bits and the top seven, which tables use.
const SHARD_HASH_SHIFT: u32 = 40;

type LockableShard<K, L> = CachePadded<Mutex<Shard<K, L>>>;

/// The atomics are all Relaxed: they are counts and hints, and the locks order the keys.
pub(crate) struct Map<K, L: Ledger, S> {
    shards: Box<[LockableShard<K, L>; SHARDS]>,
    /// Each shard's `earliest_time` in nanoseconds, kept apart from the locks because it is seldom written.
    pub(super) earliest_times: Box<[AtomicU64; SHARDS]>,
    keys: CachePadded<AtomicU64>,
    pub(super) max_keys: usize,
    pub(super) floods: Floods<K, L>,
    hasher: S,
    pub(super) clock: L::Clock,
    wall: WallClock,
}

/// A shard whose keys may come and go. Dropping this brings the map's `keys` and `earliest_times` up to
/// date, so that no place under the cap is lost if a key's `Hash` or `Drop` panics meanwhile.
pub(super) struct Changing<'a, K, L: Ledger> {
    pub(super) shard: &'a mut Shard<K, L>,
    /// How many of this shard's keys the map has counted.
    counted_keys: usize,
    keys: &'a AtomicU64,
    earliest_time: &'a AtomicU64,
}

impl<K, L: Ledger, S> Map<K, L, S> {
    pub(super) fn len(&self) -> usize {
        self.keys.load(Relaxed) as usize
    }
}

impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher> Map<K, L, S> {
    pub(super) fn new(ledger: impl Fn() -> L, clock: L::Clock, hasher: S) -> Self {
        let shard = |index| CachePadded::new(Mutex::new(Shard::new(ledger(), index)));
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            earliest_times: Box::new(std::array::from_fn(|_| u64::MAX.into())),
            keys: CachePadded::default(),
            max_keys: DEFAULT_MAX_KEYS,
            wall: WallClock::new(&clock),
            floods: Floods::new(),
            hasher,
            clock,
        }
    }

    /// The same keys, found by another hasher.
    pub(super) fn with_hasher<T: BuildHasher>(self, hasher: T) -> Map<K, L, T> {
        let (mut held, now) = (Vec::with_capacity(self.len()), self.now());
        for index in 0..SHARDS {
            self.lock(index).rearrange(now, |table, ledger| {
                for (key, entry) in std::mem::take(table) {
                    held.push((key, ledger.open(Some(&entry), now)));
                    ledger.forget(&entry);
                }
            });
        }
        let Self { shards, earliest_times, keys, max_keys, clock, wall, .. } = self;
        let map = Map {
            shards,
            earliest_times,
            keys,
            max_keys,
            floods: Floods::new(),
            hasher,
            clock,
            wall,
        };
        for (key, open) in held {
            let hash = map.hash(&key);
            let mut shard = map.lock(shard_index(hash));
            let entry = shard.ledger.close(open, now);
            map.changing(&mut shard, shard_index(hash)).shard.insert(
                hash,
                key,
                entry,
                now,
                |key| map.hash(key),
            );
        }
        map
    }

    #[inline(always)]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        hash_key(&self.hasher, key)
    }

    pub(super) fn now(&self) -> Now {
        let steady = self.clock.now();
        let WallTime { now, latest } = self.wall.at(&self.clock, steady);
        Now { steady, wall: latest, wall_lag: now.until(latest) }
    }

    /// The common case of [`Self::update`]: a try that `decide` can answer on the key's entry. If the key is
    /// flooding, `decide` runs on a copy of the key first. `None` leaves the call to `update`.
    #[inline(always)]
    pub(super) fn check<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        hash: u64,
        is_grant: impl Fn(&T) -> bool + Copy,
        decide: impl Fn(&L::View, &mut L::Entry, TryTime<'_>) -> Option<T> + Copy,
    ) -> Option<T> {
        let index = shard_index(hash);
        let mark = self.floods.mark_of(index, hash);
        if mark.is_some()
            && let refusal @ Some(_) =
                out_of_line(move || self.refuse_from_copy(key, Some(index), is_grant, decide))
        {
            return refusal;
        }

        let (mut shard, is_suspect) = match try_lock(&self.shards[index]) {
            Some(shard) => (shard, mark.is_some()),
            None => (lock_contended(&self.shards[index]), true),
        };
        shard.prefetch(hash);
        // The clock is read before the search, so that the CPU reads it while it waits for memory.
        let time = TryTime { now: self.clock.now(), wall: &self.wall };
        let Shard { table, ledger, .. } = &mut *shard;
        let Some((_, entry)) = table.find_mut(hash, |(held, _)| key.names(held)) else {
            return out_of_line(move || self.check_new_key(shard, key, hash, is_grant, decide));
        };
        // The answer stays in its `Option`, since a receipt is costly to move.
        let answer = decide(ledger.view(), entry, time);
        if is_grant(answer.as_ref()?) {
            self.floods.unmark(index, hash);
        } else if is_suspect || (!needs_drop::<K>() && shard.sweep_cursor.calls_until_sweep == 1) {
            // One call in 64 is suspected anyway, so that a flood on one thread is found too, unless a copy
            // of the key would allocate.
            shard.sweep_cursor.calls_until_sweep =
                shard.sweep_cursor.calls_until_sweep.saturating_sub(1);
            self.copy_if_flooding(shard, key, hash);
            return answer;
        }
        self.count_call(shard, index);
        answer
    }

    #[cold]
    fn check_new_key<Q: AsKey<K> + ?Sized, T>(
        &self,
        mut shard: MutexGuard<'_, Shard<K, L>>,
        key: &Q,
        hash: u64,
        is_grant: impl Fn(&T) -> bool,
        decide: impl Fn(&L::View, &mut L::Entry, TryTime<'_>) -> Option<T>,
    ) -> Option<T> {
        let (mut entry, now) = (shard.ledger.new_entry()?, self.now());
        let time = Some(TryTime { now: now.steady, wall: &self.wall })
            .filter(|_| shard.forgotten_at <= now.steady)?;
        let answer = decide(shard.ledger.view(), &mut entry, time)?;
        if is_grant(&answer) && !self.insert(&mut shard, key, hash, entry, now) {
            return None;
        }
        self.count_call(shard, shard_index(hash));
        Some(answer)
    }

    /// Refuses `key` without hashing it, if this thread's last call was refused from a copy of the same key.
    #[inline(always)]
    pub(super) fn refuse_last_flooder<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        is_grant: impl Fn(&T) -> bool,
        decide: impl Fn(&L::View, &mut L::Entry, TryTime<'_>) -> Option<T>,
    ) -> Option<T> {
        if last_flooded() == self.floods.id() {
            self.refuse_from_copy(key, None, is_grant, decide)
        } else {
            None
        }
    }

    /// Refuses `key` from this thread's copy for the shard at `index`, or else for the shard of its last refusal.
    #[inline(always)]
    fn refuse_from_copy<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        index: Option<usize>,
        is_grant: impl Fn(&T) -> bool,
        decide: impl Fn(&L::View, &mut L::Entry, TryTime<'_>) -> Option<T>,
    ) -> Option<T> {
        set_last_flooded(0);
        let mut stripe = self.floods.stripe();
        let index = index.unwrap_or(stripe.last_shard);
        let (mark, place) = (self.floods.mark(index), stripe.place(index));
        let copy = place.as_mut().filter(|copy| copy.mark == mark && key.names(&copy.key))?;
        let time = TryTime { now: self.clock.now(), wall: &self.wall };
        let Some(refusal) =
            decide(&copy.view, &mut copy.entry, time).filter(|answer| !is_grant(answer))
        else {
            // Only the key itself can grant. The copy has now been charged, and is of no more use.
            *place = None;
            return None;
        };
        stripe.last_shard = index;
        set_last_flooded(self.floods.id());
        if let Some(due) = self.next_to_sweep(&mut stripe.sweep_cursor) {
            drop(stripe);
            if self.sweep_in_passing(due) {
                self.floods.stripe().sweep_cursor.calls_until_sweep = 0;
            }
        }
        Some(refusal)
    }

    /// Gives this thread a copy of a key that has just been refused, if the key is flooding.
    #[cold]
    fn copy_if_flooding<Q: AsKey<K> + ?Sized>(
        &self,
        mut shard: MutexGuard<'_, Shard<K, L>>,
        key: &Q,
        hash: u64,
    ) {
        let index = shard_index(hash);
        if let Some(mark) = self.floods.suspect(&mut shard.flood_watch, index, hash)
            && let Some((_, entry)) = shard.table.find(hash, |(held, _)| key.names(held))
        {
            let (view, entry) = (shard.ledger.view().clone(), L::copy(entry));
            drop(shard);
            let copy = KeyCopy { mark, key: key.to_owned(), view, entry };
            // Shards share places, and a copy must be compared with the mark of its own shard.
            let mut stripe = self.floods.stripe();
            stripe.last_shard = index;
            *stripe.place(index) = Some(copy);
        }
    }

    /// Shows `look` the state of `key`, and changes nothing.
    pub(super) fn look<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        hash: u64,
        look: impl FnOnce(&OpenKey<L::Clock>, Now) -> T,
    ) -> T {
        let (shard, now) = (self.lock(shard_index(hash)), self.now());
        let held = shard.table.find(hash, |(held, _)| key.names(held));
        let seen = look(&shard.open(held.map(|(_, entry)| entry), now), now);
        self.count_call(shard, shard_index(hash));
        seen
    }

    /// Runs `work` on the state of `key`. A new key needs a place under the cap only if `work` has changed
    /// its state. If no place is free, this frees one and runs `work` again from the start, or fails.
    #[inline(never)]
    pub(super) fn update<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        hash: u64,
        mut work: impl FnMut(&mut OpenKey<L::Clock>, Now) -> T,
    ) -> Result<T, Denied> {
        let index = shard_index(hash);
        loop {
            // The clock is read under the lock, so that no call on a key has an earlier time than the last.
            let (mut shard, now) = (self.lock(index), self.now());
            if let Some(outcome) = self.try_update(&mut shard, (key, hash), now, &mut work) {
                self.count_call(shard, index);
                return Ok(outcome);
            }
            drop(shard);
            self.free_a_place(index)?;
        }
    }

    /// [`Self::update`], after which the key's waiters look at it again.
    pub(super) fn change<Q: AsKey<K> + ?Sized, T>(
        &self,
        key: &Q,
        hash: u64,
        work: impl Fn(&mut OpenKey<L::Clock>, Now) -> T,
    ) -> Result<T, Denied> {
        let (outcome, waiting) =
            self.update(key, hash, |key, now| (work(key, now), key.waiting.clone()))?;
        waiting.inspect(|(queue, _)| queue.wake_first(1));
        Ok(outcome)
    }

    /// Fails as a try would, if `key` is new and the cap leaves no place for it.
    pub(super) fn find_place<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        hash: u64,
    ) -> Result<(), Denied> {
        let index = shard_index(hash);
        let is_held = || self.lock(index).table.find(hash, |(held, _)| key.names(held)).is_some();
        if self.len() < self.max_keys || is_held() { Ok(()) } else { self.free_a_place(index) }
    }

    /// `None` if the key needs a place and the map is at its cap.
    fn try_update<Q: AsKey<K> + ?Sized, T>(
        &self,
        shard: &mut Shard<K, L>,
        (key, hash): (&Q, u64),
        now: Now,
        work: &mut impl FnMut(&mut OpenKey<L::Clock>, Now) -> T,
    ) -> Option<T> {
        let index = shard_index(hash);
        if shard.ledger.make_current(shard.table.iter_mut().map(|(_, entry)| entry), now) {
            self.changing(shard, index).shard.rearrange(now, |_, _| ());
        }
        let slot = shard.table.find_bucket_index(hash, |(held, _)| key.names(held));
        let found = slot.and_then(|slot| shard.table.get_bucket(slot));
        let mut open = shard.open(found.map(|(_, entry)| entry), now);
        let outcome = work(&mut open, now);
        let entry = shard.ledger.close(open, now);

        let Some((slot, (_, held))) =
            slot.and_then(|slot| Some((slot, shard.table.get_bucket_mut(slot)?)))
        else {
            let idle_at = shard.ledger.idle_at(&entry, now);
            let is_blank = idle_at <= now.wall;
            if is_blank {
                // A grant that was dated back may be earned again already, and must not be dated there twice.
                shard.forgotten_at = shard.forgotten_at.max(now.steady_at(idle_at));
                shard.ledger.forget(&entry);
            }
            return (is_blank || self.insert(shard, key, hash, entry, now)).then_some(outcome);
        };
        self.floods.unmark(index, hash);
        shard.ledger.forget(&std::mem::replace(held, entry));
        if shard.record_idle_time(slot, now) {
            self.earliest_times[index].store(shard.earliest_time.as_nanos(), Relaxed);
        }
        Some(outcome)
    }

    /// Adds a key, unless the map is at its cap.
    fn insert<Q: AsKey<K> + ?Sized>(
        &self,
        shard: &mut Shard<K, L>,
        key: &Q,
        hash: u64,
        entry: L::Entry,
        now: Now,
    ) -> bool {
        let one_more = |keys| (keys < self.max_keys as u64).then(|| keys + 1);
        if self.keys.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            shard.ledger.forget(&entry);
            return false;
        }
        let mut changing = self.changing(shard, shard_index(hash));
        changing.counted_keys += 1;
        changing.shard.insert(hash, key.to_owned(), entry, now, |key| self.hash(key));
        true
    }

    /// Makes `key` a new key. It is forgotten, unless it has waiters.
    pub(super) fn reset<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: std::borrow::Borrow<Q>,
    {
        let hash = self.hash(key);
        let (mut shard, now) = (self.lock(shard_index(hash)), self.now());
        let changing = self.changing(&mut shard, shard_index(hash));
        let Shard { table, ledger, .. } = &mut *changing.shard;
        let Ok(mut held) = table.find_entry(hash, |(held, _)| held.borrow() == key) else { return };

        let account = ledger.open(None, now).account;
        let fresh = OpenKey { account, ..ledger.open(Some(&held.get().1), now) };
        ledger.forget(&held.get().1);
        let Some((queue, _)) = fresh.waiting.clone() else { return drop(held.remove()) };
        held.get_mut().1 = ledger.close(fresh, now);
        drop(changing);
        drop(shard);
        queue.wake_first(1);
    }

    /// Has `rewrite` change every entry and the ledger, one shard at a time.
    pub(super) fn rewrite(
        &self,
        mut rewrite: impl FnMut(&mut L, &mut dyn Iterator<Item = &mut L::Entry>, Now),
    ) {
        for index in 0..SHARDS {
            let (mut shard, now) = (self.lock(index), self.now());
            self.changing(&mut shard, index).shard.rearrange(now, |table, ledger| {
                rewrite(ledger, &mut table.iter_mut().map(|(_, entry)| entry), now);
            });
        }
    }

    /// The rows of every key, one shard at a time. `open` gives the key of an entry.
    pub(super) fn usage(
        &self,
        open: impl Fn(&L, &L::Entry, Now) -> OpenKey<L::Clock>,
    ) -> Vec<(K, crate::account::Usage)>
    where
        K: Clone,
    {
        let mut usage = Vec::new();
        for index in 0..SHARDS {
            let (shard, now) = (self.lock(index), self.now());
            for (key, entry) in &shard.table {
                let rows = open(&shard.ledger, entry, now).account.usage(now);
                usage.extend(rows.into_iter().map(|row| (key.clone(), row)));
            }
        }
        usage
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
            earliest_time: &self.earliest_times[index],
        }
    }

    #[inline]
    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, Shard<K, L>> {
        lock(&self.shards[index])
    }
}

impl<K, L: Ledger> Drop for Changing<'_, K, L> {
    fn drop(&mut self) {
        self.earliest_time.store(self.shard.earliest_time.as_nanos(), Relaxed);
        if self.counted_keys > self.shard.table.len() {
            self.keys.fetch_sub((self.counted_keys - self.shard.table.len()) as u64, Relaxed);
        }
    }
}

#[inline]
fn shard_index(hash: u64) -> usize {
    (hash >> SHARD_HASH_SHIFT) as usize % SHARDS
}
