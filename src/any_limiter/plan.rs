//! `PlanLimiter`.

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Limiter;
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::{Balances, Plan, Receipt, ReceiptPlan};
use crate::units::Timestamp;
use crate::waiting::{WaitOptions, acquire_in_queue};

const NO_REPORT: (Balances, Timestamp) = (Balances::UNKNOWN, Timestamp::from_nanos(0));

#[inline]
fn receipt(
    plan: &Plan,
    cost: u64,
    answer: Result<Duration, Denied>,
    (balances, paid_at): (Balances, Timestamp),
) -> Receipt {
    Receipt {
        result: answer.map(drop),
        waited: answer.unwrap_or_default(),
        balances,
        plan: ReceiptPlan::Plan(plan.clone()),
        permits: cost,
        paid_at,
        is_fallback: false,
    }
}

impl<K, C: Clock, S> Limiter<(K, Plan)> for PlanLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    async fn spend_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        options: WaitOptions,
    ) -> Receipt {
        let turn = acquire_in_queue(&self.key(key, plan), cost, options, false).await;
        let paid_at = Timestamp::from_nanos(turn.map_or(0, |turn| turn.paid_tick));
        receipt(plan, cost, turn.map(|turn| turn.wait), (self.read_balances(key, plan), paid_at))
    }

    async fn settle_async(
        &self,
        (key, _): &(K, Plan),
        receipt: Receipt,
        cost: u64,
    ) -> Result<(), Denied> {
        self.settle(key, receipt, cost)
    }

    async fn cancel_async(&self, (key, _): &(K, Plan), receipt: Receipt) -> Result<(), Denied> {
        self.cancel(key, receipt);
        Ok(())
    }

    async fn pause_for_async(&self, (key, _): &(K, Plan), pause: Duration) -> Result<(), Denied> {
        self.pause_for(key, pause)
    }

    #[inline]
    fn spend_now(&self, (key, plan): &(K, Plan), cost: u64, max_wait: Duration) -> Option<Receipt> {
        if max_wait.is_zero() {
            return Some(self.spend(key, plan, cost));
        }
        let mut report = NO_REPORT;
        self.key(key, plan).check_and_report(cost, &mut report)?.ok()?;
        Some(receipt(plan, cost, Ok(Duration::ZERO), report))
    }

    #[inline]
    fn check_now(&self, (key, plan): &(K, Plan), cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, plan, cost))
    }

    async fn rehearse_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        max_wait: Duration,
    ) -> Receipt {
        let mut report = NO_REPORT;
        let answer = self.key(key, plan).try_in_full(cost, max_wait, Some(&mut report));
        receipt(plan, cost, answer, report)
    }

    fn shown_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
