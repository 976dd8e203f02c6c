//! The local limiter of plans.

use std::any::Any;
use std::hash::Hash;
use std::time::Duration;

use super::{Backend, Decide};
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::{Balances, Plan};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::Verdict;
use crate::units::Timestamp;
use crate::waiting::{WaitOptions, acquire};

fn check<K: Hash + Eq + Clone, C: Clock>(
    limiter: &PlanLimiter<K, C>,
    (key, plan): &(K, Plan),
    permits: u64,
) -> Verdict {
    let mut report = (Balances::UNKNOWN, Timestamp::default());
    let answer = limiter.key(key, plan).try_and_report(permits, &mut report);
    let standings =
        report.0.iter().map(|balance| Some((balance.remaining(), balance.next_after())));
    Verdict::new(answer.map(|()| Duration::ZERO), standings)
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, C: Clock> Backend<(K, Plan)>
    for PlanLimiter<K, C>
{
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, C: Clock> Decide<(K, Plan)>
    for PlanLimiter<K, C>
{
    fn check(&self, key: &(K, Plan), permits: u64) -> Option<Verdict> {
        Some(check(self, key, permits))
    }

    async fn acquire(&self, key: &(K, Plan), permits: u64, max_wait: Duration) -> Verdict {
        if max_wait.is_zero() {
            return check(self, key, permits);
        }
        let options = WaitOptions::new().with_max_wait(max_wait);
        let answer = acquire(&self.key(&key.0, &key.1), permits, options).await;
        Verdict { answer, ..check(self, key, 0) }
    }

    async fn charge(&self, (key, plan): &(K, Plan), permits: u64) -> Result<(), Denied> {
        self.charge(key, plan, permits)
    }

    async fn refund(&self, key: &(K, Plan), permits: u64) {
        self.refund(&key.0, &key.1, permits);
    }

    fn policy(&self, (_, plan): &(K, Plan), _: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_quotas(plan.quotas())
    }

    fn bare_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
