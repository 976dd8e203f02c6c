use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::AsKey;
use super::ledger::Ledger;
use super::map::Map;
use super::plan_ledger::PlanLedger;
use super::verbs::Key;
use crate::account::Usage;
use crate::bucket::PreparedQuota;
use crate::clock::{Clock, DefaultClock};
use crate::error::Denied;
use crate::plan::{Balance, Plan, Receipt, ReceiptPlan};
#[cfg(feature = "async")]
use crate::queue::WaitOptions;
use crate::sync::{Mutex, RandomState, lock};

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
/// A key has one count for each period, whatever plan it comes with. So what it has used under `100/min`
/// is still used under `10/min`, and going to and fro mints nothing. A downgrade shuts the key out for no
/// longer than the old quota needs to refill.
pub struct PlanLimiter<K, C = DefaultClock, S = RandomState> {
    map: Map<K, PlanLedger<C>, S>,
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
        let map = Map::new(|| PlanLedger(std::marker::PhantomData), clock, RandomState::default());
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
        Key::try_acquire(&self.map, key, plan, permits)
    }

    /// The least that any quota of `plan` has stored for `key`. It changes nothing.
    /// A new key that the cap shuts out has nothing stored.
    #[must_use]
    pub fn available<Q>(&self, key: &Q, plan: &Plan) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key, plan).available()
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
        self.key(key, plan).charge(permits)
    }

    /// Gives back permits that `key` took and did not use, as far as each burst can hold them. A quota
    /// that counts calls is left alone.
    pub fn refund<Q>(&self, key: &Q, plan: &Plan, permits: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key, plan).refund(permits);
    }

    /// What `key` has left of each of `plan`'s quotas, in the plan's order, at one instant. It changes
    /// nothing. A new key that the cap shuts out has nothing left.
    ///
    /// ```
    /// # use tickbucket::{Plan, PlanLimiter};
    /// let (limiter, plan) = (PlanLimiter::<u64>::new(), "10/h; 1000/week".parse::<Plan>()?);
    /// limiter.try_acquire_n(&7, &plan, 4)?;
    /// let left: Vec<u64> = limiter.balances(&7, &plan).iter().map(|it| it.remaining()).collect();
    /// assert_eq!(left, [6, 996]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn balances<Q>(&self, key: &Q, plan: &Plan) -> Vec<Balance>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key, plan).look().balances.to_vec()
    }

    /// [`try_acquire_n`](Self::try_acquire_n), which in the same step also reports the balances that
    /// it leaves. The receipt can [`settle`](Self::settle) or [`cancel`](Self::cancel) the spend.
    ///
    /// ```
    /// # use tickbucket::{Plan, PlanLimiter};
    /// let (limiter, plan) = (PlanLimiter::<u64>::new(), "1000/week".parse::<Plan>()?);
    /// let receipt = limiter.spend(&7, &plan, 800); // an estimate
    /// receipt.result()?;
    /// assert_eq!(receipt.balances()[0].remaining(), 200);
    /// limiter.settle(&7, receipt, 500)?; // the true cost
    /// assert_eq!(limiter.available(&7, &plan), 500);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn spend<Q>(&self, key: &Q, plan: &Plan, permits: u64) -> Receipt
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key, plan).spend(permits)
    }

    /// Charges or gives back the difference between what `receipt` paid and `true_cost`. A quota that
    /// counts calls is left alone, and so is everything if the spend was refused.
    ///
    /// Permits go back only to the counts that paid: not to another key, to a later window, or to a count
    /// that has been reset or earned back since. An extra charge goes to `key`, in the window of now.
    ///
    /// # Errors
    /// As for [`charge`](Self::charge).
    pub fn settle<Q>(&self, key: &Q, receipt: Receipt, true_cost: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let ReceiptPlan::Plan(plan) = &receipt.plan else { return Ok(()) };
        self.key(key, plan).settle(&receipt, true_cost, 0)
    }

    /// Gives back all that `receipt` paid, the call itself included, because the work never happened.
    /// As for [`settle`](Self::settle), it goes back only to the counts that paid.
    pub fn cancel<Q>(&self, key: &Q, receipt: Receipt)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let ReceiptPlan::Plan(plan) = &receipt.plan {
            let _charges_nothing = self.key(key, plan).settle(&receipt, 0, 1);
        }
    }

    /// [`RateLimiter::pause_for`](crate::RateLimiter::pause_for) for `key`, whatever plan it comes with,
    /// `unlimited` too. The key is held until a minute after the pause.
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

    /// Ends a pause of `key`, and keeps what it has used.
    pub fn resume<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let _adds_no_key =
            self.map.change(key, self.map.hash(key), |key, now| key.account.resume(now));
    }

    /// Forgets what `key` has used, under every plan, and any pause, so that it starts again as a new
    /// key. Its waiters keep their places, and are served from the full buckets.
    pub fn reset<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.map.reset(key);
    }

    /// What every key has used, for [`restore`](Self::restore) to put back in another process. A key
    /// has a row for each of its counts, and one for a pause. It locks one
    /// shard at a time.
    #[must_use]
    pub fn usage(&self) -> Vec<(K, Usage)>
    where
        K: Clone,
    {
        self.map.usage(|ledger, entry, now| ledger.open(Some(entry), now))
    }

    /// Makes `key` have used at least what `usage` says, less what it has earned since. That counts
    /// against the quotas of the same period, in whichever plan the key next comes with.
    ///
    /// # Errors
    /// There is no place for a new key, or the row's time is not in nanoseconds.
    pub fn restore<Q>(&self, key: &Q, usage: &Usage) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let quota = self.prepared(usage);
        usage.check_time(self.map.now())?;
        self.map
            .change(key, self.map.hash(key), |key, now| _ = key.account.restore(usage, &quota, now))
    }

    fn prepared(&self, usage: &Usage) -> Arc<PreparedQuota> {
        let mut known = lock(&self.restored_quotas);
        let found = known.iter().position(|prepared| prepared.quota == usage.quota());
        let prepared = found.map_or_else(|| usage.prepare(), |index| known.remove(index));
        known.truncate(MAX_RESTORED_QUOTAS - 1);
        known.insert(0, Arc::clone(&prepared));
        prepared
    }

    #[inline]
    pub(crate) fn key<'a, Q: AsKey<K> + ?Sized>(
        &'a self,
        key: &'a Q,
        plan: &'a Plan,
    ) -> Key<'a, K, PlanLedger<C>, S, Q> {
        Key::new(&self.map, key, plan)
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
            .field("clock", &self.map.clock)
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "async")]
impl<K: Hash + Eq, C: Clock, S: BuildHasher> PlanLimiter<K, C, S> {
    /// Waits until every quota of `plan` has `permits` for `key`, takes them from all at one moment, and
    /// returns the wait. Needs the `async` feature.
    ///
    /// It waits as [`RateLimiter::acquire_async`](crate::RateLimiter::acquire_async) does. A key has one
    /// queue, and its waiters follow the plan of its latest try or wait. So an upgrade serves them all sooner.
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
        self.key(key, plan).acquire_async(permits, WaitOptions::new()).await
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
        self.key(key, plan).acquire_async(permits, WaitOptions::new().with_max_wait(max_wait)).await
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
        self.key(key, plan).acquire_async(permits, options).await
    }

    /// [`acquire_async_with`](Self::acquire_async_with), with a receipt as from [`spend`](Self::spend). The
    /// receipt names the plan that answered, which may be that of a later call.
    pub async fn spend_async_with<Q>(
        &self,
        key: &Q,
        plan: &Plan,
        permits: u64,
        options: WaitOptions,
    ) -> Receipt
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.key(key, plan).spend_async(permits, options).await
    }
}
