//! The local limiters of one quota, which have a queue.

use std::hash::Hash;
use std::time::Duration;

use super::{Backend, Decide, Global};
use crate::arithmetic::Version;
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::KeyedLimiter;
use crate::limiter::RateLimiter;
use crate::tower::policy::{Policies, PolicyRef};
use crate::tower::verdict::{Standing, Verdict, standing_of};
use crate::waiting::{self, QueuedBucket, SharedBucket};

#[inline]
fn check(bucket: &impl SharedBucket, permits: u64) -> Verdict {
    let mut version = Version::default();
    let standing = bucket.transact(|reading| {
        version = reading.rules.changed_in;
        if permits == 0 {
            return Ok((None, standing_of(reading)));
        }
        let state = reading.take(permits, Duration::ZERO)?.state;
        Ok((Some(state), standing_of(&reading.rules.read(state, reading.tick))))
    });
    verdict(standing, version)
}

#[inline]
fn verdict(standing: Result<Standing, Denied>, version: Version) -> Verdict {
    Verdict { version, ..Verdict::new(standing.map(|_| Duration::ZERO), [standing.ok()]) }
}

async fn acquire(bucket: &impl QueuedBucket, permits: u64, max_wait: Duration) -> Verdict {
    if max_wait.is_zero() && !bucket.has_waiters() {
        return check(bucket, permits);
    }
    let answer =
        waiting::acquire(bucket, permits, waiting::WaitOptions::new().with_max_wait(max_wait))
            .await;
    Verdict { answer, ..check(bucket, 0) }
}

impl<C: Clock> Backend<Global> for RateLimiter<C> {}

impl<C: Clock> Decide<Global> for RateLimiter<C> {
    fn check(&self, _: &Global, permits: u64) -> Option<Verdict> {
        Some(check(self, permits))
    }

    async fn acquire(&self, _: &Global, permits: u64, max_wait: Duration) -> Verdict {
        acquire(self, permits, max_wait).await
    }

    async fn charge(&self, _: &Global, permits: u64) -> Result<(), Denied> {
        self.charge(permits)
    }

    async fn refund(&self, _: &Global, permits: u64) {
        self.refund(permits);
    }

    fn policy(&self, _: &Global, verdict: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_version(verdict.version, || self.quota())
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, C: Clock> Backend<K> for KeyedLimiter<K, C> {}

impl<K: Hash + Eq + Clone + Send + Sync, C: Clock> Decide<K> for KeyedLimiter<K, C> {
    fn check(&self, key: &K, permits: u64) -> Option<Verdict> {
        let bucket = self.bucket(key);
        let mut found = None;
        let answer = bucket.check_and_look(permits, |answer, reading| {
            found = Some((answer.map(|()| standing_of(reading)), reading.rules.changed_in));
        });
        Some(match answer.and(found) {
            Some((standing, version)) => verdict(standing, version),
            None => check(&bucket, permits),
        })
    }

    async fn acquire(&self, key: &K, permits: u64, max_wait: Duration) -> Verdict {
        acquire(&self.bucket(key), permits, max_wait).await
    }

    async fn charge(&self, key: &K, permits: u64) -> Result<(), Denied> {
        self.charge(key, permits)
    }

    async fn refund(&self, key: &K, permits: u64) {
        self.refund(key, permits);
    }

    fn policy(&self, _: &K, verdict: &Verdict, policies: &Policies) -> PolicyRef {
        policies.of_version(verdict.version, || self.quota())
    }
}
