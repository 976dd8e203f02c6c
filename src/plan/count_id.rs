//! Which of a key's counts each quota of a plan is held against.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::bucket::PreparedQuota;
use crate::quota::{Meter, Policy, Quota};

/// Quotas are *alike* if they count the same thing over the same period, and are both steady or both fixed
/// windows. Alike quotas of different plans share a count. Within one plan each has a *slot* of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CountId {
    pub(crate) meter: Meter,
    pub(crate) is_window: bool,
    pub(crate) slot: u8,
}

impl CountId {
    pub(crate) fn of(quota: &PreparedQuota, slot: u8) -> Self {
        Self { meter: quota.meter, is_window: quota.quota.policy == Policy::FixedWindow, slot }
    }
}

/// The order in which alike quotas take their slots. It does not depend on their order in the plan.
pub(crate) fn slot_order(a: &Quota, b: &Quota) -> Ordering {
    let by_size = a.rate().total_cmp(&b.rate()).then(a.burst().total_cmp(&b.burst()));
    by_size.then_with(|| a.to_string().cmp(&b.to_string()))
}

/// The id of each of a plan's `quotas`.
pub(super) fn count_ids(quotas: &[Arc<PreparedQuota>]) -> Box<[CountId]> {
    let id = |(index, own): (usize, &Arc<PreparedQuota>)| {
        let is_before = |(other_index, other): &(usize, &Arc<PreparedQuota>)| {
            *other_index != index
                && other.rules.keeps_count()
                && CountId::of(other, 0) == CountId::of(own, 0)
                && slot_order(&other.quota, &own.quota).then(other_index.cmp(&index)).is_lt()
        };
        CountId::of(own, quotas.iter().enumerate().filter(is_before).count() as u8)
    };
    quotas.iter().enumerate().map(id).collect()
}
