//! The limiters on Redis. A key becomes text before any `await`, so it need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use super::plan::retry_within;
use super::{Backend, Decide};
use crate::clock::TokioClock;
use crate::error::Denied;
use crate::plan::Plan;
use crate::redis::{Grant, RedisLimiter, RedisPlanLimiter};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::{Standing, Verdict};

fn verdict(
    answer: Result<Grant, Denied>,
    standings: impl IntoIterator<Item = Option<Standing>>,
) -> Verdict {
    let is_fallback = answer.is_ok_and(|grant| grant.is_fallback());
    Verdict { is_fallback, ..Verdict::new(answer.map(|grant| grant.waited()), standings) }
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
        async move {
            let answer = self.acquire_async_within(key, permits, max_wait).await;
            verdict(answer, [answer.ok().and_then(|grant| grant.standing)])
        }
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
        async move {
            let attempt = || async {
                let (answer, standings) =
                    self.try_acquire_with_standings(key.as_bytes(), plan, permits).await;
                verdict(answer, standings)
            };
            retry_within(&TokioClock::new(), max_wait, attempt).await
        }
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
