//! The keyed limiter's async verbs.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use super::KeyedLimiter;
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::acquire;

impl<K: Hash + Eq, C: Clock> KeyedLimiter<K, C> {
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
    ///
    /// # Panics
    /// As for `RateLimiter::acquire_async`.
    pub async fn acquire_async<Q>(&self, key: &Q, permits: u64) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        acquire(&self.bucket(key), permits, Duration::MAX).await
    }

    /// [`RateLimiter::acquire_async_within`](crate::RateLimiter::acquire_async_within) for `key`.
    ///
    /// # Errors
    /// The wait would be longer than `max_wait`, or as for [`acquire_async`](Self::acquire_async).
    ///
    /// # Panics
    /// As for `acquire_async`.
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
        acquire(&self.bucket(key), permits, max_wait).await
    }
}
