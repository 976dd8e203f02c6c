//! The async verbs of the two keyed limiters.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::{KeyedLimiter, PlanLimiter};
use crate::clock::Clock;
use crate::error::Denied;
use crate::plan::Plan;
use crate::waiting::{WaitOptions, acquire};

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedLimiter<K, C, S> {
    /// [`RateLimiter::acquire_async`](crate::RateLimiter::acquire_async) for `key`. Each key has a
    /// queue of its own, and keeps its place under the cap while anyone waits. Needs the `async` feature.
    ///
    /// ```
    /// # use tickbucket::{KeyedLimiter, Quota};
    /// # pollster::block_on(async {
    /// let hosts = KeyedLimiter::<String>::new(Quota::per_second(2))?;
    /// hosts.acquire_async("example.org", 1).await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for `RateLimiter::acquire_async`, or there is no place for a new key.
    pub async fn acquire_async<Q>(&self, key: &Q, permits: u64) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.bucket(key), permits, WaitOptions::new()).await
    }

    /// [`RateLimiter::acquire_async_within`](crate::RateLimiter::acquire_async_within) for `key`.
    ///
    /// # Errors
    /// The wait would be longer than `max_wait`, or as for [`acquire_async`](Self::acquire_async).
    pub async fn acquire_async_within<Q>(
        &self,
        key: &Q,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.bucket(key), permits, WaitOptions::new().with_max_wait(max_wait)).await
    }

    /// [`RateLimiter::acquire_async_with`](crate::RateLimiter::acquire_async_with) for `key`.
    ///
    /// # Errors
    /// As for [`acquire_async_within`](Self::acquire_async_within).
    pub async fn acquire_async_with<Q>(
        &self,
        key: &Q,
        permits: u64,
        options: WaitOptions,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.bucket(key), permits, options).await
    }
}

impl<K: Hash + Eq, C: Clock, S: BuildHasher> PlanLimiter<K, C, S> {
    /// Waits until every quota of `plan` has `permits` for `key`, takes them from all at one moment, and
    /// returns the wait. Needs the `async` feature.
    ///
    /// It waits as [`RateLimiter::acquire_async`](crate::RateLimiter::acquire_async) does. A key has a
    /// queue for each plan, so a call after an upgrade does not stand behind those from before it.
    ///
    /// ```
    /// # use tickbucket::{Plan, PlanLimiter};
    /// # pollster::block_on(async {
    /// let plan: Plan = "60/min counts calls; 40k/min".parse()?;
    /// PlanLimiter::<String>::new().acquire_async("model-a", &plan, 800).await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for `RateLimiter::acquire_async`, or there is no place for a new key.
    pub async fn acquire_async<Q>(
        &self,
        key: &Q,
        plan: &Plan,
        permits: u64,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.key(key, plan), permits, WaitOptions::new()).await
    }

    /// [`RateLimiter::acquire_async_within`](crate::RateLimiter::acquire_async_within) for `key`.
    ///
    /// # Errors
    /// The wait would be longer than `max_wait`, or as for [`acquire_async`](Self::acquire_async).
    pub async fn acquire_async_within<Q>(
        &self,
        key: &Q,
        plan: &Plan,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.key(key, plan), permits, WaitOptions::new().with_max_wait(max_wait)).await
    }

    /// [`RateLimiter::acquire_async_with`](crate::RateLimiter::acquire_async_with) for `key`.
    ///
    /// # Errors
    /// As for [`acquire_async_within`](Self::acquire_async_within).
    pub async fn acquire_async_with<Q>(
        &self,
        key: &Q,
        plan: &Plan,
        permits: u64,
        options: WaitOptions,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.key(key, plan), permits, options).await
    }
}
