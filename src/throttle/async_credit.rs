//! Paying for a transfer from a `poll` function, which has to remember where it was.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::credit::{Credit, retry_after};
use crate::clock::{Clock, Ticks, runtime};
use crate::error::{Denied, Reason};
use crate::limiter::RateLimiter;
use crate::waiting::{QueuedBucket, Timer, Waiter};

/// A cost that is paid in more parts than this lets other tasks run between them.
const INSTALMENTS_PER_POLL: u32 = 128;

#[derive(Default)]
pub(super) enum Wait<C: Clock> {
    #[default]
    None,
    InQueue(Box<Waiter<Arc<RateLimiter<C>>>>),
    /// For a leaky bucket's queue to be less full.
    ToRetry {
        timer: Timer,
        from_tick: u64,
        wake_tick: u64,
    },
}

impl<C: Clock> Credit<C> {
    /// Takes instalments until it has `needed` permits, and says how many of `wanted` it has.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        needed: u64,
        wanted: u64,
    ) -> Poll<Result<u64, Denied>> {
        self.expire();
        if self.covers(needed) {
            return Poll::Ready(Ok(self.usable(wanted)));
        }
        for _ in 0..INSTALMENTS_PER_POLL {
            let step = ready!(self.poll_step(context, wanted));
            if step.inspect_err(|_| self.wait = Wait::None)?.is_some_and(|total| total >= needed) {
                return Poll::Ready(Ok(self.usable(wanted)));
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Moves on to the next thing to wait for. Returns the permits held, if it has just added to them
    /// and may spend them.
    fn poll_step(
        &mut self,
        context: &mut Context<'_>,
        wanted: u64,
    ) -> Poll<Result<Option<u64>, Denied>> {
        if !matches!(self.wait, Wait::None) && runtime::has_shut_down() {
            return Poll::Ready(Err(Denied::new(Reason::CannotWait, None)));
        }
        let (mut total, clock) = (None, self.limiter.clock());
        self.wait = match &mut self.wait {
            Wait::None => match self.next_instalment(wanted) {
                permits if self.limiter.try_acquire_unqueued(permits) => {
                    total = Some(self.add(permits, false));
                    Wait::None
                }
                permits => Wait::InQueue(Box::new(Waiter::new(
                    Arc::clone(&self.limiter),
                    permits,
                    Duration::MAX,
                ))),
            },
            Wait::InQueue(waiter) => match (ready!(waiter.poll(context)), waiter.permits) {
                (Ok(_), permits) => {
                    // These may have been granted long ago, to a call that was cancelled.
                    total = Some(self.add(permits, true)).filter(|_| !self.is_stopped());
                    Wait::None
                }
                (Err(denied), permits) => {
                    let (from_tick, wait) = (clock.ticks(), retry_after(denied, permits)?);
                    let wake_tick = from_tick.saturating_add(clock.tick_length().ticks(wait));
                    Wait::ToRetry { timer: Timer::default(), from_tick, wake_tick }
                }
            },
            Wait::ToRetry { timer, from_tick, wake_tick } => {
                ready!(timer.poll_until(context, clock, *from_tick, *wake_tick))?;
                Wait::None
            }
        };
        Poll::Ready(Ok(total))
    }
}
