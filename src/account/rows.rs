//! An account as rows of [`Usage`], and back.
//!
//! A row has no version and no slot. So where a key has several counts of one period, each of their rows is
//! *marked* with a slack of one nanosecond more than its slot, and is exactly that count. A slack plays no
//! other part in a key's answers. An unmarked row is a key's only count of its period, or else is from
//! release 0.1, which wrote the same use into the row of each alike quota.

use std::sync::Arc;
use std::time::Duration;

use super::Usage;
use super::count::{Count, Now, Tally};
use super::ledger::Account;
use crate::arithmetic::pause_end;
use crate::bucket::PreparedQuota;
use crate::error::{Denied, Reason};
use crate::plan::{CountId, MAX_QUOTAS, Plan, slot_order};
use crate::quota::Quota;
use crate::units::Timestamp;

/// How far this process's clock may be behind that of the process which made a row.
const MAX_SKEW: Duration = Duration::from_secs(3600);
/// The year 2001 in Unix nanoseconds. A clock that reads more counts Unix time. Any date of this century
/// in seconds, milliseconds or microseconds is less than a hundredth of it.
const LEAST_UNIX_NANOS: u64 = 1_000_000_000_000_000_000;

impl Account {
    /// A row for each count that is not empty, and one for a pause. A steady count's row is dated at its last
    /// payment, since a caller with a higher rate drains it from then.
    pub(crate) fn usage(mut self, now: Now) -> Vec<Usage> {
        self.forget_the_past(now);
        self.counts.retain(|count| count.used(now) > 0);
        let row = |count: &Count| {
            let is_alike = |other: &&Count| CountId { slot: count.id.slot, ..other.id } == count.id;
            let mut quota = count.quota.quota;
            if count.id.slot > 0
                || self.counts.iter().filter(is_alike).count() > 1
                || marked_slot(&quota).is_some()
            {
                quota = quota.with_slack(Duration::from_nanos(u64::from(count.id.slot) + 1));
            }
            let Tally { at, amount } = count.tally;
            match count.quota.rules.window {
                Some(window) => {
                    let start = window.start_of(count.tally.window_number(&window));
                    Usage { quota, permits: amount, at: now.wall.min(just_before(at)).max(start) }
                }
                None => Usage { quota, permits: count.read(at).deficit_in(1), at: now.wall_at(at) },
            }
        };

        let pause = self.resume_at.map(|resume_at| {
            let at = now.steady.min(just_before(resume_at));
            Usage {
                quota: pause_mark(),
                permits: resume_at.as_nanos() - at.as_nanos(),
                at: now.wall_at(at),
            }
        });
        self.counts.iter().map(row).chain(pause).collect()
    }

    /// Makes the key have used at least what `usage` says. `quota` is the row's own, prepared.
    pub(crate) fn restore(
        &mut self,
        usage: &Usage,
        quota: &Arc<PreparedQuota>,
        now: Now,
    ) -> Result<(), Denied> {
        usage.check_time(now)?;
        let skewed_at = if usage.at <= now.wall.after(MAX_SKEW) { usage.at } else { now.wall };
        if usage.quota == pause_mark() {
            let after = |pause| now.steady_at(skewed_at.after(pause)).as_nanos();
            let end = pause_end(Duration::from_nanos(usage.permits), after);
            self.resume_at = self.resume_at.max(Some(Timestamp::from_nanos(end)));
        } else if quota.rules.keeps_count() && usage.permits > 0 {
            let amount = usage.permits.saturating_mul(quota.rules.permit_units());
            let mut tally = match quota.rules.window {
                Some(window) => Tally { amount, ..Tally::empty_window(&window, skewed_at) },
                None => Tally { amount, at: now.steady_at(usage.at.min(now.wall)) },
            };
            if quota.rules.window.is_none() {
                // A row from before this clock's zero is dated at that zero, less what it had earned by then.
                let early_nanos =
                    now.wall_at(tally.at).as_nanos().saturating_sub(usage.at.as_nanos());
                tally.amount -= quota.rules.scale.at(early_nanos).units.min(amount.into()) as u64;
            }
            let slot = marked_slot(&usage.quota);
            let row = Count::begin(CountId::of(quota, slot.unwrap_or(0)), quota, tally, None);
            if slot.is_some() { self.raise_to(row, now) } else { self.restore_unmarked(row, now) }
        }
        self.forget_the_past(now);
        Ok(())
    }

    /// Adds the `row` that was restored into an account of its own, to a key under a `lone` quota.
    pub(crate) fn restore_lone(&mut self, mut row: Self, lone: &Plan, now: Now) {
        // A lone quota has one slot, and does not count calls.
        row.counts.retain(|count| !count.id.meter.counts_calls);
        row.counts.iter_mut().for_each(|count| count.id.slot = 0);
        row.take_over(lone, now);
        self.resume_at = self.resume_at.max(row.resume_at);
        for count in row.counts {
            if marked_slot(&count.quota.quota).is_some() {
                self.raise_to(count, now)
            } else {
                self.restore_unmarked(count, now)
            }
        }
        self.counts.retain(|count| count.id.slot == 0);
    }

    /// Two unmarked rows of one period may be two quotas of one plan, or one use that was counted twice.
    /// Nothing tells which. So the first slot gets the larger use, and the next slot gets the row of the
    /// quota that would have had it. A plan with one such quota never looks at that slot.
    pub(crate) fn restore_unmarked(&mut self, mut row: Count, now: Now) {
        let others =
            self.counts.iter().filter(|old| old.id == row.id && old.quota.quota != row.quota.quota);
        let other = others.cloned().next().filter(|_| usize::from(row.id.slot) + 1 < MAX_QUOTAS);
        if let Some(other) = other {
            let later = std::cmp::max_by(other, row.clone(), |a, b| {
                slot_order(&a.quota.quota, &b.quota.quota)
            });
            self.restore_unmarked(
                Count { id: CountId { slot: row.id.slot + 1, ..row.id }, ..later },
                now,
            );
        }

        if row.is_window() {
            // The row includes the use of the key's other windows. What ends later is counted there, and
            // what ends sooner moves here.
            let (id, end) = (row.id, row.tally.at);
            let in_later = |old: &&Count| {
                old.id == id && old.tally.at >= end && !old.has_calendar_of(&row.quota)
            };
            let later: u64 = self.counts.iter().filter(in_later).map(|old| old.tally.amount).sum();
            row.tally.amount = row.tally.amount.saturating_sub(later);

            let own =
                self.counts.iter().find(|old| old.id == id && old.has_calendar_of(&row.quota));
            let mut moved = row.tally.amount.saturating_sub(own.map_or(0, |own| own.tally.amount));
            self.counts.sort_by_key(|old| std::cmp::Reverse(old.tally.at));
            for old in self.counts.iter_mut().filter(|old| old.id == id && old.tally.at < end) {
                let permits =
                    if old.has_calendar_of(&row.quota) { 0 } else { moved.min(old.tally.amount) };
                (old.tally.amount, moved) = (old.tally.amount - permits, moved - permits);
            }
        }
        self.raise_to(row, now);
    }

    /// Keeps the fuller of `new` and the key's count in its place.
    pub(crate) fn raise_to(&mut self, new: Count, now: Now) {
        let is_same = |old: &&Count| old.id == new.id && old.has_calendar_of(&new.quota);
        let Some(old) = self.counts.iter().find(is_same).filter(|old| old.used(now) > 0).cloned()
        else {
            return self.put(new);
        };

        let (serial, mut both) = (old.serial, [old, new]);
        let merged = if both[0].is_window() {
            // Both are read in the later of their windows. Within one window, the larger allowance stands.
            let last = just_before(both[0].tally.at.max(both[1].tally.at));
            let amount = both[0].rolled_to(last).amount.max(both[1].rolled_to(last).amount);
            both.sort_by_key(|count| (count.tally.at, count.allowance()));
            Count { tally: Tally { amount, ..both[1].tally }, ..both[1].clone() }
        } else {
            // The slower rate stands unless the use is above its burst, as it would after a payment.
            both.sort_by(|a, b| slot_order(&a.quota.quota, &b.quota.quota));
            let [slower, faster] = both;
            let at = slower.tally.at.max(faster.tally.at);
            let faster_units = faster.read(at).deficit_in(slower.quota.rules.permit_units());
            let raised = Count { tally: Tally { at, amount: faster_units }, ..slower.clone() };
            match faster_units > slower.read(at).deficit_units() {
                true if raised.read(at).is_in_debt() => faster,
                true => raised,
                false => slower,
            }
        };
        self.put(Count { serial, ..merged });
    }
}

impl Usage {
    pub(crate) fn prepare(&self) -> Arc<PreparedQuota> {
        Arc::new(self.quota.prepare_for_plan().expect("a row's quota is no warm-up"))
    }

    /// Refuses a row whose time cannot be Unix nanoseconds, on a clock that counts those.
    pub(crate) fn check_time(&self, now: Now) -> Result<(), Denied> {
        let is_too_early =
            now.wall.as_nanos() >= LEAST_UNIX_NANOS && self.at.as_nanos() < LEAST_UNIX_NANOS / 100;
        if is_too_early { Err(Reason::NotUnixNanoseconds.into()) } else { Ok(()) }
    }
}

fn marked_slot(quota: &Quota) -> Option<u8> {
    let slot = quota.slack.get()?.as_nanos().checked_sub(1)?;
    (slot < MAX_QUOTAS as u128).then_some(slot as u8)
}

/// The quota of a row that is a pause. No key uses anything under a rate of zero, so no other row has it.
fn pause_mark() -> Quota {
    Quota::new(0, Duration::from_nanos(1)).expect("a rate of zero is in range")
}

fn just_before(time: Timestamp) -> Timestamp {
    Timestamp::from_nanos(time.as_nanos().saturating_sub(1))
}
