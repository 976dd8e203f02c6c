//! A keyed limiter's entries: one word for each key.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ledger::{Ledger, OpenKey, TryTime, out_of_line};
use crate::account::{Account, Count, Now, Tally};
use crate::arithmetic::{BucketCosts, Quote, Rules, State};
use crate::demand::MAX_DATING;
use crate::error::Denied;
use crate::plan::{Balance, Plan, Receipt};
use crate::units::{Moment, Timestamp, WaitInUnits};

/// An entry below this is an *offset*: when the key's bucket is full, in units since the timeline's
/// origin. An entry from here up names one of the ledger's large keys.
const FIRST_LARGE: u64 = 1 << 63;
/// The origin moves up before now is this far past it. That leaves room for any debt in an offset.
const MAX_NOW_OFFSET: u64 = FIRST_LARGE / 2;

/// What turns an offset into a count. The shards share one, until a shard has to move its origin.
#[derive(Clone)]
pub(crate) struct Timeline {
    /// The rules of `plan`, copied so that a try follows no pointer.
    rules: Rules,
    costs: BucketCosts,
    max_steady_request: u64,
    origin_units: u128,
    pub(super) plan: Plan,
    /// The quota that the counts are under. It is `plan`, unless that is `unlimited` or has a rate of zero.
    pub(super) counted: Plan,
}

/// In the order of use, so that a try finds the timeline in the cache line of its shard's lock.
#[repr(C)]
pub(crate) struct KeyLedger<C> {
    timeline: Arc<Timeline>,
    /// The offset of every key that is not held. It is 0, except while all keys refill after a rate of zero.
    absent_offset: u64,
    /// The few keys that one word cannot hold, such as those that are paused or have waiters.
    #[expect(clippy::box_collection, reason = "it keeps a shard within one padded line")]
    large_keys: Box<BTreeMap<u64, OpenKey<C>>>,
}

impl Timeline {
    /// The timeline of `plan`, which follows the quota that `counted` so far.
    pub(super) fn new(plan: Plan, counted: Option<&Plan>, now: Now) -> Arc<Self> {
        let rules = plan.first_term().1.rules;
        let counted = counted.filter(|_| !rules.keeps_count()).unwrap_or(&plan).clone();
        let costs = rules.bucket_for(1).copied().unwrap_or_default();
        let max_steady_request = rules.max_steady_request();
        let mut timeline =
            Self { rules, costs, max_steady_request, origin_units: 0, plan, counted };
        timeline.origin_units = timeline.next_origin(now).unwrap_or(0);
        Arc::new(timeline)
    }

    /// A later origin, if `now` is too far past this one.
    fn next_origin(&self, now: Now) -> Option<u128> {
        let rules = self.counted_rules();
        let time = if rules.window.is_some() { now.wall } else { now.steady };
        let now_units = rules.moment(time.as_nanos()).units;
        let is_far = now_units.saturating_sub(self.origin_units) >= MAX_NOW_OFFSET.into();
        is_far.then(|| now_units - u128::from(MAX_NOW_OFFSET / 2))
    }

    fn counted_rules(&self) -> &Rules {
        &self.counted.first_term().1.rules
    }

    /// The key with this offset. A steady count is dated `at`, which must not be after a later payment.
    fn account(&self, offset: u64, at: Timestamp, now: Now) -> Account {
        let (id, quota) = self.counted.first_term();
        let at = if quota.rules.window.is_some() { now.wall } else { at };
        let full_units = self.origin_units + u128::from(offset);
        let amount = full_units.saturating_sub(quota.rules.moment(at.as_nanos()).units);
        let tally = quota
            .rules
            .window
            .map_or(Tally { at, amount: 0 }, |window| Tally::empty_window(&window, at));
        let tally = Tally { amount: amount.try_into().unwrap_or(u64::MAX), ..tally };
        let count = || Count { id, quota: Arc::clone(quota), tally, fraction: 0, serial: 0 };
        let counts = (amount > 0 && quota.rules.keeps_count()).then(count).into_iter().collect();
        Account { counts, ..Account::default() }
    }

    /// The inverse of [`Self::account`], if one word can hold the counts.
    fn offset(&self, account: &Account) -> Option<u64> {
        let (id, quota) = self.counted.first_term();
        let count = match &account.counts[..] {
            [] => return Some(0),
            [count]
                if count.id == id && count.fraction == 0 && count.quota.quota == quota.quota =>
            {
                count
            }
            _ => return None,
        };
        // A window's tally has its end, which is in the next window.
        let at = count.tally.at.as_nanos().saturating_sub(id.is_window.into());
        let full_units = quota.rules.moment(at).units + u128::from(count.tally.amount);
        full_units
            .saturating_sub(self.origin_units)
            .try_into()
            .ok()
            .filter(|offset| *offset < FIRST_LARGE)
    }

    /// Answers a try for at least one permit, in 64 bits.
    #[inline(always)]
    fn check(
        &self,
        offset: &mut u64,
        permits: u64,
        time: TryTime<'_>,
    ) -> Option<Result<(), Denied>> {
        if permits > self.max_steady_request {
            return out_of_line(move || self.check_other(offset, permits, time));
        }
        let Rules { scale, tick_length, .. } = self.rules;
        let Moment { units, fraction: passed } = scale.at(time.now.as_nanos());
        let taken = self.take(offset, permits, units)?;
        Some(
            taken.map_err(|units| {
                Denied::not_yet(WaitInUnits { units, passed, scale, tick_length })
            }),
        )
    }

    /// A try under a fixed window, or one whose answer needs no count.
    #[inline]
    fn check_other(
        &self,
        offset: &mut u64,
        permits: u64,
        time: TryTime<'_>,
    ) -> Option<Result<(), Denied>> {
        if self.rules.bucket_for(permits).is_none() {
            return (*offset < FIRST_LARGE).then(|| self.rules.admit(permits));
        }
        let nanos = time.wall.quick(time.now)?.as_nanos();
        let taken = self.take(offset, permits, self.rules.moment(nanos).units)?;
        Some(taken.map_err(|units| Denied::not_yet(self.rules.wait(nanos, units))))
    }

    /// Takes `permits`, or gives the units that they would have to wait.
    #[inline(always)]
    fn take(&self, offset: &mut u64, permits: u64, now_units: u128) -> Option<Result<(), u64>> {
        let now_offset = now_units.wrapping_sub(self.origin_units);
        if now_offset >= MAX_NOW_OFFSET.into() || *offset >= FIRST_LARGE {
            return None;
        }
        let Quote { wait_units, deficit_units } =
            self.costs.decide(offset.saturating_sub(now_offset as u64), permits);
        if wait_units > 0 {
            return Some(Err(wait_units));
        }
        *offset = now_offset as u64 + deficit_units;
        Some(Ok(()))
    }
}

impl<C> KeyLedger<C> {
    pub(super) fn new(timeline: Arc<Timeline>) -> Self {
        Self { timeline, absent_offset: 0, large_keys: Box::default() }
    }

    /// The key with this entry. Unless it is large, its count is dated `at`.
    pub(super) fn open_at(&self, entry: u64, at: Timestamp, now: Now) -> OpenKey<C> {
        let plan = Some(self.timeline.plan.clone());
        match self.large_keys.get(&entry) {
            Some(key) => OpenKey { plan, ..key.clone() },
            None => OpenKey { account: self.timeline.account(entry, at, now), plan, waiting: None },
        }
    }

    /// Carries every key over to `timeline`, and shows `visit` each.
    pub(super) fn change_timeline<'a>(
        &mut self,
        timeline: &Arc<Timeline>,
        entries: impl Iterator<Item = &'a mut u64>,
        now: Now,
        mut visit: impl FnMut(&OpenKey<C>),
    ) {
        let old = std::mem::replace(self, Self::new(Arc::clone(timeline)));
        let Timeline { rules, counted, plan, .. } = &*old.timeline;
        // What every key lacks after a rate of zero is not use, so a fixed window does not take that over.
        let absent = old.open_at(old.absent_offset, now.steady, now).account;
        let lack = absent.counts.first().filter(|_| timeline.rules.window.is_some());
        let unused_permits = lack.map_or(0, |count| count.used(now));
        let converted = |entry| {
            let mut key = old.open_at(entry, now.steady, now);
            if timeline.rules.keeps_count() && !timeline.plan.is_clone_of(plan) {
                key.account.subtract(counted, unused_permits, 0, now, |_, _| true);
                key.account.change_quota(counted, rules, &timeline.plan, now);
            }
            key.account.counts.retain(|count| count.tally.amount > 0);
            key
        };
        self.absent_offset = timeline.offset(&converted(old.absent_offset).account).unwrap_or(0);
        for entry in entries {
            let key = converted(*entry);
            visit(&key);
            *entry = self.close(key, now);
        }
    }
}

impl<C> Ledger for KeyLedger<C> {
    type Clock = C;
    type Entry = u64;
    type View = Arc<Timeline>;
    type Terms = ();

    #[inline]
    fn view(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    fn plan_of((): &()) -> Option<&Plan> {
        None
    }

    #[inline(always)]
    fn check(
        timeline: &Arc<Timeline>,
        offset: &mut u64,
        (): &(),
        cost: u64,
        time: TryTime<'_>,
    ) -> Option<Result<(), Denied>> {
        timeline.check(offset, cost, time)
    }

    #[inline]
    fn spend(
        timeline: &Arc<Timeline>,
        offset: &mut u64,
        (): &(),
        (cost, owner): (u64, u32),
        time: TryTime<'_>,
    ) -> Option<Receipt> {
        let paid_at = time.wall.quick(time.now).filter(|_| timeline.rules.keeps_count())?;
        let result = timeline.check(offset, cost, time)?;
        let nanos = if timeline.rules.window.is_some() { paid_at } else { time.now }.as_nanos();
        let reading =
            timeline.rules.read(State::at(timeline.origin_units + u128::from(*offset)), nanos);
        Some(Receipt::lone(
            timeline.plan.quotas()[0],
            owner,
            cost,
            result,
            (Balance::of(&reading), paid_at),
        ))
    }

    #[inline]
    fn any_word(offset: &u64) -> u64 {
        *offset
    }

    fn copy(offset: &u64) -> u64 {
        *offset
    }

    fn new_entry(&self) -> Option<u64> {
        self.timeline.rules.keeps_count().then_some(self.absent_offset)
    }

    fn open(&self, entry: Option<&u64>, now: Now) -> OpenKey<C> {
        // Early enough for a grant that is dated back.
        let at = now.steady.as_nanos().saturating_sub(MAX_DATING.as_nanos() as u64);
        self.open_at(entry.copied().unwrap_or(self.absent_offset), Timestamp::from_nanos(at), now)
    }

    fn close(&mut self, mut key: OpenKey<C>, now: Now) -> u64 {
        let small =
            |key: &OpenKey<C>| self.timeline.offset(&key.account).filter(|_| key.has_only_counts());
        let offset = small(&key).or_else(|| {
            key.account.forget_the_past(now);
            small(&key)
        });
        offset.unwrap_or_else(|| {
            let entry = self.large_keys.last_key_value().map_or(FIRST_LARGE, |(last, _)| last + 1);
            self.large_keys.insert(entry, key);
            entry
        })
    }

    fn idle_at(&self, entry: &u64, now: Now) -> Timestamp {
        let (timeline, rules) = (&self.timeline, self.timeline.counted_rules());
        let full_at = |offset: u64| {
            let at = Timestamp::from_nanos(
                rules.first_tick_at(timeline.origin_units + u128::from(offset)),
            );
            if rules.window.is_some() { at } else { now.wall_at(at) }
        };
        // A key that has more than a new key would have must be kept too.
        match self.large_keys.get(entry) {
            _ if *entry == self.absent_offset => Timestamp::default(),
            Some(key) => key.idle_at(now).max(full_at(self.absent_offset)),
            None => full_at(self.absent_offset.max(*entry)),
        }
    }

    fn forget(&mut self, entry: &u64) {
        self.large_keys.remove(entry);
    }

    fn make_current<'a>(&mut self, entries: impl Iterator<Item = &'a mut u64>, now: Now) -> bool {
        let Some(origin_units) = self.timeline.next_origin(now) else { return false };
        let moved = Timeline { origin_units, ..Timeline::clone(&self.timeline) };
        self.change_timeline(&Arc::new(moved), entries, now, |_| ());
        true
    }
}
