//! The verbs of both limiters. Each chooses among this instance's memory, the server and the fallback.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::coop::consume_budget;

use super::script::{Call, Reply, Verb, bare_receipt};
use super::store::Key;
use super::value::{FOREVER_MICROS, micros};
use crate::account::{Account, Now, Usage};
use crate::error::{Denied, Reason};
use crate::plan::{Balance, Balances, Plan, Receipt, ReceiptPlan};
use crate::queue::WaitOptions;
use crate::quota::CENTURY;
use crate::units::Timestamp;

impl Key {
    /// Takes `cost` as `options` allow, or without them as a try. A request that is free, or can never be granted,
    /// needs no server.
    pub(super) async fn acquire(&self, cost: u64, options: Option<WaitOptions>) -> Receipt {
        let admitted = self.admit(cost);
        let memory = self.memory().filter(|_| cost > 0).inspect(|it| it.follow(&self.plan));
        let passes_nobody =
            options.is_none() || memory.as_ref().is_none_or(|it| it.queue.waiters() == 0);
        let options = options.unwrap_or(WaitOptions::new().with_max_wait(Duration::ZERO));
        let is_try = passes_nobody && options.max_wait().is_zero();
        let from_memory =
            memory.filter(|it| is_try || passes_nobody && it.batch.spare(it.now()) >= cost);
        // A waiter does not yield before it has its place, or a later caller could pass it.
        if is_try || from_memory.is_some() || cost == 0 || admitted.is_err() {
            consume_budget().await;
        }
        if admitted.is_err() || cost == 0 {
            return bare_receipt(&self.plan, cost, admitted);
        }

        let known = from_memory.and_then(|memory| memory.answer_try(&self.plan, cost, None));
        // The futures are boxed, so that an answer from memory does not pay for their size.
        let (answer, waited) = match known {
            Some(receipt) if is_try || receipt.result.is_ok() => return receipt,
            _ if is_try => (Box::pin(self.try_on_server(cost)).await, Duration::ZERO),
            _ => Box::pin(self.wait(cost, options)).await,
        };
        let mut receipt = match self.counted(answer) {
            Err(denied) if is_outage(denied) => {
                let options = options.with_max_wait(options.max_wait().saturating_sub(waited));
                Box::pin(self.store.stand_in.spend(&self.name, &self.plan, cost, options)).await
            }
            answer => answer.unwrap_or_else(|denied| bare_receipt(&self.plan, cost, Err(denied))),
        };
        receipt.waited += receipt.result.map_or(Duration::ZERO, |()| waited);
        receipt
    }

    /// [`Self::acquire`], with balances even for a request that needs no server to be answered.
    pub(crate) async fn spend(self, cost: u64, options: Option<WaitOptions>) -> Receipt {
        let mut receipt = self.acquire(cost, options).await;
        if cost == 0 || self.admit(cost).is_err() {
            receipt.balances = self.balances().await.unwrap_or(Balances::UNKNOWN);
        }
        receipt
    }

    /// A dry run: a request that would wait no longer than `max_wait` is charged at once.
    pub(crate) async fn rehearse(self, cost: u64, max_wait: Duration) -> Receipt {
        let tried = self.clone().spend(cost, None).await;
        let not_yet = tried.result.err().filter(|denied| denied.reason() == Reason::NotYet);
        let wait = not_yet.and_then(|denied| denied.retry_after()).filter(|_| !max_wait.is_zero());
        let Some(waited) = wait.filter(|wait| *wait <= max_wait) else { return tried };
        if tried.is_fallback {
            return Receipt {
                result: self.store.stand_in.charge(&self.name, cost),
                waited,
                ..tried
            };
        }
        match self.counted(self.call(Call::new(Verb::Charge, cost, 1), None).await) {
            Ok(reply) if !reply.is_refused => {
                Receipt { waited, ..reply.receipt(&self.plan, cost, 0) }
            }
            _ => tried,
        }
    }

    /// Makes a receipt's cost `true_cost`, and gives `calls` back. Whoever granted it settles it, so the
    /// fallback never makes a bill look paid that the server has not heard of.
    pub(crate) async fn settle(
        self,
        receipt: Receipt,
        true_cost: u64,
        calls: u64,
    ) -> Result<(), Denied> {
        if receipt.is_fallback {
            return self.store.stand_in.settle(&self.name, &receipt, true_cost);
        }
        let (Ok(()), ReceiptPlan::Plan(plan)) = (receipt.result, receipt.plan) else {
            return Ok(());
        };
        // A lone quota that has since been left for another period must not take the key's count back.
        let id = |plan: &Plan| plan.prepared()[0].rules.keeps_count().then(|| plan.first_term().0);
        let is_left = self.plan.is_lone() && id(&self.plan) != id(&plan);
        let (key, serials) =
            (if is_left { self } else { Self { plan, ..self } }, Some(receipt.serials));
        match receipt.permits.saturating_sub(true_cost) {
            0 => key.charge(true_cost - receipt.permits, false).await,
            unused => key.change(Call { serials, ..Call::new(Verb::Return, unused, calls) }).await,
        }
    }

    pub(super) async fn charge(&self, cost: u64, may_fall_back: bool) -> Result<(), Denied> {
        self.begin().await?;
        Account::default().charge(&self.plan, cost, Now::at(Timestamp::default()))?;
        // A batch is spent first, or it would go on granting while the key is in debt.
        let owed = cost - self.spend_batch(cost);
        match self.change(Call::new(Verb::Charge, owed, 0)).await {
            Err(it) if may_fall_back && is_outage(it) => {
                self.store.stand_in.charge(&self.name, owed)
            }
            charged => charged,
        }
    }

    pub(super) async fn refund(&self, cost: u64) -> Result<(), Denied> {
        match self.change(Call::new(Verb::Refund, cost, 0)).await {
            Err(denied) if is_outage(denied) => self.store.stand_in.refund(&self.name, cost),
            refunded => refunded,
        }
    }

    pub(super) async fn pause(&self, pause: Duration) -> Result<(), Denied> {
        if pause.is_zero() {
            return self.begin().await;
        }
        let extra = if pause > CENTURY { FOREVER_MICROS } else { micros(pause) };
        let paused = self.change(Call { extra, ..Call::new(Verb::Pause, 0, 0) }).await;
        self.spend_batch(u64::MAX);
        if let (true, Ok(Some(local))) =
            (paused.is_err_and(is_outage), self.store.stand_in.buckets())
        {
            let _the_call_fails_anyway = local.pause_for(&self.name, pause);
        }
        paused
    }

    pub(super) async fn resume(&self) -> Result<(), Denied> {
        self.store.stand_in.local.get().inspect(|local| local.resume(&self.name));
        self.change(Call::new(Verb::Resume, 0, 0)).await
    }

    pub(super) async fn reset(&self) -> Result<(), Denied> {
        self.begin().await?;
        self.store.stand_in.local.get().inspect(|local| local.reset(&self.name));
        self.counted(self.delete().await)?;
        self.spend_batch(u64::MAX);
        self.memory().inspect(|memory| memory.forget());
        Ok(())
    }

    /// The value is read under the row's own quota, unless a lone quota of another period takes the row over.
    pub(super) async fn restore(mut self, usage: &Usage) -> Result<(), Denied> {
        self.begin().await?;
        let (caller, own) = (self.plan.clone(), Plan::from(usage.quota()));
        let (id, quota) = own.first_term();
        if !caller.is_lone() || caller.first_term().0 == id {
            self.plan = own.clone();
        }
        let edit = |account: &mut Account, now| {
            if !caller.is_lone() {
                return account.restore(usage, quota, now);
            }
            let mut row = Account::default();
            row.restore(usage, quota, now).map(|()| account.restore_lone(row, &caller, now))
        };
        self.counted(self.call(Call::new(Verb::Replace, 0, 0), Some(&edit)).await).map(drop)
    }

    pub(super) async fn balances(&self) -> Result<Balances, Denied> {
        self.begin().await?;
        let Reply { value, now, .. } =
            self.counted(self.call(Call::new(Verb::Look, 0, 0), None).await)?;
        Ok(value.account(&self.plan, now).balances(&self.plan, Now::at(now)))
    }

    pub(super) async fn available(&self) -> Result<u64, Denied> {
        let stored = self.balances().await?.iter().map(Balance::remaining).min().unwrap_or(0);
        let held = self.memory().map_or(0, |memory| memory.batch.spare(memory.now()));
        Ok(stored.saturating_add(held).min(stored.max(self.plan.quotas()[0].burst() as u64)))
    }

    /// Makes a call that is no take, unless it would move no permit. Fails for a charge that the key cannot hold.
    async fn change(&self, call: Call) -> Result<(), Denied> {
        self.begin().await?;
        let is_idle = self.plan.prepared().iter().all(|quota| call.permits_for(quota) == 0);
        if is_idle && !matches!(call.verb, Verb::Pause | Verb::Resume) {
            return Ok(());
        }
        // The layer does not wait for a refund, so the key's next try may come while the refund is under way.
        self.memory().inspect(|memory| memory.distrust());
        let Reply { is_refused: true, value, now, .. } =
            self.counted(self.call(call, None).await)?
        else {
            return Ok(());
        };
        value.account(&self.plan, now).charge(&self.plan, call.cost, Now::at(now))?;
        Err(Reason::BeyondHorizon.into())
    }

    /// Takes as many of `permits` as the key's batch can spare, and says how many that is.
    fn spend_batch(&self, permits: u64) -> u64 {
        self.memory().map_or(0, |memory| memory.batch.spend_spare(permits, memory.now()))
    }

    /// Counts a call that the server did not answer.
    fn counted<T>(&self, answer: Result<T, Denied>) -> Result<T, Denied> {
        // Relaxed: only a count.
        let count = |it: &Denied| {
            _ = self.store.instance.failures.fetch_add(is_outage(*it).into(), Relaxed)
        };
        answer.inspect_err(count)
    }

    /// Refuses a key that is too long, or a request that no amount of waiting would allow.
    fn admit(&self, cost: u64) -> Result<(), Denied> {
        if self.name.is_empty() {
            return Err(Reason::KeyTooLong.into());
        }
        self.plan.prepared().iter().enumerate().try_for_each(|(index, it)| {
            it.rules.admit(it.rules.permits_for(cost)).map_err(|why| self.plan.blame(why, index))
        })
    }

    /// Answers that need no trip must not let a loop of calls starve the runtime.
    async fn begin(&self) -> Result<(), Denied> {
        consume_budget().await;
        self.admit(0)
    }
}

fn is_outage(denied: Denied) -> bool {
    denied.reason() == Reason::Unavailable
}
