//! A task's side of the queue.

use std::future::poll_fn;
use std::ops::Deref;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::queue::{Status, Ticket};
use super::reservation::roll_back;
use super::{Budget, QueuedBucket, Reservation, Timer};
use crate::error::Denied;

/// Waits for `permits` behind all earlier arrivals, and returns the wait.
#[inline]
pub(crate) async fn acquire(
    bucket: &impl QueuedBucket,
    permits: u64,
    max_wait: Duration,
) -> Result<Duration, Denied> {
    let budget = Budget::spend();
    if budget == Budget::Left && bucket.try_acquire_unqueued(permits) {
        return Ok(Duration::ZERO);
    }
    // The permits are taken before yielding, or later arrivals would pass.
    if permits == 0 || (budget != Budget::Left && !bucket.has_waiters()) {
        let held = Held::new(bucket, || Reservation::make(bucket, permits, Duration::ZERO).ok());
        if held.reservation.is_some() {
            budget.give_way().await;
            held.keep();
            return Ok(Duration::ZERO);
        }
    }
    let answer = {
        let mut waiter = Waiter::new(bucket, permits, max_wait);
        poll_fn(|context| waiter.poll(context)).await
    };
    if let Err(denied) = answer {
        budget.give_way().await;
        return Err(denied);
    }
    answer
}

/// A reservation that is rolled back if its future is dropped.
pub(crate) struct Held<'a, B: QueuedBucket> {
    bucket: &'a B,
    /// The bucket's count, from before the reservation was made.
    restarts: u64,
    reservation: Option<Reservation>,
}

impl<'a, B: QueuedBucket> Held<'a, B> {
    pub(crate) fn new(bucket: &'a B, reserve: impl FnOnce() -> Option<Reservation>) -> Self {
        Self { bucket, restarts: bucket.restarts(), reservation: reserve() }
    }

    pub(crate) fn keep(mut self) {
        self.reservation = None;
    }
}

impl<B: QueuedBucket> Drop for Held<'_, B> {
    fn drop(&mut self) {
        let Some(debit) = self.reservation.take().and_then(|held| held.debit) else { return };
        let _adds_no_key = self.bucket.with_queue(|queue, bucket| {
            if self.bucket.restarts() == self.restarts && roll_back(bucket, &debit) {
                queue.follow_gain(bucket);
            }
        });
    }
}

/// A request for at least one permit. It joins the queue at its first poll, and leaves on drop.
pub(crate) struct Waiter<B: Deref<Target: QueuedBucket>> {
    bucket: B,
    pub(crate) permits: u64,
    max_wait: Duration,
    ticket: Option<Ticket>,
    timer: Timer,
}

impl<B: Deref<Target: QueuedBucket>> Waiter<B> {
    pub(crate) fn new(bucket: B, permits: u64, max_wait: Duration) -> Self {
        Self { bucket, permits, max_wait, ticket: None, timer: Timer::default() }
    }

    pub(crate) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Duration, Denied>> {
        loop {
            let (ticket, status) = self.bucket.with_queue(|queue, bucket| {
                let ticket = self
                    .ticket
                    .map_or_else(|| queue.join(bucket, self.permits, self.max_wait), Ok)?;
                Ok((ticket, queue.poll(bucket, ticket, context.waker())))
            })??;
            match status {
                Status::Answered(answer) => {
                    self.ticket = None;
                    return Poll::Ready(answer);
                }
                Status::Waiting { tick, wake_tick } => {
                    self.ticket = Some(ticket);
                    let Some(wake_tick) = wake_tick else { return Poll::Pending };
                    let slept = ready!(self.timer.poll_until(
                        context,
                        self.bucket.clock(),
                        tick,
                        wake_tick
                    ));
                    slept.inspect_err(|_| self.leave())?;
                }
            }
        }
    }

    fn leave(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            let _holds_its_key =
                self.bucket.with_queue(|queue, bucket| queue.leave(bucket, ticket));
        }
    }
}

impl<B: Deref<Target: QueuedBucket>> Drop for Waiter<B> {
    fn drop(&mut self) {
        self.leave();
    }
}
