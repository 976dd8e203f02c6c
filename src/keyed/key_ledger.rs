//! A keyed limiter's entries: one word for each key.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::shard::{Ledger, NEVER};
use crate::arithmetic::{Quote, Reading, Rules, State};
use crate::error::Denied;
use crate::waiting::{BucketClaim, Gains, Queue, SharedBucket, Wakers};

/// An entry below this is an *offset*: when the key's bucket is full, in units since the timeline's
/// origin. An entry from here up names one of the ledger's large keys.
const FIRST_LARGE: u64 = 1 << 63;
/// The origin moves up before now is this far past it. That leaves room for any debt in an offset.
const MAX_NOW_OFFSET: u64 = FIRST_LARGE / 2;

/// What turns an offset into a bucket. The shards share one, until a shard has to move its origin.
pub(super) struct Timeline {
    rules: Rules,
    origin_units: u128,
    sleep_moves_time: bool,
}

/// In the order of use, so that a try finds the timeline in the cache line of its shard's lock.
#[repr(C)]
pub(super) struct KeyLedger {
    timeline: Arc<Timeline>,
    /// The time of every key that is not held. It is no earlier than the time of any forgotten key, so
    /// a clock that steps back cannot give such a key its burst twice.
    absent_offset: u64,
    large_keys: Option<Box<LargeKeys>>,
}

/// The few keys that one word cannot hold: those that are paused, have waiters or owe for centuries.
#[derive(Default)]
struct LargeKeys(BTreeMap<u64, OpenKey>);

pub(crate) struct OpenKey {
    pub(super) bucket: LockedBucket,
    pub(super) queue: Queue<BucketClaim>,
}

/// A key's bucket, at the tick at which its shard was locked.
pub(crate) struct LockedBucket {
    /// The limiter's rules, with this key's own pause.
    rules: Rules,
    state: Cell<State>,
    tick: u64,
    pub(super) gains: Gains,
}

impl Timeline {
    pub(super) fn new(rules: Rules, sleep_moves_time: bool) -> Arc<Self> {
        Arc::new(Self { rules, origin_units: 0, sleep_moves_time })
    }

    /// This timeline if it can hold times near `tick`, or else one that counts from `tick`.
    fn reaching(self: &Arc<Self>, tick: u64) -> Arc<Self> {
        let now_units = self.rules.moment(tick).units;
        match now_units.saturating_sub(self.origin_units) < MAX_NOW_OFFSET.into() {
            true => Arc::clone(self),
            false => Arc::new(Self { origin_units: now_units, ..**self }),
        }
    }

    /// Answers a try in 64 bits. `None` leaves the try to the full path.
    #[inline(always)]
    pub(super) fn check(
        &self,
        offset: &mut u64,
        permits: u64,
        tick: u64,
    ) -> Option<Result<(), Denied>> {
        let rules = &self.rules;
        let costs = rules.bucket_for(permits)?;
        let now_offset = rules.moment(tick).units.wrapping_sub(self.origin_units);
        if now_offset >= MAX_NOW_OFFSET.into() || *offset >= FIRST_LARGE {
            return None;
        }
        let Quote { wait_units, deficit_units } =
            costs.decide(costs.settle(*offset as i64 - now_offset as i64, None), permits);
        if wait_units > 0 {
            return Some(Err(Denied::not_yet(rules.wait(tick, wait_units))));
        }
        *offset = now_offset as u64 + deficit_units;
        Some(Ok(()))
    }

    #[inline]
    pub(super) fn read(&self, offset: u64, tick: u64) -> Reading<'_> {
        self.rules.read(State::at(self.origin_units + u128::from(offset)), tick)
    }
}

impl KeyLedger {
    pub(super) fn new(timeline: Arc<Timeline>) -> Self {
        Self { timeline, absent_offset: 0, large_keys: None }
    }

    /// The key's bucket, with any pause of its own read as a debt, and the ticks left of that pause.
    pub(super) fn read(&self, entry: u64, tick: u64) -> (Reading<'_>, u64) {
        match self.large_key(entry) {
            Some(OpenKey { bucket, .. }) => (
                self.timeline.rules.read(bucket.state.get(), tick),
                bucket.rules.resume_tick.saturating_sub(tick),
            ),
            None => (self.timeline.read(entry, tick), 0),
        }
    }

    /// Carries every key over to the rules of `timeline` at `tick`, and has its waiters follow.
    pub(super) fn change_rules<'a>(
        &mut self,
        timeline: &Arc<Timeline>,
        entries: impl Iterator<Item = &'a mut u64>,
        tick: u64,
        wakers: &mut Wakers,
    ) {
        self.rewrite(timeline.reaching(tick), entries, tick, |key| {
            key.queue.before_change(&key.bucket);
            key.bucket.change_rules(&timeline.rules);
            key.queue.follow(&key.bucket);
            wakers.add(key.queue.take_wakers());
        });
    }

    /// Moves every key to `timeline`.
    fn rewrite<'a>(
        &mut self,
        timeline: Arc<Timeline>,
        entries: impl Iterator<Item = &'a mut u64>,
        tick: u64,
        mut convert: impl FnMut(&mut OpenKey),
    ) {
        let mut old = std::mem::replace(self, Self::new(timeline));
        let mut converted = |entry: Option<&mut u64>| {
            let mut key = old.open(entry, tick);
            convert(&mut key);
            key
        };
        self.absent_offset =
            self.offset_of(converted(None).bucket.state.get().time_units).min(FIRST_LARGE - 1);
        for entry in entries {
            *entry = self.close(converted(Some(entry)));
        }
    }

    fn large_key(&self, entry: u64) -> Option<&OpenKey> {
        self.large_keys.as_ref()?.0.get(&entry)
    }

    fn take_large_key(&mut self, entry: u64) -> Option<OpenKey> {
        let key = self.large_keys.as_mut()?.0.remove(&entry);
        self.large_keys.take_if(|keys| keys.0.is_empty());
        key
    }

    fn state_at(&self, offset: u64) -> State {
        State::at(self.timeline.origin_units + u128::from(offset))
    }

    fn offset_of(&self, time_units: u128) -> u64 {
        time_units.saturating_sub(self.timeline.origin_units).min(u128::from(NEVER - 1)) as u64
    }
}

impl Ledger for KeyLedger {
    type Entry = u64;
    type Open = OpenKey;
    type View = Arc<Timeline>;

    #[inline]
    fn view(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    #[inline]
    fn any_word(offset: &u64) -> u64 {
        *offset
    }

    fn copy(offset: &u64) -> u64 {
        *offset
    }

    fn open(&mut self, entry: Option<&mut u64>, tick: u64) -> OpenKey {
        let entry =
            entry.map_or(self.absent_offset, |entry| std::mem::replace(entry, self.absent_offset));
        if entry >= FIRST_LARGE
            && let Some(mut key) = self.take_large_key(entry)
        {
            key.bucket.tick = tick;
            return key;
        }
        let Timeline { rules, sleep_moves_time, .. } = *self.timeline;
        OpenKey {
            bucket: LockedBucket {
                rules,
                state: Cell::new(self.state_at(entry)),
                tick,
                gains: Gains::default(),
            },
            queue: Queue::new(rules.tick_length, sleep_moves_time),
        }
    }

    fn close(&mut self, key: OpenKey) -> u64 {
        let offset = self.offset_of(key.bucket.state.get().time_units);
        if offset < FIRST_LARGE && key.is_small() {
            return offset;
        }
        let keys = &mut self.large_keys.get_or_insert_default().0;
        let entry = keys.last_key_value().map_or(FIRST_LARGE, |(last, _)| last + 1);
        keys.insert(entry, key);
        entry
    }

    fn is_blank(&self, key: &OpenKey) -> bool {
        let (state, absent) = (key.bucket.state.get(), self.state_at(self.absent_offset));
        key.is_small()
            && (state == absent
                || state == key.bucket.rules.read(absent, key.bucket.tick).settled())
    }

    fn idle_time(&self, entry: &u64) -> u64 {
        let offset = match self.large_key(*entry) {
            None => *entry,
            Some(key) if !key.queue.is_unused() => NEVER,
            Some(OpenKey { bucket, .. }) => {
                let resumed_units = bucket.rules.moment(bucket.rules.resume_tick).units + 1;
                self.offset_of(bucket.state.get().time_units.max(resumed_units))
            }
        };
        offset.max(self.absent_offset)
    }

    fn time_at(&self, tick: u64) -> Option<u64> {
        let now_units = self.timeline.rules.moment(tick).units;
        (now_units >= self.timeline.origin_units).then(|| self.offset_of(now_units))
    }

    fn first_tick_at(&self, offset: u64) -> u64 {
        self.timeline.rules.first_tick_at(self.state_at(offset).time_units)
    }

    fn forget(&mut self, entry: &u64, idle_offset: u64) {
        self.take_large_key(*entry);
        self.absent_offset = self.absent_offset.max(idle_offset).min(FIRST_LARGE - 1);
    }

    fn make_current<'a>(&mut self, entries: impl Iterator<Item = &'a mut u64>, tick: u64) -> bool {
        let is_far = self.time_at(tick).is_some_and(|now_offset| now_offset >= MAX_NOW_OFFSET);
        if is_far {
            self.rewrite(self.timeline.reaching(tick), entries, tick, |_| ());
        }
        is_far
    }
}

impl OpenKey {
    pub(super) fn pause(&mut self, pause_ticks: u64) {
        self.queue.before_restart(&self.bucket);
        let (rules, state) =
            self.bucket.read().paused_until(self.bucket.tick.saturating_add(pause_ticks));
        self.bucket.set_state(state);
        self.bucket.rules = rules;
        self.queue.follow(&self.bucket);
    }

    /// Fills the bucket and ends any pause.
    pub(super) fn reset(&mut self) {
        self.queue.before_reset(&self.bucket);
        self.bucket.rules.resume_tick = 0;
        self.bucket.state.set(State::at(self.bucket.rules.moment(self.bucket.tick).units));
        self.queue.follow(&self.bucket);
    }

    /// Whether the bucket's time is all that has to be kept of this key.
    fn is_small(&self) -> bool {
        self.queue.is_unused() && self.bucket.rules.resume_tick <= self.bucket.tick
    }
}

impl LockedBucket {
    fn read(&self) -> Reading<'_> {
        self.rules.read(self.state.get(), self.tick)
    }

    /// Under a rate of zero the state's time is the end of an earlier debt, in nanoseconds, and is kept.
    fn set_state(&self, state: State) {
        if self.rules.keeps_count() {
            self.state.set(state);
        }
    }

    fn change_rules(&mut self, rules: &Rules) {
        let free_nanos = u64::try_from(self.state.get().time_units).unwrap_or(u64::MAX);
        let free_tick = self.rules.tick_length.ticks(Duration::from_nanos(free_nanos));
        self.state.set(self.read().portable(free_tick).state(rules));
        self.rules = Rules { resume_tick: self.rules.resume_tick, ..*rules };
    }
}

impl AsRef<Gains> for LockedBucket {
    fn as_ref(&self) -> &Gains {
        &self.gains
    }
}

impl SharedBucket for LockedBucket {
    fn transact<T>(
        &self,
        mut decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied> {
        let (next, outcome) = decide(&self.read())?;
        next.inspect(|next| self.set_state(*next));
        Ok(outcome)
    }
}
