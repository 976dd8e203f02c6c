//! The limiters that a layer can stand on.

mod plan;
mod quota;
#[cfg(feature = "redis")]
mod redis;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::policy::{HeaderPolicies, HeaderPolicyRef};
use super::verdict::{Payment, Verdict};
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

/// The verbs that a layer needs of a limiter. Users cannot name this trait, which seals [`Backend`].
#[doc(hidden)]
pub trait Decide<K> {
    /// Whether the limiter is in this process. If not, `try_acquire` and `check` give `None`.
    const IS_LOCAL: bool = true;

    /// Tries for `permits`, and reads nothing else. Like any try, it may pass waiters.
    fn try_acquire(&self, _key: &K, _permits: u64) -> Option<Result<(), Denied>> {
        None
    }

    /// Tries for `permits`, and reads the balances in the same step. For 0 permits it only reads.
    fn check(&self, _key: &K, _permits: u64) -> Option<Verdict> {
        None
    }

    /// Takes `permits` behind any waiters, if they are due within `max_wait`.
    fn acquire(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send;

    /// For a dry run: answers as [`acquire`](Self::acquire) would, but does not sleep. A request that
    /// would have waited reserves its permits, so that later requests are told the waits of a real run.
    fn rehearse(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send;

    /// Undoes a grant. For a limiter in this process, the future is ready at its first poll.
    fn give_back(&self, key: &K, permits: u64, payment: Payment)
    -> impl Future<Output = ()> + Send;

    /// The quotas under which `verdict` was reached, as the headers describe them.
    fn policy(&self, key: &K, verdict: &Verdict, policies: &HeaderPolicies) -> HeaderPolicyRef;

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

    fn try_acquire(&self, key: &K, permits: u64) -> Option<Result<(), Denied>> {
        B::try_acquire(self, key, permits)
    }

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

    fn rehearse(
        &self,
        key: &K,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Verdict> + Send {
        B::rehearse(self, key, permits, max_wait)
    }

    fn give_back(
        &self,
        key: &K,
        permits: u64,
        payment: Payment,
    ) -> impl Future<Output = ()> + Send {
        B::give_back(self, key, permits, payment)
    }

    fn policy(&self, key: &K, verdict: &Verdict, policies: &HeaderPolicies) -> HeaderPolicyRef {
        B::policy(self, key, verdict, policies)
    }

    fn bare_key(key: &K) -> &dyn Any
    where
        K: 'static,
    {
        B::bare_key(key)
    }
}
