//! The local limiter of plans, and waiting on a plan, which has no queue.

use std::any::Any;
use std::future::{poll_fn, ready};
use std::hash::Hash;
use std::time::Duration;

use super::{Backend, Decide};
use crate::arithmetic::Timestamp;
use crate::bucket::Bucket;
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::{MAX_QUOTAS, Plan};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::{Verdict, standing_of};
use crate::waiting::Timer;

/// Sleeps until each refusal's `retry_after` and tries again, for as long as that is within `max_wait`.
pub(super) async fn retry_within<F: Future<Output = Verdict>>(
    clock: &impl Clock,
    max_wait: Duration,
    attempt: impl Fn() -> F,
) -> Verdict {
    let (tick_length, start_tick) = (clock.tick_length(), clock.ticks());
    let (mut waited, mut timer) = (Duration::ZERO, Timer::default());
    loop {
        let verdict = attempt().await;
        let fits =
            |wait: &Duration| !max_wait.is_zero() && waited.saturating_add(*wait) <= max_wait;
        let Some(wait) = verdict.wait_needed().filter(fits) else {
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

fn check<K: Hash + Eq + Clone, C: Clock>(
    limiter: &PlanLimiter<K, C>,
    (key, plan): &(K, Plan),
    permits: u64,
) -> Verdict {
    // Copied out, so that the arithmetic is done under no lock.
    let (mut buckets, mut now) = ([Bucket::full(); MAX_QUOTAS], Timestamp::default());
    let answer = limiter.try_acquire_and_look(key, plan, permits, |seen, seen_at| {
        buckets.iter_mut().zip(seen).for_each(|(bucket, seen)| *bucket = *seen);
        now = seen_at;
    });
    let readings =
        buckets.iter().zip(plan.prepared()).map(|(bucket, quota)| bucket.read(quota, now));
    let standings = readings.map(|reading| Some(standing_of(&reading)));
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
        retry_within(self.clock(), max_wait, || ready(check(self, key, permits))).await
    }

    async fn charge(&self, (key, plan): &(K, Plan), permits: u64) -> Result<(), Denied> {
        self.charge(key, plan, permits)
    }

    async fn refund(&self, (key, plan): &(K, Plan), permits: u64) {
        self.refund(key, plan, permits);
    }

    fn policy(&self, (_, plan): &(K, Plan), _: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_quotas(plan.quotas())
    }

    fn bare_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
