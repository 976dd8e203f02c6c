//! Several quotas for each key.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::fallback::Fallback;
use super::grant::Grant;
use super::link::Link;
use super::store::{Key, Store};
use crate::account::Usage;
use crate::error::{Denied, SetupError};
use crate::plan::{Balance, Plan, Receipt};
use crate::queue::WaitOptions;
use crate::quota::{CENTURY, Quota};
use crate::sync::lock;

/// For the verbs that are given no plan.
static NO_PLAN: LazyLock<Plan> = LazyLock::new(|| Quota::unlimited().into());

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
    store: Arc<Store>,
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
        Ok(Self { store: Store::new(Link::cluster_connector(seeds, connect)?, name) })
    }

    /// As [`RedisLimiter::with_deadline`](super::RedisLimiter::with_deadline).
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        Arc::make_mut(&mut self.store).deadline = deadline.min(CENTURY);
        self
    }

    /// Chooses what answers when the server does not. The default is to refuse. A local quota is
    /// the same for every key, whatever its plan.
    ///
    /// # Errors
    /// The local quota is one that [`KeyedLimiter::new`](crate::KeyedLimiter::new) refuses.
    pub fn with_fallback(mut self, fallback: Fallback) -> Result<Self, SetupError> {
        Arc::make_mut(&mut self.store).stand_in = self.store.stand_in.with_fallback(fallback)?;
        Ok(self)
    }

    /// As [`RedisLimiter::with_max_fallback_keys`](super::RedisLimiter::with_max_fallback_keys).
    #[must_use]
    pub fn with_max_fallback_keys(mut self, max_keys: usize) -> Self {
        Arc::make_mut(&mut self.store).stand_in = self.store.stand_in.with_max_keys(max_keys);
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
        Grant::of(&self.key(key, plan).acquire(permits, None).await)
    }

    /// Waits until `permits` are due for `key` under all of `plan`'s quotas. It waits as
    /// [`RedisLimiter::acquire_async`](super::RedisLimiter::acquire_async) does. This instance's waiters on
    /// a key all follow the plan of its latest try or wait on that key.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but not for needing a wait.
    pub async fn acquire_async(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_with(key, plan, permits, WaitOptions::new()).await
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
        self.acquire_async_with(key, plan, permits, WaitOptions::new().with_max_wait(max_wait))
            .await
    }

    /// [`acquire_async`](Self::acquire_async), with a priority, a tenant or a limit on the wait.
    ///
    /// # Errors
    /// As for [`RedisLimiter::acquire_async_with`](super::RedisLimiter::acquire_async_with).
    pub async fn acquire_async_with(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
        options: WaitOptions,
    ) -> Result<Grant, Denied> {
        Grant::of(&self.key(key, plan).acquire(permits, Some(options)).await)
    }

    /// [`try_acquire_n`](Self::try_acquire_n), with the balances that it leaves, in one round trip.
    /// Give the receipt to [`settle`](Self::settle) once the true cost is known, or to
    /// [`cancel`](Self::cancel) if the call never happened.
    ///
    /// The receipt has no balances if the [`Fallback`] answered. For a refusal from memory, they are the
    /// server's numbers of at most 3 s ago, plus what has been earned since.
    pub async fn spend(&self, key: impl AsRef<[u8]>, plan: &Plan, permits: u64) -> Receipt {
        self.key(key, plan).spend(permits, None).await
    }

    /// [`spend`](Self::spend) for a caller that may wait, as for [`acquire_async_with`](Self::acquire_async_with).
    pub async fn spend_async_with(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
        options: WaitOptions,
    ) -> Receipt {
        self.key(key, plan).spend(permits, Some(options)).await
    }

    /// Charges `key`, or gives back, the difference between `true_cost` and the receipt's cost.
    /// After spending 100, a true cost of 130 charges 30, and one of 70 gives 30 back.
    ///
    /// Permits go back only to the counts that the receipt paid into: not to another key, a later window,
    /// or a key that has been reset. A quota that counts calls is left alone. A refusal's receipt does
    /// nothing, and the [`Fallback`] settles its own receipts.
    ///
    /// # Errors
    /// As for [`cancel`](Self::cancel), or the key cannot hold the extra [`charge`](Self::charge).
    pub async fn settle(
        &self,
        key: impl AsRef<[u8]>,
        receipt: Receipt,
        true_cost: u64,
    ) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).settle(receipt, true_cost, 0).await
    }

    /// Undoes a spend whose call never happened. It is [`settle`](Self::settle) with a true cost of 0,
    /// but also gives the call back to the quotas that count calls.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire). If the server granted the
    /// spend and does not answer now, this fails whatever the [`Fallback`].
    pub async fn cancel(&self, key: impl AsRef<[u8]>, receipt: Receipt) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).settle(receipt, 0, 1).await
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
        self.key(key, plan).charge(permits, true).await
    }

    /// Gives back permits that `key` took and did not use, to each quota as far as it can hold them.
    /// A quota that counts calls is left alone.
    ///
    /// # Errors
    /// As for [`RedisLimiter::refund`](super::RedisLimiter::refund).
    pub async fn refund(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
        permits: u64,
    ) -> Result<(), Denied> {
        self.key(key, plan).refund(permits).await
    }

    /// [`RedisLimiter::pause_for`](super::RedisLimiter::pause_for), whatever plan `key` then comes with.
    ///
    /// # Errors
    /// As for `RedisLimiter::pause_for`.
    pub async fn pause_for(&self, key: impl AsRef<[u8]>, pause: Duration) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).pause(pause).await
    }

    /// Ends `key`'s pause, and keeps what it has used. Other instances hear of it within 3 s.
    ///
    /// # Errors
    /// As for [`RedisLimiter::resume`](super::RedisLimiter::resume).
    pub async fn resume(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).resume().await
    }

    /// Makes `key` full again under every plan, and ends any pause.
    ///
    /// # Errors
    /// As for [`RedisLimiter::reset`](super::RedisLimiter::reset).
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).reset().await
    }

    /// Makes `key` have used at least what `usage` says, as [`PlanLimiter::restore`](crate::PlanLimiter::restore)
    /// does: to move a limiter's rows to Redis. It takes two round trips, and is safe to repeat.
    ///
    /// # Errors
    /// The row's time is not in Unix nanoseconds. Or one of the errors of
    /// [every verb](super::RedisLimiter::try_acquire). Whatever the [`Fallback`], this fails if the server
    /// does not answer, or if other calls change the key between the two trips ten times over.
    pub async fn restore(&self, key: impl AsRef<[u8]>, usage: &Usage) -> Result<(), Denied> {
        self.key(key, &NO_PLAN).restore(usage).await
    }

    /// The least of the whole permits that `plan`'s quotas have stored for `key`. It takes none.
    ///
    /// # Errors
    /// As for [`balances`](Self::balances).
    pub async fn available(&self, key: impl AsRef<[u8]>, plan: &Plan) -> Result<u64, Denied> {
        self.key(key, plan).available().await
    }

    /// What `key` has used and has left of each of `plan`'s quotas, in the plan's order, from one round
    /// trip. It changes nothing.
    ///
    /// # Errors
    /// One of the errors of [every verb](super::RedisLimiter::try_acquire). If the server does not
    /// answer, this fails whatever the [`Fallback`].
    pub async fn balances(
        &self,
        key: impl AsRef<[u8]>,
        plan: &Plan,
    ) -> Result<Vec<Balance>, Denied> {
        Ok(self.key(key, plan).balances().await?.to_vec())
    }

    /// How many calls the server has not answered, which leaves them to the [`Fallback`].
    #[must_use]
    pub fn failures(&self) -> u64 {
        self.store.instance.failures.load(Relaxed)
    }

    /// Why the server last failed to answer, if it ever has.
    #[must_use]
    pub fn last_failure(&self) -> Option<String> {
        lock(&self.store.instance.last_failure).clone()
    }

    pub(crate) fn key(&self, key: impl AsRef<[u8]>, plan: &Plan) -> Key {
        self.store.key(key.as_ref(), plan)
    }
}

impl fmt::Debug for RedisPlanLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.describe(&mut f.debug_struct("RedisPlanLimiter"))
    }
}
