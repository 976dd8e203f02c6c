//! tokio's timer, its budget, and noticing that its runtime has shut down.

use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::{JoinHandle, coop};

use super::{Clock, Sleep, timer};
use crate::units::Timestamp;

/// How long a runtime that is shutting down is given to cancel a task that sleeps.
const CANCELLING_TIME: Duration = Duration::from_millis(20);

/// A task that never ends by itself. tokio cannot be asked whether a runtime has shut down, but it
/// cancels every task then, and any later one before `spawn` returns.
struct Sentinel(JoinHandle<()>);

impl Sentinel {
    /// `None` outside a runtime.
    fn spawn() -> Option<Self> {
        Some(Self(Handle::try_current().ok()?.spawn(pending())))
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Sleeps on the timer of the runtime that polls it, or else of the one that it is made in. `None`
/// outside a runtime.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> Option<Sleep> {
    let (home, clock, mut timer) = (Handle::try_current().ok()?, clock.clone(), None);
    let mut poll_timer = move |context: &mut Context<'_>| {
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
    };
    // tokio's timer panics if the runtime has shut down since the look at the sentinel.
    let mut sleep = Box::pin(until_shutdown(poll_fn(move |context| {
        catch_unwind(AssertUnwindSafe(|| poll_timer(context))).unwrap_or_else(|panic| {
            if has_shut_down() { Poll::Ready(()) } else { resume_unwind(panic) }
        })
    })));
    Some(Box::pin(poll_fn(move |context| {
        let _entered = Handle::try_current().is_err().then(|| home.enter());
        sleep.as_mut().poll(context)
    })))
}

/// Ends `sleep` early if the runtime that polls it shuts down, and leaves the caller running.
pub(super) async fn until_shutdown(sleep: impl Future<Output = ()>) {
    let (mut sleep, mut sentinel) = (pin!(sleep), None::<Sentinel>);
    let is_cut_short = poll_fn(|context| {
        if sentinel.as_ref().is_none_or(|sentinel| sentinel.0.is_finished()) {
            sentinel = Sentinel::spawn();
        }
        if let Some(Sentinel(task)) = &mut sentinel
            && (task.is_finished() || Pin::new(task).poll(context).is_ready())
        {
            return Poll::Ready(true);
        }
        sleep.as_mut().poll(context).map(|()| false)
    })
    .await;
    // An async task is about to be cancelled, and should not see its wait fail first. tokio does not
    // tell it from `spawn_blocking` or `block_in_place`, which go on.
    if is_cut_short && tokio::task::try_id().is_some() {
        timer::delay(CANCELLING_TIME).await;
    }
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
