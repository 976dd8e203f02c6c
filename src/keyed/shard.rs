//! Some of the keys, and where among them to look for ones that can be forgotten.

use hashbrown::HashTable;

use super::ledger::{Ledger, NEVER, OpenKey};
use crate::account::Now;
use crate::clock::MAX_STEP_BACK;
use crate::units::Timestamp;

/// A key's *idle time* is the wall time from which it answers as a new key does, and so can be forgotten.
/// The table's slots are grouped in blocks of this many, each with the earliest of its idle times.
/// Finding the one key that can go then takes a look at one block, however large the table.
const BLOCK_SLOTS: usize = 64;
/// The most blocks that one step of a sweep looks through.
const STEP_BLOCKS: usize = 4;
/// A table is rebuilt smaller once it has this many slots for each key.
const SPARSE_SLOTS_PER_KEY: usize = 8;

/// In the order of use, so that a try needs only the cache line that holds the lock.
#[repr(C)]
pub(super) struct Shard<K, L: Ledger> {
    pub(super) sweep_cursor: SweepCursor,
    pub(super) table: HashTable<(K, L::Entry)>,
    pub(super) ledger: L,
    /// No key is idle before this time, or before its block's time. Both may err on the early side.
    pub(super) earliest_time: Timestamp,
    block_times: Box<[Timestamp]>,
    /// The latest steady time at which a forgotten key became idle.
    pub(super) forgotten_at: Timestamp,
    pub(super) flood_watch: FloodWatch,
}

/// What a shard knows of floods.
#[derive(Default)]
pub(super) struct FloodWatch {
    /// The hash of the last key that was suspected of flooding.
    pub(super) suspect_hash: u64,
    pub(super) marks_made: u64,
}

/// When a run of calls next makes a step of sweeping, and where.
pub(super) struct SweepCursor {
    pub(super) calls_until_sweep: u32,
    /// The shard where that step starts to look.
    pub(super) next_shard: u32,
}

impl SweepCursor {
    pub(super) fn new(first_shard: usize) -> Self {
        Self { calls_until_sweep: 0, next_shard: first_shard as u32 }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Swept {
    pub(super) slots: usize,
    pub(super) forgotten: usize,
}

impl<K, L: Ledger> Shard<K, L> {
    pub(super) fn new(ledger: L, index: usize) -> Self {
        Self {
            sweep_cursor: SweepCursor::new(index),
            table: HashTable::new(),
            earliest_time: NEVER,
            block_times: Box::default(),
            forgotten_at: Timestamp::default(),
            ledger,
            flood_watch: FloodWatch::default(),
        }
    }

    /// Starts to fetch the slot where the key with `hash` most likely is. A search of the table learns
    /// the slot only from another fetch. In a table too large for the cache, the two now overlap.
    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        if let Some((_, entry)) =
            self.table.get_bucket(hash as usize & (self.table.num_buckets() - 1))
        {
            std::hint::black_box(L::any_word(entry));
        }
    }

    /// A copy of the key that has `entry`, or of a key that is not held.
    ///
    /// A clock that steps back must not give a forgotten key its burst twice. So a key that is not held is
    /// full only from when the last forgotten key was, unless the clock was plainly wrong then.
    pub(super) fn open(&self, entry: Option<&L::Entry>, now: Now) -> OpenKey<L::Clock> {
        let mut key = self.ledger.open(entry, now);
        if entry.is_none() && now.steady.until(self.forgotten_at) <= MAX_STEP_BACK {
            key.account.rested_at = self.forgotten_at;
        }
        key
    }

    pub(super) fn insert(
        &mut self,
        hash: u64,
        key: K,
        entry: L::Entry,
        now: Now,
        rehash: impl Fn(&K) -> u64,
    ) {
        if self.table.len() == self.table.capacity() {
            self.rearrange(now, |table, _| table.reserve(1, |(key, _)| rehash(key)));
        }
        let slot =
            self.table.insert_unique(hash, (key, entry), |(key, _)| rehash(key)).bucket_index();
        self.record_idle_time(slot, now);
    }

    /// Records the idle time of the key in `slot`, and says whether that time is the shard's earliest.
    pub(super) fn record_idle_time(&mut self, slot: usize, now: Now) -> bool {
        let time =
            self.table.get_bucket(slot).map_or(NEVER, |(_, entry)| self.ledger.idle_at(entry, now));
        let block_time = &mut self.block_times[slot / BLOCK_SLOTS];
        *block_time = time.min(*block_time);
        let is_earliest = time < self.earliest_time;
        self.earliest_time = time.min(self.earliest_time);
        is_earliest
    }

    /// One step of a sweep, which forgets keys that were idle at the wall time `time`.
    pub(super) fn sweep(&mut self, time: Timestamp, now: Now, rehash: impl Fn(&K) -> u64) -> Swept {
        let time = time.min(Timestamp::from_nanos(u64::MAX - 1));
        let (keys, all_slots, mut slots) = (self.table.len(), self.table.num_buckets(), 0);
        for block in 0..self.block_times.len() {
            if self.block_times[block] <= time && slots < STEP_BLOCKS * BLOCK_SLOTS {
                self.block_times[block] = self.sweep_block(block, time, now);
                slots += BLOCK_SLOTS.min(all_slots);
            }
        }
        self.earliest_time = self.block_times.iter().copied().min().unwrap_or(NEVER);
        let swept = Swept { slots, forgotten: keys - self.table.len() };
        let is_sparse = self.table.len() * SPARSE_SLOTS_PER_KEY <= all_slots;
        if self.table.is_empty() || (is_sparse && self.earliest_time > time) {
            self.rearrange(now, |table, _| {
                table.shrink_to(table.len() * 2, |(key, _)| rehash(key))
            });
        }
        swept
    }

    /// Forgets the block's keys that are idle at `time`, and returns the earliest time of the rest.
    fn sweep_block(&mut self, block: usize, time: Timestamp, now: Now) -> Timestamp {
        let mut earliest_time = NEVER;
        for slot in block * BLOCK_SLOTS..(block + 1) * BLOCK_SLOTS {
            let Ok(held) = self.table.get_bucket_entry(slot) else { continue };
            let idle_time = self.ledger.idle_at(&held.get().1, now);
            if idle_time <= time {
                self.ledger.forget(&held.get().1);
                self.forgotten_at = self.forgotten_at.max(now.steady_at(idle_time));
                held.remove();
            } else {
                earliest_time = earliest_time.min(idle_time);
            }
        }
        earliest_time
    }

    /// Runs `change`, which may move keys between slots or rewrite them, and works the times out again.
    pub(super) fn rearrange(
        &mut self,
        now: Now,
        change: impl FnOnce(&mut HashTable<(K, L::Entry)>, &mut L),
    ) {
        // If a key's hash panics half way, every block is left to be swept.
        self.block_times.fill(Timestamp::default());
        change(&mut self.table, &mut self.ledger);

        let slots = if self.table.allocation_size() == 0 { 0 } else { self.table.num_buckets() };
        (self.block_times, self.earliest_time) =
            (vec![NEVER; slots.div_ceil(BLOCK_SLOTS)].into(), NEVER);
        for slot in 0..slots {
            self.record_idle_time(slot, now);
        }
    }
}
