//! Some of the keys, and where among them to look for ones that can be forgotten.

use hashbrown::HashTable;

/// The table's slots are grouped in blocks of this many, each with the earliest of its idle times.
/// Finding the one key that can go then takes a look at one block, however large the table.
const BLOCK_SLOTS: usize = 64;
/// The most blocks that one step of a sweep looks through.
const STEP_BLOCKS: usize = 4;
/// A table is rebuilt smaller once it has this many slots for each key.
const SPARSE_SLOTS_PER_KEY: usize = 8;
/// The idle time of a key that must be kept, and of a block with no keys.
pub(super) const NEVER: u64 = u64::MAX;

/// What gives a shard's entries their meaning. Each kind of limiter has its own.
///
/// A key's *idle time* is when it will answer as a new key does, and so can be forgotten. Each ledger
/// measures such times in its own way: one in a quota's units, and one in nanoseconds.
pub(super) trait Ledger {
    /// A key's state as the table holds it.
    type Entry;
    /// A key's state as it is worked on.
    type Open;
    /// What a try needs of the ledger, beside the key's entry.
    type View: Clone;

    fn view(&self) -> &Self::View;
    /// Reads anything of `entry`, so that the CPU fetches the entry from memory.
    fn any_word(entry: &Self::Entry) -> u64;
    /// A copy of an entry that has just refused a try, which will answer tries as the entry does.
    fn copy(entry: &Self::Entry) -> Self::Entry;

    /// Takes the state out of `entry`, or makes that of a key which is not held.
    fn open(&mut self, entry: Option<&mut Self::Entry>, tick: u64) -> Self::Open;
    fn close(&mut self, open: Self::Open) -> Self::Entry;
    /// Whether a key that was not held still answers as a new key does, and so needs no place.
    fn is_blank(&self, open: &Self::Open) -> bool;

    fn idle_time(&self, entry: &Self::Entry) -> u64;
    /// `None` if `tick` is before any time that can be measured.
    fn time_at(&self, tick: u64) -> Option<u64>;
    fn first_tick_at(&self, time: u64) -> u64;
    /// Notes that a key is forgotten. A clock that steps back must not find the key full before `idle_time`.
    fn forget(&mut self, entry: &Self::Entry, idle_time: u64);

    /// Rewrites the entries if they could not hold a time near `tick`, and says whether it did.
    fn make_current<'a>(
        &mut self,
        _entries: impl Iterator<Item = &'a mut Self::Entry>,
        _tick: u64,
    ) -> bool
    where
        Self::Entry: 'a,
    {
        false
    }
}

/// In the order of use, so that a try needs only the cache line that holds the lock.
#[repr(C)]
pub(super) struct Shard<K, L: Ledger> {
    pub(super) sweep_cursor: SweepCursor,
    pub(super) table: HashTable<(K, L::Entry)>,
    pub(super) ledger: L,
    /// No key is idle before this time, or before its block's time. Both may err on the early side.
    earliest_time: u64,
    block_times: Box<[u64]>,
    pub(super) flood_watch: FloodWatch,
}

/// What a shard knows of floods.
#[derive(Default)]
pub(super) struct FloodWatch {
    /// The hash of the last key that was refused after a wait for the lock.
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

    pub(super) fn insert(&mut self, hash: u64, key: K, open: L::Open, rehash: impl Fn(&K) -> u64) {
        if self.table.len() == self.table.capacity() {
            self.rearrange(|table, _| table.reserve(1, |(key, _)| rehash(key)));
        }
        let entry = self.ledger.close(open);
        let slot =
            self.table.insert_unique(hash, (key, entry), |(key, _)| rehash(key)).bucket_index();
        self.record_idle_time(slot);
    }

    /// Records the idle time of the key in `slot`, and says whether that time is the shard's earliest.
    pub(super) fn record_idle_time(&mut self, slot: usize) -> bool {
        let time =
            self.table.get_bucket(slot).map_or(NEVER, |(_, entry)| self.ledger.idle_time(entry));
        let block_time = &mut self.block_times[slot / BLOCK_SLOTS];
        *block_time = time.min(*block_time);
        let is_earliest = time < self.earliest_time;
        self.earliest_time = time.min(self.earliest_time);
        is_earliest
    }

    /// No key can be forgotten before this tick; `u64::MAX` if none can.
    pub(super) fn earliest_tick(&self) -> u64 {
        if self.earliest_time == NEVER {
            u64::MAX
        } else {
            self.ledger.first_tick_at(self.earliest_time)
        }
    }

    /// One step of a sweep, which forgets keys that were idle at `tick`.
    pub(super) fn sweep(&mut self, tick: u64, rehash: impl Fn(&K) -> u64) -> Swept {
        let Some(time) = self.ledger.time_at(tick).map(|time| time.min(NEVER - 1)) else {
            return Swept::default();
        };
        let (keys, all_slots, mut slots) = (self.table.len(), self.table.num_buckets(), 0);
        for block in 0..self.block_times.len() {
            if self.block_times[block] <= time && slots < STEP_BLOCKS * BLOCK_SLOTS {
                self.block_times[block] = self.sweep_block(block, time);
                slots += BLOCK_SLOTS.min(all_slots);
            }
        }
        self.earliest_time = self.block_times.iter().copied().min().unwrap_or(NEVER);
        let swept = Swept { slots, forgotten: keys - self.table.len() };
        let is_sparse = self.table.len() * SPARSE_SLOTS_PER_KEY <= all_slots;
        if self.table.is_empty() || (is_sparse && self.earliest_time > time) {
            self.rearrange(|table, _| table.shrink_to(table.len() * 2, |(key, _)| rehash(key)));
        }
        swept
    }

    /// Forgets the block's keys that are idle at `time`, and returns the earliest time of the rest.
    fn sweep_block(&mut self, block: usize, time: u64) -> u64 {
        let mut earliest_time = NEVER;
        for slot in block * BLOCK_SLOTS..(block + 1) * BLOCK_SLOTS {
            let Ok(held) = self.table.get_bucket_entry(slot) else { continue };
            let idle_time = self.ledger.idle_time(&held.get().1);
            if idle_time <= time {
                self.ledger.forget(&held.get().1, idle_time);
                held.remove();
            } else {
                earliest_time = earliest_time.min(idle_time);
            }
        }
        earliest_time
    }

    /// Runs `change`, which may move keys between slots or rewrite them, and works the times out again.
    pub(super) fn rearrange(&mut self, change: impl FnOnce(&mut HashTable<(K, L::Entry)>, &mut L)) {
        // If a key's hash panics half way, every block is left to be swept.
        self.block_times.fill(0);
        change(&mut self.table, &mut self.ledger);
        self.index_idle_times();
    }

    pub(super) fn index_idle_times(&mut self) {
        let slots = if self.table.allocation_size() == 0 { 0 } else { self.table.num_buckets() };
        (self.block_times, self.earliest_time) =
            (vec![NEVER; slots.div_ceil(BLOCK_SLOTS)].into(), NEVER);
        for slot in 0..slots {
            self.record_idle_time(slot);
        }
    }
}
