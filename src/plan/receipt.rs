//! The record of one spend.

use std::time::Duration;

#[cfg(feature = "keyed")]
use super::Plan;
use super::{Balance, Balances, MAX_QUOTAS};
use crate::arithmetic::Window;
use crate::error::Denied;
use crate::quota::Quota;
use crate::units::Timestamp;

/// The serial of the count that each quota of a plan was paid into, in the plan's order. A lone quota in
/// this process has no serials, and keeps a number for its limiter and key in the first place.
pub(crate) type Serials = [u32; MAX_QUOTAS];

/// The answer to a `spend`, with the balances that it left. Needs the `keyed` or `async` feature.
///
/// Give it to `settle` once the true cost is known, or to `cancel` if the call never happened. Both
/// consume it, so nothing is given back twice. Dropping it leaves the permits spent.
///
/// A limiter of your own makes its receipts from a `Result`. They have no quotas and no balances.
///
/// ```
/// use tickbucket::{Denied, Reason, Receipt};
///
/// assert_eq!(Receipt::from(Ok(())).with_cost(5).cost(), 5);
/// assert!(Receipt::from(Err(Denied::from(Reason::Unavailable))).result().is_err());
/// ```
#[derive(Debug)]
#[must_use = "the spend may have been refused: look at `result()`"]
pub struct Receipt {
    pub(crate) result: Result<(), Denied>,
    pub(crate) waited: Duration,
    pub(crate) balances: Balances,
    pub(crate) plan: ReceiptPlan,
    /// The cost that was asked for.
    pub(crate) permits: u64,
    /// The wall time of the payment. Where there are no serials, it tells which fixed window paid.
    pub(crate) paid_at: Timestamp,
    pub(crate) serials: Serials,
    pub(crate) is_fallback: bool,
}

/// The quotas that answered a spend.
#[derive(Debug)]
pub(crate) enum ReceiptPlan {
    Unknown,
    /// A copy, since threads would contend for the count of references of a plan that they shared.
    Lone(Quota),
    #[cfg(feature = "keyed")]
    Plan(Plan),
}

impl Receipt {
    /// The receipt of a limiter in this process that has one quota. `owner` stands for the limiter and the key.
    #[inline]
    pub(crate) fn lone(
        quota: Quota,
        owner: u32,
        permits: u64,
        result: Result<(), Denied>,
        (balance, paid_at): (Balance, Timestamp),
    ) -> Self {
        let (balances, plan) = (Balances::from_iter([balance]), ReceiptPlan::Lone(quota));
        let (waited, serials) =
            (Duration::ZERO, std::array::from_fn(|index| if index == 0 { owner } else { 0 }));
        Self { result, waited, balances, plan, permits, paid_at, serials, is_fallback: false }
    }

    #[cfg(feature = "keyed")]
    #[inline]
    pub(crate) fn of_plan(
        plan: &Plan,
        permits: u64,
        answer: Result<Serials, Denied>,
        balances: Balances,
    ) -> Self {
        let (plan, serials) = (ReceiptPlan::Plan(plan.clone()), answer.unwrap_or_default());
        Self { balances, plan, permits, serials, ..answer.map(drop).into() }
    }

    /// The receipt of a wait for `permits`. A refusal gets the balances of a `look`.
    #[cfg(feature = "async")]
    pub(crate) fn of_wait(
        answer: Result<(Self, Duration), Denied>,
        permits: u64,
        look: impl FnOnce() -> Self,
    ) -> Self {
        match answer {
            Ok((receipt, waited)) => Self { waited, ..receipt },
            Err(denied) => Self { result: Err(denied), permits, ..look() },
        }
    }

    #[cfg(feature = "async")]
    pub(crate) fn into_grant(self) -> Result<Self, Denied> {
        self.result.map(|()| self)
    }

    /// What this receipt has paid, if it is a grant of the lone quota of `owner`.
    pub(crate) fn paid_by(&self, owner: u32) -> Option<u64> {
        let is_own = matches!(self.plan, ReceiptPlan::Lone(_)) && self.serials[0] == owner;
        (is_own && self.result.is_ok()).then_some(self.permits)
    }

    /// Whether this receipt of a lone quota paid into a fixed window that is over at the wall time `now`. The
    /// limiter may have another quota by then, and so cannot tell.
    pub(crate) fn has_lapsed(&self, now: Timestamp) -> bool {
        let window = self.quotas().first().and_then(Window::of);
        window.is_some_and(|window| window.number_at(self.paid_at) < window.number_at(now))
    }

    /// Whether the permits were granted.
    ///
    /// # Errors
    /// They were refused.
    #[inline]
    pub fn result(&self) -> Result<(), Denied> {
        self.result
    }

    /// The cost that was asked for.
    #[must_use]
    pub fn cost(&self) -> u64 {
        self.permits
    }

    /// Records the cost in a receipt that was made from a `Result`, so that a limiter of your own knows
    /// what to settle or cancel. The receipts of this crate's limiters keep the cost that they paid.
    pub fn with_cost(self, cost: u64) -> Self {
        match self.plan {
            ReceiptPlan::Unknown => Self { permits: cost, ..self },
            _ => self,
        }
    }

    /// How long a granted spend waited for its permits. It is zero for a refusal.
    #[inline]
    #[must_use]
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// The quotas of the plan that answered, or the limiter's one quota.
    #[inline]
    pub fn quotas(&self) -> &[Quota] {
        match &self.plan {
            ReceiptPlan::Unknown => &[],
            ReceiptPlan::Lone(quota) => std::slice::from_ref(quota),
            #[cfg(feature = "keyed")]
            ReceiptPlan::Plan(plan) => plan.quotas(),
        }
    }

    /// What the key had left of each of the [`quotas`](Self::quotas) just after the spend. It is empty
    /// where the numbers are not known, as when a fallback answered for Redis.
    #[inline]
    #[must_use]
    pub fn balances(&self) -> &[Balance] {
        &self.balances
    }

    /// Whether a fallback granted or refused the spend, because Redis did not answer.
    #[inline]
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}

impl From<Result<(), Denied>> for Receipt {
    #[inline]
    fn from(result: Result<(), Denied>) -> Self {
        Self {
            result,
            waited: Duration::ZERO,
            balances: Balances::UNKNOWN,
            plan: ReceiptPlan::Unknown,
            permits: 0,
            paid_at: Timestamp::default(),
            serials: Serials::default(),
            is_fallback: result.is_err_and(|denied| denied.is_fallback()),
        }
    }
}
