//! The local limiter of plans.

use std::any::Any;
use std::hash::Hash;
use std::time::Duration;

use super::plan_queue::PlanQueue;
use super::{Backend, Decide};
use crate::arithmetic::Reading;
use crate::bucket::Bucket;
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::{MAX_QUOTAS, Plan};
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::{Verdict, standing_of};
use crate::units::Timestamp;

/// Tries for `permits`, and reads each quota's bucket as that leaves it.
#[inline]
fn try_and_read<'a, K: Hash + Eq + Clone, C: Clock>(
    limiter: &PlanLimiter<K, C>,
    (key, plan): &'a (K, Plan),
    permits: u64,
) -> (Result<(), Denied>, impl Iterator<Item = Reading<'a>> + Clone) {
    // Copied out, so that the arithmetic is done under no lock.
    let (mut buckets, mut now) = ([Bucket::full(); MAX_QUOTAS], Timestamp::default());
    let answer = limiter.try_acquire_and_look(key, plan, permits, |seen, seen_at| {
        buckets.iter_mut().zip(seen).for_each(|(bucket, seen)| *bucket = *seen);
        now = seen_at;
    });
    let buckets = buckets.into_iter().zip(plan.prepared());
    (answer, buckets.map(move |(bucket, quota)| bucket.read(quota, now)))
}

pub(super) fn check<K: Hash + Eq + Clone, C: Clock>(
    limiter: &PlanLimiter<K, C>,
    key: &(K, Plan),
    permits: u64,
) -> Verdict {
    let (answer, readings) = try_and_read(limiter, key, permits);
    let standings = readings.map(|reading| Some(standing_of(&reading)));
    Verdict::new(answer.map(|()| Duration::ZERO), standings)
}

/// The refusal of `permits` that stand behind `ahead_permits`, which lasts at least as long as that
/// of the first in the queue. Its wait may be too short, since each quota is asked alone.
pub(super) fn check_behind<K: Hash + Eq + Clone, C: Clock>(
    limiter: &PlanLimiter<K, C>,
    key: &(K, Plan),
    permits: u64,
    ahead_permits: u128,
    first_refusal: Denied,
) -> Verdict {
    let (_, readings) = try_and_read(limiter, key, 0);
    let refusals = readings.clone().enumerate().filter_map(|(index, reading)| {
        Some(reading.behind(ahead_permits).take(permits, Duration::ZERO).err()?.in_quota(index))
    });
    let standings = readings.map(|reading| Some(standing_of(&reading)));
    Verdict::new(Err(refusals.fold(first_refusal, Denied::longer)), standings)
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
        PlanQueue::new(self, key).acquire(permits, max_wait).await
    }

    async fn charge(&self, (key, plan): &(K, Plan), permits: u64) -> Result<(), Denied> {
        self.charge(key, plan, permits)
    }

    async fn refund(&self, key: &(K, Plan), permits: u64) {
        PlanQueue::new(self, key).refund(permits);
    }

    fn policy(&self, (_, plan): &(K, Plan), _: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_quotas(plan.quotas())
    }

    fn bare_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
