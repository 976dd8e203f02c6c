//! One sleep at a time on a limiter's clock, from a `poll` function.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::clock::{Clock, Sleep, Ticks, longer_sleep, runtime};
use crate::error::{Denied, Reason};

/// The mutex is never locked. It only makes the timer `Sync` and unwind-safe, which a sleep need not be.
#[derive(Default)]
pub(crate) struct Timer(Mutex<Option<Running>>);

struct Running {
    from_tick: u64,
    wake_tick: u64,
    /// How far past `wake_tick` the sleep goes, because the clock did not move in a shorter sleep.
    extra: Duration,
    sleep: Sleep,
}

impl Timer {
    /// Is ready at `wake_tick`, which lies after the reading `from_tick`. A timer that is already
    /// running to that tick goes on.
    pub(crate) fn poll_until(
        &mut self,
        context: &mut Context<'_>,
        clock: &impl Clock,
        from_tick: u64,
        wake_tick: u64,
    ) -> Poll<Result<(), Denied>> {
        let cannot_wait = || {
            let wait = clock.tick_length().between(from_tick, wake_tick);
            Denied::new(Reason::CannotWait, Some(wait).filter(|wait| !wait.is_zero()))
        };
        let start = |from_tick, extra| {
            let sleep = clock.sleep_until_async(clock.deadline_for(wake_tick).after(extra));
            Ok::<_, Denied>(Running {
                from_tick,
                wake_tick,
                extra,
                sleep: sleep.ok_or_else(cannot_wait)?,
            })
        };
        let current = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        let kept = current.take().filter(|running| running.wake_tick == wake_tick);
        let mut next = kept.map_or_else(|| start(from_tick, Duration::ZERO), Ok)?;
        loop {
            let running = current.insert(next);
            ready!(running.sleep.as_mut().poll(context));
            let (tick, from_tick, extra) = (clock.ticks(), running.from_tick, running.extra);
            *current = None;
            if tick < wake_tick && runtime::has_shut_down() {
                return Poll::Ready(Err(cannot_wait()));
            }
            if tick != from_tick || (tick >= wake_tick && wake_tick < u64::MAX) {
                return Poll::Ready(Ok(()));
            }
            next = start(from_tick, longer_sleep(extra).ok_or_else(cannot_wait)?)?;
        }
    }
}
