//! `RateLimiter`.

use std::cell::Cell;
use std::time::Duration;

use super::{Global, Limiter};
use crate::arithmetic::{Reading, Version};
use crate::clock::Clock;
use crate::demand::Attempt;
use crate::error::Denied;
use crate::limiter::RateLimiter;
use crate::plan::{Balance, Receipt};
use crate::queue::{TaskWaiter, WaitOptions, give_way, must_yield};
use crate::quota::Quota;

thread_local! {
    /// The limiter, the version and the quota of this thread's last receipt. Reading a limiter's quota takes
    /// a lock, at which all the threads of a server would meet.
    static LAST_QUOTA: Cell<Option<(u64, Version, Quota)>> = const { Cell::new(None) };
}

impl<C: Clock> RateLimiter<C> {
    #[inline]
    fn spend(&self, cost: u64, attempt: Attempt) -> Receipt {
        let look = |before: &Reading<'_>, after| {
            let balance = Balance::of(&before.rules.read(after, before.tick));
            (before.rules.changed_in, (balance, self.state.wall_at(before.tick).latest))
        };
        let (result, (version, seen)) = self.take_and_look(cost, attempt, look);
        let quota = match LAST_QUOTA.get() {
            Some((id, last, quota)) if (id, last) == (self.id, version) => quota,
            _ => self.quota(),
        };
        LAST_QUOTA.set(Some((self.id, version, quota)));
        Receipt::lone(quota, self.id as u32, cost, result, seen)
    }

    /// Charges or gives back the difference between `cost` and what `receipt` paid, and gives back `calls`.
    fn settle(&self, receipt: &Receipt, cost: u64, calls: u64) -> Result<(), Denied> {
        let Some(paid) = receipt.paid_by(self.id as u32) else { return Ok(()) };
        if !receipt.has_lapsed(self.wall_time()) {
            self.give_back(paid.saturating_sub(cost), calls, receipt.paid_at);
        }
        self.charge(cost.saturating_sub(paid))
    }
}

impl<C: Clock> Limiter<Global> for RateLimiter<C> {
    async fn spend_async(&self, _: &Global, cost: u64, options: WaitOptions) -> Receipt {
        if !options.max_wait().is_zero() && must_yield() {
            give_way().await;
        }
        if let Some(receipt) = self.spend_now(&Global, cost, Duration::MAX) {
            return receipt;
        }
        let waiter = TaskWaiter::new(vec![self.place(self, cost)], options);
        let answer = waiter.wait(|attempt| self.spend(cost, attempt).into_grant()).await;
        Receipt::of_wait(answer, cost, || self.spend(0, Attempt::TRY))
    }

    async fn settle_async(&self, _: &Global, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        self.settle(&receipt, cost, 0)
    }

    async fn cancel_async(&self, _: &Global, receipt: Receipt) -> Result<(), Denied> {
        self.settle(&receipt, 0, 1)
    }

    async fn pause_for_async(&self, _: &Global, pause: Duration) -> Result<(), Denied> {
        self.pause_for(pause)
    }

    async fn resume_async(&self, _: &Global) -> Result<(), Denied> {
        self.resume();
        Ok(())
    }

    #[inline]
    fn spend_now(&self, _: &Global, cost: u64, max_wait: Duration) -> Option<Receipt> {
        let is_try = max_wait.is_zero() || cost == 0;
        (is_try || self.queue.waiters() == 0)
            .then(|| self.spend(cost, Attempt::TRY))
            .filter(|receipt| is_try || receipt.result.is_ok())
    }

    #[inline]
    fn check_now(&self, _: &Global, cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(cost))
    }

    async fn rehearse_async(&self, _: &Global, cost: u64, options: WaitOptions) -> Receipt {
        let reserved =
            self.reserve_within(cost, options.max_wait()).map(|reservation| reservation.delay());
        let look = self.spend(0, Attempt::TRY);
        Receipt {
            result: reserved.map(drop),
            waited: reserved.unwrap_or_default(),
            permits: cost,
            ..look
        }
    }
}
