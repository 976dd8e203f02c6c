//! The limiters that a layer can stand on.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::KeyedLimiter;
use crate::limiter::RateLimiter;
use crate::quota::Quota;
use crate::waiting::SharedBucket;

/// A limiter that can be asked about keys of type `K`. It cannot be implemented outside this crate.
///
/// | Limiter | `K` |
/// |---|---|
/// | [`RateLimiter`] | [`Global`] |
/// | [`KeyedLimiter<K>`] | its own |
/// | `RedisLimiter` | any that is `Display`, which is how it is sent |
/// | any of these in an [`Arc`], to keep a handle on it | the same |
pub trait Backend<K>: Decide<K> + Send + Sync + 'static {}

/// The one key of [`RateLimitLayer::global`](super::RateLimitLayer::global). On Redis it is `global`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Global;

impl fmt::Display for Global {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("global")
    }
}

/// Users cannot name this trait, which seals [`Backend`].
pub trait Decide<K> {
    #[doc(hidden)]
    fn decide(
        &self,
        key: K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send;
}

#[derive(Debug)]
pub struct Verdict {
    pub(super) quota: Quota,
    /// After a grant, if known: what is left, and how long it is until there is more.
    pub(super) answer: Result<Option<(u64, Duration)>, Denied>,
}

fn standing(bucket: &impl SharedBucket) -> Option<(u64, Duration)> {
    bucket.transact(|reading| Ok((None, (reading.available(), reading.until_more())))).ok()
}

impl<C: Clock> Backend<Global> for RateLimiter<C> {}

impl<C: Clock> Decide<Global> for RateLimiter<C> {
    async fn decide(&self, _: Global, permits: u64, max_wait: Duration) -> Verdict {
        let answer = match max_wait {
            Duration::ZERO => self.try_acquire_n(permits),
            _ => self.acquire_async_within(permits, max_wait).await.map(drop),
        };
        Verdict { quota: self.quota(), answer: answer.map(|()| standing(self)) }
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, C: Clock> Backend<K> for KeyedLimiter<K, C> {}

impl<K: Hash + Eq + Clone + Send + Sync, C: Clock> Decide<K> for KeyedLimiter<K, C> {
    async fn decide(&self, key: K, permits: u64, max_wait: Duration) -> Verdict {
        let answer = match max_wait {
            Duration::ZERO => self.try_acquire_n(&key, permits),
            _ => self.acquire_async_within(&key, permits, max_wait).await.map(drop),
        };
        Verdict { quota: self.quota(), answer: answer.map(|()| standing(&self.bucket(&key))) }
    }
}

#[cfg(feature = "redis")]
impl<K: fmt::Display> Backend<K> for crate::redis::RedisLimiter {}

#[cfg(feature = "redis")]
impl<K: fmt::Display> Decide<K> for crate::redis::RedisLimiter {
    fn decide(
        &self,
        key: K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        let answer = self.acquire_async_within(key.to_string(), permits, max_wait);
        async { Verdict { answer: answer.await.map(|grant| grant.standing), quota: self.quota() } }
    }
}

impl<K, B: Backend<K>> Backend<K> for Arc<B> {}

impl<K, B: Backend<K>> Decide<K> for Arc<B> {
    fn decide(
        &self,
        key: K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        B::decide(self, key, permits, max_wait)
    }
}
