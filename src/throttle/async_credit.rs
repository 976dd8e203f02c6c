//! Paying instalments from a `poll` function. The transfer keeps its place in the queue between polls.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::credit::{Credit, retry_after};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::waiting::{QueuedLimit, WaitOptions, Waiter};

/// A cost that is paid in more instalments than this lets other tasks run in between.
const INSTALMENTS_PER_POLL: u32 = 128;

impl<C: Clock> Credit<C> {
    /// Takes instalments until the credit holds `needed` permits. Returns how many it holds, up to `wanted`.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        needed: u64,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        self.expire();
        for _ in 0..INSTALMENTS_PER_POLL {
            if self.covers(needed) {
                return Poll::Ready(Ok(self.usable(wanted)));
            }
            if ready!(self.poll_instalment(context, wanted))? >= needed {
                return Poll::Ready(Ok(self.usable(wanted)));
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes one instalment, or joins the queue for it. Returns the credit's permits if the instalment
    /// needed no wait. Otherwise it returns 0, so that the caller checks for a pause before it spends.
    fn poll_instalment(
        &mut self,
        context: &mut Context<'_>,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        let Some(waiter) = &mut self.waiter else {
            let (permits, tick) = (self.next_instalment(wanted), self.limiter.clock().ticks());
            if self.limiter.try_acquire_unqueued(permits) {
                return Poll::Ready(Ok(self.add(permits, tick, false)));
            }
            let waiter =
                Waiter::new(Arc::clone(&self.limiter), permits, WaitOptions::NEVER_TURNED_AWAY);
            self.waiter = Some(Box::new(waiter));
            return Poll::Ready(Ok(0));
        };
        let (answer, permits) = (ready!(waiter.poll(context)), waiter.permits);
        self.waiter = None;
        match answer {
            // The call that queued may have been cancelled long ago, and a pause may have begun since.
            Ok(turn) => _ = self.add(permits, turn.paid_tick, true),
            Err(denied) => _ = retry_after(denied, permits)?,
        }
        Poll::Ready(Ok(0))
    }
}
