//! A limiter with one quota for all keys, when that quota changes.
//!
//! Under plans, a quota of another period has a count of its own. A *lone* quota takes the key's count over
//! whatever its period. Otherwise `set_rate`, which makes the period a second, would give a new burst.

use std::sync::Arc;

use super::count::{Count, Now, Tally, total};
use super::ledger::Account;
use super::steady::Steady;
use super::window::widened;
use crate::arithmetic::Rules;
use crate::plan::Plan;

impl Account {
    /// Carries the key from the lone quota `old` to `new`, which must keep a count. `in_force` differs from
    /// the rules of `old` if `unlimited` or a rate of zero has come between.
    pub(crate) fn change_quota(&mut self, old: &Plan, in_force: &Rules, new: &Plan, now: Now) {
        let ((old_id, old_quota), (id, quota)) = (old.first_term(), new.first_term());
        if old_quota.rules.window.is_some() || quota.rules.window.is_some() {
            self.take_over(new, now);
            // A window that the new allowance can hold needs no quota of its own, and so no more memory.
            if let ([count], Some(window)) = (&mut self.counts[..], quota.rules.window)
                && count.is_own(id, quota)
                && count.used(now) <= window.allowance
            {
                (count.tally, count.quota) = (count.rolled_to(now.wall), Arc::clone(quota));
            }
            return;
        }

        // Between steady quotas the key keeps its share of the burst, as a `RateLimiter` does.
        let (count, tick) = (self.counts.iter().find(|it| it.id == old_id), now.steady.as_nanos());
        let Steady { rules, state, .. } = Steady::new(old_id, old_quota, count, self.rested_at);
        let state = rules.read(state, tick).converted(in_force, &quota.rules, 0).state;
        let amount = quota.rules.read(state, tick).deficit_in(quota.rules.permit_units());
        self.counts = vec![Count::begin(id, quota, Tally { at: now.steady, amount }, count)];
    }

    /// Makes the key's counts those of the lone quota, if they are all of one other period or kind. It keeps
    /// the permits used.
    pub(crate) fn take_over(&mut self, lone: &Plan, now: Now) {
        let (id, quota) = lone.first_term();
        let Some(first) = self.counts.first() else { return };
        let is_foreign = first.id != id && !first.id.meter.counts_calls;
        let are_alike = self.counts.iter().all(|count| count.id == first.id);
        if !(is_foreign && are_alike && quota.rules.keeps_count()) {
            return;
        }

        let used = total(self.counts.iter().map(|count| count.used(now)));
        let count = match quota.rules.window {
            None if !first.id.is_window => Count { id, ..first.clone() },
            None => {
                let amount = used.saturating_mul(quota.rules.permit_units());
                Count::begin(id, quota, Tally { at: now.steady, amount }, Some(first))
            }
            Some(window) => {
                // What the old quota allowed is not owed, so it counts as this window's allowance.
                let owed = total(self.counts.iter().map(|count| count.owed(now)));
                let tally = Tally { amount: used, ..Tally::empty_window(&window, now.wall) };
                Count::begin(id, &widened(quota, used.saturating_sub(owed)), tally, Some(first))
            }
        };
        self.counts = vec![count];
    }
}
