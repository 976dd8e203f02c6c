//! An account as rows of [`Usage`], and back.
//!
//! A row has no version and no slot. So where a key has several counts of one period, each of their rows is
//! *marked* with a slack of one nanosecond more than its slot, and is exactly that count. A slack plays no
//! other part in a key's answers. An unmarked row is a key's only count of its period, or else is from
//! release 0.1, which wrote the same use into the row of each alike quota.

use std::cmp::{Reverse, max_by};
use std::sync::Arc;
use std::time::Duration;

use super::Usage;
use super::count::{Count, Now, Tally, just_before, total};
use super::ledger::Account;
use crate::arithmetic::{PAUSE_MEMORY, Rules, pause_end};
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
    /// A row for each count that is not empty, and one for a pause.
    pub(crate) fn usage(mut self, now: Now) -> Vec<Usage> {
        self.forget_the_past(now);
        self.counts.retain(|count| count.used(now) > 0);
        let pause = self.resume_at.map(|resume_at| {
            let at = now.steady.min(just_before(resume_at));
            let permits = resume_at.as_nanos() - at.as_nanos();
            Usage { quota: pause_mark(), permits, at: now.wall_at(at) }
        });
        self.counts.iter().map(|count| self.row(count, now)).chain(pause).collect()
    }

    /// A steady count's row is dated at its last payment, since a caller with a higher rate drains it from
    /// then. A window's is dated now, or else at the nearest moment that is in the window.
    fn row(&self, count: &Count, now: Now) -> Usage {
        let Count { id, tally: Tally { at, amount }, .. } = *count;
        let alike = self.counts.iter().filter(|it| CountId { slot: id.slot, ..it.id } == id);
        let mut quota = count.quota.quota;
        if id.slot > 0 || alike.count() > 1 || marked_slot(&quota).is_some() {
            quota = quota.with_slack(Duration::from_nanos(u64::from(id.slot) + 1));
        }
        match count.quota.rules.window {
            Some(window) => {
                let start = window.start_of(count.tally.window_number(&window));
                Usage { quota, permits: amount, at: now.wall.min(just_before(at)).max(start) }
            }
            None => Usage { quota, permits: count.read(at).deficit_in(1), at: now.wall_at(at) },
        }
    }

    /// Makes the key have used at least what `usage` says. `quota` is the row's own, prepared.
    pub(crate) fn restore(
        &mut self,
        usage: &Usage,
        quota: &Arc<PreparedQuota>,
        now: Now,
    ) -> Result<(), Denied> {
        usage.check_time(now)?;
        if usage.quota == pause_mark() {
            self.resume_at = self.resume_at.max(usage.pause_end(now));
        } else if quota.rules.keeps_count() && usage.permits > 0 {
            let id = CountId::of(quota, marked_slot(&usage.quota).unwrap_or(0));
            self.add_row(Count::begin(id, quota, usage.tally(&quota.rules, now), None), now);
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
        row.counts.into_iter().for_each(|count| self.add_row(count, now));
        self.counts.retain(|count| count.id.slot == 0);
        self.resume_at = self.resume_at.max(row.resume_at);
        self.forget_the_past(now);
    }

    fn add_row(&mut self, mut row: Count, now: Now) {
        if marked_slot(&row.quota.quota).is_none() {
            self.fill_next_slot(&row, now);
            self.split_among_windows(&mut row);
        }
        self.raise_to(row, now);
    }

    /// Two unmarked rows of one period may be two quotas of one plan, or one use that was counted twice.
    /// Nothing tells which. So the first slot gets the larger use, and the next slot gets the row of the
    /// quota that would have had it. A plan with one such quota never looks at that slot.
    fn fill_next_slot(&mut self, row: &Count, now: Now) {
        let is_other = |old: &&Count| old.id == row.id && old.quota.quota != row.quota.quota;
        let id = CountId { slot: row.id.slot + 1, ..row.id };
        if let Some(other) = self.counts.iter().find(is_other)
            && usize::from(id.slot) < MAX_QUOTAS
        {
            let next = max_by(other, row, |a, b| slot_order(&a.quota.quota, &b.quota.quota));
            self.add_row(Count { id, ..next.clone() }, now);
        }
    }

    /// An unmarked window's row includes the use of the key's other windows. What they hold until later is
    /// taken off the row. What they hold until sooner is taken off them, as far as the row adds it anew.
    fn split_among_windows(&mut self, row: &mut Count) {
        let (id, end) = (row.id, row.tally.at);
        let is_other = |old: &Count| old.id == id && !old.has_calendar_of(&row.quota);
        let later = self.counts.iter().filter(|old| is_other(old) && old.tally.at >= end);
        row.tally.amount = row.tally.amount.saturating_sub(total(later.map(|it| it.tally.amount)));

        let own = self.counts.iter().find(|old| old.is_own(id, &row.quota));
        let mut added = row.tally.amount.saturating_sub(own.map_or(0, |own| own.tally.amount));
        let sooner = self.counts.iter_mut().filter(|old| is_other(old) && old.tally.at < end);
        let mut sooner: Vec<&mut Tally> = sooner.map(|old| &mut old.tally).collect();
        sooner.sort_by_key(|tally| Reverse(tally.at));
        for tally in sooner {
            let moved = added.min(tally.amount);
            (tally.amount, added) = (tally.amount - moved, added - moved);
        }
    }

    /// Keeps the fuller of `new` and the key's count in its place.
    fn raise_to(&mut self, new: Count, now: Now) {
        let is_same = |old: &&Count| old.is_own(new.id, &new.quota) && old.used(now) > 0;
        let Some(old) = self.counts.iter().find(is_same).cloned() else { return self.put(new) };

        let (serial, old_end) = (old.serial, old.tally.at);
        let fuller = if old.id.is_window { fuller_window } else { fuller_steady_count }([old, new]);
        // A later window is a new count, to which the old one's receipts give nothing.
        let begins = fuller.id.is_window && fuller.tally.at > old_end;
        self.put(Count { serial: serial.wrapping_add(begins.into()), ..fuller });
    }
}

/// The larger use of two windows of one calendar, when both are read in the later window.
///
/// It has the allowance of the later window, or the larger allowance if they are the same window. But a debt from
/// the earlier window keeps its own allowance, if the later one's is too small to pay it.
fn fuller_window(mut both: [Count; 2]) -> Count {
    both.sort_by_key(|count| (count.tally.at, count.allowance()));
    let [earlier, later] = both;
    let carried = earlier.rolled_to(just_before(later.tally.at)).amount;
    let tally = Tally { amount: carried.max(later.tally.amount), ..later.tally };
    let keeps_allowance = earlier.allowance().min(carried) > later.allowance();
    Count { tally, ..if keeps_allowance { earlier } else { later } }
}

/// The larger use of two steady counts. As after a payment, it drains at the slower rate, unless it is above
/// the slower quota's burst.
fn fuller_steady_count(mut both: [Count; 2]) -> Count {
    // Both are read at the later of their times, so that a faster caller drains neither from before it.
    let at = both[0].tally.at.max(both[1].tally.at);
    for count in &mut both {
        count.tally = Tally { at, amount: count.read(at).deficit_units() };
    }
    both.sort_by(|a, b| slot_order(&a.quota.quota, &b.quota.quota));
    let [slower, faster] = both;
    let amount = faster.read(at).deficit_in(slower.quota.rules.permit_units());
    if amount <= slower.tally.amount {
        return slower;
    }
    let raised = Count { tally: Tally { at, amount }, fraction: 0, ..slower };
    if raised.read(at).is_in_debt() { faster } else { raised }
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

    /// The row's time, unless that is too far ahead to be the time of another machine's clock.
    fn believed_at(&self, now: Now) -> Timestamp {
        if self.at <= now.wall.after(MAX_SKEW) { self.at } else { now.wall }
    }

    /// For the row of a pause, the steady time of its end. `None` if it is too long ago to matter.
    fn pause_end(&self, now: Now) -> Option<Timestamp> {
        let after = |pause| self.believed_at(now).after(pause).as_nanos();
        let end = Timestamp::from_nanos(pause_end(Duration::from_nanos(self.permits), after));
        (end.after(PAUSE_MEMORY) > now.wall).then(|| now.steady_at(end))
    }

    fn tally(&self, rules: &Rules, now: Now) -> Tally {
        let amount = self.permits.saturating_mul(rules.permit_units());
        if let Some(window) = rules.window {
            return Tally { amount, ..Tally::empty_window(&window, self.believed_at(now)) };
        }
        // A row from before the steady clock's zero is dated at that zero, less what it had earned by then.
        let at = now.steady_at(self.at.min(now.wall));
        let earned_units = rules.scale.at(self.at.until(now.wall_at(at)).as_nanos() as u64).units;
        Tally { at, amount: u128::from(amount).saturating_sub(earned_units) as u64 }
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
