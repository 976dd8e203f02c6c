//! Waiting for several limits at once.
//!
//! The call stands in the limiters' queues under one ticket, so all the queues agree on who is first,
//! and no two calls can each wait for the other. The call takes its own permits, once it is first in
//! every queue and all the permits are there.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::RateLimiter;
use super::all::{Unreleased, merge_repeats, take_all};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::waiting::{Outlook, QueuedBucket, QueuedLimit, Ticket, Timer, give_way, must_yield};

/// Waits until each limiter has its cost, takes them all at that moment, and returns the wait. Needs
/// the `async` feature.
///
/// ```
/// use tickbucket::{Quota, RateLimiter, acquire_all_async};
///
/// # pollster::block_on(async {
/// let requests = RateLimiter::new(Quota::per_minute(60));
/// let tokens = RateLimiter::new(Quota::per_minute(40_000));
///
/// acquire_all_async([(&requests, 1), (&tokens, 800)]).await?; // an estimate
/// tokens.charge(150)?; // the reply says that it was 950
/// # Ok::<(), tickbucket::Denied>(())
/// # }).unwrap();
/// ```
///
/// - The call holds no permits while it waits. So dropping it costs nothing, and a pause of one
///   limiter stores up no burst from the others. But `try_acquire` and the other verbs that do not
///   queue can keep it waiting for as long as they take every permit. Later plain waiters then go first.
/// - Calls on the same limiters are served in order, at priority 0.
/// - While the call waits for one limiter, later waiters on another may go first, if that limiter can
///   spare the permits. So one user's empty bucket does not hold up a limit that all users share.
/// - If the call is not polled within 20 ms of being due, the waiters behind it go first.
///
/// The taking itself is [`try_acquire_all`](crate::try_acquire_all)'s.
///
/// # Errors
/// One of the limiters refuses, as for [`RateLimiter::acquire_async`]. Nothing is taken then.
pub async fn acquire_all_async<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<Duration, Denied> {
    let (costs, must_yield) = (merge_repeats(costs), must_yield());
    if take_unqueued(costs, must_yield).await {
        return Ok(Duration::ZERO);
    }
    let mut caller = GroupWaiter {
        costs,
        ticket: Ticket::next(0),
        arrival_ticks: None,
        slowest: 0,
        switches: 0,
        timer: Timer::default(),
    };
    let answer = poll_fn(move |context| caller.poll(context)).await;
    if answer.is_err() && must_yield {
        give_way().await;
    }
    answer
}

/// Takes each cost if nobody waits and none needs a wait, and says whether it did. It takes no lock.
/// The permits are taken before any yield, or later arrivals would pass.
pub(super) async fn take_unqueued<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
    must_yield: bool,
) -> bool {
    if costs.iter().any(|(limiter, permits)| *permits > 0 && limiter.has_waiters()) {
        return false;
    }
    let Ok(taken) = take_all(costs) else { return false };
    if must_yield {
        give_way().await;
    }
    taken.release();
    true
}

struct GroupWaiter<'a, C: Clock, const N: usize> {
    costs: [(&'a RateLimiter<C>, u64); N],
    ticket: Ticket,
    /// By each limiter's own clock.
    arrival_ticks: Option<[u64; N]>,
    /// The index of the limiter with the longest wait, and how often that index has changed.
    slowest: usize,
    switches: u32,
    timer: Timer,
}

impl<C: Clock, const N: usize> GroupWaiter<'_, C, N> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Duration, Denied>> {
        loop {
            let outlooks = self.stand_in_all(context)?;
            let arrival_ticks =
                *self.arrival_ticks.get_or_insert(outlooks.map(|outlook| outlook.tick));
            let waits: [Duration; N] = std::array::from_fn(|index| {
                self.between(index, outlooks[index].tick, outlooks[index].due_tick)
            });
            let Some(slowest) =
                (0..N).filter(|index| !waits[*index].is_zero()).max_by_key(|index| waits[*index])
            else {
                let taken = take_all(self.costs).map(Unreleased::release);
                // A refusal is a lost race, unless a clock is at the end of its range for good.
                if taken.is_err() && outlooks.iter().all(|outlook| outlook.tick < u64::MAX) {
                    continue;
                }
                let waited =
                    |index| self.between(index, arrival_ticks[index], outlooks[index].tick);
                return Poll::Ready(taken.map(|()| (0..N).map(waited).max().unwrap_or_default()));
            };
            self.switches += u32::from(std::mem::replace(&mut self.slowest, slowest) != slowest);
            self.keep_needed_places(&outlooks, waits[slowest]);

            let Outlook { tick, wake_tick, .. } = outlooks[slowest];
            ready!(self.timer.poll_until(context, self.costs[slowest].0.clock(), tick, wake_tick))?;
        }
    }

    fn stand_in_all(&self, context: &Context<'_>) -> Result<[Outlook; N], Denied> {
        let mut outlooks = [Outlook::default(); N];
        for (index, (limiter, permits)) in self.charged() {
            let earning_ticks = limiter.inspect(|reading| reading.rules.ticks_to_earn(permits));
            let (is_arrival, waker) = (self.arrival_ticks.is_none(), context.waker());
            outlooks[index] = limiter.with_queue(|queue, bucket| {
                queue.stand(bucket, self.ticket, (permits, earning_ticks), is_arrival, waker)
            })??;
        }
        Ok(outlooks)
    }

    /// While the call has to `wait` for its slowest limiter, it should not hold up the others.
    ///
    /// So the call steps out of each queue whose limiter has twice the call's permits to spare, or could
    /// earn them again within `wait`. If the permits are gone all the same when the call comes back, that
    /// limiter becomes the slowest. Each such switch doubles the margin that the call needs before it steps
    /// out, so the call is not sent to and fro for ever.
    fn keep_needed_places(&self, outlooks: &[Outlook; N], wait: Duration) {
        for (index, (limiter, permits)) in self.charged() {
            let Outlook { tick, due_tick, ahead_permits, .. } = outlooks[index];
            let (earning_ticks, has_plenty) = limiter.inspect(|reading| {
                let spare_permits = reading.behind(ahead_permits).available();
                (reading.rules.ticks_to_earn(permits), spare_permits / 2 >= permits)
            });
            let back_tick = tick.saturating_add(limiter.state.clock.tick_length().ticks(wait));
            let margin_ticks =
                earning_ticks.saturating_mul(2_u64.saturating_pow(self.switches.saturating_sub(1)));
            let can_step_out = (has_plenty && self.switches <= 1)
                || due_tick.saturating_add(margin_ticks) <= back_tick;
            _ = limiter.with_queue(|queue, bucket| match can_step_out && index != self.slowest {
                true => queue.leave(bucket, self.ticket),
                false => queue.expect_back(self.ticket, back_tick),
            });
        }
    }

    /// The costs that are not zero, with their indexes.
    fn charged(&self) -> impl Iterator<Item = (usize, (&RateLimiter<C>, u64))> {
        self.costs.into_iter().enumerate().filter(|(_, (_, permits))| *permits > 0)
    }

    fn between(&self, index: usize, from_tick: u64, to_tick: u64) -> Duration {
        self.costs[index].0.state.clock.tick_length().between(from_tick, to_tick)
    }
}

impl<C: Clock, const N: usize> Drop for GroupWaiter<'_, C, N> {
    fn drop(&mut self) {
        for (_, (limiter, _)) in self.charged() {
            _ = limiter.with_queue(|queue, bucket| queue.leave(bucket, self.ticket));
        }
    }
}
