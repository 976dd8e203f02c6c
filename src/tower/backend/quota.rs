//! The local limiters of one quota.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::{Backend, Decide, Global};
use crate::arithmetic::{Reading, Version};
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::{KeyBucket, KeyedLimiter};
use crate::limiter::RateLimiter;
use crate::plan::{Balance, Balances};
use crate::tower::policy::{HeaderPolicies, HeaderPolicyRef};
use crate::tower::verdict::{Payment, Verdict};
use crate::waiting::{QueuedBucket, SharedBucket, WaitOptions, acquire_in_queue};

/// What a verdict says of a bucket: its balance, the version of its quota, and the tick.
type Sight = (Balance, Version, u64);

#[inline]
fn sight(reading: &Reading<'_>) -> Sight {
    (Balance::of(reading), reading.rules.changed_in, reading.tick)
}

#[inline]
fn verdict(answer: Result<Duration, Denied>, sight: Option<Sight>) -> Verdict {
    let (_, version, tick) = sight.unwrap_or((Balance::EMPTY, Version::default(), 0));
    let balances = Balances::from_iter(sight.map(|(balance, ..)| balance));
    Verdict { answer, balances, version, payment: Payment { tick, is_fallback: false } }
}

/// Takes `permits` at once if they are due within `max_wait`, into debt if need be. For 0 permits it
/// only reads the bucket.
#[inline]
fn reserve(bucket: &impl SharedBucket, permits: u64, max_wait: Duration) -> Verdict {
    let mut seen = None;
    let answer = bucket.transact(|reading| {
        let taken = (permits > 0).then(|| reading.take(permits, max_wait)).transpose();
        let Ok(Some(taken)) = taken else {
            seen = Some(sight(reading));
            return taken.map(|_| (None, Duration::ZERO));
        };
        seen = Some(sight(&reading.rules.read(taken.state, reading.tick)));
        Ok((Some(taken.state), taken.wait))
    });
    verdict(answer, seen)
}

async fn acquire(bucket: &impl QueuedBucket, permits: u64, max_wait: Duration) -> Verdict {
    let options = WaitOptions::new().with_max_wait(max_wait);
    let turn = acquire_in_queue(bucket, permits, options, false).await;
    reserve(bucket, 0, Duration::ZERO).after(turn)
}

/// A try that takes the key's quick path. `None` if the key is new or has waiters.
#[inline]
fn check_key<K: Hash + Eq + Clone, C: Clock, S: BuildHasher>(
    bucket: &KeyBucket<'_, K, C, S, K>,
    permits: u64,
) -> Option<Verdict> {
    let mut seen = None;
    let answer = bucket.check_and_look(permits, |reading| seen = Some(sight(reading)))?;
    Some(verdict(answer.map(|()| Duration::ZERO), seen))
}

impl<C: Clock> Backend<Global> for RateLimiter<C> {}

impl<C: Clock> Decide<Global> for RateLimiter<C> {
    fn try_acquire(&self, _: &Global, permits: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(permits))
    }

    fn check(&self, _: &Global, permits: u64) -> Option<Verdict> {
        Some(reserve(self, permits, Duration::ZERO))
    }

    async fn acquire(&self, _: &Global, permits: u64, max_wait: Duration) -> Verdict {
        if max_wait.is_zero() && !self.has_waiters() {
            return reserve(self, permits, max_wait);
        }
        acquire(self, permits, max_wait).await
    }

    async fn rehearse(&self, _: &Global, permits: u64, max_wait: Duration) -> Verdict {
        reserve(self, permits, max_wait)
    }

    async fn give_back(&self, _: &Global, permits: u64, payment: Payment) {
        self.return_permits(permits, payment.tick);
    }

    fn policy(&self, _: &Global, verdict: &Verdict, policies: &HeaderPolicies) -> HeaderPolicyRef {
        policies.of_version(verdict.version, || self.quota())
    }
}

impl<K, C: Clock, S> Backend<K> for KeyedLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
}

impl<K, C: Clock, S> Decide<K> for KeyedLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync,
    S: BuildHasher + Sync,
{
    fn try_acquire(&self, key: &K, permits: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, permits))
    }

    fn check(&self, key: &K, permits: u64) -> Option<Verdict> {
        let bucket = self.bucket(key);
        check_key(&bucket, permits).or_else(|| Some(reserve(&bucket, permits, Duration::ZERO)))
    }

    async fn acquire(&self, key: &K, permits: u64, max_wait: Duration) -> Verdict {
        let bucket = self.bucket(key);
        match max_wait.is_zero().then(|| check_key(&bucket, permits)).flatten() {
            Some(verdict) => verdict,
            None => acquire(&bucket, permits, max_wait).await,
        }
    }

    async fn rehearse(&self, key: &K, permits: u64, max_wait: Duration) -> Verdict {
        reserve(&self.bucket(key), permits, max_wait)
    }

    async fn give_back(&self, key: &K, permits: u64, payment: Payment) {
        self.bucket(key).return_permits(permits, payment.tick);
    }

    fn policy(&self, _: &K, verdict: &Verdict, policies: &HeaderPolicies) -> HeaderPolicyRef {
        policies.of_version(verdict.version, || self.quota())
    }
}
