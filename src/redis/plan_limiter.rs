//! Several quotas for each key.

use std::fmt;
use std::time::Duration;

use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::fallback::Fallback;
use super::grant::Grant;
#[cfg(feature = "tower")]
use super::layer_key::LayerKey;
use super::link::Link;
use super::store::RedisStore;
use super::terms::Terms;
use crate::error::{Denied, SetupError};
use crate::plan::{Balance, Plan, Receipt};

/// A [`Plan`] for each key, shared by every process that uses the same server and name.
///
/// It takes, waits and bills as a [`PlanLimiter`](crate::PlanLimiter) does, and has the same rule for a
/// key that comes with another plan. Each call is one atomic script and one round trip for all of the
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
    store: RedisStore,
}

impl RedisPlanLimiter {
    /// A limiter on the server at `url`, such as `redis://user:password@host:6379/0`. It does not
    /// connect yet. Limiters with the same `name` share their keys' buckets.
    ///
    /// # Errors
    /// The URL cannot be read.
    pub fn new(url: &str, name: &str) -> Result<Self, SetupError> {
        Ok(Self { store: RedisStore::new(Link::single(url)?, name) })
    }

    /// [`new`](Self::new) for a cluster, given the URLs of some of its nodes.
    ///
    /// # Errors
    /// There is no URL, one cannot be read, or they differ in their login.
    pub fn cluster(urls: &[impl AsRef<str>], name: &str) -> Result<Self, SetupError> {
        Ok(Self { store: RedisStore::new(Link::cluster(urls)?, name) })
    }

    /// As [`RedisLimiter::from_connection`](super::RedisLimiter::from_connection).
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        name: &str,
    ) -> Self {
        Self { store: RedisStore::new(Link::given(connection), name) }
    }

    /// As [`RedisLimiter::from_connector`](super::RedisLimiter::from_connector).
    pub fn from_connector<C, F>(connect: impl Fn() -> F + Send + Sync + 'static, name: &str) -> Self
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self { store: RedisStore::new(Link::connector(connect), name) }
    }

    /// As [`RedisLimiter::from_cluster_connector`](super::RedisLimiter::from_cluster_connector).
    ///
    /// # Errors
    /// There is no seed, or one is not `host:port`.
    pub fn from_cluster_connector<C, F>(
        seeds: &[impl AsRef<str>],
        connect: impl Fn(String, u16) -> F + Send + Sync + 'static,
        name: &str,
    ) -> Result<Self, SetupError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Ok(Self { store: RedisStore::new(Link::cluster_connector(seeds, connect)?, name) })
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
        self.acquire_async_within(key, plan, permits, Duration::ZERO).await
    }

    /// Waits until `permits` are due for `key` under all of `plan`'s quotas. Waiters with the same key
    /// and plan stand in a line, as for [`RedisLimiter::acquire_async`](super::RedisLimiter::acquire_async).
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but not for needing a wait.
    pub async fn acquire_async(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_within(key, plan, permits, Duration::MAX).await
    }

    /// [`acquire_async`](Self::acquire_async), if the wait would be no more than `max_wait`.
    ///
    /// # Errors
    /// As for [`RedisLimiter::acquire_async_within`](super::RedisLimiter::acquire_async_within).
    pub async fn acquire_async_within(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        Grant::from_reply(
            &self.store.acquire(key.as_ref(), &Terms::of(plan), permits, max_wait).await,
        )
    }

    /// [`try_acquire_n`](Self::try_acquire_n), with the balances that it leaves, in one round trip.
    /// Give the receipt to [`settle`](Self::settle) once the true cost is known, or to
    /// [`cancel`](Self::cancel) if the call never happened.
    ///
    /// The receipt has no balances if the [`Fallback`] answered. For a refusal that is repeated from
    /// memory, they are the server's numbers of at most 3 s ago, plus what has been earned since.
    pub async fn spend(&self, key: impl AsRef<[u8]>, plan: &Plan, permits: u64) -> Receipt {
        self.store.spend(key.as_ref(), &Terms::of(plan), permits).await
    }

    /// Charges `key`, or gives back, the difference between `true_cost` and the receipt's cost.
    /// After spending 100, a true cost of 130 charges 30, and one of 70 gives 30 back.
    ///
    /// Nothing goes back to a fixed window that began after the spend, or to the server for a
    /// fallback's grant. A quota that counts calls is left alone. A refusal's receipt does nothing.
    ///
    /// # Errors
    /// As for [`charge`](Self::charge) if the true cost is higher, and else as for [`cancel`](Self::cancel).
    pub async fn settle(
        &self,
        key: impl AsRef<[u8]>,
        receipt: Receipt,
        true_cost: u64,
    ) -> Result<(), Denied> {
        let (key, terms) = (key.as_ref(), Terms::of(&receipt.plan));
        match receipt.permits.checked_sub(true_cost) {
            Some(unused) => self.store.give_back(key, &terms, &receipt, unused, 0).await,
            None if receipt.result.is_err() => Ok(()),
            None => self.store.charge(key, &terms, true_cost - receipt.permits).await,
        }
    }

    /// Undoes a spend whose call never happened. It is [`settle`](Self::settle) with a true cost of 0,
    /// but also gives the call back to the quotas that count calls.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire). If the server granted the
    /// spend and does not answer now, this fails whatever the [`Fallback`], which took nothing.
    pub async fn cancel(&self, key: impl AsRef<[u8]>, receipt: Receipt) -> Result<(), Denied> {
        self.store
            .give_back(key.as_ref(), &Terms::of(&receipt.plan), &receipt, receipt.permits, 1)
            .await
    }

    /// Records `permits` of work that `key` has already done, in each of `plan`'s quotas or in none.
    /// It may go past their bursts into debt, which later callers wait out. A quota that counts calls
    /// is left alone.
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
    /// A quota that counts calls is left alone. If a waiter has reserved permits on the key, the refund
    /// arrives when that reservation is due.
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

    /// [`RedisLimiter::pause_for`](super::RedisLimiter::pause_for), whatever plan `key` then comes with.
    /// The exception is a plan whose quotas are all unlimited, for which the server is not asked.
    /// A key that was full, and makes no call during the pause, comes back full.
    ///
    /// # Errors
    /// As for `RedisLimiter::pause_for`.
    pub async fn pause_for(&self, key: impl AsRef<[u8]>, pause: Duration) -> Result<(), Denied> {
        self.store.pause(key.as_ref(), None, pause).await
    }

    /// Makes `key` full again under every plan, and ends any pause.
    ///
    /// # Errors
    /// As for [`RedisLimiter::reset`](super::RedisLimiter::reset).
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.store.reset(key.as_ref()).await
    }

    /// The least of the whole permits that `plan`'s quotas have stored for `key`. It takes none, and
    /// does not move the key to `plan`.
    ///
    /// If the server does not answer, the number is the [`Fallback`]'s. [`balances`](Self::balances)
    /// fails instead.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire).
    pub async fn available(&self, key: impl AsRef<[u8]>, plan: &Plan) -> Result<u64, Denied> {
        self.store.available(key.as_ref(), &Terms::of(plan)).await
    }

    /// What `key` has left of each of `plan`'s quotas, in the plan's order, from one round trip. It
    /// takes nothing, and does not move the key to `plan`. Permits that waiters have reserved count as used.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire). If the server does not
    /// answer, this fails whatever the [`Fallback`].
    pub async fn balances(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
    ) -> Result<Vec<Balance>, Denied> {
        Ok(self.store.balances(key.as_ref(), &Terms::of(plan)).await?.to_vec())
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

    #[cfg(feature = "tower")]
    pub(crate) fn layer_key(&self, key: String, plan: &Plan) -> LayerKey<'_> {
        LayerKey { store: &self.store, key, terms: Terms::of(plan).into() }
    }
}

impl fmt::Debug for RedisPlanLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.describe(f, "RedisPlanLimiter").finish_non_exhaustive()
    }
}
