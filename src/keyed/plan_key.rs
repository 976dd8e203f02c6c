//! One key of a plan limiter, as a call under one plan sees it.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::account::Account;
use super::map::Map;
use super::plan_clock::InNanos;
use super::plan_ledger::{OpenPlanKey, PlanLedger};
use super::plan_queue::{LockedAccount, PlanClaim, PlanQueue};
use crate::clock::Clock;
use crate::error::Denied;
use crate::plan::{Balances, Plan};
use crate::units::{TickLength, Timestamp};
use crate::waiting::{Gains, Limit, Queue, QueuedLimit, Wakers};

pub(crate) struct PlanKey<'a, K, C, S, Q: ?Sized> {
    pub(super) map: &'a Map<K, PlanLedger, InNanos<C>, S>,
    pub(super) key: &'a Q,
    pub(super) hash: u64,
    pub(super) plan: &'a Plan,
}

impl<K, C, S, Q> PlanKey<'_, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    /// Tries for a `cost` above 0.
    #[inline]
    pub(crate) fn try_acquire(&self, cost: u64) -> Result<(), Denied> {
        self.check(cost).unwrap_or_else(|| self.try_in_full(cost, Duration::ZERO, None).map(drop))
    }

    /// Tries for `cost`, and writes the balances after the try, and its time, to `report`. If a new key
    /// finds no place, `report` stays as it was.
    #[inline]
    pub(crate) fn try_and_report(
        &self,
        cost: u64,
        report: &mut (Balances, Timestamp),
    ) -> Result<(), Denied> {
        self.check_and_report(cost, report)
            .unwrap_or_else(|| self.try_in_full(cost, Duration::ZERO, Some(report)).map(drop))
    }

    /// The common case of [`Self::try_and_report`]. `None` if the key is new, has waiters or is on
    /// another plan.
    #[inline]
    pub(crate) fn check_and_report(
        &self,
        cost: u64,
        report: &mut (Balances, Timestamp),
    ) -> Option<Result<(), Denied>> {
        self.map.check(self.key, self.hash, |(), entry, now_nanos| {
            let now = Timestamp::from_nanos(now_nanos);
            let answer = (cost > 0).then(|| entry.check(self.plan, cost, now))??;
            *report = (entry.balances(now), now);
            Some(answer)
        })
    }

    /// Takes `cost` now, into debt if need be, if it would be due within `max_wait`. Returns the wait.
    #[inline(never)]
    pub(crate) fn try_in_full(
        &self,
        cost: u64,
        max_wait: Duration,
        report: Option<&mut (Balances, Timestamp)>,
    ) -> Result<Duration, Denied> {
        let (answer, seen) = self.with_key(|key, wakers| {
            let admitted = key
                .with_queue_if_any(self.plan, wakers, |queue, limit| queue.admit_try(limit, cost));
            let answer = match cost {
                0 => Ok(Duration::ZERO),
                _ => admitted
                    .unwrap_or(Ok(()))
                    .and_then(|()| key.state.account.take(cost, max_wait, key.now)),
            };
            (answer, report.is_some().then(|| (key.state.account.balances(key.now), key.now)))
        })?;
        if let Some((report, seen)) = report.zip(seen) {
            *report = seen;
        }
        answer
    }

    /// Shows `look` the key as it would be on this call's plan. The key itself stays on the plan it has.
    pub(super) fn look<T>(&self, look: impl Fn(&Account, Timestamp) -> T) -> Result<T, Denied> {
        self.map.update(self.key, self.hash, |key| {
            let mut moved = key.state.account.clone();
            moved.move_to(self.plan);
            look(&moved, key.now)
        })
    }

    pub(crate) fn charge(&self, cost: u64) -> Result<(), Denied> {
        self.map.update(self.key, self.hash, |key| {
            let mut charged = key.state.account.clone();
            charged.move_to(self.plan);
            charged.charge(cost, key.now)?;
            key.move_to(self.plan);
            key.state.account = charged;
            Ok(())
        })?
    }

    /// Gives back `cost`, and `calls`, that were paid at `paid_at`.
    pub(crate) fn give_back(&self, cost: u64, calls: u64, paid_at: Timestamp) {
        let _adds_no_key = self.with_key(|key, wakers| {
            key.move_to(self.plan);
            key.state.account.give_back(cost, calls, paid_at, key.now);
            for own in key.state.queues.iter().flat_map(|queues| queues.iter()) {
                own.gains.count(cost.max(calls), || true);
            }
            key.for_each_queue(wakers, Queue::follow);
            key.move_to(self.plan);
        });
    }

    #[inline]
    fn check(&self, cost: u64) -> Option<Result<(), Denied>> {
        self.map.check(self.key, self.hash, |(), entry, now_nanos| {
            entry.check(self.plan, cost, Timestamp::from_nanos(now_nanos))
        })
    }

    fn with_key<T>(
        &self,
        work: impl FnMut(&mut OpenPlanKey, &mut Wakers) -> T,
    ) -> Result<T, Denied> {
        self.map.update_and_wake(self.key, self.hash, work)
    }
}

impl OpenPlanKey {
    /// Use carries over in a move to another plan, so earlier grants can no longer be rolled back.
    fn move_to(&mut self, plan: &Plan) {
        if self.state.account.move_to(plan)
            && let Some(queues) = &mut self.state.queues
        {
            queues.iter_mut().for_each(|own| own.queue.forget_debits());
        }
    }

    /// Moves the key to `plan`, and runs `work` on the key's queue for that plan, if there is one.
    fn with_queue_if_any<T>(
        &mut self,
        plan: &Plan,
        wakers: &mut Wakers,
        work: impl FnOnce(&mut Queue<PlanClaim>, &dyn Limit<PlanClaim>) -> T,
    ) -> Option<T> {
        self.move_to(plan);
        let queues = self.state.queues.as_mut()?;
        let index = queues.iter().position(|own| own.plan == *plan)?;
        let PlanQueue { queue, gains, .. } = &mut queues[index];
        let account = RefCell::new(&mut self.state.account);
        let outcome = work(queue, &LockedAccount { account, now: self.now, gains });
        wakers.add(queue.take_wakers());
        if queue.is_unused() {
            queues.remove(index);
        }
        self.state.queues.take_if(|queues| queues.is_empty());
        Some(outcome)
    }

    fn for_each_queue(
        &mut self,
        wakers: &mut Wakers,
        work: fn(&mut Queue<PlanClaim>, &dyn Limit<PlanClaim>),
    ) {
        let queues = self.state.queues.iter().flat_map(|queues| queues.iter());
        for plan in queues.map(|own| own.plan.clone()).collect::<Vec<_>>() {
            self.with_queue_if_any(&plan, wakers, work);
        }
    }

    /// Makes a pause or a reset, and has the waiters follow it.
    pub(super) fn restart(&mut self, wakers: &mut Wakers, change: impl FnOnce(&mut Account)) {
        self.for_each_queue(wakers, Queue::before_restart);
        change(&mut self.state.account);
        self.for_each_queue(wakers, Queue::follow);
    }
}

impl<K, C, S, Q> QueuedLimit for PlanKey<'_, K, C, S, Q>
where
    K: Hash + Eq + Borrow<Q>,
    C: Clock,
    S: BuildHasher,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    type Clock = InNanos<C>;
    type Claim = PlanClaim;

    fn clock(&self) -> &InNanos<C> {
        &self.map.clock
    }

    fn with_queue<T>(
        &self,
        mut work: impl FnMut(&mut Queue<PlanClaim>, &dyn Limit<PlanClaim>) -> T,
    ) -> Result<T, Denied> {
        self.with_key(|key, wakers| {
            let queues = key.state.queues.get_or_insert_default();
            if queues.iter().all(|own| own.plan != *self.plan) {
                let queue = Queue::new(TickLength::NANOSECOND, C::SLEEP_MOVES_TIME);
                queues.push(PlanQueue { plan: self.plan.clone(), queue, gains: Gains::default() });
            }
            key.with_queue_if_any(self.plan, wakers, &mut work).expect("the queue was just added")
        })
    }

    #[inline]
    fn try_acquire_unqueued(&self, cost: u64) -> bool {
        cost == 0 || self.check(cost).is_some_and(|answer| answer.is_ok())
    }
}
