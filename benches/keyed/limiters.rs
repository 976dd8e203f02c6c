//! The limiters that are measured, each as a function that tries one key.
//!
//! Each earns so slowly that a refused key stays refused, and no key is full again and forgotten.

use std::hash::{BuildHasher, Hash};
use std::num::NonZeroU32;

use tickbucket::{KeyedLimiter, Plan, PlanLimiter, Quota};

/// Enough for every call of a run, if the calls are spread over 10,000 keys or more.
pub const GRANTING_BURST: u32 = 500_000;
/// Enough for every call of a run on one key.
pub const ONE_KEY_BURST: u32 = 2_000_000_000;
pub const REFUSING_BURST: u32 = 1;

pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

pub fn keyed<K: Key>(burst: u32, hasher: impl BuildHasher + Sync) -> impl Fn(&K) -> bool + Sync {
    let limiter = KeyedLimiter::<K>::new(quota(burst)).unwrap();
    let limiter = limiter.with_max_keys(usize::MAX).with_hasher(hasher);
    move |key| limiter.try_acquire(key).is_ok()
}

pub fn plan_of_two<K: Key>(burst: u32) -> impl Fn(&K) -> bool + Sync {
    let plan = Plan::new([quota(burst), "10G/day fixed".parse().unwrap()]).unwrap();
    let limiter = PlanLimiter::<K>::new().with_max_keys(usize::MAX);
    move |key| limiter.try_acquire(key, &plan).is_ok()
}

pub fn governor<K: Key>(
    burst: u32,
    hasher: impl BuildHasher + Clone + Default + Sync,
) -> impl Fn(&K) -> bool + Sync {
    let quota = governor::Quota::per_hour(NonZeroU32::new(per_hour(burst)).unwrap());
    let quota = quota.allow_burst(NonZeroU32::new(burst).unwrap());
    let limiter = governor::RateLimiter::dashmap_with_hasher(quota, hasher);
    move |key| limiter.check_key(key).is_ok()
}

fn quota(burst: u32) -> Quota {
    Quota::per_hour(per_hour(burst)).with_burst(burst)
}

/// A huge burst needs a higher rate, or it would take more centuries to earn than a limiter counts.
fn per_hour(burst: u32) -> u32 {
    burst.div_ceil(GRANTING_BURST)
}
