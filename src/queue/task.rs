//! A waiter in a task, which sleeps on the clock's timer.

use std::future::poll_fn;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::options::WaitOptions;
use super::order::NEVER;
use super::waiter::{Limit, Place, Step, Waiter};
use crate::clock::{Clock, Sleep, longer_sleep, runtime};
use crate::demand::Attempt;
use crate::error::{Denied, Reason};
use crate::units::Timestamp;

pub(crate) struct TaskWaiter<C: Clock, L: Limit> {
    pub(crate) waiter: Waiter<C, L>,
    /// The mutex is never locked. It only makes the waiter `Sync` and unwind-safe, which a sleep need not be.
    timer: Mutex<Option<Timer>>,
}

struct Timer {
    from: Timestamp,
    until: Timestamp,
    /// How far past `until` the sleep goes, because the clock did not move in a shorter sleep.
    extra: Duration,
    sleep: Sleep,
}

impl<C: Clock, L: Limit> TaskWaiter<C, L> {
    pub(crate) fn new(places: Vec<Place<C, L>>, options: WaitOptions) -> Self {
        Self { waiter: Waiter::new(places, options), timer: Mutex::default() }
    }

    /// Waits until `take` succeeds in the waiter's turn. Returns what it gave, and the wait.
    pub(crate) fn wait<T>(
        mut self,
        mut take: impl FnMut(Attempt) -> Result<T, Denied>,
    ) -> impl Future<Output = Result<(T, Duration), Denied>> {
        poll_fn(move |context| self.poll_take(context, &mut take))
    }

    /// [`Self::wait`], from a `poll` function.
    pub(crate) fn poll_take<T>(
        &mut self,
        context: &mut Context<'_>,
        mut take: impl FnMut(Attempt) -> Result<T, Denied>,
    ) -> Poll<Result<(T, Duration), Denied>> {
        loop {
            match ready!(self.poll_turn(context))?.map(&mut take) {
                Some(Ok(taken)) => return Poll::Ready(Ok((taken, self.waiter.leave(true)))),
                Some(Err(denied)) if denied.reason() != Reason::NotYet => {
                    return Poll::Ready(Err(denied));
                }
                _ => {}
            }
        }
    }

    /// Is ready when the waiter should try for its permits, or with `None` when it should have the limit's
    /// copy made again. After `Some`, the caller must leave or poll again before it yields.
    pub(crate) fn poll_turn(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Attempt>, Denied>> {
        loop {
            match self.waiter.step(context.waker())? {
                Step::Take(attempt) => return Poll::Ready(Ok(Some(attempt))),
                Step::Refresh => return Poll::Ready(Ok(None)),
                Step::Sleep { now, until, standing } => {
                    if C::SLEEP_MOVES_TIME && standing.was_woken {
                        // A new sleep yields before it moves the time, so the others that were woken run first.
                        self.timer = Mutex::default();
                    }
                    ready!(self.poll_sleep(context, now, until))?;
                }
            }
        }
    }

    fn poll_sleep(
        &mut self,
        context: &mut Context<'_>,
        now: Timestamp,
        until: Timestamp,
    ) -> Poll<Result<(), Denied>> {
        let clock = self.waiter.clock();
        let cannot_wait =
            || Denied::new(Reason::CannotWait, (until < NEVER).then(|| now.until(until)));
        let start = |from, until: Timestamp, extra| {
            let sleep = match until {
                NEVER => Some(runtime::idle()),
                _ => clock.sleep_until_async(until.after(extra)),
            };
            Ok::<_, Denied>(Timer { from, until, extra, sleep: sleep.ok_or_else(cannot_wait)? })
        };

        let current = self.timer.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A timer that ends early will do. On a real clock, each step's `until` differs a little from the last,
        // and a timer that was replaced at every poll would never be seen to end at a shutdown.
        let kept = current.take().filter(|timer| now < timer.until && timer.until <= until);
        let mut next = kept.map_or_else(|| start(now, until, Duration::ZERO), Ok)?;
        loop {
            let timer = current.insert(next);
            ready!(timer.sleep.as_mut().poll(context));
            let Timer { from, until, extra, .. } = *timer;
            let woke_at = clock.now();
            *current = None;
            if woke_at < until && runtime::has_shut_down() {
                return Poll::Ready(Err(cannot_wait()));
            }
            if woke_at != from || woke_at >= until {
                return Poll::Ready(Ok(()));
            }
            next = start(from, until, longer_sleep(extra).ok_or_else(cannot_wait)?)?;
        }
    }
}
