//! Some of the keys, each with one word: the time at which its bucket is full again.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashTable;

use crate::arithmetic::{Algorithm, Decision, Rules, State, Wait};
use crate::clock::Clock;
use crate::error::Denied;

/// The most slots that one step of a sweep looks at.
const STEP_SLOTS: usize = 256;
/// A table is rebuilt smaller once it has this many slots for each key.
const SPARSE_SLOTS_PER_KEY: usize = 8;

/// Times here are *offsets*: units since `origin_units`, which moves up before they can overflow.
///
/// In the order of use, so that a check writes only the cache line that holds the lock.
#[repr(C)]
pub(super) struct Shard<K> {
    /// Calls on this shard until one of them sweeps.
    pub(super) calls_until_sweep: u32,
    pub(super) table: HashTable<(K, u64)>,
    pub(super) rules: Arc<Rules>,
    origin_units: u128,
    /// The time of every key that is not held. It is no earlier than that of any key forgotten, so
    /// a clock that steps back cannot give such a key its burst twice.
    pub(super) absent_offset: u64,
    /// The shard where this one's next sweep starts to look.
    pub(super) next_to_sweep: usize,
    /// No key is full before this.
    earliest_offset: u64,
    /// Where the current sweep has got to, and what `earliest_offset` will be when it ends.
    sweep_slot: usize,
    sweep_earliest_offset: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Swept {
    pub(super) slots: usize,
    pub(super) forgotten: usize,
}

impl<K> Shard<K> {
    pub(super) fn new(rules: Arc<Rules>, index: usize) -> Self {
        Self {
            table: HashTable::new(),
            rules,
            origin_units: 0,
            absent_offset: 0,
            calls_until_sweep: 0,
            next_to_sweep: index,
            earliest_offset: u64::MAX,
            sweep_slot: 0,
            sweep_earliest_offset: u64::MAX,
        }
    }

    #[inline]
    pub(super) fn origin_units(&self) -> u128 {
        self.origin_units
    }

    /// Answers a request for a key that is held, in 64 bits. `None` leaves it to the full path.
    #[inline]
    pub(super) fn check(
        &mut self,
        hash: u64,
        is_key: impl Fn(&K) -> bool,
        clock: &impl Clock,
        permits: u64,
    ) -> Option<Result<(), Denied>> {
        let Rules { algorithm: Algorithm::Bucket(rule), scale, tick_length, .. } = &*self.rules
        else {
            return None;
        };
        if self.rules.window.is_some() || permits.wrapping_sub(1) >= rule.max_request {
            return None;
        }
        // The clock first: the CPU can then go on past a miss in the table.
        let now = scale.at(clock.ticks());
        let now_offset = i64::try_from(now.units.wrapping_sub(self.origin_units)).ok()?;
        let (_, offset) = self.table.find_mut(hash, |(key, _)| is_key(key))?;
        let deficit_units = rule.bucket.settle(i64::try_from(*offset).ok()? - now_offset, None);
        let Decision { wait_units, deficit_units } = rule.bucket.decide(deficit_units, permits);
        if wait_units > 0 {
            let wait = Wait {
                units: wait_units,
                passed: now.fraction,
                scale: *scale,
                tick_length: *tick_length,
            };
            return Some(Err(Denied::not_yet(wait)));
        }
        *offset = now_offset as u64 + deficit_units;
        Some(Ok(()))
    }

    /// Adds a key. Follow it with [`Self::note`].
    pub(super) fn insert(&mut self, hash: u64, key: K, offset: u64, rehash: impl Fn(&K) -> u64) {
        // The keys are about to move, and a sweep that went on would miss some.
        if self.table.len() == self.table.capacity() {
            self.sweep_slot = 0;
        }
        self.table.insert_unique(hash, (key, offset), |(key, _)| rehash(key));
    }

    /// Records that a key is full at `offset`, and says whether that is the earliest.
    pub(super) fn note(&mut self, offset: u64) -> bool {
        self.sweep_earliest_offset = self.sweep_earliest_offset.min(offset);
        let is_earliest = offset < self.earliest_offset;
        self.earliest_offset = self.earliest_offset.min(offset);
        is_earliest
    }

    /// No key can be forgotten before this tick; `u64::MAX` if there is none.
    pub(super) fn earliest_tick(&self) -> u64 {
        if self.table.is_empty() {
            return u64::MAX;
        }
        let offset = self.earliest_offset.max(self.absent_offset);
        self.rules.first_tick_at(self.origin_units + u128::from(offset))
    }

    /// One step of a sweep, which forgets the keys that were full at `tick`.
    pub(super) fn sweep(&mut self, tick: u64, rehash: impl Fn(&K) -> u64) -> Swept {
        let full_units = self.rules.moment(tick).units;
        let (keys, all_slots) = (self.table.len(), self.table.num_buckets());
        let slots = self.sweep_slot..all_slots.min(self.sweep_slot + STEP_SLOTS);
        for slot in slots.clone() {
            let Ok(entry) = self.table.get_bucket_entry(slot) else { continue };
            let offset = entry.get().1;
            if self.origin_units + u128::from(offset.max(self.absent_offset)) <= full_units {
                self.absent_offset = self.absent_offset.max(offset);
                entry.remove();
            } else {
                self.sweep_earliest_offset = self.sweep_earliest_offset.min(offset);
            }
        }
        self.sweep_slot = slots.end;
        if slots.end == all_slots || self.table.is_empty() {
            self.earliest_offset = std::mem::replace(&mut self.sweep_earliest_offset, u64::MAX);
            self.sweep_slot = 0;
            if self.table.is_empty() {
                (self.table, self.earliest_offset) = (HashTable::new(), u64::MAX);
            } else if self.table.len() * SPARSE_SLOTS_PER_KEY <= all_slots {
                self.table.shrink_to(self.table.len() * 2, |(key, _)| rehash(key));
            }
        }
        Swept { slots: slots.len(), forgotten: keys - self.table.len() }
    }

    /// Counts offsets from `tick`, so that any time within the horizon has one.
    pub(super) fn move_origin(&mut self, tick: u64) {
        self.convert(Arc::clone(&self.rules), tick, |state| state);
    }

    /// Carries every key over to `rules` at `tick`.
    pub(super) fn change_rules(&mut self, rules: &Arc<Rules>, tick: u64) {
        let old = Arc::clone(&self.rules);
        self.convert(Arc::clone(rules), tick, |state| {
            // Under a rate of zero, a unit is a nanosecond and the time is the end of the debt.
            let nanos = u64::try_from(state.time_units).unwrap_or(u64::MAX);
            let free_tick = old.tick_length.ticks(Duration::from_nanos(nanos));
            old.read(state, tick).portable(free_tick).state(rules)
        });
    }

    fn convert(&mut self, rules: Arc<Rules>, tick: u64, convert: impl Fn(State) -> State) {
        let (old_origin_units, origin_units) = (self.origin_units, rules.moment(tick).units);
        let moved = |offset: u64| {
            let state = convert(State::at(old_origin_units + u128::from(offset)));
            u64::try_from(state.time_units.saturating_sub(origin_units)).unwrap_or(u64::MAX)
        };
        self.absent_offset = moved(self.absent_offset);
        for (_, offset) in &mut self.table {
            *offset = moved(*offset);
        }
        (self.rules, self.origin_units) = (rules, origin_units);
        (self.earliest_offset, self.sweep_slot, self.sweep_earliest_offset) = (0, 0, u64::MAX);
    }
}
