//! The limiters on Redis. A key becomes text before any `await`, so the key need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use super::{Backend, Decide};
use crate::arithmetic::Version;
use crate::plan::{Plan, Receipt};
use crate::redis::{RedisLimiter, RedisPlanLimiter};
use crate::tower::policy::{HeaderPolicies, HeaderPolicyRef};
use crate::tower::verdict::{Payment, Verdict};
use crate::units::Timestamp;

async fn verdict(answer: impl Future<Output = (Receipt, Duration)>) -> Verdict {
    let (Receipt { result, balances, paid_at, is_fallback, .. }, waited) = answer.await;
    let payment = Payment { tick: paid_at.as_nanos(), is_fallback };
    Verdict { answer: result.map(|()| waited), balances, version: Version::default(), payment }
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
        verdict(self.layer_key(key.to_string()).acquire(permits, max_wait))
    }

    fn rehearse(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        verdict(self.layer_key(key.to_string()).rehearse(permits, max_wait))
    }

    fn give_back(
        &self,
        key: &K,
        permits: u64,
        payment: Payment,
    ) -> impl Future<Output = ()> + Send {
        let paid_at = Timestamp::from_nanos(payment.tick);
        self.layer_key(key.to_string()).give_back(permits, paid_at, payment.is_fallback)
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
        verdict(self.layer_key(key.to_string(), plan).acquire(permits, max_wait))
    }

    fn rehearse(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        verdict(self.layer_key(key.to_string(), plan).rehearse(permits, max_wait))
    }

    fn give_back(
        &self,
        (key, plan): &(K, Plan),
        permits: u64,
        payment: Payment,
    ) -> impl Future<Output = ()> + Send {
        let paid_at = Timestamp::from_nanos(payment.tick);
        self.layer_key(key.to_string(), plan).give_back(permits, paid_at, payment.is_fallback)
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
