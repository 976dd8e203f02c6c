//! The rule for a key that comes with another plan. `src/redis/plan.lua` has the same rule.
//!
//! Two quotas are *alike* if they count the same thing over the same period.
//!
//! 1. A quota that the key still has a bucket for keeps it. Any other starts with the most that the
//!    key has used under an alike quota, but at worst empty: only real debt carries over as debt.
//! 2. The old buckets are remembered until they are full, and use under an alike quota is charged to
//!    them too, until they are empty.
//! 3. Where the new plan has an alike quota, one bucket of each kind is enough to remember, and none
//!    if the plan's own buckets of that kind hold all that was used.
//!
//! A key that has used 90 of `100/min` starts empty under `10/min`, and the 90 are remembered. It takes
//! 5 more half a minute later. Back under `100/min` it has then used 90 - 50 + 5, and has 55 left.

use std::sync::Arc;

use super::account::{Account, QuotaBucket, Source};
use crate::bucket::{Bucket, PreparedQuota};
use crate::plan::Plan;
use crate::units::Timestamp;

/// Past this many remembered buckets, the one that is full soonest is dropped.
const MAX_REMEMBERED: usize = 64;

impl Account {
    /// Puts the key on `plan`, and says whether it was on another.
    pub(super) fn move_to(&mut self, plan: &Plan) -> bool {
        let is_moving = self.plan() != Some(plan);
        if is_moving {
            let (old, now) = (std::mem::take(&mut self.list), self.seen_at);
            let mut list: Vec<_> =
                plan.prepared().iter().map(|quota| start(quota, &old, now)).collect();
            let left = old
                .into_iter()
                .filter(|held| !plan.quotas().contains(&held.quota.quota) && !held.is_full(now));
            let remembered = remember(left, &list, now);
            list.extend(remembered);
            self.list = list.into();
        }
        if !self.plan().is_some_and(|own| own.is_clone_of(plan)) {
            self.source = Source::Plan(plan.clone());
        }
        is_moving
    }

    /// Adds a bucket from the export that was made at `exported_at`. The buckets of one export were
    /// kept side by side, and stay so. With any other alike bucket, use carries over both ways.
    pub(super) fn restore(&mut self, mut row: QuotaBucket, exported_at: Timestamp) {
        let is_same_export = match self.source {
            Source::Export(at) => at == exported_at,
            _ => self.list.is_empty(),
        };
        let (mut list, now) = (std::mem::take(&mut self.list).into_vec(), self.seen_at);
        let had_units = start(&row.quota, &list, now).read(now).deficit_units();
        let alike = list.iter_mut().filter(|held| held.is_alike(&row.quota));
        for held in alike.filter(|held| !is_same_export || held.quota.quota == row.quota.quota) {
            held.raise_to(row.read(now).carried_units(&held.quota.rules), now);
        }
        if list.iter().all(|held| held.quota.quota != row.quota.quota) {
            row.raise_to(if is_same_export { 0 } else { had_units }, now);
            list.push(row);
        }
        list.retain(|held| !held.is_full(now));
        keep_the_last_to_fill(&mut list, MAX_REMEMBERED + crate::plan::MAX_QUOTAS, now);
        self.list = list.into();
        self.source = if is_same_export { Source::Export(exported_at) } else { Source::Other };
    }
}

/// The bucket that `quota` starts with, for a key that has the buckets `old`.
fn start(quota: &Arc<PreparedQuota>, old: &[QuotaBucket], now: Timestamp) -> QuotaBucket {
    let kept = old.iter().find(|held| held.quota.quota == quota.quota).map(|held| held.bucket);
    let bucket = kept.unwrap_or_else(|| {
        let alike = old.iter().filter(|held| held.is_alike(quota));
        let used_units = alike.map(|held| held.read(now).carried_units(&quota.rules)).max();
        Bucket::with_deficit(quota, used_units.unwrap_or(0), now)
    });
    QuotaBucket { quota: Arc::clone(quota), bucket }
}

/// What to remember of the buckets that a key has `left`, beside those of its new plan.
fn remember(
    left: impl Iterator<Item = QuotaBucket>,
    planned: &[QuotaBucket],
    now: Timestamp,
) -> Vec<QuotaBucket> {
    let mut remembered: Vec<QuotaBucket> = Vec::new();
    for mut held in left {
        let is_in_use = planned.iter().any(|own| held.is_alike(&own.quota));
        let is_same_kind = |other: &&mut QuotaBucket| {
            is_in_use
                && held.is_alike(&other.quota)
                && window_end(&held, now) == window_end(other, now)
        };
        let Some(other) = remembered.iter_mut().find(is_same_kind) else {
            remembered.push(held);
            continue;
        };
        if held.quota.quota.burst() > other.quota.quota.burst() {
            std::mem::swap(&mut held, other);
        }
        other.raise_to(held.read(now).carried_units(&other.quota.rules), now);
    }
    remembered.retain(|held| !is_taken_over(held, planned, now));
    for held in &mut remembered {
        widen_window(held, planned, now);
    }
    keep_the_last_to_fill(&mut remembered, MAX_REMEMBERED, now);
    remembered
}

/// Whether the plan has alike buckets of this kind, and each holds all of its use for as long.
fn is_taken_over(held: &QuotaBucket, planned: &[QuotaBucket], now: Timestamp) -> bool {
    let mut heirs = (planned.iter())
        .filter(|own| {
            held.is_alike(&own.quota) && own.allowance().is_some() == held.allowance().is_some()
        })
        .filter(|own| window_end(own, now) >= window_end(held, now))
        .peekable();
    heirs.peek().is_some()
        && heirs.all(|own| {
            held.read(now).deficit_in(own.quota.rules.permit_units())
                <= own.read(now).deficit_units()
        })
}

/// A remembered window binds the plan's alike windows, so it must be able to count as high as they do.
fn widen_window(held: &mut QuotaBucket, planned: &[QuotaBucket], now: Timestamp) {
    let alike = planned.iter().filter(|own| held.is_alike(&own.quota));
    if let Some((own, largest)) =
        held.allowance().zip(alike.filter_map(QuotaBucket::allowance).max())
        && largest > own
        && let Ok(wider) = held.quota.quota.with_allowance(largest).prepare_for_plan()
    {
        let bucket = Bucket::with_deficit(&wider, held.read(now).carried_units(&wider.rules), now);
        *held = QuotaBucket { quota: Arc::new(wider), bucket };
    }
}

/// The nanoseconds until the current window ends; `None` for a steady quota.
fn window_end(held: &QuotaBucket, now: Timestamp) -> Option<u64> {
    held.allowance().map(|_| held.quota.rules.wait(now.as_nanos(), 1).units)
}

fn keep_the_last_to_fill(list: &mut Vec<QuotaBucket>, most: usize, now: Timestamp) {
    while list.len() > most
        && let Some(soonest) =
            (0..list.len()).min_by_key(|index| list[*index].read(now).until_full())
    {
        list.remove(soonest);
    }
}
