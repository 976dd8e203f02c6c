//! Several quotas that hold together.

#[cfg(any(feature = "async", feature = "keyed"))]
mod balance;
#[cfg(feature = "keyed")]
mod count_id;
#[cfg(any(feature = "async", feature = "keyed"))]
mod receipt;
#[cfg(feature = "keyed")]
mod terms;
mod text;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::bucket::PreparedQuota;
use crate::quota::{Policy, Quota, QuotaError};
#[cfg(any(feature = "async", feature = "keyed"))]
pub(crate) use balance::Balances;
#[cfg(any(feature = "async", feature = "keyed"))]
pub use {balance::Balance, receipt::Receipt};
#[cfg(feature = "keyed")]
pub(crate) use {
    count_id::{CountId, slot_order},
    receipt::{ReceiptPlan, Serials},
};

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
    /// Each quota is in an `Arc` of its own, since a key's count may point to it after the key has left the plan.
    #[cfg(feature = "keyed")]
    prepared: Box<[Arc<PreparedQuota>]>,
    #[cfg(feature = "keyed")]
    count_ids: Box<[CountId]>,
    /// Whether it stands for the one quota of a limiter that takes no plans.
    #[cfg(feature = "keyed")]
    is_lone: bool,
}

impl Plan {
    /// A plan of 1 to 8 quotas.
    ///
    /// # Errors
    /// There are none or too many, or one of them is a warm-up or does not start full. The reason
    /// for the last two is that a limiter forgets a key that is full, and treats a new key as full.
    pub fn new(quotas: impl IntoIterator<Item = Quota>) -> Result<Self, QuotaError> {
        Self::of(quotas, false)
    }

    fn of(quotas: impl IntoIterator<Item = Quota>, _is_lone: bool) -> Result<Self, QuotaError> {
        let written: Box<[Quota]> = quotas.into_iter().take(MAX_QUOTAS + 1).collect();
        if !(1..=MAX_QUOTAS).contains(&written.len()) {
            return Err(QuotaError::new(format_args!(
                "a plan must have from 1 to {MAX_QUOTAS} quotas"
            )));
        }
        let prepare = |quota: &Quota| {
            quota.check_forgettable().and_then(|()| quota.prepare_for_plan()).map(Arc::new)
        };
        let _prepared: Box<[Arc<PreparedQuota>]> =
            written.iter().map(prepare).collect::<Result<_, _>>()?;
        Ok(Self(Arc::new(Quotas {
            written,
            #[cfg(feature = "keyed")]
            count_ids: count_id::count_ids(&_prepared),
            #[cfg(feature = "keyed")]
            prepared: _prepared,
            #[cfg(feature = "keyed")]
            is_lone: _is_lone,
        })))
    }

    /// The quotas, in the order in which they were given.
    pub fn quotas(&self) -> &[Quota] {
        &self.0.written
    }

    /// Whether `other` is a clone of this plan, which is quicker to tell than whether it is equal.
    #[inline]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A plan of one quota.
///
/// A key starts full and has no warm-up, so [`Plan::new`] refuses a quota that needs either. This cannot fail,
/// and makes such a quota stricter instead. `10/s initial 2` gets a burst of 2, `10/s initial 0` a burst of 1,
/// and `100/day fixed initial 5` an allowance of 5. A warm-up stays at its cold rate.
impl From<Quota> for Plan {
    fn from(quota: Quota) -> Self {
        let initial = quota.initial.unwrap_or(0);
        let stricter = || match quota.policy {
            Policy::WarmUp { cold_factor, .. } => {
                let cold = Quota::smooth(quota.rate() / cold_factor.0)?.with_burst(0);
                Ok(if quota.counts_calls { cold.counting_calls() } else { cold })
            }
            Policy::FixedWindow => Ok(quota.with_allowance(initial.into())),
            Policy::PayFirst => Ok(quota.with_burst(initial.max(1)).with_initial(initial.max(1))),
            _ => Ok(quota.with_burst(initial)),
        };
        let plan = Self::new([quota]).or_else(|_| Self::new([stricter()?]));
        // A cold rate may be too low for any quota.
        plan.unwrap_or_else(|_| Quota::per_second(0).into())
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
