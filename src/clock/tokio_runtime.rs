//! tokio's timer, its budget, and noticing that its runtime has shut down.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use tokio::runtime::Handle;
use tokio::task::{JoinHandle, coop};

use super::{Clock, Sleep};
use crate::units::Timestamp;

/// A task that never ends by itself. tokio cannot be asked whether a runtime has shut down, but it
/// cancels every task then, and any later one before `spawn` returns.
struct Sentinel(JoinHandle<()>);

impl Sentinel {
    /// `None` where the runtime cannot have shut down: there is none, or one of its tasks is running.
    fn spawn() -> Option<Self> {
        let runtime = Handle::try_current().ok().filter(|_| tokio::task::try_id().is_none())?;
        Some(Self(runtime.spawn(pending())))
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Sleeps on the timer of the runtime that polls it. `None` outside a runtime.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> Option<Sleep> {
    Handle::try_current().ok()?;
    let (clock, mut timer) = (clock.clone(), None);
    Some(Box::pin(until_shutdown(poll_fn(move |context| {
        loop {
            let left = clock.now().until(deadline);
            if left.is_zero() {
                return Poll::Ready(());
            }
            // A new timer at each poll, since the last timer's runtime may be gone by now. It ignores the
            // task's budget, which is never renewed while another executor blocks inside the task.
            let sleep = timer.insert(Box::pin(coop::unconstrained(tokio::time::sleep(left))));
            ready!(sleep.as_mut().poll(context));
        }
    }))))
}

/// Ends `sleep` early if it is polled under `Handle::block_on`, and that runtime shuts down.
pub(super) async fn until_shutdown(sleep: impl Future<Output = ()>) {
    let (mut sleep, mut sentinel) = (pin!(sleep), None::<Sentinel>);
    poll_fn(|context| {
        if sentinel.as_ref().is_none_or(|sentinel| sentinel.0.is_finished()) {
            sentinel = Sentinel::spawn();
        }
        if let Some(Sentinel(task)) = &mut sentinel
            && (task.is_finished() || Pin::new(task).poll(context).is_ready())
        {
            return Poll::Ready(());
        }
        sleep.as_mut().poll(context)
    })
    .await;
}

/// Whether this code runs under a tokio runtime that has shut down.
pub(crate) fn has_shut_down() -> bool {
    Sentinel::spawn().is_some_and(|sentinel| sentinel.0.is_finished())
}

/// Takes one unit from the task's budget, and says whether there was one. Outside tokio there always is.
#[inline(never)]
pub(crate) fn spend_tokio_budget() -> bool {
    // With budget left, consuming it is ready at once and has no use for a waker.
    coop::has_budget_remaining()
        && pin!(coop::consume_budget()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}
