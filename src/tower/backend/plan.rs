//! The local limiter of plans.

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::{Backend, Decide};
use crate::arithmetic::Version;
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::{Balances, Plan};
use crate::tower::policy::{HeaderPolicies, HeaderPolicyRef};
use crate::tower::verdict::{Payment, Verdict};
use crate::units::Timestamp;
use crate::waiting::{WaitOptions, acquire_in_queue};

const NO_REPORT: (Balances, Timestamp) = (Balances::UNKNOWN, Timestamp::from_nanos(0));

#[inline]
fn verdict(answer: Result<Duration, Denied>, (balances, at): (Balances, Timestamp)) -> Verdict {
    let payment = Payment { tick: at.as_nanos(), is_fallback: false };
    Verdict { answer, balances, version: Version::default(), payment }
}

impl<K, C: Clock, S> Backend<(K, Plan)> for PlanLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
}

impl<K, C: Clock, S> Decide<(K, Plan)> for PlanLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Sync,
{
    fn try_acquire(&self, (key, plan): &(K, Plan), permits: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, plan, permits))
    }

    fn check(&self, (key, plan): &(K, Plan), permits: u64) -> Option<Verdict> {
        let mut report = NO_REPORT;
        let answer = self.key(key, plan).try_and_report(permits, &mut report);
        Some(verdict(answer.map(|()| Duration::ZERO), report))
    }

    async fn acquire(&self, (key, plan): &(K, Plan), permits: u64, max_wait: Duration) -> Verdict {
        let (plan_key, mut report) = (self.key(key, plan), NO_REPORT);
        if max_wait.is_zero()
            && let Some(answer) = plan_key.check_and_report(permits, &mut report)
        {
            return verdict(answer.map(|()| Duration::ZERO), report);
        }
        let options = WaitOptions::new().with_max_wait(max_wait);
        let turn = acquire_in_queue(&plan_key, permits, options, false).await;
        report.0 = self.read_balances(key, plan);
        verdict(Ok(Duration::ZERO), report).after(turn)
    }

    async fn rehearse(&self, (key, plan): &(K, Plan), permits: u64, max_wait: Duration) -> Verdict {
        let mut report = NO_REPORT;
        let answer = self.key(key, plan).try_in_full(permits, max_wait, Some(&mut report));
        verdict(answer, report)
    }

    async fn give_back(&self, (key, plan): &(K, Plan), permits: u64, payment: Payment) {
        if permits > 0 {
            self.key(key, plan).give_back(permits, 1, Timestamp::from_nanos(payment.tick));
        }
    }

    fn policy(
        &self,
        (_, plan): &(K, Plan),
        _: &Verdict,
        policies: &HeaderPolicies,
    ) -> HeaderPolicyRef {
        policies.of_quotas(plan.quotas())
    }

    fn bare_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
