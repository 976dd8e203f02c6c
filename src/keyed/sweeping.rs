//! Forgetting keys that are full again: a step at a time in ordinary calls, for a place at the cap,
//! or all at once.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ledger::{Ledger, NEVER};
use super::map::Map;
use super::shard::{Shard, SweepCursor, Swept};
use crate::clock::Clock;
use crate::error::{Denied, Reason};
use crate::sync::{MutexGuard, SHARDS};
use crate::units::Timestamp;

const CALLS_BETWEEN_SWEEPS: u32 = 63;
/// How many shards an ordinary call considers for a step of sweeping.
const SHARDS_CONSIDERED: usize = SHARDS.div_ceil(8);
/// A step that forgets more than one key in this many slots was worth its time, so the next call makes
/// another step at once.
const SLOTS_PER_WORTHWHILE_KEY: usize = 16;
const LEAST_RETRY_AT_CAP: Duration = Duration::from_millis(1);

impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher> Map<K, L, S> {
    /// Ends a call on a shard, with a step of sweeping if it is that call's turn.
    #[inline(always)]
    pub(super) fn count_call(&self, mut shard: MutexGuard<'_, Shard<K, L>>, index: usize) {
        if let Some(due) = self.next_to_sweep(&mut shard.sweep_cursor) {
            drop(shard);
            if self.sweep_in_passing(due) {
                self.lock(index).sweep_cursor.calls_until_sweep = 0;
            }
        }
    }

    /// Counts a call, and names a shard if the call is to sweep it. Each cursor goes round all the
    /// shards, so one busy key is enough to clear them.
    #[inline]
    pub(super) fn next_to_sweep(&self, cursor: &mut SweepCursor) -> Option<usize> {
        let Some(calls) = cursor.calls_until_sweep.checked_sub(1) else {
            return self.move_cursor(cursor);
        };
        cursor.calls_until_sweep = calls;
        None
    }

    #[cold]
    fn move_cursor(&self, cursor: &mut SweepCursor) -> Option<usize> {
        let first = cursor.next_shard as usize;
        let due = self.shards_due(first, SHARDS_CONSIDERED, self.time_before_grace()).next();
        cursor.next_shard = (due.map_or(first + SHARDS_CONSIDERED, |due| due + 1) % SHARDS) as u32;
        cursor.calls_until_sweep = CALLS_BETWEEN_SWEEPS;
        due
    }

    /// Makes a step that spares the keys that have been full for less than the clock's `KEY_GRACE`, and says
    /// whether the next call should make another.
    #[cold]
    pub(super) fn sweep_in_passing(&self, index: usize) -> bool {
        let Swept { slots, forgotten } = self.sweep_step(index, self.time_before_grace());
        forgotten * SLOTS_PER_WORTHWHILE_KEY > slots
    }

    /// Forgets every key that is full now, and says how many that was.
    pub(super) fn sweep(&self) -> usize {
        self.floods.drop_copies();
        self.sweep_steps(0, self.now().wall).sum()
    }

    /// Sweeps until a key has gone, or refuses.
    ///
    /// A step may find only keys that have been used since their idle times were noted. The step then notes
    /// their new times. So there is at most one fruitless step for each earlier call that used a key.
    #[cold]
    pub(super) fn free_a_place(&self, first: usize) -> Result<(), Denied> {
        let now = self.now();
        // Another thread may have freed a place while this one found nothing to forget.
        if self.sweep_steps(first, now.wall).any(|forgotten| forgotten > 0)
            || self.len() < self.max_keys
        {
            return Ok(());
        }
        // Relaxed: a hint.
        let earliest_nanos = self.earliest_times.iter().map(|nanos| nanos.load(Relaxed)).min();
        let until_a_place = earliest_nanos.filter(|_| self.max_keys > 0).map(|nanos| {
            let earliest = Some(Timestamp::from_nanos(nanos)).filter(|time| *time < NEVER);
            now.until_wall(earliest.unwrap_or_default()).max(LEAST_RETRY_AT_CAP)
        });
        Err(Denied::new(Reason::TooManyKeys, until_a_place))
    }

    /// Each step of a whole sweep with no grace, as the number of keys that it forgets.
    fn sweep_steps(&self, first: usize, time: Timestamp) -> impl Iterator<Item = usize> {
        self.shards_due(first, SHARDS, time).flat_map(move |index| {
            let steps = std::iter::repeat_with(move || self.sweep_step(index, time));
            steps.take_while(|swept| swept.slots > 0).map(|swept| swept.forgotten)
        })
    }

    /// Of the `count` shards from `first` on, those that may have a key that was idle at `time`.
    fn shards_due(
        &self,
        first: usize,
        count: usize,
        time: Timestamp,
    ) -> impl Iterator<Item = usize> {
        // Relaxed: a hint, which the shard's lock then checks.
        (first..first + count)
            .map(|index| index % SHARDS)
            .filter(move |index| self.earliest_times[*index].load(Relaxed) <= time.as_nanos())
    }

    fn sweep_step(&self, index: usize, time: Timestamp) -> Swept {
        self.changing(&mut self.lock(index), index)
            .shard
            .sweep(time, self.now(), |key| self.hash(key))
    }

    fn time_before_grace(&self) -> Timestamp {
        let grace_nanos = Timestamp::from(L::Clock::KEY_GRACE).as_nanos();
        Timestamp::from_nanos(self.now().wall.as_nanos().saturating_sub(grace_nanos))
    }
}
