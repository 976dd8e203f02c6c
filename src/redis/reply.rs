//! The answer to one call, whether the server, this instance's memory or the fallback gave it.

use std::time::Duration;

use super::key_state::KeyState;
use super::terms::Terms;
use crate::error::Denied;
use crate::plan::{Balances, Receipt, ReceiptPlan};
use crate::units::Timestamp;

#[derive(Clone)]
pub(super) struct Reply {
    /// How long the permits take, or took, to fall due.
    pub(super) outcome: Result<Duration, Denied>,
    /// The permits that were taken for a batch, beside the caller's own.
    pub(super) batch_permits: u64,
    /// The key after the call, if the server has said.
    pub(super) state: Option<KeyState>,
    /// When a grant was paid for, by the clock of whoever granted it. Only fixed windows need it.
    pub(super) paid_at: Timestamp,
    pub(super) is_fallback: bool,
}

impl Reply {
    /// An answer that says nothing of the key's buckets.
    pub(super) fn new(outcome: Result<Duration, Denied>) -> Self {
        let paid_at = Timestamp::default();
        Self { outcome, batch_permits: 0, state: None, paid_at, is_fallback: false }
    }

    pub(super) fn with_state(outcome: Result<Duration, Denied>, state: KeyState) -> Self {
        Self { paid_at: state.paid_at(), state: Some(state), ..Self::new(outcome) }
    }

    /// This reply as of the moment at which its permits are due.
    pub(super) fn when_due(self) -> Self {
        let wait = self.outcome.unwrap_or_default();
        Self { state: self.state.map(|state| state.after(wait)), ..self }
    }

    /// The receipt for a request of `permits`, and how long the request waited.
    pub(super) fn into_receipt(self, terms: &Terms, permits: u64) -> (Receipt, Duration) {
        let state = self.state.or_else(|| (!terms.keeps_count()).then(KeyState::default));
        let receipt = Receipt {
            result: self.outcome.map(drop),
            balances: state.map_or(Balances::UNKNOWN, |state| state.balances(terms)),
            waited: self.outcome.unwrap_or_default(),
            plan: ReceiptPlan::Plan(terms.plan.clone()),
            permits,
            paid_at: self.paid_at,
            serials: Default::default(),
            is_fallback: self.is_fallback,
        };
        (receipt, self.outcome.unwrap_or_default())
    }
}
