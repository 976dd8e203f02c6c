//! A limiter with one quota for all keys, when that quota changes.
//!
//! Under plans, a quota of another period has a count of its own. A *lone* quota takes the key's count over
//! whatever its period. Otherwise `set_rate`, which makes the period a second, would give a new burst.

use std::sync::Arc;

use super::count::{Count, Now, Tally};
use super::ledger::Account;
use super::steady::Steady;
use crate::arithmetic::{Rules, State};
use crate::plan::Plan;

impl Account {
    /// Carries the key from the lone quota `old` to `new`, which must keep a count. `in_force` differs from
    /// the rules of `old` if `unlimited` or a rate of zero has come between.
    pub(crate) fn change_quota(&mut self, old: &Plan, in_force: &Rules, new: &Plan, now: Now) {
        let ((old_id, old_quota), (id, quota)) = (old.first_term(), new.first_term());
        if old_quota.rules.window.is_some() || quota.rules.window.is_some() {
            self.take_over(new, now);
            // A window that the new allowance can hold needs no quota of its own, and so no more memory.
            if let [count] = &mut self.counts[..]
                && count.has_calendar_of(quota)
                && let Some(window) = quota.rules.window
                && count.rolled_to(now.wall).amount <= window.allowance
            {
                (count.tally, count.quota) = (count.rolled_to(now.wall), Arc::clone(quota));
            }
            return;
        }

        let count = self.counts.iter().find(|count| count.id == old_id);
        let Steady { rules, state, .. } = Steady::new(old_id, old_quota, count, self.rested_at);
        let State { time_units, .. } =
            rules.read(state, now.steady.as_nanos()).converted(in_force, &quota.rules, 0).state;
        let deficit_units = time_units - quota.rules.moment(now.steady.as_nanos()).units;
        let tally = Tally { at: now.steady, amount: deficit_units.try_into().unwrap_or(u64::MAX) };
        self.counts = vec![Count::begin(id, quota, tally, count)];
    }

    /// Makes the key's counts those of the lone quota, if they are all of one other period or kind. It keeps
    /// the permits used.
    pub(crate) fn take_over(&mut self, lone: &Plan, now: Now) {
        let (id, quota) = lone.first_term();
        let Some(first) = self.counts.first() else { return };
        let is_foreign = first.id != id && !first.id.meter.counts_calls;
        if !is_foreign
            || !quota.rules.keeps_count()
            || self.counts.iter().any(|count| count.id != first.id)
        {
            return;
        }

        let used = self.counts.iter().map(|count| count.used(now)).fold(0, u64::saturating_add);
        let count = match quota.rules.window {
            None if !first.is_window() => Count { id, ..first.clone() },
            None => {
                let amount = used.saturating_mul(quota.rules.permit_units());
                Count::begin(id, quota, Tally { at: now.steady, amount }, Some(first))
            }
            Some(window) => {
                // What the old quota allowed is not owed, so it counts as this window's allowance.
                let owed = |count: &Count| match count.is_window() {
                    true => count.owed(now.wall),
                    false => count.read(now.steady).debt_permits(),
                };
                let allowed = used.saturating_sub(self.counts.iter().map(owed).sum());
                let wider =
                    (allowed > window.allowance).then(|| quota.quota.with_allowance(allowed));
                let wider = wider.and_then(|wider| wider.prepare_for_plan().ok()).map(Arc::new);
                let tally = Tally { amount: used, ..Tally::empty_window(&window, now.wall) };
                Count::begin(id, wider.as_ref().unwrap_or(quota), tally, Some(first))
            }
        };
        self.counts = vec![count];
    }
}
