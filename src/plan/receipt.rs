//! The record of one try under a plan.

use super::{Balance, Balances, Plan};
use crate::error::Denied;
use crate::units::Timestamp;

/// The answer to a `spend`, with the balances that it left. Needs the `keyed` feature.
///
/// Give it to `settle` once the true cost is known, or to `cancel` if the call never happened. Both
/// consume it, so nothing is given back twice. Dropping it leaves the permits spent.
#[derive(Debug)]
#[must_use = "the spend may have been refused: look at `result()`"]
pub struct Receipt {
    pub(crate) result: Result<(), Denied>,
    pub(crate) balances: Balances,
    pub(crate) plan: Plan,
    /// The cost that was asked for.
    pub(crate) permits: u64,
    /// When the permits were paid, by the limiter's clock or the server's. It tells which fixed window paid.
    pub(crate) paid_at: Timestamp,
    pub(crate) is_fallback: bool,
}

impl Receipt {
    /// Whether the permits were granted.
    ///
    /// # Errors
    /// They were refused, as `try_acquire_n` would have refused them.
    pub fn result(&self) -> Result<(), Denied> {
        self.result
    }

    /// What the key had left of each quota just after the spend, in the plan's order. It is empty
    /// where the numbers are not known, as when a fallback answered for Redis.
    #[must_use]
    pub fn balances(&self) -> &[Balance] {
        &self.balances
    }

    /// Whether a fallback granted or refused the spend, because Redis did not answer.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}
