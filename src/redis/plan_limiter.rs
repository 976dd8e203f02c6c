//! Several quotas for each key.

use std::fmt;
use std::time::Duration;

use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::fallback::Fallback;
use super::grant::Grant;
use super::link::Link;
use super::script::Standing;
use super::store::Store;
use super::terms::Terms;
use crate::error::{Denied, SetupError};
use crate::plan::Plan;

/// A [`Plan`] for each key, shared by every process that uses the same server and name.
///
/// It has the verbs of [`PlanLimiter`](crate::PlanLimiter), but for `usage` and `restore`, and the same
/// rule for a key that comes with another plan. Each call is one atomic script and one round trip for all of the
/// plan's quotas. It connects, remembers refusals and fails as a [`RedisLimiter`] does.
///
/// ```no_run
/// use tickbucket::Plan;
/// use tickbucket::redis::RedisPlanLimiter;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = RedisPlanLimiter::new("redis://127.0.0.1:6379", "api")?;
/// let free: Plan = "10/s; 1000/day fixed".parse()?;
/// limiter.try_acquire("user-7", &free).await?;
/// # Ok(())
/// # }
/// ```
///
/// [`RedisLimiter`]: super::RedisLimiter
pub struct RedisPlanLimiter {
    store: Store,
}

impl RedisPlanLimiter {
    /// A limiter on the server at `url`, such as `redis://user:password@host:6379/0`. It does not
    /// connect yet. Limiters with the same `name` share their keys' buckets.
    ///
    /// # Errors
    /// The URL cannot be read.
    pub fn new(url: &str, name: &str) -> Result<Self, SetupError> {
        Ok(Self { store: Store::new(Link::single(url)?, name) })
    }

    /// [`new`](Self::new) for a cluster, given the URLs of some of its nodes.
    ///
    /// # Errors
    /// There is no URL, one cannot be read, or they differ in their login.
    pub fn cluster(urls: &[impl AsRef<str>], name: &str) -> Result<Self, SetupError> {
        Ok(Self { store: Store::new(Link::cluster(urls)?, name) })
    }

    /// As [`RedisLimiter::from_connection`](super::RedisLimiter::from_connection).
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        name: &str,
    ) -> Self {
        Self { store: Store::new(Link::given(connection), name) }
    }

    /// As [`RedisLimiter::from_connector`](super::RedisLimiter::from_connector).
    pub fn from_connector<C, F>(connect: impl Fn() -> F + Send + Sync + 'static, name: &str) -> Self
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self { store: Store::new(Link::connector(connect), name) }
    }

    /// As [`RedisLimiter::with_deadline`](super::RedisLimiter::with_deadline).
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.store.set_deadline(deadline);
        self
    }

    /// Chooses what answers when the server does not. The default is to refuse. A local quota is
    /// the same for every key, whatever its plan.
    ///
    /// # Errors
    /// The local quota is one that [`KeyedLimiter::new`](crate::KeyedLimiter::new) refuses.
    pub fn with_fallback(mut self, fallback: Fallback) -> Result<Self, SetupError> {
        self.store.stand_in.set_fallback(fallback)?;
        Ok(self)
    }

    /// As [`RedisLimiter::with_max_fallback_keys`](super::RedisLimiter::with_max_fallback_keys).
    #[must_use]
    pub fn with_max_fallback_keys(mut self, max_keys: usize) -> Self {
        self.store.stand_in.max_keys = Some(max_keys);
        self
    }

    /// Takes one permit from each of `plan`'s quotas for `key`, or else none.
    ///
    /// # Errors
    /// A quota refuses: [`Denied::quota_index`] names the one with the longest wait, after which all
    /// will pass. Or one of the errors of [every verb](super::RedisLimiter::try_acquire).
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, plan: &Plan) -> Result<Grant, Denied> {
        self.try_acquire_n(key, plan, 1).await
    }

    /// Takes `permits` from each of `plan`'s quotas for `key`, or else none.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    pub async fn try_acquire_n(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.try_acquire_with_standings(key.as_ref(), plan, permits).await.0
    }

    /// [`try_acquire_n`](Self::try_acquire_n), with each quota's standing in the plan's order. One
    /// is `None` if the quota keeps no count, the server was not asked or did not answer, or a
    /// remembered refusal is too old to tell.
    pub(crate) async fn try_acquire_with_standings(
        &self,
        key: &[u8],
        plan: &Plan,
        permits: u64,
    ) -> (Result<Grant, Denied>, Vec<Option<Standing>>) {
        let (outcome, mut standings) =
            self.store.acquire(key, &Terms::of(plan), permits, Duration::ZERO).await;
        standings.resize(plan.quotas().len(), None);
        (outcome, standings)
    }

    /// Records `permits` of work that `key` has already done, in each of `plan`'s quotas or in none.
    /// It may go past their bursts into debt, which later callers wait out.
    ///
    /// # Errors
    /// As for [`RedisLimiter::charge`](super::RedisLimiter::charge).
    pub async fn charge(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<(), Denied> {
        self.store.charge(key.as_ref(), &Terms::of(plan), permits).await
    }

    /// Gives back permits that `key` took and did not use, to each quota as far as it can hold them.
    ///
    /// # Errors
    /// As for [`RedisLimiter::refund`](super::RedisLimiter::refund).
    pub async fn refund(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<(), Denied> {
        self.store.refund(key.as_ref(), &Terms::of(plan), permits).await
    }

    /// Makes `key` full again under every plan.
    ///
    /// # Errors
    /// As for [`RedisLimiter::reset`](super::RedisLimiter::reset).
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.store.reset(key.as_ref()).await
    }

    /// The least of the whole permits that `plan`'s quotas have stored for `key`. It takes none, and
    /// does not move the key to `plan`.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire).
    pub async fn available(&self, key: impl AsRef<[u8]>, plan: &Plan) -> Result<u64, Denied> {
        self.store.available(key.as_ref(), &Terms::of(plan)).await
    }

    /// How many calls the server has not answered, which leaves them to the [`Fallback`].
    #[must_use]
    pub fn failures(&self) -> u64 {
        self.store.failures()
    }

    /// Why the server last failed to answer, if it ever has.
    #[must_use]
    pub fn last_failure(&self) -> Option<String> {
        self.store.last_failure()
    }
}

impl fmt::Debug for RedisPlanLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.describe(f, "RedisPlanLimiter").finish_non_exhaustive()
    }
}
