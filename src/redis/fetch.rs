//! A try that goes to the server, where it may also fetch a batch.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::script::{COPY_LIFE, Call, Verb};
use super::store::Key;
use crate::error::{Denied, Reason};
use crate::plan::{Balances, Receipt};
use crate::quota::Policy;
use crate::sync::lock;

/// A caller waits a quarter of the deadline for an earlier fetch to end. Then it makes its own trip.
const PATIENCE_PARTS: u32 = 4;

impl Key {
    pub(super) async fn try_on_server(&self, cost: u64) -> Result<Receipt, Denied> {
        let (quota, life, deadline) =
            (self.plan.quotas()[0], self.store.batch_life, self.store.deadline);
        let size = self.store.batch_permits.min(quota.burst() as u64 / 2);
        let has_share = cost <= size && !life.is_zero() && !quota.is_unlimited();
        let Some(memory) = has_share.then(|| self.memory_or_new(false)).flatten() else {
            return Ok(self.take(cost, 0).await?.0);
        };

        let (batch, arrival) = (&memory.batch, memory.now());
        let (share, before) = (batch.share(cost, size), *lock(&batch.stock));
        // The block drops `locking` after a time-out, which takes this caller out of the lock's queue.
        let fetching = {
            let mut locking = pin!(batch.fetching.lock());
            let is_being_fetched = || lock(&batch.stock).fetches > before.fetches;
            match timeout(deadline / PATIENCE_PARTS, &mut locking).await {
                Err(_) if is_being_fetched() => timeout(deadline, locking).await.ok(),
                locked => locked.ok(),
            }
        };
        if let Some(receipt) = memory.answer_try(&self.plan, cost, Some(arrival)) {
            return Ok(receipt);
        }
        let stock = *lock(&batch.stock);
        if let Some((_, denied)) = stock.failure.filter(|_| stock.failure != before.failure) {
            return Err(denied);
        }
        if fetching.is_none() {
            drop(share);
            return Ok(self.take(cost, 0).await?.0);
        }

        lock(&batch.stock).fetches += 1;
        let wanted = (size + stock.shared_permits - cost).saturating_sub(stock.held(memory.now()));
        let fetched = self.take(cost, wanted).await;
        let (mut stock, now) = (lock(&batch.stock), memory.now());
        let (receipt, got) =
            fetched.inspect_err(|it| stock.failure = Some((stock.fetches, *it)))?;
        if got > 0 {
            stock.permits = stock.held(now) + got;
            (stock.lapses_at, stock.serials) = (now.after(life), receipt.serials);
        }

        // While permits are scarce, the next fetch waits for a whole batch, or each few would cost a trip.
        let lacking = size.saturating_sub(receipt.balances[0].remaining());
        let is_scarce =
            got < wanted || receipt.result.is_err() || stock.next_fetch_at.is_some() && lacking > 0;
        let earning = Duration::try_from_secs_f64(lacking as f64 / quota.rate()).unwrap_or(life);
        let wait = (is_scarce && quota.policy != Policy::FixedWindow)
            .then(|| earning.min(life).min(COPY_LIFE));
        stock.next_fetch_at = wait.map(|wait| now.after(wait));
        let scarcity = Denied::new(Reason::NotYet, wait.or(Some(Duration::ZERO)));
        let result = receipt.result.map_err(|denied| denied.longer(scarcity));
        // The server's numbers leave the batch out, so they are not passed on.
        Ok(Receipt { result, balances: Balances::UNKNOWN, ..receipt })
    }

    /// Takes `cost` and up to `more` for a batch, and says how many more it got.
    async fn take(&self, cost: u64, more: u64) -> Result<(Receipt, u64), Denied> {
        let reply =
            self.call(Call { extra: more as f64, ..Call::new(Verb::Take, cost, 1) }, None).await?;
        Ok((reply.receipt(&self.plan, cost, self.store.instance.number), reply.batch_permits))
    }
}
