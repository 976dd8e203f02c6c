//! Paying instalments from a `poll` function. The transfer keeps its place in the queue between polls.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::credit::{Credit, pass_if_shrunk};
use crate::clock::Clock;
use crate::error::Denied;
use crate::queue::TaskWaiter;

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

    /// Takes one instalment, or waits for it in the queue. Returns the credit's permits.
    fn poll_instalment(
        &mut self,
        context: &mut Context<'_>,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        let Some((permits, waiter)) = &mut self.waiter else {
            let (permits, paid_at) = (self.next_instalment(wanted), self.limiter.wall_time());
            if self.limiter.try_acquire_unqueued(permits) {
                return Poll::Ready(Ok(self.add(permits, paid_at, false)));
            }
            let place = self.limiter.place(Arc::clone(&self.limiter), permits);
            let mut waiter = TaskWaiter::new(vec![place], self.options);
            waiter.waiter.always_has_room = true;
            self.waiter = Some((permits, Box::new(waiter)));
            return Poll::Ready(Ok(0));
        };

        let permits = *permits;
        let answer =
            ready!(waiter.poll_take(context, |attempt| self.limiter.take(permits, attempt)));
        self.waiter = None;
        Poll::Ready(match answer {
            Ok((paid_at, _)) => Ok(self.add(permits, paid_at, true)),
            Err(denied) => pass_if_shrunk(denied, permits).map(|()| 0),
        })
    }
}
