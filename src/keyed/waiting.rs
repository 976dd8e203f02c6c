//! Async waiting by key: a fair queue for each key that has waiters.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::KeyedLimiter;
use crate::clock::Clock;
use crate::error::{Denied, Reason};
use crate::sync::lock;
use crate::waiting::queue::{Queue, refuse, spend_budget, take_and_yield};

/// By the key's hash. Two keys that shared one would share an order, and nothing else.
#[derive(Default)]
pub(super) struct Queues {
    /// Each queue, and how many visits it has.
    by_hash: Mutex<HashMap<u64, (Arc<Queue>, usize)>>,
    /// Relaxed: a waiter sets this before it locks its shard, and a waker reads it afterwards.
    has_any: AtomicBool,
}

/// Keeps a key's queue in being.
struct Visit<'a> {
    queues: &'a Queues,
    hash: u64,
    queue: Arc<Queue>,
}

impl Queues {
    pub(super) fn wake(&self, hash: u64) {
        if let Some(queue) = self.get(hash) {
            queue.wake();
        }
    }

    pub(super) fn wake_all(&self) {
        let queues: Vec<_> =
            lock(&self.by_hash).values().map(|(queue, _)| Arc::clone(queue)).collect();
        queues.iter().for_each(|queue| queue.wake());
    }

    fn get(&self, hash: u64) -> Option<Arc<Queue>> {
        if !self.has_any.load(Relaxed) {
            return None;
        }
        lock(&self.by_hash).get(&hash).map(|(queue, _)| Arc::clone(queue))
    }

    fn visit(&self, hash: u64) -> Visit<'_> {
        let mut by_hash = lock(&self.by_hash);
        let (queue, visits) = by_hash.entry(hash).or_default();
        *visits += 1;
        self.has_any.store(true, Relaxed);
        Visit { queues: self, hash, queue: Arc::clone(queue) }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut by_hash = lock(&self.queues.by_hash);
        match by_hash.get_mut(&self.hash) {
            Some((_, visits @ 2..)) => *visits -= 1,
            _ => drop(by_hash.remove(&self.hash)),
        }
        if by_hash.is_empty() {
            by_hash.shrink_to_fit();
            self.queues.has_any.store(false, Relaxed);
        }
    }
}

impl<K: Hash + Eq, C: Clock> KeyedLimiter<K, C> {
    /// [`RateLimiter::acquire_async`](crate::RateLimiter::acquire_async) for `key`. Each key has a
    /// queue of its own. Needs the `tokio` feature.
    ///
    /// ```
    /// # use tickbucket::{KeyedLimiter, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let hosts = KeyedLimiter::<String>::new(Quota::per_second(2))?;
    /// hosts.acquire_async("example.org", 1).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// As for `RateLimiter::acquire_async`, or there is no room for a new key.
    ///
    /// # Panics
    /// If it has to wait outside a tokio runtime with time enabled.
    pub async fn acquire_async<Q>(&self, key: &Q, permits: u64) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.acquire_async_within(key, permits, Duration::MAX).await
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
        let bucket = self.bucket(key);
        if permits == 0 || self.queues.get(bucket.hash).is_none() {
            let taken = match spend_budget() {
                true => self.map.check(key, bucket.hash, permits),
                false => take_and_yield(&bucket, permits).await,
            };
            match taken {
                Ok(()) => return Ok(Duration::ZERO),
                Err(denied) if denied.reason() == Reason::TooManyKeys => {
                    return refuse(denied).await;
                }
                Err(_) => {}
            }
        }
        self.queues.visit(bucket.hash).queue.wait(&bucket, permits, max_wait).await
    }
}
