use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::AsKey;
use super::key_ledger::{KeyLedger, Timeline};
use super::map::Map;
use super::verbs::Key;
use crate::account::{Account, Now, Usage};
use crate::clock::{Clock, DefaultClock};
use crate::error::{Denied, Reason};
use crate::plan::Plan;
#[cfg(feature = "async")]
use crate::queue::WaitOptions;
use crate::quota::{Quota, QuotaError};
use crate::sync::{Mutex, RandomState, lock};

/// One quota for each key, such as a user or an address. Needs the `keyed` feature.
///
/// It has most of [`RateLimiter`]'s verbs, with the key first, but no reservations or handles.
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
/// - **It is not lock-free.** A call briefly locks one of 256 shards, but a key that floods the limiter
///   is refused without that lock. Keys are hashed with a secret seed,
///   so clients may choose them, and a `&str` finds a `String` without allocating.
/// - **A key is held only until its bucket is full again.** Ordinary calls forget such keys, a few
///   at a time, and give the memory back. There is no thread.
/// - **There is a cap**, of 1,048,576 keys unless [`with_max_keys`](Self::with_max_keys) sets it.
///   At the cap no key that owes anything is dropped, and such keys go on as usual. A new key
///   takes the place of a full one, or else is refused with [`Reason::TooManyKeys`]. A key that is
///   full again, and is neither paused nor waited for, may lose its place at any moment.
/// - **Answers are exact**, whatever the slack: there are no leases.
///
/// A forgotten key comes back full, so a quota must start full. That rules out a warm-up, and
/// [`Quota::smooth`] needs [`with_initial`](Quota::with_initial) set to its burst or more.
///
/// [`RateLimiter`]: crate::RateLimiter
/// [`Reason::TooManyKeys`]: crate::Reason::TooManyKeys
pub struct KeyedLimiter<K, C = DefaultClock, S = RandomState> {
    map: Map<K, KeyLedger<C>, S>,
    /// What the shards were last given. The lock is held through each change of quota.
    timeline: Mutex<Arc<Timeline>>,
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
        let now = Now { wall: clock.wall_time(), ..Now::at(clock.now()) };
        let timeline = Timeline::new(Plan::lone(quota)?, None, now);
        let map = Map::new(|| KeyLedger::new(Arc::clone(&timeline)), clock, RandomState::default());
        Ok(Self { map, timeline: Mutex::new(timeline) })
    }
}

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedLimiter<K, C, S> {
    /// Holds at most `max_keys` keys. `usize::MAX` lifts the cap.
    #[must_use]
    pub fn with_max_keys(mut self, max_keys: usize) -> Self {
        self.map.max_keys = max_keys;
        self
    }

    /// Finds keys by `hasher`, and rehashes any that are held. A quicker hasher than the default, such
    /// as foldhash's, suits keys that clients cannot choose. Clients that can choose them could make
    /// such a hasher's keys collide, which slows the limiter but changes no answer.
    #[must_use]
    pub fn with_hasher<T: BuildHasher>(self, hasher: T) -> KeyedLimiter<K, C, T> {
        KeyedLimiter { map: self.map.with_hasher(hasher), timeline: self.timeline }
    }

    /// Forgets every key that is full now, and says how many that was. Ordinary calls do this a little
    /// at a time, so it is needed only to free memory when the calls have stopped. It locks one shard at a time.
    pub fn sweep(&self) -> usize {
        self.map.sweep()
    }

    /// Takes one of `key`'s permits if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, the quota can never grant it, or there is no place for a new key.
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
        Key::try_acquire(&self.map, key, &(), permits)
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
    /// As for [`RateLimiter::acquire_within`](crate::RateLimiter::acquire_within), or
    /// there is no place for a new key.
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
        let is_leaky = || {
            lock(&self.timeline).plan.first_term().1.rules.overflow_reason() == Reason::QueueFull
        };
        self.key(key).block(permits, max_wait, is_leaky)
    }

    /// The whole permits stored for `key`. It takes none, and does not add the key. A new key
    /// that the cap shuts out has none.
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
        self.key(key).available()
    }

    /// Gives back permits that `key` took and did not use, as far as its burst can hold them.
    pub fn refund<Q>(&self, key: &Q, permits: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key).refund(permits);
    }

    /// [`RateLimiter::charge`](crate::RateLimiter::charge) for `key`: records work that is already
    /// done, and may go into debt.
    ///
    /// # Errors
    /// The debt is beyond the horizon, the rate is zero, or there is no place for a new key.
    /// Nothing changes then.
    pub fn charge<Q>(&self, key: &Q, permits: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key).charge(permits)
    }

    /// [`RateLimiter::pause_for`](crate::RateLimiter::pause_for) for `key` alone, as when one host
    /// has sent `Retry-After`. The key is held until a minute after the pause.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{KeyedLimiter, Quota};
    /// let hosts = KeyedLimiter::<String>::new(Quota::per_second(5))?;
    /// hosts.pause_for("busy.example", Duration::from_secs(120))?;
    /// assert!(hosts.try_acquire("busy.example").is_err());
    /// assert!(hosts.try_acquire("other.example").is_ok());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// There is no place for a new key.
    pub fn pause_for<Q>(&self, key: &Q, pause: Duration) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.map.change(key, self.map.hash(key), |key, now| key.account.pause_for(pause, now))
    }

    /// [`RateLimiter::resume`](crate::RateLimiter::resume) for `key`: ends its pause, and keeps what it has used.
    pub fn resume<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let _adds_no_key =
            self.map.change(key, self.map.hash(key), |key, now| key.account.resume(now));
    }

    /// Forgets what `key` has used, and any pause, so that it starts again as a new key. Its
    /// waiters keep their places.
    pub fn reset<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.map.reset(key);
    }

    /// Every key that is short of full, with what it has used, for [`restore`](Self::restore) to
    /// put back in another process. A pause is a row of its own. It locks one shard at a time.
    #[must_use]
    pub fn usage(&self) -> Vec<(K, Usage)>
    where
        K: Clone,
    {
        self.map.usage(|ledger, entry, now| ledger.open_at(*entry, now.steady, now))
    }

    /// Makes `key` have used at least what `usage` says, less what it has earned since. The permits carry
    /// over from a quota of any period.
    ///
    /// # Errors
    /// There is no place for a new key, or the row's time is not in nanoseconds.
    pub fn restore<Q>(&self, key: &Q, usage: &Usage) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let (timeline, mut row) = (lock(&self.timeline), Account::default());
        let own = Some(timeline.counted.first_term().1).filter(|own| own.quota == usage.quota());
        row.restore(usage, &own.cloned().unwrap_or_else(|| usage.prepare()), self.map.now())?;
        // The quota must not change meanwhile, and no task may be woken under that lock.
        let waiting = self.map.update(key, self.map.hash(key), |key, now| {
            key.account.restore_lone(row.clone(), &timeline.counted, now);
            key.waiting.clone()
        })?;
        drop(timeline);
        waiting.inspect(|(queue, _)| queue.wake_first(1));
        Ok(())
    }

    /// Changes every key's quota, by the rule of
    /// [`RateLimiter::set_quota`](crate::RateLimiter::set_quota).
    ///
    /// It takes time in proportion to the keys held, and locks one shard at a time. After a rate of
    /// zero, every key under a steady quota starts empty, whether it is held or not. No key's debt makes it
    /// fail: one that is beyond the new horizon is kept whole.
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
        let (mut current, mut queues) = (lock(&self.timeline), Vec::new());
        let plan = Plan::lone(change(current.plan.quotas()[0])?)?;
        *current = Timeline::new(plan, Some(&current.counted), self.map.now());
        self.map.rewrite(|ledger, entries, now| {
            ledger
                .change_timeline(&current, entries, now, |key| queues.extend(key.waiting.clone()));
        });
        drop(current);
        queues.iter().for_each(|(queue, _)| queue.wake_first(1));
        Ok(())
    }

    #[inline]
    pub(crate) fn key<'a, Q: AsKey<K> + ?Sized>(
        &'a self,
        key: &'a Q,
    ) -> Key<'a, K, KeyLedger<C>, S, Q> {
        Key::new(&self.map, key, &())
    }
}

impl<K, C, S> KeyedLimiter<K, C, S> {
    /// The quota that each key has.
    pub fn quota(&self) -> Quota {
        lock(&self.timeline).plan.quotas()[0]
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

impl<K, C: Clock, S> fmt::Debug for KeyedLimiter<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("quota", &self.quota())
            .field("len", &self.len())
            .field("max_keys", &self.map.max_keys)
            .field("clock", &self.map.clock)
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "async")]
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
        self.key(key).acquire_async(permits, WaitOptions::new()).await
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
        self.key(key).acquire_async(permits, WaitOptions::new().with_max_wait(max_wait)).await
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
        self.key(key).acquire_async(permits, options).await
    }
}
