//! Paying for a transfer from a `poll` function, which has to remember where it was.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::{Instalment, reserve_instalment};
use crate::arithmetic::Denied;
use crate::clock::{Clock, sleep_async};
use crate::limiter::{Gate, RateLimiter};

/// Permits taken for one transfer. Those that are not spent are refunded, on drop at the latest.
pub(super) struct Toll<C: Clock> {
    limiter: Arc<RateLimiter<C>>,
    taken_permits: u64,
    /// Ends when the permits taken are due.
    sleep: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

impl<C: Clock> Toll<C> {
    pub(super) fn new(limiter: Arc<RateLimiter<C>>) -> Self {
        Self { limiter, taken_permits: 0, sleep: None }
    }

    /// Takes instalments of `wanted` permits until `needed` are due, and says how many are.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        needed: u64,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        loop {
            if let Some(sleep) = &mut self.sleep {
                ready!(sleep.as_mut().poll(context));
                self.sleep = None;
            }
            if self.taken_permits >= needed {
                return Poll::Ready(Ok(self.taken_permits.min(wanted)));
            }
            let clock = self.limiter.clock();
            match reserve_instalment(&self.limiter, wanted - self.taken_permits)? {
                Instalment::Reserved(permits, reservation) => {
                    self.taken_permits += permits;
                    if !reservation.delay().is_zero() {
                        self.sleep = Some(Box::pin(reservation.sleep_async(clock)));
                    }
                }
                Instalment::RetryAfter(wait) => {
                    let (clock, tick) = (clock.clone(), clock.ticks());
                    self.sleep =
                        Some(Box::pin(async move { sleep_async(&clock, tick, wait).await }));
                }
            }
        }
    }

    /// Ends the transfer, which used `spent_permits`.
    pub(super) fn settle(&mut self, spent_permits: u64) {
        self.limiter.refund(self.taken_permits.saturating_sub(spent_permits));
        (self.taken_permits, self.sleep) = (0, None);
    }
}

impl<C: Clock> Drop for Toll<C> {
    fn drop(&mut self) {
        self.settle(0);
    }
}
