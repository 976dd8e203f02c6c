//! A bucket for each key.

mod map;
mod shard;
#[cfg(feature = "tokio")]
mod waiting;

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Mutex;
use std::time::Duration;

use crate::arithmetic::{Reading, Rules, State, Version};
use crate::clock::{Clock, DefaultClock};
use crate::error::Denied;
use crate::quota::{Quota, QuotaError};
use crate::sync::lock;
use crate::waiting::{Reservation, SharedBucket};
use map::Map;

const DEFAULT_MAX_KEYS: usize = 1 << 20;

/// One quota for each key, such as a user or an address. Needs the `keyed` feature.
///
/// Its verbs are [`RateLimiter`]'s, with the key first.
///
/// ```
/// use tickbucket::{KeyedLimiter, Quota};
///
/// let limiter = KeyedLimiter::<String>::new(Quota::per_hour(1))?;
/// assert!(limiter.try_acquire("ann").is_ok());
/// assert!(limiter.try_acquire("ann").is_err());
/// assert!(limiter.try_acquire("bob").is_ok());
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
///
/// - **It is not lock-free.** Each call briefly locks one of 256 shards. Keys are hashed with a
///   secret seed, so clients may choose them, and a `&str` finds a `String` without allocating.
/// - **A key is held only until its bucket is full again.** Ordinary calls forget such keys, a few
///   at a time, and give the memory back. There is no thread, and nothing to call.
/// - **There is a cap**, of 1,048,576 keys unless [`with_max_keys`](Self::with_max_keys) sets it.
///   At the cap no key that owes anything is dropped, and such keys go on as usual. A new key
///   takes the place of a full one, or else is refused with [`Reason::TooManyKeys`]. A key that is
///   full again may lose its place at any moment, and is then new.
/// - **Answers are exact**, whatever the slack: there are no leases.
///
/// A forgotten key comes back full, so a quota must start full. That rules out a warm-up, and
/// [`Quota::smooth`] needs [`with_initial`](Quota::with_initial) set to its burst or more.
///
/// [`RateLimiter`]: crate::RateLimiter
/// [`Reason::TooManyKeys`]: crate::Reason::TooManyKeys
pub struct KeyedLimiter<K, C = DefaultClock> {
    map: Map<K, C>,
    quota: Mutex<Quota>,
    /// Held through each change of quota. Reading the quota does not wait for it.
    version: Mutex<Version>,
    #[cfg(feature = "tokio")]
    queues: waiting::Queues,
}

/// One key's bucket.
pub(crate) struct KeyBucket<'a, K, C, Q: ?Sized> {
    limiter: &'a KeyedLimiter<K, C>,
    key: &'a Q,
    hash: u64,
}

impl<K: Hash + Eq> KeyedLimiter<K> {
    /// A keyed limiter on the [`DefaultClock`].
    ///
    /// # Errors
    /// The quota is a warm-up, or does not start full.
    pub fn new(quota: Quota) -> Result<Self, QuotaError> {
        Self::with_clock(quota, DefaultClock::new())
    }
}

impl<K: Hash + Eq, C: Clock> KeyedLimiter<K, C> {
    /// A keyed limiter on `clock`, as in `KeyedLimiter::<String, _>::with_clock(quota, clock)`.
    ///
    /// # Errors
    /// As for [`new`](KeyedLimiter::new).
    pub fn with_clock(quota: Quota, clock: C) -> Result<Self, QuotaError> {
        Ok(Self {
            map: Map::new(Rules::for_keys(&quota, clock.tick_length())?, clock, DEFAULT_MAX_KEYS),
            quota: Mutex::new(quota),
            version: Mutex::default(),
            #[cfg(feature = "tokio")]
            queues: waiting::Queues::default(),
        })
    }

    /// Holds at most `max_keys` keys. `usize::MAX` lifts the cap.
    #[must_use]
    pub fn with_max_keys(mut self, max_keys: usize) -> Self {
        self.map.max_keys = max_keys;
        self
    }

    /// Takes one of `key`'s permits if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, the quota can never grant it, or there is no room for a new key.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.try_acquire_n(key, 1)
    }

    /// Takes all of `permits` from `key` if that needs no wait, or else none.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_acquire_n<Q>(&self, key: &Q, permits: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.map.check(key, self.map.hash(key), permits)
    }

    /// Blocks the thread until one of `key`'s permits is due, and returns the wait.
    ///
    /// # Errors
    /// As for [`acquire_within`](Self::acquire_within).
    pub fn acquire<Q>(&self, key: &Q) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.acquire_n(key, 1)
    }

    /// Blocks the thread until `permits` are due for `key`, and returns the wait.
    ///
    /// # Errors
    /// As for [`acquire_within`](Self::acquire_within).
    pub fn acquire_n<Q>(&self, key: &Q, permits: u64) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.acquire_within(key, permits, Duration::MAX)
    }

    /// Blocks the thread until `permits` are due for `key`, if that is within `max_wait`, and
    /// returns the wait. No lock is held meanwhile.
    ///
    /// # Errors
    /// At once: as for [`RateLimiter::reserve_within`](crate::RateLimiter::reserve_within), or
    /// there is no room for a new key.
    pub fn acquire_within<Q>(
        &self,
        key: &Q,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Ok(Reservation::make(&self.bucket(key), permits, max_wait)?.sleep(&self.map.clock))
    }

    /// The whole permits stored for `key`. It takes none, and does not add the key.
    ///
    /// ```
    /// # use tickbucket::{KeyedLimiter, Quota};
    /// let limiter = KeyedLimiter::<u64>::new(Quota::per_hour(5))?;
    /// limiter.try_acquire_n(&7, 3)?;
    /// limiter.refund(&7, 1);
    /// assert_eq!((limiter.available(&7), limiter.available(&8)), (3, 5));
    /// assert_eq!(limiter.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn available<Q>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.bucket(key).transact(|reading| Ok((None, reading.available()))).unwrap_or(0)
    }

    /// Gives back permits that `key` took and did not use, as far as its burst has room.
    pub fn refund<Q>(&self, key: &Q, permits: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.bucket(key).give_back(permits);
    }

    /// Changes every key's quota, by the rule of
    /// [`RateLimiter::set_quota`](crate::RateLimiter::set_quota).
    ///
    /// It takes time in proportion to the keys held, and locks one shard at a time. After a rate of
    /// zero every key starts empty, whether it is held or not.
    ///
    /// # Errors
    /// As for [`new`](KeyedLimiter::new). Nothing changes then.
    pub fn set_quota(&self, quota: Quota) -> Result<(), QuotaError> {
        self.change_quota(|_| Ok(quota))
    }

    /// [`set_quota`](Self::set_quota) with only the rate changed.
    ///
    /// # Errors
    /// The rate is out of range, or as for `set_quota`.
    pub fn set_rate(&self, per_second: f64) -> Result<(), QuotaError> {
        self.change_quota(|quota| quota.with_rate(per_second))
    }

    fn change_quota(
        &self,
        change: impl FnOnce(Quota) -> Result<Quota, QuotaError>,
    ) -> Result<(), QuotaError> {
        let mut version = lock(&self.version);
        let quota = change(self.quota())?;
        let rules = Rules::for_keys(&quota, self.map.clock.tick_length())?;
        *version = version.next();
        self.map.change_rules(rules.changed_as(*version));
        *lock(&self.quota) = quota;
        // Waking a task runs foreign code, which must not find the lock held.
        drop(version);
        #[cfg(feature = "tokio")]
        self.queues.wake_all();
        Ok(())
    }

    #[inline]
    pub(crate) fn bucket<'a, Q: Hash + ?Sized>(&'a self, key: &'a Q) -> KeyBucket<'a, K, C, Q> {
        KeyBucket { limiter: self, key, hash: self.map.hash(key) }
    }
}

impl<K, C> KeyedLimiter<K, C> {
    /// The quota that each key has.
    pub fn quota(&self) -> Quota {
        *lock(&self.quota)
    }

    /// The keys held now, with any that are full again and not yet forgotten.
    #[must_use]
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether no key is held.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K, C, Q> SharedBucket for KeyBucket<'_, K, C, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    Q: Eq + ToOwned<Owned = K> + ?Sized,
{
    type Clock = C;

    fn clock(&self) -> &C {
        &self.limiter.map.clock
    }

    #[inline]
    fn transact<T>(
        &self,
        decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied> {
        self.limiter.map.transact(self.key, self.hash, decide)
    }

    fn wake_waiters(&self) {
        #[cfg(feature = "tokio")]
        self.limiter.queues.wake(self.hash);
    }
}

impl<K, C: Clock> fmt::Debug for KeyedLimiter<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("quota", &self.quota())
            .field("len", &self.len())
            .field("max_keys", &self.map.max_keys)
            .field("clock", &self.map.clock)
            .finish_non_exhaustive()
    }
}
