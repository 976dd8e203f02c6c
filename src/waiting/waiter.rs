//! A task's side of the queue.

use std::future::poll_fn;
use std::ops::{ControlFlow, Deref};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::{Outlook, QueuedLimit, Ticket, Timer, Turn, WaitOptions, give_way};
use crate::error::Denied;

/// Waits for `permits` in its turn, and returns the wait.
#[cfg(feature = "keyed")]
#[inline]
pub(crate) async fn acquire(
    limit: &impl QueuedLimit,
    permits: u64,
    options: WaitOptions,
) -> Result<Duration, Denied> {
    let must_yield = super::must_yield();
    if !must_yield && limit.try_acquire_unqueued(permits) {
        return Ok(Duration::ZERO);
    }
    acquire_in_queue(limit, permits, options, must_yield).await.map(|turn| turn.wait)
}

/// Joins the queue and waits. With `must_yield`, an answer that needs no wait is collected only
/// after a yield. The permits are taken first, so that no later arrival passes meanwhile.
pub(crate) async fn acquire_in_queue(
    limit: &impl QueuedLimit,
    permits: u64,
    options: WaitOptions,
    must_yield: bool,
) -> Result<Turn, Denied> {
    let mut waiter = Waiter::new(limit, permits, options);
    if must_yield && (permits == 0 || waiter.join_unless_refused()) {
        give_way().await;
    }
    match permits {
        0 => Ok(Turn { wait: Duration::ZERO, paid_tick: 0 }),
        _ => poll_fn(|context| waiter.poll(context)).await,
    }
}

/// A request for at least one permit. It joins the queue at its first poll, and leaves on drop.
pub(crate) struct Waiter<L: Deref<Target: QueuedLimit>> {
    limit: L,
    pub(crate) permits: u64,
    options: WaitOptions,
    ticket: Option<Ticket>,
    timer: Timer,
}

impl<L: Deref<Target: QueuedLimit>> Waiter<L> {
    pub(crate) fn new(limit: L, permits: u64, options: WaitOptions) -> Self {
        Self { limit, permits, options, ticket: None, timer: Timer::default() }
    }

    pub(crate) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Turn, Denied>> {
        loop {
            let is_arrival = self.ticket.is_none();
            let ticket = *self.ticket.get_or_insert_with(|| Ticket::next(self.options.priority));
            let status = self.limit.with_queue(|queue, limit| {
                if is_arrival {
                    queue.join(limit, ticket, self.permits, self.options)?;
                }
                queue.is_answered(limit, ticket);
                queue.collect(limit, ticket, context.waker())
            });
            self.ticket.take_if(|_| !matches!(status, Ok(Ok(ControlFlow::Continue(_)))));
            let Outlook { tick, wake_tick, .. } = match status?? {
                ControlFlow::Break(turn) => return Poll::Ready(Ok(turn)),
                ControlFlow::Continue(outlook) => outlook,
            };
            ready!(self.timer.poll_until(context, self.limit.clock(), tick, wake_tick))
                .inspect_err(|_| self.leave())?;
        }
    }

    /// Joins the queue, and says whether the next poll is likely to end at once.
    fn join_unless_refused(&mut self) -> bool {
        let ticket = Ticket::next(self.options.priority);
        let is_answered = self.limit.with_queue(|queue, limit| {
            let joined = queue.join(limit, ticket, self.permits, self.options);
            joined.map(|()| queue.is_answered(limit, ticket))
        });
        let Ok(Ok(is_answered)) = is_answered else { return true };
        self.ticket = Some(ticket);
        is_answered
    }

    fn leave(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            // This cannot fail, since a key that has a waiter keeps its place under the cap.
            _ = self.limit.with_queue(|queue, limit| queue.leave(limit, ticket));
        }
    }
}

impl<L: Deref<Target: QueuedLimit>> Drop for Waiter<L> {
    fn drop(&mut self) {
        self.leave();
    }
}
