//! The limiters on Redis. A key becomes text before any `await`, so it need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::future::poll_fn;
use std::time::Duration;

use super::{Backend, Decide};
use crate::clock::{Clock, Ticks, TokioClock};
use crate::error::Denied;
use crate::plan::Plan;
use crate::redis::{Grant, RedisLimiter, RedisPlanLimiter};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::{Standing, Verdict};
use crate::waiting::Timer;

fn verdict(
    answer: Result<Grant, Denied>,
    standings: impl IntoIterator<Item = Option<Standing>>,
) -> Verdict {
    let is_fallback = answer.is_ok_and(|grant| grant.is_fallback());
    Verdict { is_fallback, ..Verdict::new(answer.map(|grant| grant.waited()), standings) }
}

/// Sleeps until each refusal's `retry_after` and tries again, for as long as that is within `max_wait`.
async fn retry_within<F: Future<Output = Verdict>>(
    clock: &impl Clock,
    max_wait: Duration,
    attempt: impl Fn() -> F,
) -> Verdict {
    let (tick_length, start_tick) = (clock.tick_length(), clock.ticks());
    let (mut waited, mut timer) = (Duration::ZERO, Timer::default());
    loop {
        let verdict = attempt().await;
        let Some(wait) = verdict.wait_within(max_wait.saturating_sub(waited)) else {
            return Verdict { answer: verdict.answer.map(|_| waited), ..verdict };
        };
        let tick = clock.ticks();
        let wake_tick = tick.saturating_add(tick_length.ticks(wait));
        let slept = poll_fn(|context| timer.poll_until(context, clock, tick, wake_tick)).await;
        if let Err(denied) = slept {
            return Verdict { answer: Err(denied), ..verdict };
        }
        waited = tick_length.between(start_tick, clock.ticks());
    }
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
