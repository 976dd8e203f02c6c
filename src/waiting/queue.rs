//! A fair queue of async waiters in front of a bucket.
//!
//! Waiters owe the bucket nothing, which is why they can leave at no cost and follow a change.
//! Only the head looks at the bucket: it sleeps until its permits are there, and then takes them.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::coop;

use super::{Reservation, SharedBucket};
use crate::clock::{Ticks, sleep_async};
use crate::error::{Denied, Reason};
use crate::sync::lock;

/// How late tokio's timer may wake the head without costing the queue any of its rate. The waiters
/// that fell due meanwhile are charged as of their due times, and released together.
const TIMER_LATENESS: Duration = Duration::from_millis(3);

/// tokio has a task yield after 128 units, which would cost as much as the grants in between.
const CALLS_PER_BUDGET_UNIT: u8 = 4;

#[derive(Default)]
pub(crate) struct Queue {
    waiters: AtomicUsize,
    /// What the waiters have asked for and the bucket has not yet been charged.
    uncharged_permits: Mutex<u128>,
    /// Held by the head. tokio hands it on in order of arrival.
    turn: tokio::sync::Mutex<()>,
    changed: Notify,
}

// tokio's types lack these, and turning a feature on must not take them from the limiter. A waiter
// that panics gives up its place and its turn.
impl UnwindSafe for Queue {}
impl RefUnwindSafe for Queue {}

/// A waiter's place in the queue, given up on drop.
struct Place<'a> {
    queue: &'a Queue,
    uncharged_permits: u64,
}

/// A reservation that is rolled back if its future is dropped.
struct Held<'a, G: SharedBucket> {
    bucket: &'a G,
    reservation: Option<Reservation>,
}

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        // Relaxed: a waiter that this misses is one whose arrival nothing ordered before ours.
        self.waiters.load(Relaxed) == 0
    }

    /// Has the head look at the bucket again, after the caller has changed it.
    pub(crate) fn wake(&self) {
        // SeqCst, paired with `join`: either we see the waiter, or it sees the change.
        fence(SeqCst);
        if !self.is_empty() {
            self.changed.notify_waiters();
        }
    }

    /// Waits behind all earlier arrivals for `permits`, at least one, and returns the wait.
    pub(crate) async fn wait(
        &self,
        bucket: &impl SharedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied> {
        let (clock, tick_length) = (bucket.clock(), bucket.clock().tick_length());
        let arrival_tick = clock.ticks();
        let waited = || tick_length.duration(clock.ticks().saturating_sub(arrival_tick).into());

        let mut place = match self.join(bucket, permits, max_wait) {
            Ok(place) => place,
            Err(denied) => return refuse(denied).await,
        };
        // Out of budget, tokio would put off joining the line, and let later arrivals pass.
        let turn = coop::unconstrained(self.turn.lock());
        let _turn = if max_wait == Duration::MAX || clock.jumps() {
            turn.await
        } else {
            let overdue = sleep_async(clock, arrival_tick, max_wait.saturating_add(TIMER_LATENESS));
            first_or_none(turn, overdue).await.ok_or_else(|| self.overdue(bucket))?
        };

        // The earliest that any look has promised, and the rules that it was made under.
        let (mut due_tick, mut due_change) = (u64::MAX, 0);
        loop {
            // Made before the look at the bucket, so that no later change is missed.
            let changed = self.changed.notified();
            let late_tick = clock.ticks().saturating_sub(tick_length.ticks(TIMER_LATENESS));
            let (mut tick, mut change) = (0, 0);
            let taken = bucket.transact(|reading| {
                (tick, change) = (reading.tick, reading.rules.changed_in.0);
                Ok((Some(reading.take_since(permits, late_tick.max(arrival_tick))?.state), ()))
            });
            let Err(denied) = taken else { return Ok(waited()) };
            let wait_left = max_wait.saturating_sub(waited());
            let wait = denied.retry_after().filter(|wait| *wait <= wait_left).ok_or(denied)?;

            // Callers that do not queue have taken what we slept for, and might do so for ever.
            let is_overtaken = change == due_change && tick >= due_tick;
            if is_overtaken && let Ok(reservation) = Reservation::make(bucket, permits, wait_left) {
                place.charged();
                let due = reservation.sleep_async(clock);
                hold_while(bucket, reservation, due).await;
                return Ok(waited());
            }
            if is_overtaken || change != due_change {
                (due_tick, due_change) = (u64::MAX, change);
            }
            due_tick = due_tick.min(tick.saturating_add(tick_length.ticks(wait)));
            first_or_none(
                changed,
                sleep_async(clock, tick, tick_length.duration((due_tick - tick).into())),
            )
            .await;
        }
    }

    /// Refuses at once if the wait behind those already here would be too long.
    fn join(
        &self,
        bucket: &impl SharedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Place<'_>, Denied> {
        let mut uncharged_permits = lock(&self.uncharged_permits);
        forecast(bucket, *uncharged_permits, permits, max_wait)?;
        *uncharged_permits += u128::from(permits);
        // Relaxed, then a SeqCst fence that is paired with `wake`.
        self.waiters.fetch_add(1, Relaxed);
        fence(SeqCst);
        Ok(Place { queue: self, uncharged_permits: permits })
    }

    /// The refusal for a waiter whose time ran out before its turn: retry when the queue is through.
    fn overdue(&self, bucket: &impl SharedBucket) -> Denied {
        let others = lock(&self.uncharged_permits).saturating_sub(1);
        forecast(bucket, others, 1, Duration::MAX)
            .map_or_else(|denied| denied, |wait| Denied::new(Reason::NotYet, Some(wait)))
    }
}

/// The wait that `permits` would have behind `queued_permits`. Takes nothing.
fn forecast(
    bucket: &impl SharedBucket,
    queued_permits: u128,
    permits: u64,
    max_wait: Duration,
) -> Result<Duration, Denied> {
    bucket.transact(|reading| {
        Ok((None, reading.behind(queued_permits).take(permits, max_wait)?.wait))
    })
}

impl Place<'_> {
    fn charged(&mut self) {
        *lock(&self.queue.uncharged_permits) -=
            u128::from(std::mem::take(&mut self.uncharged_permits));
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.charged();
        // Relaxed: as in `is_empty`.
        self.queue.waiters.fetch_sub(1, Relaxed);
    }
}

/// Counts a call against the task's budget, and says whether any is left. A task that has none must
/// yield before it returns, or a loop of grants could starve the runtime.
#[inline]
pub(crate) fn spend_budget() -> bool {
    thread_local!(static CALLS: Cell<u8> = const { Cell::new(0) });
    #[inline(never)]
    fn spend_unit() -> bool {
        // With budget left, this is ready at once and has no use for a waker.
        coop::has_budget_remaining()
            && pin!(coop::consume_budget()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }
    !CALLS.replace(CALLS.get().wrapping_add(1)).is_multiple_of(CALLS_PER_BUDGET_UNIT)
        || spend_unit()
}

/// Takes `permits` if they are stored, and yields. If it yielded first, later arrivals would pass.
pub(crate) async fn take_and_yield(bucket: &impl SharedBucket, permits: u64) -> Result<(), Denied> {
    hold_while(bucket, Reservation::make(bucket, permits, Duration::ZERO)?, coop::consume_budget())
        .await;
    Ok(())
}

/// A loop of refusals must not starve the runtime either.
pub(crate) async fn refuse(denied: Denied) -> Result<Duration, Denied> {
    coop::consume_budget().await;
    Err(denied)
}

async fn hold_while(
    bucket: &impl SharedBucket,
    reservation: Reservation,
    wait: impl Future<Output = ()>,
) {
    let mut held = Held { bucket, reservation: Some(reservation) };
    wait.await;
    held.reservation = None;
}

impl<G: SharedBucket> Drop for Held<'_, G> {
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            reservation.roll_back(self.bucket);
        }
    }
}

/// The output of `wanted`, unless `deadline` ends first.
async fn first_or_none<T>(
    wanted: impl Future<Output = T>,
    deadline: impl Future<Output = ()>,
) -> Option<T> {
    let (mut wanted, mut deadline) = (pin!(wanted), pin!(deadline));
    poll_fn(|context| match wanted.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => deadline.as_mut().poll(context).map(|()| None),
    })
    .await
}
