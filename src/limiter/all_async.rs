//! Waiting for several limits at once.
//!
//! The caller stands in the limiters' queues under one ticket, so all of them agree on who is first,
//! and no two callers can each wait for the other. It takes its own permits, once it is first in
//! every queue and all of them are there.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::RateLimiter;
use super::all::{merge_repeats, reserve_all};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::waiting::{Budget, Held, QueuedBucket, Standing, Ticket, Timer};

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
/// - It holds no permits while it waits, so dropping it costs nothing, and a pause of one limiter
///   stores up no burst from the others. For the same reason the synchronous verbs, which do not
///   queue, can keep it waiting for as long as they take every permit. Other waiters then go first.
/// - Callers of the same limiters are served in order. It also keeps its place among a limiter's
///   other waiters, except that they go first while that should not delay it. So one user's empty bucket
///   does not hold up a limit that all users share.
/// - If it is not polled within 20 ms of being due, those behind it go first.
///
/// The taking itself is [`try_acquire_all`](crate::try_acquire_all)'s.
///
/// # Errors
/// One of the limiters refuses, as for [`RateLimiter::acquire_async`]. Nothing is taken then.
///
/// # Panics
/// As for `acquire_async`.
pub async fn acquire_all_async<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<Duration, Denied> {
    let (costs, budget) = (merge_repeats(costs), Budget::spend());
    let is_queued = costs.iter().any(|(limiter, permits)| *permits > 0 && limiter.has_waiters());
    if !is_queued && let Ok(reservations) = reserve_all(&costs) {
        if budget != Budget::Left {
            let mut limiters = costs.iter().map(|(limiter, _)| *limiter);
            let held = reservations.map(|reservation| {
                limiters.next().map(|limiter| Held::new(limiter, || reservation))
            });
            budget.give_way().await;
            held.into_iter().flatten().for_each(Held::keep);
        }
        return Ok(Duration::ZERO);
    }
    let mut caller = Caller {
        costs,
        ticket: Ticket::next(),
        arrival_ticks: None,
        slowest: 0,
        switches: 0,
        timer: Timer::default(),
    };
    let answer = poll_fn(move |context| caller.poll(context)).await;
    if answer.is_err() {
        budget.give_way().await;
    }
    answer
}

struct Caller<'a, C: Clock, const N: usize> {
    costs: [(&'a RateLimiter<C>, u64); N],
    ticket: Ticket,
    /// By each limiter's own clock.
    arrival_ticks: Option<[u64; N]>,
    /// The limiter that it waits for longest, and how often that has become another one.
    slowest: usize,
    switches: u32,
    timer: Timer,
}

impl<C: Clock, const N: usize> Caller<'_, C, N> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Duration, Denied>> {
        loop {
            let standings = self.stand_in_all(context)?;
            let arrival_ticks =
                *self.arrival_ticks.get_or_insert(standings.map(|standing| standing.tick));
            let waits: [Duration; N] = std::array::from_fn(|index| {
                self.between(index, standings[index].tick, standings[index].due_tick)
            });
            let Some(slowest) =
                (0..N).filter(|index| !waits[*index].is_zero()).max_by_key(|index| waits[*index])
            else {
                match reserve_all(&self.costs) {
                    Ok(_) => {
                        let waited = (0..N).map(|index| {
                            self.between(index, arrival_ticks[index], standings[index].tick)
                        });
                        return Poll::Ready(Ok(waited.max().unwrap_or_default()));
                    }
                    // A clock at the end of its range says that everything is due, and nothing is.
                    Err(denied) if standings.iter().any(|standing| standing.tick == u64::MAX) => {
                        return Poll::Ready(Err(denied));
                    }
                    Err(_) => continue,
                }
            };
            self.switches += u32::from(std::mem::replace(&mut self.slowest, slowest) != slowest);
            self.keep_needed_places(&standings, waits[slowest]);

            let Standing { tick, wake_tick, .. } = standings[slowest];
            let Some(wake_tick) = wake_tick else { return Poll::Pending };
            ready!(self.timer.poll_until(
                context,
                &self.costs[slowest].0.state.clock,
                tick,
                wake_tick
            ))?;
        }
    }

    fn stand_in_all(&self, context: &Context<'_>) -> Result<[Standing; N], Denied> {
        let mut standings = [Standing::default(); N];
        for (index, (limiter, permits)) in self.charged() {
            standings[index] = limiter.with_queue(|queue, bucket| {
                queue.stand(
                    bucket,
                    (self.ticket, permits),
                    self.arrival_ticks.is_none(),
                    context.waker(),
                )
            })??;
        }
        Ok(standings)
    }

    /// The caller has to `wait` for the slowest limiter, and should not hold up the others meanwhile.
    ///
    /// So it steps out of each queue whose limiter has plenty stored, or could earn its permits again
    /// in that time. If it comes back and finds them gone all the same, that limiter becomes the
    /// slowest. Each such switch makes it step out less readily, so it is not sent to and fro for ever.
    fn keep_needed_places(&self, standings: &[Standing; N], wait: Duration) {
        for (index, (limiter, _)) in self.charged() {
            let Standing { tick, due_tick, earning_ticks, has_plenty, .. } = standings[index];
            let back_tick = tick.saturating_add(limiter.state.clock.tick_length().ticks(wait));
            let margin_ticks =
                earning_ticks.saturating_mul(2_u64.saturating_pow(self.switches.saturating_sub(1)));
            let can_step_out = (has_plenty && self.switches <= 1)
                || due_tick.saturating_add(margin_ticks) <= back_tick;
            let _never_refused = limiter.with_queue(|queue, bucket| {
                if index == self.slowest || !can_step_out {
                    queue.expect_back(self.ticket, back_tick);
                } else {
                    queue.leave(bucket, self.ticket);
                }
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

impl<C: Clock, const N: usize> Drop for Caller<'_, C, N> {
    fn drop(&mut self) {
        for (_, (limiter, _)) in self.charged() {
            let _never_refused =
                limiter.with_queue(|queue, bucket| queue.leave(bucket, self.ticket));
        }
    }
}
