use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::time::Duration;

use super::Usage;
use super::account::{OpenAccount, PlanLedger};
use super::map::Map;
use crate::bucket::Bucket;
use crate::clock::{Clock, DefaultClock};
use crate::error::Denied;
use crate::plan::Plan;
use crate::units::Timestamp;

/// Several quotas for each key, all or nothing, by a [`Plan`] that comes with each call. Needs the
/// `keyed` feature.
///
/// ```
/// use tickbucket::{Plan, PlanLimiter};
///
/// let free: Plan = "10/min; 1000/day".parse()?;
/// let paid: Plan = "100/min; 100k/day".parse()?;
///
/// let limiter = PlanLimiter::<String>::new();
/// limiter.try_acquire_n("ann", &free, 10)?;
/// assert_eq!(limiter.try_acquire("ann", &free).unwrap_err().quota_index(), Some(0));
/// assert_eq!(limiter.available("ann", &paid), 90); // an upgrade is just another plan
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Keys are held, capped and forgotten as [`KeyedLimiter`](crate::KeyedLimiter)'s are. Parse a plan
/// once and clone it: a call is quickest with a clone of the plan that the key last came with.
///
/// When a key comes with another plan, what it has used carries over in permits, between quotas of
/// the same period. If that is more than the new burst, the key starts from an empty bucket, so a
/// downgrade shuts it out for at most one period. What it used under the old plan is remembered
/// until that would be earned back, so going to and fro mints nothing.
pub struct PlanLimiter<K, C = DefaultClock> {
    map: Map<K, PlanLedger, InNanos<C>>,
}

/// A clock whose ticks are its timestamps, which is what bare buckets take.
#[derive(Clone, Debug)]
struct InNanos<C>(C);

impl<C: Clock> Clock for InNanos<C> {
    const KEY_GRACE: Duration = C::KEY_GRACE;

    #[inline]
    fn now(&self) -> Timestamp {
        self.0.now()
    }
}

impl<K: Hash + Eq> PlanLimiter<K> {
    /// A plan limiter on the [`DefaultClock`].
    #[must_use]
    pub fn new() -> Self {
        Self::with_clock(DefaultClock::new())
    }
}

impl<K: Hash + Eq> Default for PlanLimiter<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Hash + Eq, C: Clock> PlanLimiter<K, C> {
    /// A plan limiter on `clock`, as in `PlanLimiter::<String, _>::with_clock(clock)`.
    #[must_use]
    pub fn with_clock(clock: C) -> Self {
        Self { map: Map::new(PlanLedger::default, InNanos(clock)) }
    }

    /// Holds at most `max_keys` keys, in place of 1,048,576. `usize::MAX` lifts the cap.
    #[must_use]
    pub fn with_max_keys(mut self, max_keys: usize) -> Self {
        self.map.max_keys = max_keys;
        self
    }

    /// Takes one of `key`'s permits from every quota of `plan` if none needs a wait.
    ///
    /// # Errors
    /// A quota refuses, or there is no place for a new key. Nothing is taken then. The refusal says
    /// [which quota](Denied::quota_index), and its `retry_after` is when all of them will pass.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q, plan: &Plan) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.try_acquire_n(key, plan, 1)
    }

    /// Takes all of `permits` from every quota of `plan` if none needs a wait, or else none.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_acquire_n<Q>(&self, key: &Q, plan: &Plan, permits: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if permits == 0 {
            return Ok(());
        }
        self.try_acquire_and_look(key, plan, permits, |_, _| ())
    }

    /// The least that any quota of `plan` has stored for `key`. It changes nothing, not even the
    /// plan that the key is on.
    #[must_use]
    pub fn available<Q>(&self, key: &Q, plan: &Plan) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let least = self.map.update(key, self.map.hash(key), |account| {
            let mut moved = account.clone();
            moved.move_to(plan);
            let stored = moved.buckets().iter().zip(plan.prepared());
            stored.map(|(bucket, quota)| bucket.available(quota, moved.now)).min()
        });
        least.ok().flatten().unwrap_or(0)
    }

    /// Records work that is already done against every quota of `plan`. It may go past their bursts,
    /// into debt that `key` then waits out.
    ///
    /// # Errors
    /// A quota cannot hold the debt or has a rate of zero, or there is no place for a new key.
    /// Nothing changes then.
    pub fn charge<Q>(&self, key: &Q, plan: &Plan, permits: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if permits == 0 {
            return Ok(());
        }
        self.map.update(key, self.map.hash(key), |account| {
            let mut charged = account.clone();
            charged.move_to(plan);
            charged.take(plan, permits, Bucket::charge).map(|()| *account = charged)
        })?
    }

    /// Gives back permits that `key` took and did not use, as far as each burst can hold them.
    pub fn refund<Q>(&self, key: &Q, plan: &Plan, permits: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if permits > 0 {
            let _adds_no_key = self.map.update(key, self.map.hash(key), |account| {
                account.move_to(plan);
                account.refund(plan, permits);
            });
        }
    }

    /// Forgets what `key` has used, under every plan, so that it starts again as a new key.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.map.remove(key, self.map.hash(key), |_, _| true);
    }

    /// What every key has used, for [`restore`](Self::restore) to put back in another process. A key
    /// is listed once for each quota under which it is short of full. It locks one shard at a time.
    #[must_use]
    pub fn usage(&self) -> Vec<(K, Usage)>
    where
        K: Clone,
    {
        let mut usage = Vec::new();
        self.map.for_each(|key, _, account, now_nanos| {
            let now = Timestamp::from_nanos(now_nanos);
            let used = account
                .readings(now)
                .filter_map(|(quota, reading)| Usage::of(quota.quota, &reading, now));
            usage.extend(used.map(|used| (key.clone(), used)));
        });
        usage
    }

    /// Makes `key` at least as short of full as `usage` says, less what it has earned since. That
    /// carries over to the quotas of the same period, in whichever plan the key next comes with.
    ///
    /// # Errors
    /// There is no place for a new key.
    pub fn restore<Q>(&self, key: &Q, usage: &Usage) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.map.update(key, self.map.hash(key), |account| account.restore(|now| usage.bucket(now)))
    }

    /// [`Self::try_acquire_n`], which also shows `look` the buckets of the plan's quotas as it leaves
    /// them, and the time. `look` runs under a lock, perhaps more than once.
    #[inline]
    pub(crate) fn try_acquire_and_look<Q>(
        &self,
        key: &Q,
        plan: &Plan,
        permits: u64,
        mut look: impl FnMut(&[Bucket], Timestamp),
    ) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let hash = self.map.hash(key);
        let answer = self.map.update_in_place(key, hash, |_, account, now_nanos| {
            account.check(plan, permits, Timestamp::from_nanos(now_nanos), &mut look)
        });
        if let Some(answer) = answer {
            return answer;
        }
        self.map.update(key, hash, |account: &mut OpenAccount| {
            account.move_to(plan);
            let answer = account.take(plan, permits, Bucket::try_acquire_n);
            look(account.buckets(), account.now);
            answer
        })?
    }

    #[cfg(feature = "tower")]
    pub(crate) fn clock(&self) -> &C {
        &self.map.clock.0
    }
}

impl<K, C> PlanLimiter<K, C> {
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

impl<K, C: Clock> fmt::Debug for PlanLimiter<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlanLimiter")
            .field("len", &self.len())
            .field("max_keys", &self.map.max_keys)
            .field("clock", &self.map.clock.0)
            .finish_non_exhaustive()
    }
}
