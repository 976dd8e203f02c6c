//! A waiter that blocks its thread.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use super::order::NEVER;
use super::waiter::{Limit, Step, Waiter};
use crate::clock::{Clock, Ticks, longer_sleep};
use crate::demand::{Attempt, MAX_DATING};
use crate::error::{Denied, Reason};
use crate::sync::{Thread, current_thread, park_for};
use crate::units::Timestamp;

/// A thread stays out of the line for this long, and only sleeps and tries again. In the line each grant
/// has to wake the next thread, so eight threads at a million a second would get a tenth of the rate.
const TIME_OUTSIDE_THE_LINE: Duration = Duration::from_millis(5);
/// A sleep through [`Clock::sleep_until`] cannot be cut short, so it is made in slices of this length, or
/// of a thousandth of the wait so far if that is more.
const SLICE: Duration = Duration::from_millis(10);

struct Unparker(Thread);

/// Blocks until `take` succeeds, and returns the wait. `join` makes the waiter, given what is left of
/// `max_wait`. A thread must `join_at_once` to count in a leaky bucket's queue, or to keep its turn.
pub(crate) fn block<C: Clock, L: Limit>(
    clock: &C,
    max_wait: Duration,
    join_at_once: bool,
    mut take: impl FnMut(Attempt) -> Result<(), Denied>,
    join: impl FnOnce(Duration) -> Result<Waiter<C, L>, Denied>,
) -> Result<Duration, Denied> {
    let (arrival, mut waited) = (clock.now(), Duration::ZERO);
    // Where a sleep moves the time, one outside the line would move it past the first waiter's turn.
    let mut stays_outside = !join_at_once && !C::SLEEP_MOVES_TIME;
    while stays_outside {
        let attempt = Attempt { dated_back: waited.min(MAX_DATING), is_turn: false };
        let Err(denied) = take(attempt) else { return Ok(waited) };
        let (now, left) = (clock.now(), TIME_OUTSIDE_THE_LINE.min(max_wait).saturating_sub(waited));
        let wait =
            denied.retry_after().filter(|it| *it <= left && denied.reason() == Reason::NotYet);
        let has_slept = wait.is_some_and(|wait| clock.sleep_until(now.after(wait)));
        waited = arrival.until(clock.now());
        stays_outside = has_slept && clock.now() > now;
    }

    let mut waiter = join(max_wait.saturating_sub(waited))?;
    // A thread always runs when it is woken, so it is never late.
    waiter.patience = Duration::MAX;
    let waker = Waker::from(Arc::new(Unparker(current_thread())));
    loop {
        match waiter.step(&waker)? {
            Step::Take(attempt) => match take(attempt) {
                Ok(()) => return Ok(waited + waiter.leave(true)),
                Err(denied) if denied.reason() != Reason::NotYet => return Err(denied),
                Err(_) => {}
            },
            Step::Sleep { now, until, standing } => {
                sleep(clock, arrival, now, until, standing.is_first)?
            }
            Step::Refresh => {}
        }
    }
}

/// Blocks until `until` at the latest.
fn sleep<C: Clock>(
    clock: &C,
    arrival: Timestamp,
    now: Timestamp,
    until: Timestamp,
    is_first: bool,
) -> Result<(), Denied> {
    let cannot_wait = Denied::new(Reason::CannotWait, (until < NEVER).then(|| now.until(until)));
    if !clock.can_block() {
        return Err(cannot_wait);
    }
    if clock.is_real() || (is_first && until == NEVER) {
        park_for(now.until(until));
        return Ok(());
    }
    if !is_first {
        // The first waiter may be about to move this clock, so the others leave it alone for a while. They do
        // not count on the alarm, whose runtime may be the one that this thread blocks.
        park_for(SLICE);
        if !C::SLEEP_MOVES_TIME || until <= now || until == NEVER || clock.now() != now {
            return Ok(());
        }
    }

    let slice = SLICE.max(arrival.until(now) / 1000);
    let end = if C::SLEEP_MOVES_TIME { until } else { until.min(now.after(slice)) };
    let mut extra = Duration::ZERO;
    while clock.sleep_until(end.after(extra)) && clock.now() == now {
        extra = longer_sleep(extra).ok_or(cannot_wait)?;
    }
    Ok(())
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
