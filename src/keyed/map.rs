//! The shards together: finding a key's word, the cap, and forgetting keys that are full.
//!
//! A key is read, changed and removed only under its shard's lock, so no debit can be lost.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::shard::{Shard, Swept};
use crate::arithmetic::{Reading, Rules, State};
use crate::clock::Clock;
use crate::error::{Denied, Reason};
use crate::sync::lock;

/// Enough that threads seldom meet, and that growing one of them is a short pause.
const SHARDS: usize = 256;
/// Clear of the low bits and the top seven, which the tables use.
const SHARD_HASH_SHIFT: u32 = 40;
const CALLS_BETWEEN_SWEEPS: u32 = 63;
/// How many shards an ordinary call considers for a step of sweeping.
const SHARDS_CONSIDERED: usize = 32;
/// A step that forgets a key for this many slots has paid for itself, and the next call goes on.
const SLOTS_PER_WORTHWHILE_KEY: usize = 16;
/// The most steps of sweeping that a newcomer at the cap makes to find room.
const MAX_STEPS_FOR_A_PLACE: usize = 64;
/// A busy key is full again between its calls. Keeping it this long saves adding it each time.
const GRACE: Duration = Duration::from_secs(1);
const LEAST_RETRY_AT_CAP: Duration = Duration::from_millis(1);

/// The atomics are all Relaxed: they are counts and hints, and the locks order the keys.
pub(super) struct Map<K, C> {
    shards: Box<[CachePadded<Mutex<Shard<K>>>; SHARDS]>,
    /// Each shard's `earliest_tick`, kept apart from the locks because it is seldom written.
    earliest_ticks: Box<[AtomicU64; SHARDS]>,
    keys: CachePadded<AtomicUsize>,
    pub(super) max_keys: usize,
    grace_ticks: u64,
    hasher: RandomState,
    pub(super) clock: C,
}

/// Why a state was not stored.
enum Obstacle {
    OffsetOverflow,
    AtCap,
}

impl<K, C> Map<K, C> {
    pub(super) fn len(&self) -> usize {
        self.keys.load(Relaxed)
    }
}

impl<K: Hash + Eq, C: Clock> Map<K, C> {
    pub(super) fn new(rules: Rules, clock: C, max_keys: usize) -> Self {
        let rules = Arc::new(rules);
        let shard = |index| CachePadded::new(Mutex::new(Shard::new(Arc::clone(&rules), index)));
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            earliest_ticks: Box::new([const { AtomicU64::new(u64::MAX) }; SHARDS]),
            keys: CachePadded::default(),
            max_keys,
            grace_ticks: if C::FOR_TESTS { 0 } else { clock.tick_length().ticks(GRACE) },
            hasher: RandomState::new(),
            clock,
        }
    }

    #[inline]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        self.hasher.hash_one(key)
    }

    /// Takes `permits` if that needs no wait: [`Self::transact`] with its common case cut short.
    #[inline]
    pub(super) fn check<Q>(&self, key: &Q, hash: u64, permits: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut shard = self.lock(shard_index(hash));
        if shard.calls_until_sweep > 0
            && let Some(answer) =
                shard.check(hash, |held| held.borrow() == key, &self.clock, permits)
        {
            shard.calls_until_sweep -= 1;
            return answer;
        }
        drop(shard);
        self.transact(key, hash, |reading| match permits {
            0 => Ok((None, ())),
            _ => Ok((Some(reading.take(permits, Duration::ZERO)?.state), ())),
        })
    }

    /// Runs `decide` on the state of `key`, and stores the state that it returns, if any.
    #[inline(never)]
    pub(super) fn transact<Q, T>(
        &self,
        key: &Q,
        hash: u64,
        mut decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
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
            match self.try_transact(&mut shard, index, (key, hash), tick, &mut decide) {
                Ok(outcome) => {
                    match shard.calls_until_sweep.checked_sub(1) {
                        Some(calls) => shard.calls_until_sweep = calls,
                        None => self.sweep_after_call(shard, index, tick),
                    }
                    return outcome;
                }
                Err(Obstacle::OffsetOverflow) => shard.move_origin(tick),
                Err(Obstacle::AtCap) => {
                    drop(shard);
                    self.free_a_place(index, tick, &mut steps_left)?;
                }
            }
        }
    }

    #[inline]
    fn try_transact<Q, T>(
        &self,
        shard: &mut Shard<K>,
        index: usize,
        (key, hash): (&Q, u64),
        tick: u64,
        decide: &mut impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<Result<T, Denied>, Obstacle>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let origin_units = shard.origin_units();
        let held = shard.table.find_mut(hash, |(held, _)| held.borrow() == key);
        let found_offset = held.as_ref().map_or(shard.absent_offset, |(_, offset)| *offset);
        let reading = shard.rules.read(State::at(origin_units + u128::from(found_offset)), tick);
        let (next, outcome) = match decide(&reading) {
            Ok((Some(next), outcome)) if shard.rules.keeps_count() => (next, outcome),
            other => return Ok(other.map(|(_, outcome)| outcome)),
        };
        let offset = u64::try_from(next.time_units.saturating_sub(origin_units))
            .map_err(|_| Obstacle::OffsetOverflow)?;
        match held {
            Some((_, held_offset)) => {
                *held_offset = offset;
                if offset < found_offset {
                    self.note(shard, index, offset);
                }
            }
            None if next == reading.settled() => {}
            None => self.insert(shard, index, hash, || key.to_owned(), offset)?,
        }
        Ok(Ok(outcome))
    }

    #[inline(never)]
    fn insert(
        &self,
        shard: &mut Shard<K>,
        index: usize,
        hash: u64,
        key: impl FnOnce() -> K,
        offset: u64,
    ) -> Result<(), Obstacle> {
        let one_more = |keys| (keys < self.max_keys).then(|| keys + 1);
        self.keys.fetch_update(Relaxed, Relaxed, one_more).map_err(|_| Obstacle::AtCap)?;
        shard.insert(hash, key(), offset, |key| self.hash(key));
        self.note(shard, index, offset);
        Ok(())
    }

    #[inline(never)]
    fn note(&self, shard: &mut Shard<K>, index: usize, offset: u64) {
        if shard.note(offset) {
            self.earliest_ticks[index].store(shard.earliest_tick(), Relaxed);
        }
    }

    /// Each shard's calls sweep all shards in turn, so that one busy key is enough to clear them.
    #[cold]
    fn sweep_after_call(&self, mut shard: MutexGuard<'_, Shard<K>>, index: usize, tick: u64) {
        let (first, full_tick) = (shard.next_to_sweep, tick.saturating_sub(self.grace_ticks));
        let due = self.first_due(first, SHARDS_CONSIDERED, full_tick);
        shard.next_to_sweep = due.map_or(first + SHARDS_CONSIDERED, |due| due + 1) % SHARDS;
        shard.calls_until_sweep = CALLS_BETWEEN_SWEEPS;
        drop(shard);
        if let Some(Swept { slots, forgotten }) = due.map(|due| self.sweep(due, full_tick))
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
        // Another thread may have made room while this one found nothing to forget.
        if *steps_left > 0 && self.len() < self.max_keys {
            return Ok(());
        }
        let earliest_tick = self.earliest_ticks.iter().map(|tick| tick.load(Relaxed)).min();
        let until_it_fits = earliest_tick.filter(|_| self.max_keys > 0).map(|earliest_tick| {
            let ticks =
                if earliest_tick == u64::MAX { 0 } else { earliest_tick.saturating_sub(tick) };
            self.clock.tick_length().duration(ticks.into()).max(LEAST_RETRY_AT_CAP)
        });
        Err(Denied::new(Reason::TooManyKeys, until_it_fits))
    }

    /// The first of `count` shards from `first` on that may have a key that was full at `tick`.
    fn first_due(&self, first: usize, count: usize, tick: u64) -> Option<usize> {
        (first..first + count)
            .map(|index| index % SHARDS)
            .find(|index| self.earliest_ticks[*index].load(Relaxed) <= tick)
    }

    fn sweep(&self, index: usize, full_tick: u64) -> Swept {
        let mut shard = self.lock(index);
        let swept = shard.sweep(full_tick, |key| self.hash(key));
        self.earliest_ticks[index].store(shard.earliest_tick(), Relaxed);
        self.keys.fetch_sub(swept.forgotten, Relaxed);
        swept
    }

    /// Carries every key over to `rules`, one shard at a time.
    pub(super) fn change_rules(&self, rules: Rules) {
        let rules = Arc::new(rules);
        for index in 0..SHARDS {
            let mut shard = self.lock(index);
            shard.change_rules(&rules, self.clock.ticks());
            self.earliest_ticks[index].store(shard.earliest_tick(), Relaxed);
        }
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard<K>> {
        lock(&self.shards[index])
    }
}

#[inline]
fn shard_index(hash: u64) -> usize {
    (hash >> SHARD_HASH_SHIFT) as usize % SHARDS
}
