//! The limiters that a layer can stand on.

mod plan;
mod quota;
#[cfg(feature = "redis")]
mod redis;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::policy::{Policies, PolicyRef};
use super::verdict::Verdict;
use crate::error::Denied;

/// A limiter that can be asked about a `K`. It cannot be implemented outside this crate.
///
/// | Limiter | `K` |
/// |---|---|
/// | [`RateLimiter`](crate::RateLimiter) | [`Global`] |
/// | [`KeyedLimiter`](crate::KeyedLimiter) | its key |
/// | [`PlanLimiter`](crate::PlanLimiter) | its key and a plan, as `(key, plan)` |
/// | `RedisLimiter` | any key that is `Display`, which is how it is sent |
/// | `RedisPlanLimiter` | such a key and a plan, as `(key, plan)` |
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
#[doc(hidden)]
pub trait Decide<K> {
    /// Whether [`check`](Self::check) answers.
    const IS_LOCAL: bool = true;

    /// Tries for `permits`, and reads the standing in the same look. Like any try, it may pass
    /// waiters. `None` if a server has to be asked.
    fn check(&self, key: &K, permits: u64) -> Option<Verdict>;

    /// Takes `permits` behind any waiters, if they are due within `max_wait`.
    fn acquire(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send;

    fn charge(&self, key: &K, permits: u64) -> impl Future<Output = Result<(), Denied>> + Send;

    /// A local limiter has done it by the end of the first poll.
    fn refund(&self, key: &K, permits: u64) -> impl Future<Output = ()> + Send;

    /// The policy under which `verdict` was reached.
    fn policy(&self, key: &K, verdict: &Verdict, policies: &Policies) -> PolicyRef;

    /// The key without its plan.
    fn bare_key(key: &K) -> &dyn Any
    where
        K: 'static,
    {
        key
    }
}

impl<K, B: Backend<K>> Backend<K> for Arc<B> {}

impl<K, B: Backend<K>> Decide<K> for Arc<B> {
    const IS_LOCAL: bool = B::IS_LOCAL;

    fn check(&self, key: &K, permits: u64) -> Option<Verdict> {
        B::check(self, key, permits)
    }

    fn acquire(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        B::acquire(self, key, permits, max_wait)
    }

    fn charge(&self, key: &K, permits: u64) -> impl Future<Output = Result<(), Denied>> + Send {
        B::charge(self, key, permits)
    }

    fn refund(&self, key: &K, permits: u64) -> impl Future<Output = ()> + Send {
        B::refund(self, key, permits)
    }

    fn policy(&self, key: &K, verdict: &Verdict, policies: &Policies) -> PolicyRef {
        B::policy(self, key, verdict, policies)
    }

    fn bare_key(key: &K) -> &dyn Any
    where
        K: 'static,
    {
        B::bare_key(key)
    }
}
