//! What waiting needs of an executor.
//!
//! Any crate in a build can turn the `tokio` feature on, so nothing here may come to depend on a
//! tokio runtime making progress. Code that runs inside one may be under another executor's
//! `block_on`, and a runtime may have no timer.

use std::future::poll_fn;
use std::task::Poll;

pub(crate) use super::timer::delay;
#[cfg(feature = "tokio")]
pub(crate) use super::tokio_runtime::{has_shut_down, spend_tokio_budget};
use super::{Clock, Sleep, timer};
use crate::units::Timestamp;

/// [`Clock::sleep_until_async`] for a clock that runs at about the speed of the OS clock.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> Option<Sleep> {
    #[cfg(feature = "tokio")]
    if cfg!(target_os = "wasi") {
        return super::tokio_runtime::sleep_until(clock, deadline);
    }
    let clock = timer::is_available().then(|| clock.clone())?;
    let sleep = async move {
        while let left = clock.now().until(deadline)
            && !left.is_zero()
            && delay(left).await
        {}
    };
    #[cfg(feature = "tokio")]
    let sleep = super::tokio_runtime::until_shutdown(sleep);
    Some(Box::pin(sleep))
}

/// A sleep with no deadline. It ends only if its runtime shuts down.
pub(crate) fn idle() -> Sleep {
    let sleep = std::future::pending();
    #[cfg(feature = "tokio")]
    let sleep = super::tokio_runtime::until_shutdown(sleep);
    Box::pin(sleep)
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
