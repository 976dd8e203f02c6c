//! Paying for a transfer from a `poll` function, which has to remember where it was.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::JoinHandle;

use super::{instalment, retry_after};
use crate::clock::{Clock, sleep_async};
use crate::error::Denied;
use crate::limiter::RateLimiter;
use crate::waiting::SharedBucket;

/// The permits for one transfer.
pub(super) struct Payment<C: Clock> {
    paid: Paid<C>,
    /// Waits in the limiter's queue for the next instalment. It is a task, because a cancelled call
    /// leaves its wrapper unpolled, and an unpolled waiter would hold up all those behind it.
    waiter: Option<JoinHandle<Result<Paid<C>, Denied>>>,
}

/// Permits that are refunded unless they are spent.
struct Paid<C: Clock> {
    limiter: Arc<RateLimiter<C>>,
    permits: u64,
}

impl<C: Clock> Payment<C> {
    pub(super) fn new(limiter: Arc<RateLimiter<C>>) -> Self {
        Self { paid: Paid { limiter, permits: 0 }, waiter: None }
    }

    /// Takes instalments of `wanted` permits until it has `needed`, and says how many it has.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        needed: u64,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        while self.paid.permits < needed {
            let (limiter, unpaid) = (&self.paid.limiter, wanted - self.paid.permits);
            if self.waiter.is_none() && !limiter.has_waiters() {
                let permits = instalment(limiter, unpaid);
                if limiter.try_acquire_n(permits).is_ok() {
                    self.paid.permits += permits;
                    continue;
                }
            }
            let waiter = self.waiter.get_or_insert_with(|| {
                tokio::spawn(wait_for_instalment(Arc::clone(limiter), unpaid))
            });
            let outcome = ready!(Pin::new(waiter).poll(context));
            self.waiter = None;
            match outcome.map_err(|error| error.try_into_panic().map(resume_unwind)) {
                Ok(paid) => self.paid.permits += std::mem::take(&mut paid?.permits),
                // Its runtime has shut down. If another one polls us, that gets the next task.
                Err(_) => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Ok(self.paid.permits.min(wanted)))
    }

    /// Ends the transfer, which used `spent_permits`.
    pub(super) fn settle(&mut self, spent_permits: u64) {
        self.waiter.take().inspect(|waiter| waiter.abort());
        self.paid
            .limiter
            .refund(std::mem::take(&mut self.paid.permits).saturating_sub(spent_permits));
    }
}

async fn wait_for_instalment<C: Clock>(
    limiter: Arc<RateLimiter<C>>,
    wanted: u64,
) -> Result<Paid<C>, Denied> {
    loop {
        let permits = instalment(&limiter, wanted);
        let Err(denied) = limiter.acquire_async(permits).await else {
            return Ok(Paid { limiter, permits });
        };
        sleep_async(limiter.clock(), limiter.clock().ticks(), retry_after(denied, permits)?).await;
    }
}

impl<C: Clock> Drop for Payment<C> {
    fn drop(&mut self) {
        self.settle(0);
    }
}

impl<C: Clock> Drop for Paid<C> {
    fn drop(&mut self) {
        self.limiter.refund(self.permits);
    }
}
