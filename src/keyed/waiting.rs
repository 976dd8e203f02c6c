//! One key as the limit behind its queue. A key has a queue only while anyone waits.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::AsKey;
use super::ledger::Ledger;
use super::verbs::Key;
use crate::clock::Clock;
use crate::demand::{Attempt, Forecast, Load};
use crate::error::Denied;
use crate::queue::{Limit, Place, Queue, WaitOptions, Waiter, block};
#[cfg(feature = "async")]
use crate::{
    error::Reason,
    plan::Receipt,
    queue::{TaskWaiter, give_way, must_yield},
};

/// One waiter's hold on the key, which keeps its place under the cap meanwhile.
struct Hold<'a, K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized>(
    &'a Key<'a, K, L, S, Q>,
);

type Places<'a, K, L, S, Q> = Vec<Place<<L as Ledger>::Clock, Hold<'a, K, L, S, Q>>>;

impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized>
    Key<'_, K, L, S, Q>
{
    pub(super) fn block(
        &self,
        cost: u64,
        max_wait: Duration,
        is_leaky: impl Fn() -> bool,
    ) -> Result<Duration, Denied> {
        let tried = Self::try_acquire(self.map, self.key, self.terms, cost);
        if tried.is_ok() || max_wait.is_zero() {
            return tried.map(|()| Duration::ZERO);
        }
        let take = |attempt: Attempt| self.spend_in_full(cost, attempt).result;
        let join = |max_wait| {
            Ok(Waiter::new(self.join(cost)?, WaitOptions::new().with_max_wait(max_wait)))
        };
        block(&self.map.clock, max_wait, is_leaky(), take, join)
    }

    /// A place in the key's queue. The key's waiters follow this call's plan from now on.
    fn join(&self, cost: u64) -> Result<Places<'_, K, L, S, Q>, Denied> {
        let (queue, is_moved) = self.map.update(self.key, self.hash, |key, _| {
            let plan = self.plan(key).clone();
            let is_moved = key.plan.replace(plan.clone()) != Some(plan);
            let (queue, waiters) =
                key.waiting.get_or_insert_with(|| (Queue::new(self.map.clock.clone()), 0));
            *waiters += 1;
            (Arc::clone(queue), is_moved)
        })?;
        let hold = Hold(self);
        if is_moved {
            queue.wake_first(1);
        }
        Ok(vec![Place::new(queue, hold, cost)])
    }
}

#[cfg(feature = "async")]
impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized>
    Key<'_, K, L, S, Q>
{
    #[inline]
    pub(super) async fn acquire_async(
        self,
        cost: u64,
        options: WaitOptions,
    ) -> Result<Duration, Denied> {
        if must_yield() {
            give_way().await;
        }
        if cost == 0 || self.check(cost).is_some_and(|answer| answer.is_ok()) {
            return Ok(Duration::ZERO);
        }
        let receipt = self.wait(cost, options).await;
        receipt.result.map(|()| receipt.waited)
    }

    pub(crate) async fn spend_async(self, cost: u64, options: WaitOptions) -> Receipt {
        if !options.max_wait().is_zero() && must_yield() {
            give_way().await;
        }
        match self.spend_quickly(cost) {
            Some(receipt) if receipt.result.is_ok() => receipt,
            _ => self.wait(cost, options).await,
        }
    }

    /// See [`Limiter::spend_now`](crate::Limiter::spend_now).
    #[inline]
    pub(crate) fn spend_now(&self, cost: u64, max_wait: Duration) -> Option<Receipt> {
        // A receipt is costly to move, so the common one is returned as it came.
        let quick = self.spend_quickly(cost);
        match &quick {
            Some(receipt) if max_wait.is_zero() || receipt.result.is_ok() => quick,
            Some(_) => None,
            None if max_wait.is_zero() => Some(self.spend_in_full(cost, Attempt::TRY)),
            None => self.spend_unqueued(cost).filter(|receipt| receipt.result.is_ok()),
        }
    }

    /// Charges `cost` at once if it would be due within `max_wait`.
    pub(crate) fn rehearse(&self, cost: u64, max_wait: Duration) -> Receipt {
        if cost == 0 {
            return self.look();
        }
        let waited = std::cell::Cell::new(Duration::ZERO);
        let receipt = self.pay_with(cost, true, |key, plan, now| {
            let forecast = key.account.forecast(plan, Load::default(), cost, now)?;
            let is_too_long =
                |_: &Denied| forecast.wait() > max_wait || forecast.wait() == Duration::MAX;
            forecast.not_yet.filter(is_too_long).or(forecast.no_room).map_or(Ok(()), Err)?;
            waited.set(forecast.wait());
            Ok(key.account.pay(plan, cost, 1, now.steady, now))
        });
        Receipt { waited: waited.get(), ..receipt }
    }

    /// A try, unless it would pass a waiter.
    fn spend_unqueued(&self, cost: u64) -> Option<Receipt> {
        let has_waiters =
            cost > 0 && self.map.look(self.key, self.hash, |key, _| key.waiting.is_some());
        (!has_waiters).then(|| self.spend_in_full(cost, Attempt::TRY))
    }

    async fn wait(&self, cost: u64, options: WaitOptions) -> Receipt {
        if let Some(receipt) = self.spend_unqueued(cost)
            && !receipt.result.is_err_and(|denied| {
                denied.reason() == Reason::NotYet
                    && denied.retry_after().is_none_or(|wait| wait <= options.max_wait())
            })
        {
            return receipt;
        }
        let mut waiter = match self.join(cost) {
            Ok(places) => TaskWaiter::new(places, options),
            Err(denied) => return Receipt::of_wait(Err(denied), cost, || self.look()),
        };
        let take = |attempt| self.spend_in_full(cost, attempt).into_grant();
        let answer = std::future::poll_fn(|context| waiter.poll_take(context, take)).await;
        // A refusal names the plan that the waiters follow, which the key has for as long as `waiter` lives.
        let refuse = |denied| self.pay_with(cost, false, |_, _, _| Err(denied));
        answer.map_or_else(refuse, |(receipt, waited)| Receipt { waited, ..receipt })
    }
}

impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized> Limit
    for Hold<'_, K, L, S, Q>
{
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied> {
        self.0.map.look(self.0.key, self.0.hash, |key, now| {
            key.account.forecast(key.plan.as_ref().unwrap_or(self.0.plan(key)), ahead, cost, now)
        })
    }
}

impl<K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized> Drop
    for Hold<'_, K, L, S, Q>
{
    fn drop(&mut self) {
        // The queue is dropped outside the shard's lock, since its alarm may hold a task.
        let _last_waiters_queue = self.0.map.update(self.0.key, self.0.hash, |key, _| {
            key.waiting.take_if(|(_, waiters)| {
                *waiters -= 1;
                *waiters == 0
            })
        });
    }
}
