//! A plan as the account reads it.

use std::sync::Arc;

use super::Plan;
use super::count_id::CountId;
use crate::bucket::PreparedQuota;
use crate::error::Denied;
use crate::quota::{Quota, QuotaError};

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
