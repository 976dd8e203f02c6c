//! One quota for each key.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::fallback::Fallback;
use super::grant::Grant;
use super::link::Link;
use super::store::{Key, Store};
use crate::account::Usage;
use crate::error::{Denied, SetupError};
use crate::plan::Plan;
use crate::queue::WaitOptions;
use crate::quota::{CENTURY, Quota, QuotaError};
use crate::sync::lock;

/// One quota for each key, shared by every process that uses the same server and name.
///
/// Each decision is one atomic script on the server's clock. A key that is short of permits is refused
/// from memory for up to 3 s, so a flood does not reach the server. Keys are any bytes, up to 1,024.
///
/// It connects at the first call, and again after a failure. Its calls need a tokio runtime with
/// I/O and time enabled, and panic outside one. Share it in an [`Arc`]. Each runtime that calls it
/// gets a connection of its own.
pub struct RedisLimiter {
    store: Arc<Store>,
    /// The quota, as a lone plan.
    plan: ArcSwap<Plan>,
}

impl RedisLimiter {
    /// A limiter on the server at `url`, such as `redis://user:password@host:6379/0`. It does not
    /// connect yet. Limiters with the same `name` share their keys' buckets.
    ///
    /// # Errors
    /// The URL cannot be read. Or the quota is a warm-up, counts calls, or does not start full.
    pub fn new(url: &str, name: &str, quota: Quota) -> Result<Self, SetupError> {
        Self::on(Link::single(url)?, name, quota)
    }

    /// [`new`](Self::new) for a cluster, given the URLs of some of its nodes.
    ///
    /// # Errors
    /// There is no URL, the URLs differ in their login, or as for `new`.
    pub fn cluster(urls: &[impl AsRef<str>], name: &str, quota: Quota) -> Result<Self, SetupError> {
        Self::on(Link::cluster(urls)?, name, quota)
    }

    /// [`new`](Self::new) on a connection of the `redis` crate that you share with the limiter.
    ///
    /// The limiter never replaces the connection, so pass one that reconnects by itself, as a
    /// `ConnectionManager` does. The connection's own time-outs hold as well as the deadline.
    ///
    /// # Errors
    /// The quota is one that `new` refuses.
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        name: &str,
        quota: Quota,
    ) -> Result<Self, SetupError> {
        Self::on(Link::given(connection), name, quota)
    }

    /// [`new`](Self::new) on the connections that `connect` makes, to a single server.
    ///
    /// `connect` runs at the limiter's first call, and again whenever the connection is lost, goes silent or
    /// leads to a replica. So it is the place to ask a Sentinel, or to fetch a fresh password.
    ///
    /// ```no_run
    /// # use tickbucket::redis::RedisLimiter;
    /// # async fn current_url() -> String { String::new() }
    /// let connect = || async {
    ///     redis::Client::open(current_url().await)?.get_multiplexed_async_connection().await
    /// };
    /// let limiter = RedisLimiter::from_connector(connect, "api", "100/s".parse()?)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The quota is one that `new` refuses.
    pub fn from_connector<C, F>(
        connect: impl Fn() -> F + Send + Sync + 'static,
        name: &str,
        quota: Quota,
    ) -> Result<Self, SetupError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self::on(Link::connector(connect), name, quota)
    }

    /// [`cluster`](Self::cluster) on the connections that `connect` makes: for your own roots, names in
    /// certificates, or a password that rotates.
    ///
    /// `seeds` are the addresses of some nodes, each as `host:port`. `connect` is given the host and port
    /// of a seed, or of a node as the cluster announces it, and connects to that one node.
    ///
    /// # Errors
    /// There is no seed, one is not `host:port`, or the quota is one that `new` refuses.
    pub fn from_cluster_connector<C, F>(
        seeds: &[impl AsRef<str>],
        connect: impl Fn(String, u16) -> F + Send + Sync + 'static,
        name: &str,
        quota: Quota,
    ) -> Result<Self, SetupError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self::on(Link::cluster_connector(seeds, connect)?, name, quota)
    }

    /// Gives the server this long to answer a call, connecting included. The default is 500 ms.
    /// A call that runs out of time may still have been charged.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        Arc::make_mut(&mut self.store).deadline = deadline.min(CENTURY);
        self
    }

    /// Chooses what answers when the server does not. The default is to refuse.
    ///
    /// # Errors
    /// The local quota counts calls, or is another that
    /// [`KeyedLimiter::new`](crate::KeyedLimiter::new) refuses.
    pub fn with_fallback(mut self, fallback: Fallback) -> Result<Self, SetupError> {
        Arc::make_mut(&mut self.store).stand_in = self.store.stand_in.with_fallback(fallback)?;
        Ok(self)
    }

    /// Has [`Fallback::Local`] hold at most `max_keys` keys, as
    /// [`KeyedLimiter::with_max_keys`](crate::KeyedLimiter::with_max_keys) does.
    #[must_use]
    pub fn with_max_fallback_keys(mut self, max_keys: usize) -> Self {
        Arc::make_mut(&mut self.store).stand_in = self.store.stand_in.with_max_keys(max_keys);
        self
    }

    /// Has each try that goes to the server fetch up to `permits` more, and at most half the burst,
    /// for later calls in this process to spend within `life` of the last fetch.
    ///
    /// - Every permit is charged before it is used, but is used later. So in a stretch of time `t` a
    ///   key can get `burst + rate * t + batch * instances`.
    /// - Permits that are not used within `life` are lost.
    /// - Once the server has less than a batch left, this instance refuses tries without asking the
    ///   server. That lasts until a whole batch is earned, and at most for `life` or 3 s.
    /// - A try that finds a fetch under way may wait for that fetch for a quarter of the deadline,
    ///   before its own deadline starts.
    #[must_use]
    pub fn with_batch(mut self, permits: u64, life: Duration) -> Self {
        let store = Arc::make_mut(&mut self.store);
        (store.batch_permits, store.batch_life) = (permits, life);
        self
    }

    /// Takes one of `key`'s permits if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, or the quota can never grant it. Or, as for every verb:
    /// [`KeyTooLong`], [`UnknownFormat`], [`DamagedState`], or [`Unavailable`] by the default
    /// [`Fallback`].
    ///
    /// [`KeyTooLong`]: crate::Reason::KeyTooLong
    /// [`UnknownFormat`]: crate::Reason::UnknownFormat
    /// [`DamagedState`]: crate::Reason::DamagedState
    /// [`Unavailable`]: crate::Reason::Unavailable
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>) -> Result<Grant, Denied> {
        self.try_acquire_n(key, 1).await
    }

    /// Takes all of `permits` from `key` if that needs no wait, or else none.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    pub async fn try_acquire_n(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<Grant, Denied> {
        Grant::of(&self.key(key).acquire(permits, None).await)
    }

    /// Waits until `permits` are due for `key`.
    ///
    /// This instance's waiters on the key go in order, and instances take turns. Nothing is taken until a
    /// waiter's turn, so dropping the future costs nothing.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but not for needing a wait.
    pub async fn acquire_async(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_with(key, permits, WaitOptions::new()).await
    }

    /// [`acquire_async`](Self::acquire_async), if the wait would be no more than `max_wait`.
    ///
    /// # Errors
    /// As for [`acquire_async_with`](Self::acquire_async_with).
    pub async fn acquire_async_within(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        self.acquire_async_with(key, permits, WaitOptions::new().with_max_wait(max_wait)).await
    }

    /// [`acquire_async`](Self::acquire_async), with a priority, a tenant or a limit on the wait. Priorities
    /// and tenants order the waiters of this instance.
    ///
    /// # Errors
    /// The wait would be longer than its limit, or as for `acquire_async`. If other instances make the wait
    /// too long, the refusal may come later, but within the limit and one round trip.
    pub async fn acquire_async_with(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
        options: WaitOptions,
    ) -> Result<Grant, Denied> {
        Grant::of(&self.key(key).acquire(permits, Some(options)).await)
    }

    /// Records `permits` of work that `key` has already done. It never waits for them, and may go
    /// past the burst into debt, which later callers wait out. This process's batch is spent first.
    ///
    /// # Errors
    /// The rate is zero, or the debt would be [beyond the horizon](crate::Reason::BeyondHorizon). Or one
    /// of the errors of [every verb](Self::try_acquire).
    pub async fn charge(&self, key: impl AsRef<[u8]>, permits: u64) -> Result<(), Denied> {
        self.key(key).charge(permits, true).await
    }

    /// Gives back permits that `key` took and did not use, as far as its burst can hold them.
    /// Other instances may go on refusing the key from memory for up to 3 s.
    ///
    /// # Errors
    /// One of the errors of [every verb](Self::try_acquire). A refund that failed may still have
    /// been made, so sending it again can give too much.
    pub async fn refund(&self, key: impl AsRef<[u8]>, permits: u64) -> Result<(), Denied> {
        self.key(key).refund(permits).await
    }

    /// Releases nothing for `key`, on any instance and under any quota, until `pause` has passed: to obey a
    /// `Retry-After`, or to ban a client. `Duration::MAX` holds the key until [`resume`](Self::resume).
    ///
    /// Pauses overlap: eight callers that each pause a key for 10 s hold it for 10 s. A quota that refills
    /// within a minute then has at most one permit, and any other keeps what was left. Only another
    /// instance's batch is not held.
    ///
    /// # Errors
    /// One of the errors of [every verb](Self::try_acquire). If the server does not answer, this fails
    /// whatever the [`Fallback`], though a local fallback is paused.
    pub async fn pause_for(&self, key: impl AsRef<[u8]>, pause: Duration) -> Result<(), Denied> {
        self.key(key).pause(pause).await
    }

    /// Ends `key`'s pause, and keeps what it has used. Other instances hear of it within 3 s.
    ///
    /// # Errors
    /// As for [`pause_for`](Self::pause_for). A local fallback is resumed in any case.
    pub async fn resume(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.key(key).resume().await
    }

    /// Makes `key` full again by deleting its state, even if that is damaged. Other instances hear of it
    /// within 3 s.
    ///
    /// # Errors
    /// The key is too long, or the server did not answer, whatever the [`Fallback`].
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.key(key).reset().await
    }

    /// Makes `key` have used at least what `usage` says, as
    /// [`KeyedLimiter::restore`](crate::KeyedLimiter::restore) does. It is safe to repeat.
    ///
    /// # Errors
    /// As for [`RedisPlanLimiter::restore`](super::RedisPlanLimiter::restore).
    pub async fn restore(&self, key: impl AsRef<[u8]>, usage: &Usage) -> Result<(), Denied> {
        self.key(key).restore(usage).await
    }

    /// The whole permits stored for `key`, on the server and in this process's batch. It takes
    /// none, and writes nothing.
    ///
    /// # Errors
    /// One of the errors of [every verb](Self::try_acquire). If the server does not answer, this fails
    /// whatever the [`Fallback`].
    pub async fn available(&self, key: impl AsRef<[u8]>) -> Result<u64, Denied> {
        self.key(key).available().await
    }

    /// Changes this instance's quota, for its waiters too. Other instances keep their own quotas.
    ///
    /// The server does not know a key's old burst, so what a key has used carries over in permits,
    /// and not as a share of the burst as it does on the local limiters. A batch stays.
    ///
    /// # Errors
    /// The quota is one that [`new`](Self::new) refuses. Nothing changes then.
    pub fn set_quota(&self, quota: Quota) -> Result<(), QuotaError> {
        self.change_quota(|_| Ok(quota))
    }

    /// [`set_quota`](Self::set_quota) with only the rate changed, as by
    /// [`RateLimiter::set_rate`](crate::RateLimiter::set_rate).
    ///
    /// # Errors
    /// The rate is out of range, or as for `set_quota`.
    pub fn set_rate(&self, per_second: f64) -> Result<(), QuotaError> {
        self.change_quota(|quota| quota.with_rate(per_second))
    }

    /// The quota that each key has. Reading it takes no lock.
    pub fn quota(&self) -> Quota {
        self.plan.load().quotas()[0]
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

    pub(crate) fn key(&self, key: impl AsRef<[u8]>) -> Key {
        self.store.key(key.as_ref(), &self.plan.load())
    }

    fn on(link: Link, name: &str, quota: Quota) -> Result<Self, SetupError> {
        Ok(Self { store: Store::new(link, name), plan: ArcSwap::from_pointee(Plan::lone(quota)?) })
    }

    fn change_quota(
        &self,
        change: impl Fn(Quota) -> Result<Quota, QuotaError>,
    ) -> Result<(), QuotaError> {
        // The lock makes two changes take turns.
        let memories = lock(&self.store.instance.memories);
        self.plan.store(Arc::new(Plan::lone(change(self.quota())?)?));
        let all = Vec::from_iter(memories.by_name.values().cloned());
        drop(memories);
        all.iter().for_each(|memory| memory.follow(&self.plan.load()));
        Ok(())
    }
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut form = f.debug_struct("RedisLimiter");
        self.store
            .describe(form.field("quota", &self.quota()).field("batch", &self.store.batch_permits))
    }
}
