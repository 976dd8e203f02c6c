use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::Usage;
use super::account::{Account, QuotaBucket};
use super::map::Map;
use super::plan_clock::InNanos;
use super::plan_key::PlanKey;
use super::plan_ledger::{PlanEntry, PlanLedger};
use crate::bucket::PreparedQuota;
use crate::clock::{Clock, DefaultClock, Ticks};
use crate::error::Denied;
use crate::plan::{Balance, Plan};
use crate::quota::Quota;
use crate::sync::{Mutex, RandomState, lock};
use crate::units::Timestamp;

/// How many quotas of restored rows are kept prepared, so that the keys can share them.
const MAX_RESTORED_QUOTAS: usize = 256;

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
pub struct PlanLimiter<K, C = DefaultClock, S = RandomState> {
    map: Map<K, PlanLedger, InNanos<C>, S>,
    restored_quotas: Mutex<Vec<Arc<PreparedQuota>>>,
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
        let map = Map::new(PlanLedger::default, InNanos(clock), RandomState::default());
        Self { map, restored_quotas: Mutex::default() }
    }
}

impl<K: Hash + Eq, C: Clock, S: BuildHasher> PlanLimiter<K, C, S> {
    /// Holds at most `max_keys` keys, in place of 1,048,576. `usize::MAX` lifts the cap.
    #[must_use]
    pub fn with_max_keys(mut self, max_keys: usize) -> Self {
        self.map.max_keys = max_keys;
        self
    }

    /// Finds keys by `hasher`, and rehashes any that are held. A quicker hasher than the default, such
    /// as foldhash's, suits keys that clients cannot choose. Clients that can choose them could make
    /// such a hasher's keys collide, which slows the limiter but changes no answer.
    #[must_use]
    pub fn with_hasher<T: BuildHasher>(self, hasher: T) -> PlanLimiter<K, C, T> {
        PlanLimiter { map: self.map.with_hasher(hasher), restored_quotas: self.restored_quotas }
    }

    /// Forgets every key that is full now, and says how many that was. Ordinary calls do this a little
    /// at a time, so it is needed only to free memory when the calls have stopped.
    pub fn sweep(&self) -> usize {
        self.map.sweep()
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
        self.key(key, plan).try_acquire(permits)
    }

    /// The least that any quota of `plan` has stored for `key`. It changes nothing, not even the
    /// plan that the key is on. A new key that the cap shuts out has nothing stored.
    #[must_use]
    pub fn available<Q>(&self, key: &Q, plan: &Plan) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.read_balances(key, plan).iter().map(Balance::remaining).min().unwrap_or(0)
    }

    /// Records work that is already done against every quota of `plan`. It may go past their bursts,
    /// into debt that `key` then waits out. A quota that counts calls is left alone.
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
        self.key(key, plan).charge(permits)
    }

    /// Gives back permits that `key` took and did not use, as far as each burst can hold them. A quota
    /// that counts calls is left alone.
    pub fn refund<Q>(&self, key: &Q, plan: &Plan, permits: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if permits > 0 {
            self.key(key, plan).give_back(permits, 0, Timestamp::from_nanos(u64::MAX));
        }
    }

    /// Releases nothing to `key` for `pause`, whatever plan it comes with. Pauses overlap rather than
    /// add up, and only [`reset`](Self::reset) ends one early.
    ///
    /// As after [`RateLimiter::pause_for`](crate::RateLimiter::pause_for), each steady quota of the
    /// key's plan comes back with at most one permit, and a fixed window keeps what is left. A key that
    /// is on no plan, and makes no call during the pause, comes back full.
    ///
    /// # Errors
    /// The pause is over a century, or there is no place for a new key. Nothing changes then.
    pub fn pause_for<Q>(&self, key: &Q, pause: Duration) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if self.map.clock.pause_ticks(pause)?.is_none() {
            return Ok(());
        }
        self.map.update_and_wake(key, self.map.hash(key), |key, wakers| {
            key.restart(wakers, |account| {
                account.resume_at = account.resume_at.max(account.seen_at.after(pause))
            });
        })
    }

    /// Forgets what `key` has used, under every plan, and any pause, so that it starts again as a new
    /// key. Its waiters keep their places, and are served from the full buckets.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.map.reset(key, self.map.hash(key), |key, wakers| {
            let seen_at = key.now;
            key.restart(wakers, |account| *account = Account { seen_at, ..Account::default() });
            key.state.queues.is_none()
        });
    }

    /// What every key has used, for [`restore`](Self::restore) to put back in another process. A key
    /// has a row for each quota under which it is short of full, and one for a pause. It locks one
    /// shard at a time.
    #[must_use]
    pub fn usage(&self) -> Vec<(K, Usage)>
    where
        K: Clone,
    {
        let mut usage = Vec::new();
        self.map.for_each(|key, _, entry: &PlanEntry, now_nanos| {
            let (mut account, now) = (entry.to_account(), Timestamp::from_nanos(now_nanos));
            account.advance_to(now);
            usage.extend(account.usage(now).map(|row| (key.clone(), row)));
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
        if let Some(pause) = usage.pause_left(self.map.clock.now()) {
            return self.pause_for(key, pause);
        }
        let Some(quota) = self.prepared(usage.quota()) else { return Ok(()) };
        self.map.update_and_wake(key, self.map.hash(key), |key, wakers| {
            key.restart(wakers, |account| {
                let bucket = usage.bucket(&quota, account.seen_at);
                account.restore(QuotaBucket { quota: Arc::clone(&quota), bucket }, usage.at());
            });
        })
    }

    fn prepared(&self, quota: Quota) -> Option<Arc<PreparedQuota>> {
        let mut known = lock(&self.restored_quotas);
        let found = known.iter().position(|prepared| prepared.quota == quota);
        let prepared = match found {
            Some(index) => known.remove(index),
            None => Arc::new(quota.prepare_for_plan().ok()?),
        };
        known.truncate(MAX_RESTORED_QUOTAS - 1);
        known.insert(0, Arc::clone(&prepared));
        Some(prepared)
    }

    #[inline]
    pub(crate) fn key<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &'a Q,
        plan: &'a Plan,
    ) -> PlanKey<'a, K, C, S, Q> {
        PlanKey { map: &self.map, key, hash: self.map.hash(key), plan }
    }
}

impl<K, C, S> PlanLimiter<K, C, S> {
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

impl<K, C: Clock, S> fmt::Debug for PlanLimiter<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlanLimiter")
            .field("len", &self.len())
            .field("max_keys", &self.map.max_keys)
            .field("clock", &self.map.clock.0)
            .finish_non_exhaustive()
    }
}
