//! Which of a key's counts each quota of a plan is held against.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Plan;
use crate::bucket::PreparedQuota;
use crate::error::Denied;
use crate::quota::{Meter, Policy, Quota, QuotaError};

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

impl Plan {
    /// The plan that stands for a limiter's one quota.
    pub(crate) fn lone(quota: Quota) -> Result<Self, QuotaError> {
        quota.check_alone()?;
        Self::of([quota], true)
    }

    /// Each quota, with the id of its count.
    #[inline]
    pub(crate) fn terms(&self) -> impl Iterator<Item = (CountId, &Arc<PreparedQuota>)> {
        self.0.count_ids.iter().copied().zip(self.prepared())
    }

    #[inline]
    pub(crate) fn first_term(&self) -> (CountId, &Arc<PreparedQuota>) {
        (self.0.count_ids[0], &self.0.prepared[0])
    }

    #[inline]
    pub(crate) fn prepared(&self) -> &[Arc<PreparedQuota>] {
        &self.0.prepared
    }

    pub(crate) fn is_lone(&self) -> bool {
        self.0.is_lone
    }

    /// `denied` as the refusal of the quota at `index`. A lone quota is not named.
    pub(crate) fn blame(&self, denied: Denied, index: usize) -> Denied {
        if self.is_lone() { denied } else { denied.in_quota(index) }
    }
}
