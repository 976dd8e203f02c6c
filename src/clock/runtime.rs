//! What waiting needs of an executor: tokio's own where that runs the task, or else what suits any.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use super::{Clock, Sleep};
use crate::units::Timestamp;

/// JavaScript's timers overflow after 24 days.
const LONGEST_TIMER: Duration = Duration::from_secs(20 * 86_400);

/// [`Clock::sleep_until_async`] for a clock that runs at about the speed of the executor's timer.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> Option<Sleep> {
    let (clock, mut pending) = (clock.clone(), None);
    Some(Box::pin(poll_fn(move |context| {
        loop {
            let left = clock.now().until(deadline);
            if left.is_zero() {
                return Poll::Ready(());
            }
            // A new timer at each poll, since the last one's runtime may be gone by now.
            if pending.insert(timer(left.min(LONGEST_TIMER))).as_mut().poll(context).is_pending() {
                return Poll::Pending;
            }
        }
    })))
}

fn timer(wait: Duration) -> Sleep {
    #[cfg(feature = "tokio")]
    if tokio::runtime::Handle::try_current().is_ok() {
        return Box::pin(tokio::time::sleep(wait));
    }
    // JavaScript's timers drop a fraction of a millisecond, and would end at once.
    let least =
        if cfg!(target_family = "wasm") { Duration::from_millis(1) } else { Duration::ZERO };
    Box::pin(futures_timer::Delay::new(wait.max(least)))
}

/// Lets the executor's other tasks run.
pub(crate) async fn yield_now() {
    #[cfg(feature = "tokio")]
    if tokio::runtime::Handle::try_current().is_ok() {
        return tokio::task::yield_now().await;
    }
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Whether this task is polled under a tokio runtime that has shut down, whose timers would panic.
pub(crate) fn has_shut_down() -> bool {
    #[cfg(feature = "tokio")]
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        // tokio has no way to ask. But such a runtime cancels a new task before `spawn` returns.
        let probe = runtime.spawn(std::future::pending::<()>());
        let was_cancelled = probe.is_finished();
        probe.abort();
        return was_cancelled;
    }
    false
}
