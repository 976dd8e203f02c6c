//! The rule for a key that comes with another plan. `src/redis/plan.lua` has the same rule.
//!
//! Two quotas are *alike* if they count the same thing over the same period. Alike quotas are of one
//! *kind* if both are steady, or both are fixed windows that end at the same time.
//!
//! 1. If the key still has a bucket for a quota, the quota keeps that bucket. Any other starts with the most that the
//!    key has used under an alike quota, but at worst empty: only real debt carries over as debt.
//! 2. The old buckets are remembered, and use under an alike quota is charged to them on the same
//!    terms. A full bucket is forgotten at the next such use, or once all alike buckets are full.
//! 3. Where the new plan has an alike quota, one bucket of each kind is enough to remember, and none
//!    if the plan's own buckets of that kind hold all that was used.
//!
//! A full bucket is remembered because it shows that its kind has earned the use back, so a new quota
//! of that kind starts full too. Otherwise two windows with different boundaries could hand the same
//! use to and fro for ever.
//!
//! A key that has used 90 of `100/min` starts empty under `10/min`, and the 90 are remembered. It takes
//! 5 more half a minute later. Back under `100/min` it has then used 90 - 50 + 5, and has 55 left.

use std::sync::Arc;

use super::account::{Account, Provenance, QuotaBucket};
use crate::bucket::{Bucket, PreparedQuota};
use crate::plan::Plan;
use crate::units::Timestamp;

/// Past this many remembered buckets, the one that is full soonest is dropped.
const MAX_REMEMBERED: usize = 64;

impl Account {
    /// Puts the key on `plan`, and says whether it was on another plan.
    pub(super) fn move_to(&mut self, plan: &Plan) -> bool {
        let is_moving = self.plan() != Some(plan);
        if is_moving {
            let (old, now) = (std::mem::take(&mut self.list), self.seen_at);
            let mut list: Vec<_> =
                plan.prepared().iter().map(|quota| start(quota, &old, now)).collect();
            let mut left = old.into_vec();
            left.retain(|held| !plan.quotas().contains(&held.quota.quota));
            let remembered = remember(&left, &list, now);
            list.extend(remembered);
            self.list = list.into();
        }
        if !self.plan().is_some_and(|own| own.is_clone_of(plan)) {
            self.provenance = Provenance::Plan(plan.clone());
            self.forget_rested();
        }
        is_moving
    }

    /// Adds a bucket from the export that was made at `exported_at`. The buckets of one export were
    /// kept side by side, so no use carries over between them. With any other alike bucket, use carries over both ways.
    pub(super) fn restore(&mut self, mut row: QuotaBucket, exported_at: Timestamp) {
        let (mut list, now) = (std::mem::take(&mut self.list).into_vec(), self.seen_at);
        // The key leaves its plan here, and the end of a pause empties only a plan's buckets.
        for held in list.iter_mut().take(self.planned_count()).filter(|_| self.is_paused()) {
            held.hold_until(self.resume_at, now);
        }
        if list.iter().all(|held| held.is_full(now)) {
            list.clear();
        }
        let is_same_export = list.is_empty()
            || matches!(self.provenance, Provenance::Export(at) if at == exported_at);
        let had_units = start(&row.quota, &list, now).read(now).deficit_units();
        let alike = list.iter_mut().filter(|held| held.is_alike(&row.quota));
        for held in alike.filter(|held| !is_same_export || held.quota.quota == row.quota.quota) {
            held.raise_to(row.read(now).carried_units(&held.quota.rules), now);
        }
        if list.iter().all(|held| held.quota.quota != row.quota.quota) {
            row.raise_to(if is_same_export { 0 } else { had_units }, now);
            list.push(row);
        }
        keep_the_last_to_fill(&mut list, MAX_REMEMBERED + crate::plan::MAX_QUOTAS, now);
        self.list = list.into();
        self.provenance =
            if is_same_export { Provenance::Export(exported_at) } else { Provenance::Other };
    }
}

/// The bucket that `quota` starts with, for a key that has the buckets `old`.
fn start(quota: &Arc<PreparedQuota>, old: &[QuotaBucket], now: Timestamp) -> QuotaBucket {
    let mut new = QuotaBucket { quota: Arc::clone(quota), bucket: Bucket::full() };
    if let Some(kept) = old.iter().find(|held| held.quota.quota == quota.quota) {
        return QuotaBucket { bucket: kept.bucket, ..new };
    }
    let same_kind = old.iter().filter(|held| is_same_kind(held, &new, now));
    let is_earned_back =
        same_kind.map(|held| held.is_full(now)).reduce(|a, b| a && b) == Some(true);
    let alike = old.iter().filter(|held| held.is_alike(quota) && !is_earned_back);
    let used_units = alike.map(|held| held.read(now).carried_units(&quota.rules)).max();
    new.bucket = Bucket::with_deficit(quota, used_units.unwrap_or(0), now);
    new
}

/// What to remember of the buckets that a key has `left`, beside those of its new plan.
fn remember(left: &[QuotaBucket], planned: &[QuotaBucket], now: Timestamp) -> Vec<QuotaBucket> {
    let mut remembered: Vec<QuotaBucket> = Vec::new();
    let is_needed = |held: &&QuotaBucket| {
        let mut kind = left.iter().filter(|other| is_same_kind(held, other, now));
        kind.any(|other| !is_taken_over(other, planned, now))
    };
    for mut held in left.iter().filter(is_needed).cloned() {
        let is_in_use = planned.iter().any(|own| held.is_alike(&own.quota));
        let can_hold_it = |other: &&mut QuotaBucket| is_in_use && is_same_kind(&held, other, now);
        let Some(other) = remembered.iter_mut().find(can_hold_it) else {
            remembered.push(held);
            continue;
        };
        if held.quota.quota.burst() > other.quota.quota.burst() {
            std::mem::swap(&mut held, other);
        }
        other.raise_to(held.read(now).carried_units(&other.quota.rules), now);
    }

    for held in &mut remembered {
        widen_window(held, planned, now);
    }
    keep_the_last_to_fill(&mut remembered, MAX_REMEMBERED, now);
    remembered
}

/// Whether the plan has buckets of the kind of `held`, and each of them holds all the use of `held`.
fn is_taken_over(held: &QuotaBucket, planned: &[QuotaBucket], now: Timestamp) -> bool {
    let mut heirs = planned.iter().filter(|own| is_same_kind(held, own, now)).peekable();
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

fn is_same_kind(a: &QuotaBucket, b: &QuotaBucket, now: Timestamp) -> bool {
    let until_window_ends = |held: &QuotaBucket| {
        held.allowance().map(|_| held.quota.rules.wait(now.as_nanos(), 1).units)
    };
    a.is_alike(&b.quota) && until_window_ends(a) == until_window_ends(b)
}

fn keep_the_last_to_fill(list: &mut Vec<QuotaBucket>, most: usize, now: Timestamp) {
    while list.len() > most
        && let Some(soonest) =
            (0..list.len()).min_by_key(|index| list[*index].read(now).until_full())
    {
        list.remove(soonest);
    }
}
