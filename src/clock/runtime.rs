//! What waiting needs of an executor.
//!
//! Any crate in a build can turn the `tokio` feature on, so nothing here may come to depend on a
//! tokio runtime making progress. Code that runs inside one may be under another executor's
//! `block_on`, and a runtime may have no timer.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

#[cfg(feature = "tokio")]
pub(crate) use super::tokio_runtime::{has_shut_down, spend_tokio_budget};
use super::{Clock, Sleep};
use crate::units::Timestamp;

/// JavaScript's timers overflow after 24 days.
const LONGEST_TIMER: Duration = Duration::from_secs(20 * 86_400);

/// [`Clock::sleep_until_async`] for a clock that runs at about the speed of the OS clock.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> Option<Sleep> {
    // futures-timer needs a thread, and WASI has none.
    if cfg!(target_os = "wasi") {
        #[cfg(feature = "tokio")]
        return super::tokio_runtime::sleep_until(clock, deadline);
        #[cfg(not(feature = "tokio"))]
        return None;
    }
    let clock = clock.clone();
    let sleep = async move {
        while let left = clock.now().until(deadline)
            && !left.is_zero()
        {
            // JavaScript's timers drop a fraction of a millisecond, and would end at once.
            let least = Duration::from_millis(cfg!(target_family = "wasm").into());
            futures_timer::Delay::new(left.clamp(least, LONGEST_TIMER)).await;
        }
    };
    #[cfg(feature = "tokio")]
    let sleep = super::tokio_runtime::until_shutdown(sleep);
    Some(Box::pin(sleep))
}

/// Lets the executor's other tasks run.
pub(crate) async fn yield_now() {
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

#[cfg(not(feature = "tokio"))]
pub(crate) fn has_shut_down() -> bool {
    false
}

#[cfg(not(feature = "tokio"))]
pub(crate) fn spend_tokio_budget() -> bool {
    true
}
