//! Several quotas that hold together.

#[cfg(any(feature = "async", feature = "keyed"))]
mod balance;
#[cfg(any(feature = "async", feature = "keyed"))]
mod receipt;
mod text;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::bucket::PreparedQuota;
use crate::quota::{Quota, QuotaError};
#[cfg(any(feature = "async", feature = "keyed"))]
pub use {balance::Balance, receipt::Receipt};
#[cfg(any(feature = "async", feature = "keyed"))]
pub(crate) use {balance::Balances, receipt::ReceiptPlan};

pub(crate) const MAX_QUOTAS: usize = 8;

/// Several quotas that a request must pass together, such as 10 a second and 1,000 a day. It is
/// what a `PlanLimiter` is given with each call, and is cheap to clone.
///
/// Its text is that of its quotas, with `;` or a line break between them. `Display` writes text
/// that reads back as an equal plan.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{Plan, Quota};
///
/// let daily = Quota::fixed_window(1000, Duration::from_secs(86_400))?;
/// let plan = Plan::new([Quota::per_second(10), daily])?;
/// assert_eq!("10/s; 1000/day fixed".parse(), Ok(plan));
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
#[derive(Clone)]
pub struct Plan(Arc<Quotas>);

struct Quotas {
    written: Box<[Quota]>,
    /// Each quota is in an `Arc` of its own, since a key may remember its bucket after it leaves the plan.
    prepared: Box<[Arc<PreparedQuota>]>,
}

impl Plan {
    /// A plan of 1 to 8 quotas.
    ///
    /// # Errors
    /// There are none or too many, or one of them is a warm-up or does not start full. The reason
    /// for the last two is that a limiter forgets a key that is full, and treats a new key as full.
    pub fn new(quotas: impl IntoIterator<Item = Quota>) -> Result<Self, QuotaError> {
        let written: Box<[Quota]> = quotas.into_iter().take(MAX_QUOTAS + 1).collect();
        if !(1..=MAX_QUOTAS).contains(&written.len()) {
            return Err(QuotaError::new(format_args!(
                "a plan must have from 1 to {MAX_QUOTAS} quotas"
            )));
        }
        let prepare = |quota: &Quota| {
            quota.check_forgettable().and_then(|()| quota.prepare_for_plan()).map(Arc::new)
        };
        let prepared = written.iter().map(prepare).collect::<Result<_, _>>()?;
        Ok(Self(Arc::new(Quotas { written, prepared })))
    }

    /// The quotas, in the order in which they were given.
    pub fn quotas(&self) -> &[Quota] {
        &self.0.written
    }

    #[cfg_attr(not(feature = "keyed"), expect(dead_code, reason = "only limiters read them"))]
    #[inline]
    pub(crate) fn prepared(&self) -> &[Arc<PreparedQuota>] {
        &self.0.prepared
    }

    /// Whether `other` is a clone of this plan, which is quicker to tell than whether it is equal.
    #[inline]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl PartialEq for Plan {
    fn eq(&self, other: &Self) -> bool {
        self.is_clone_of(other) || self.quotas() == other.quotas()
    }
}

impl Eq for Plan {}

impl Hash for Plan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.quotas().hash(state);
    }
}
