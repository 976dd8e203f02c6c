//! The limiters on Redis. A key becomes text before any `await`, so it need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use super::{Backend, Decide};
use crate::error::Denied;
use crate::plan::{Plan, Receipt};
use crate::redis::{RedisLimiter, RedisPlanLimiter};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::Verdict;

fn verdict((receipt, waited): (Receipt, Duration)) -> Verdict {
    let standings =
        receipt.balances().iter().map(|balance| Some((balance.remaining(), balance.next_after())));
    let answer = receipt.result().map(|()| waited);
    Verdict { is_fallback: receipt.is_fallback(), ..Verdict::new(answer, standings) }
}

impl<K: Display> Backend<K> for RedisLimiter {}

impl<K: Display> Decide<K> for RedisLimiter {
    const IS_LOCAL: bool = false;

    fn check(&self, _: &K, _: u64) -> Option<Verdict> {
        None
    }

    fn acquire(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.spend_within(key, permits, max_wait).await) }
    }

    fn charge(&self, key: &K, permits: u64) -> impl Future<Output = Result<(), Denied>> + Send {
        self.charge(key.to_string(), permits)
    }

    fn refund(&self, key: &K, permits: u64) -> impl Future<Output = ()> + Send {
        let key = key.to_string();
        async move {
            let _counted_in_failures = self.refund(key, permits).await;
        }
    }

    fn policy(&self, _: &K, _: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_quotas(&[self.quota()])
    }
}

impl<K: Display + 'static> Backend<(K, Plan)> for RedisPlanLimiter {}

impl<K: Display + 'static> Decide<(K, Plan)> for RedisPlanLimiter {
    const IS_LOCAL: bool = false;

    fn check(&self, _: &(K, Plan), _: u64) -> Option<Verdict> {
        None
    }

    fn acquire(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.spend_within(key, plan, permits, max_wait).await) }
    }

    fn charge(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.charge(key.to_string(), plan, permits)
    }

    fn refund(&self, (key, plan): &(K, Plan), permits: u64) -> impl Future<Output = ()> + Send {
        let key = key.to_string();
        async move {
            let _counted_in_failures = self.refund(key, plan, permits).await;
        }
    }

    fn policy(&self, (_, plan): &(K, Plan), _: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_quotas(plan.quotas())
    }

    fn bare_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
