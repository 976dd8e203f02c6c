//! The plan limiter's verbs for billing: balances and receipts.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::PlanLimiter;
use super::account::Account;
use crate::clock::Clock;
use crate::error::Denied;
use crate::plan::{Balance, Balances, Plan, Receipt, ReceiptPlan};
use crate::units::Timestamp;

impl<K: Hash + Eq, C: Clock, S: BuildHasher> PlanLimiter<K, C, S> {
    /// What `key` has left of each of `plan`'s quotas, in the plan's order, at one instant. It takes
    /// nothing, and does not move the key to `plan`. A new key that the cap shuts out has nothing left.
    ///
    /// ```
    /// # use tickbucket::{Plan, PlanLimiter};
    /// let (limiter, plan) = (PlanLimiter::<u64>::new(), "10/h; 1000/week".parse::<Plan>()?);
    /// limiter.try_acquire_n(&7, &plan, 4)?;
    /// let left: Vec<u64> = limiter.balances(&7, &plan).iter().map(|it| it.remaining()).collect();
    /// assert_eq!(left, [6, 996]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn balances<Q>(&self, key: &Q, plan: &Plan) -> Vec<Balance>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.read_balances(key, plan).to_vec()
    }

    pub(crate) fn read_balances<Q>(&self, key: &Q, plan: &Plan) -> Balances
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let key = self.key(key, plan);
        let balances = key.look(Account::balances).unwrap_or(Balances::UNKNOWN);
        // A plan that counts nothing needs no place.
        let needs_place = plan.prepared().iter().any(|quota| quota.rules.keeps_count());
        match needs_place.then(|| key.map.find_place(key.key, key.hash)) {
            Some(Err(denied)) => shut_out(plan, denied),
            _ => balances,
        }
    }

    /// [`try_acquire_n`](Self::try_acquire_n), which in the same step also reports the balances that
    /// it leaves. The receipt can [`settle`](Self::settle) or [`cancel`](Self::cancel) the spend.
    ///
    /// ```
    /// # use tickbucket::{Plan, PlanLimiter};
    /// let (limiter, plan) = (PlanLimiter::<u64>::new(), "1000/week".parse::<Plan>()?);
    /// let receipt = limiter.spend(&7, &plan, 800); // an estimate
    /// receipt.result()?;
    /// assert_eq!(receipt.balances()[0].remaining(), 200);
    /// limiter.settle(&7, receipt, 500)?; // the true cost
    /// assert_eq!(limiter.available(&7, &plan), 500);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn spend<Q>(&self, key: &Q, plan: &Plan, permits: u64) -> Receipt
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut report = (Balances::UNKNOWN, Timestamp::default());
        let result = self.key(key, plan).try_and_report(permits, &mut report);
        let balances = match result {
            Err(denied) if report.0.is_empty() => shut_out(plan, denied),
            _ => report.0,
        };
        Receipt {
            result,
            balances,
            waited: Duration::ZERO,
            plan: ReceiptPlan::Plan(plan.clone()),
            permits,
            paid_at: report.1,
            is_fallback: false,
        }
    }

    /// Charges or gives back the difference between what `receipt` paid and `true_cost`. A quota that
    /// counts calls is left alone, and so is everything if the spend was refused.
    ///
    /// Nothing goes back to a fixed window that began after the spend, and an extra charge goes to the
    /// window of now. With another key's receipt it acts on `key` all the same.
    ///
    /// # Errors
    /// As for [`charge`](Self::charge).
    pub fn settle<Q>(&self, key: &Q, receipt: Receipt, true_cost: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let Receipt { result: Ok(()), plan, permits, paid_at, .. } = &receipt else {
            return Ok(());
        };
        if true_cost < *permits {
            self.key(key, plan).give_back(permits - true_cost, 0, *paid_at);
        }
        self.charge(key, plan, true_cost.saturating_sub(*permits))
    }

    /// Gives back all that `receipt` paid, the call itself included, because the work never happened.
    /// Nothing goes back to a fixed window that began after the spend.
    pub fn cancel<Q>(&self, key: &Q, receipt: Receipt)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if receipt.result.is_ok() && receipt.permits > 0 {
            self.key(key, &receipt.plan).give_back(receipt.permits, 1, receipt.paid_at);
        }
    }
}

/// The balances of a new key for which the cap has no place.
fn shut_out(plan: &Plan, denied: Denied) -> Balances {
    let wait = denied.retry_after().unwrap_or(Duration::ZERO);
    plan.quotas().iter().map(|_| Balance::new(0, 0, wait, wait)).collect()
}
