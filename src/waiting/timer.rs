//! One sleep at a time on a limiter's clock, from a `poll` function.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use crate::clock::{Clock, Sleep, Ticks};
use crate::error::{Denied, Reason};

/// The mutex is never locked. It makes a holder `Sync` and unwind-safe, which a sleep need not be.
#[derive(Default)]
pub(crate) struct Timer(Mutex<Option<Running>>);

struct Running {
    from_tick: u64,
    wake_tick: u64,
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
        let current = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        let running = match current.take().filter(|running| running.wake_tick == wake_tick) {
            Some(running) => current.insert(running),
            None => {
                let sleep = clock
                    .sleep_until_async(clock.deadline_for(wake_tick))
                    .ok_or_else(cannot_wait)?;
                current.insert(Running { from_tick, wake_tick, sleep })
            }
        };
        ready!(running.sleep.as_mut().poll(context));
        // A clock that has not moved at all, as at the end of its range, would have us spin.
        let is_stuck = clock.ticks() == running.from_tick
            && (running.from_tick < wake_tick || wake_tick == u64::MAX);
        *current = None;
        Poll::Ready(if is_stuck { Err(cannot_wait()) } else { Ok(()) })
    }
}
