//! The limiters on Redis. A key becomes text before any `await`, so it need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use super::{Backend, Decide};
use crate::arithmetic::Version;
use crate::plan::{Balances, Plan, Receipt};
use crate::redis::{RedisLimiter, RedisPlanLimiter};
use crate::tower::policy::{HeaderPolicies, HeaderPolicyRef};
use crate::tower::verdict::{Payment, Verdict};
use crate::units::Timestamp;

fn verdict((receipt, waited): (Receipt, Duration)) -> Verdict {
    let Receipt { result, balances, paid_at, is_fallback, .. } = receipt;
    let payment = Payment { tick: paid_at.as_nanos(), is_fallback };
    Verdict { answer: result.map(|()| waited), balances, version: Version::default(), payment }
}

fn receipt(plan: Plan, permits: u64, Payment { tick, is_fallback }: Payment) -> Receipt {
    let (balances, paid_at) = (Balances::UNKNOWN, Timestamp::from_nanos(tick));
    Receipt { result: Ok(()), balances, plan, permits, paid_at, is_fallback }
}

impl<K: Display> Backend<K> for RedisLimiter {}

impl<K: Display> Decide<K> for RedisLimiter {
    const IS_LOCAL: bool = false;

    fn acquire(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.spend_within(key, permits, max_wait).await) }
    }

    fn rehearse(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.rehearse(key, permits, max_wait).await) }
    }

    fn give_back(
        &self,
        key: &K,
        permits: u64,
        payment: Payment,
    ) -> impl Future<Output = ()> + Send {
        let key = key.to_string();
        async move {
            let Ok(plan) = Plan::new([self.quota()]) else { return };
            let _counted_in_failures = self.cancel(key, receipt(plan, permits, payment)).await;
        }
    }

    fn policy(&self, _: &K, _: &Verdict, policies: &HeaderPolicies) -> HeaderPolicyRef {
        policies.of_quotas(&[self.quota()])
    }
}

impl<K: Display + 'static> Backend<(K, Plan)> for RedisPlanLimiter {}

impl<K: Display + 'static> Decide<(K, Plan)> for RedisPlanLimiter {
    const IS_LOCAL: bool = false;

    fn acquire(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.spend_within(key, plan, permits, max_wait).await) }
    }

    fn rehearse(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let key = key.to_string();
        async move { verdict(self.rehearse(key, plan, permits, max_wait).await) }
    }

    fn give_back(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        payment: Payment,
    ) -> impl Future<Output = ()> + Send {
        let (key, receipt) = (key.to_string(), receipt(plan.clone(), permits, payment));
        async move {
            let _counted_in_failures = self.cancel(key, receipt).await;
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
