//! One quota for each key.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::batch::Batching;
use super::fallback::Fallback;
use super::grant::Grant;
#[cfg(feature = "tower")]
use super::layer_key::LayerKey;
use super::link::Link;
use super::store::RedisStore;
use super::terms::Terms;
use crate::error::{Denied, SetupError};
use crate::quota::{Quota, QuotaError};

/// One quota for each key, shared by every process that uses the same server and name.
///
/// Each decision is one atomic script on the server's clock. A refusal is remembered until its
/// `retry_after`, and for 3 s at most, so a flood does not reach the server. Keys are any bytes, up
/// to 1,024.
///
/// It connects at the first call, and again after a failure. Its calls need a tokio runtime with
/// I/O and time enabled, and panic outside one. Share it in an [`Arc`]. Each runtime that calls it
/// gets a connection of its own.
pub struct RedisLimiter {
    store: RedisStore,
    terms: ArcSwap<Terms>,
}

impl RedisLimiter {
    /// A limiter on the server at `url`, such as `redis://user:password@host:6379/0`. It does not
    /// connect yet. Limiters with the same `name` share their keys' buckets.
    ///
    /// # Errors
    /// The URL cannot be read. Or the quota is a warm-up, counts calls, does not start full, or has a
    /// burst over 2³² permits or a century's worth.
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
        self.store.set_deadline(deadline);
        self
    }

    /// Chooses what answers when the server does not. The default is to refuse.
    ///
    /// # Errors
    /// The local quota counts calls, or is another that
    /// [`KeyedLimiter::new`](crate::KeyedLimiter::new) refuses.
    pub fn with_fallback(mut self, fallback: Fallback) -> Result<Self, SetupError> {
        self.store.stand_in.set_fallback(fallback)?;
        Ok(self)
    }

    /// Has [`Fallback::Local`] hold at most `max_keys` keys, as
    /// [`KeyedLimiter::with_max_keys`](crate::KeyedLimiter::with_max_keys) does.
    #[must_use]
    pub fn with_max_fallback_keys(mut self, max_keys: usize) -> Self {
        self.store.stand_in.max_keys = Some(max_keys);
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
        self.store.batching = Batching::new(permits, life);
        self
    }

    /// Takes one of `key`'s permits if that needs no wait, and passes none of this instance's waiters.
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
        self.acquire_async_within(key, permits, Duration::ZERO).await
    }

    /// Waits until `permits` are due for `key`.
    ///
    /// While the key is short of permits, this instance's waiters on it stand in a line, and only the
    /// first has permits reserved on the server. So instances take turns, and a
    /// [pause](Self::pause_for) holds those behind the first. If the first is dropped, its permits go
    /// to the next waiter that they are enough for. With no such waiter they stay spent.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but not for needing a wait.
    pub async fn acquire_async(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_within(key, permits, Duration::MAX).await
    }

    /// [`acquire_async`](Self::acquire_async), if the wait would be no more than `max_wait`.
    ///
    /// # Errors
    /// The wait would be longer, or as for `acquire_async`. Nothing is taken then. If other
    /// instances, or calls under another quota, make the wait too long, the refusal may come later, but
    /// within `max_wait`.
    pub async fn acquire_async_within(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        let terms = self.terms.load_full();
        Grant::from_reply(&self.store.acquire(key.as_ref(), &terms, permits, max_wait).await)
    }

    /// Records `permits` of work that `key` has already done. It never waits for them, and may go
    /// past the burst into debt, which later callers wait out. This process's batch is spent first.
    ///
    /// # Errors
    /// The rate is zero, or the debt would take over a century to repay. Or one of the errors of
    /// [every verb](Self::try_acquire).
    pub async fn charge(&self, key: impl AsRef<[u8]>, permits: u64) -> Result<(), Denied> {
        self.store.charge(key.as_ref(), &self.terms.load_full(), permits).await
    }

    /// Gives back permits that `key` took and did not use, as far as its burst can hold them.
    /// Other instances may go on refusing the key from memory for up to 3 s.
    ///
    /// # Errors
    /// One of the errors of [every verb](Self::try_acquire). A refund that failed may still have
    /// been made, so sending it again can give too much.
    pub async fn refund(&self, key: impl AsRef<[u8]>, permits: u64) -> Result<(), Denied> {
        self.store.refund(key.as_ref(), &self.terms.load_full(), permits).await
    }

    /// Releases nothing for `key`, on any instance, until `pause` has passed: to obey a `Retry-After`,
    /// or to ban a client. A token bucket then has at most one permit, and a fixed window keeps what
    /// was left. Pauses overlap: eight callers that each pause a key for 10 s hold it for 10 s.
    ///
    /// A pause does not stop a waiter whose permits are already reserved, another instance's batch,
    /// or an instance whose quota is unlimited. [`reset`](Self::reset) ends it, and a refund does not.
    ///
    /// # Errors
    /// The pause is over a century. Or one of the errors of [every verb](Self::try_acquire): if the
    /// server does not answer, this fails whatever the [`Fallback`], though a local fallback is paused.
    pub async fn pause_for(&self, key: impl AsRef<[u8]>, pause: Duration) -> Result<(), Denied> {
        self.store.pause(key.as_ref(), Some(&self.terms.load_full()), pause).await
    }

    /// Makes `key` full again by deleting its state, even if that is damaged. Other instances may go
    /// on refusing it from memory for up to 3 s.
    ///
    /// # Errors
    /// The key is too long, or the server did not answer, whatever the [`Fallback`].
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Denied> {
        self.store.reset(key.as_ref()).await
    }

    /// The whole permits stored for `key`, on the server and in this process's batch. It takes
    /// none, and writes nothing.
    ///
    /// If the server does not answer, the number is the [`Fallback`]'s: `u64::MAX` under `Allow`, and
    /// what the local bucket holds under `Local`.
    ///
    /// # Errors
    /// One of the errors of [every verb](Self::try_acquire).
    pub async fn available(&self, key: impl AsRef<[u8]>) -> Result<u64, Denied> {
        self.store.available(key.as_ref(), &self.terms.load_full()).await
    }

    /// Changes this instance's quota, from its next call on. Other instances keep their own quotas.
    ///
    /// The server does not know a key's old burst, so what a key has used carries over in permits,
    /// and not as a share of the burst as it does on the local limiters. Callers that are already
    /// waiting keep the quota that they came with, and a batch stays.
    ///
    /// # Errors
    /// The quota is one that [`new`](Self::new) refuses. Nothing changes then.
    pub fn set_quota(&self, quota: Quota) -> Result<(), QuotaError> {
        self.terms.store(Arc::new(Terms::lone(quota)?));
        Ok(())
    }

    /// [`set_quota`](Self::set_quota) with only the rate changed, as by
    /// [`RateLimiter::set_rate`](crate::RateLimiter::set_rate).
    ///
    /// # Errors
    /// The rate is out of range, or as for `set_quota`.
    pub fn set_rate(&self, per_second: f64) -> Result<(), QuotaError> {
        loop {
            let old = self.terms.load_full();
            let new = Arc::new(Terms::lone(old.quota().with_rate(per_second)?)?);
            if Arc::ptr_eq(&self.terms.compare_and_swap(&old, new), &old) {
                return Ok(());
            }
        }
    }

    /// The quota that each key has. Reading it takes no lock.
    pub fn quota(&self) -> Quota {
        self.terms.load().quota()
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
    pub(crate) fn layer_key(&self, key: String) -> LayerKey<'_> {
        LayerKey { store: &self.store, key, terms: self.terms.load_full() }
    }

    fn on(link: Link, name: &str, quota: Quota) -> Result<Self, SetupError> {
        Ok(Self {
            store: RedisStore::new(link, name),
            terms: ArcSwap::from_pointee(Terms::lone(quota)?),
        })
    }
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.load();
        (self.store.describe(f, "RedisLimiter"))
            .field("quota", &terms.quota())
            .field("batch", &self.store.batching.permits(&terms))
            .finish_non_exhaustive()
    }
}
