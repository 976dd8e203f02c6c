//! `RateLimiter`.

use std::time::Duration;

use super::bucket::{reserve, settle, spend};
use super::{Global, Limiter};
use crate::clock::Clock;
use crate::error::Denied;
use crate::limiter::RateLimiter;
use crate::plan::Receipt;
use crate::waiting::{QueuedBucket, WaitOptions};

impl<C: Clock> Limiter<Global> for RateLimiter<C> {
    async fn spend_async(&self, _: &Global, cost: u64, options: WaitOptions) -> Receipt {
        spend(self, || self.quota(), cost, options).await
    }

    async fn settle_async(&self, _: &Global, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        settle(self, &receipt, cost)
    }

    async fn cancel_async(&self, _: &Global, receipt: Receipt) -> Result<(), Denied> {
        settle(self, &receipt, 0)
    }

    async fn pause_for_async(&self, _: &Global, pause: Duration) -> Result<(), Denied> {
        self.pause_for(pause)
    }

    #[inline]
    fn spend_now(&self, _: &Global, cost: u64, max_wait: Duration) -> Option<Receipt> {
        let is_try = max_wait.is_zero();
        (is_try || !self.has_waiters())
            .then(|| reserve(self, self.quota(), cost, Duration::ZERO))
            .filter(|receipt| is_try || receipt.result.is_ok())
    }

    #[inline]
    fn check_now(&self, _: &Global, cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(cost))
    }

    async fn rehearse_async(&self, _: &Global, cost: u64, max_wait: Duration) -> Receipt {
        reserve(self, self.quota(), cost, max_wait)
    }
}
