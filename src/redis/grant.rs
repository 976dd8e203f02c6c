//! What a granted request is told.

use std::time::Duration;

use crate::error::Denied;
use crate::plan::{Balance, Receipt};

/// Permits that a limiter on Redis has granted, and where they came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    waited: Duration,
    remaining: Option<u64>,
    is_fallback: bool,
}

impl Grant {
    pub(super) fn of(receipt: &Receipt) -> Result<Self, Denied> {
        let remaining = receipt.balances.iter().map(Balance::remaining).min();
        receipt.result.map(|()| Self {
            waited: receipt.waited,
            remaining,
            is_fallback: receipt.is_fallback,
        })
    }

    /// How long the caller waited for the permits, not counting the round trip that took them.
    #[must_use]
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// The whole permits that the key had left on the server: under a plan, the least of its
    /// quotas'. `None` if the answer came from a batch or the fallback, or the request was for 0 permits.
    #[must_use]
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    /// Whether the [`Fallback`](super::Fallback) granted this, because the server did not answer.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}
