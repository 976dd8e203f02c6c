//! A timer that belongs to no task. When it ends it runs a function, on whichever thread ends it.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use crate::clock::{Clock, Sleep, Ticks};
use crate::sync::{Mutex, lock};
use crate::units::Timestamp;

pub(super) struct Alarm {
    waker: Waker,
    timer: Arc<Mutex<Timer>>,
}

#[derive(Default)]
struct Timer {
    ends_at: Option<Timestamp>,
    sleep: Option<Sleep>,
    /// The runtime of the last waiter that had one. A refund may come from a thread that has none.
    #[cfg(feature = "tokio")]
    runtime: Option<tokio::runtime::Handle>,
}

struct Bell<F> {
    timer: std::sync::Weak<Mutex<Timer>>,
    ring: F,
}

impl Alarm {
    pub(super) fn new(ring: impl Fn() + Send + Sync + 'static) -> Self {
        let timer = Arc::new(Mutex::new(Timer::default()));
        Self { waker: Arc::new(Bell { timer: Arc::downgrade(&timer), ring }).into(), timer }
    }

    /// Makes sure that the alarm rings no later than `at`, which may be never. Ringing early does no harm.
    pub(super) fn ring_by(&self, clock: &impl Clock, at: Timestamp, now: Timestamp) {
        if at.as_nanos() == u64::MAX {
            return;
        }
        let mut timer = lock(&self.timer);
        // An alarm that is overdue may be on a runtime that stands still, and is set again.
        if timer.ends_at.is_some_and(|ends_at| now <= ends_at && ends_at <= at) {
            return;
        }
        timer.ends_at = Some(at);
        let start = timer.starter(clock, at);
        drop(timer);

        let mut sleep = start();
        let context = &mut Context::from_waker(&self.waker);
        sleep.take_if(|sleep| sleep.as_mut().poll(context).is_ready());
        if sleep.is_none() && clock.now() >= at {
            return self.waker.wake_by_ref();
        }

        let mut timer = lock(&self.timer);
        if timer.ends_at == Some(at) {
            // With no sleep, the clock has no timer or its runtime has shut down. The next waiter tries again.
            timer.ends_at = sleep.as_ref().map(|_| at);
            std::mem::swap(&mut timer.sleep, &mut sleep);
        }
        drop(timer);
    }
}

impl Timer {
    /// What starts the sleep, once no lock is held. The real clocks' sleeps can be started anywhere. Any
    /// other may need tokio's timer, which must not be used outside its runtime or from inside a waker.
    fn starter<C: Clock>(
        &mut self,
        clock: &C,
        at: Timestamp,
    ) -> impl FnOnce() -> Option<Sleep> + use<C> {
        let clock = clock.clone();
        #[cfg(feature = "tokio")]
        let runtime = {
            let current = tokio::runtime::Handle::try_current().ok().filter(|_| !clock.is_real());
            self.runtime = current.or(self.runtime.take());
            self.runtime.clone()
        };
        move || {
            #[cfg(feature = "tokio")]
            if let Some(runtime) = runtime {
                return Some(sleep_in_task(&runtime, clock, at));
            }
            clock.sleep_until_async(at)
        }
    }
}

#[cfg(feature = "tokio")]
fn sleep_in_task(runtime: &tokio::runtime::Handle, clock: impl Clock, at: Timestamp) -> Sleep {
    // A set aborts its tasks when it is dropped.
    let mut task = tokio::task::JoinSet::new();
    let sleep = async move {
        match clock.sleep_until_async(at) {
            Some(sleep) => sleep.await,
            None => std::future::pending().await,
        }
    };
    task.spawn_on(sleep, runtime);
    // Unconstrained: the task that sets the alarm may have spent its budget.
    Box::pin(tokio::task::coop::unconstrained(async move { _ = task.join_next().await }))
}

impl<F: Fn()> Wake for Bell<F> {
    fn wake(self: Arc<Self>) {
        if let Some(timer) = self.timer.upgrade() {
            lock(&timer).ends_at = None;
            (self.ring)();
        }
    }
}
