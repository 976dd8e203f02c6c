//! The queue's one timer, which belongs to no task. It passes late waiters on whichever thread ends it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use super::order::{Alarm, NEVER, Queue};
use crate::clock::{Clock, Sleep, Ticks, runtime};
use crate::sync::lock;
use crate::units::Timestamp;

/// If a clock's own sleep is of no use, as when its runtime has shut down, the OS timer rings this often.
const FALLBACK_INTERVAL: Duration = Duration::from_millis(10);
/// An OS sleep is this much longer than asked, since the CPU's counter may be a little behind the OS clock.
const OS_MARGIN: Duration = Duration::from_micros(100);

/// The waker of one sleep. It rings once, and only if the sleep has become the alarm. So a sleep that wakes
/// its waker from inside `poll` cannot make the alarm set itself again and again.
struct Bell<C> {
    queue: Weak<Queue<C>>,
    at: Timestamp,
    /// Relaxed: it publishes nothing, and only decides who rings.
    state: AtomicU8,
}

const STARTING: u8 = 0;
const SET: u8 = 1;
const WOKEN: u8 = 2;

impl<C: Clock> Queue<C> {
    /// Makes sure that the alarm rings no later than `at`. Ringing early does no harm.
    pub(super) fn set_alarm(self: &Arc<Self>, at: Timestamp, now: Timestamp) {
        if at == NEVER || lock(&self.alarm).rings_between(now, at) {
            return;
        }
        let os_length = if self.clock.is_real() { now.until(at) } else { FALLBACK_INTERVAL };
        // Unlike a clock's sleep, this outlasts the runtime of the task that sets it.
        let os_sleep = async move { _ = runtime::delay(os_length + OS_MARGIN).await };
        let is_set = self.own_sleep(at).is_some_and(|sleep| self.start(sleep, at, now))
            || (self.clock.now() < at && self.start(Box::pin(os_sleep), at, now));
        if !is_set && self.clock.now() >= at {
            self.pass_late_waiters();
        }
    }

    /// Makes `sleep` the alarm, unless it is over already. Says whether the alarm is set.
    fn start(self: &Arc<Self>, mut sleep: Sleep, at: Timestamp, now: Timestamp) -> bool {
        let bell = Arc::new(Bell { queue: Arc::downgrade(self), at, state: STARTING.into() });
        let waker = Waker::from(Arc::clone(&bell));
        if sleep.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            return false;
        }

        let mut alarm = lock(&self.alarm);
        if !alarm.rings_between(now, at)
            && bell.state.compare_exchange(STARTING, SET, Relaxed, Relaxed).is_ok()
        {
            let _dropped_after_the_lock = alarm.set.replace((at, sleep));
            drop(alarm);
            return true;
        }
        alarm.rings_between(now, at)
    }

    /// `None` for a real clock, which the OS timer serves, except on WASI. Any other clock may need tokio's
    /// timer, which must not be used outside its runtime or from inside a waker, so it sleeps in a task.
    fn own_sleep(&self, at: Timestamp) -> Option<Sleep> {
        if self.clock.is_real() && !cfg!(target_os = "wasi") {
            return None;
        }
        #[cfg(feature = "tokio")]
        {
            let mut alarm = lock(&self.alarm);
            alarm.runtime = tokio::runtime::Handle::try_current().ok().or(alarm.runtime.take());
            if let Some(runtime) = alarm.runtime.clone() {
                drop(alarm);
                // A set aborts its tasks when it is dropped.
                let (clock, mut task) = (self.clock.clone(), tokio::task::JoinSet::new());
                let sleep = async move {
                    clock.sleep_until_async(at)?.await;
                    Some(())
                };
                task.spawn_on(sleep, &runtime);
                // Unconstrained: the task that sets the alarm may have spent its budget.
                let end = async move { _ = task.join_next().await };
                return Some(Box::pin(tokio::task::coop::unconstrained(end)));
            }
        }
        self.clock.sleep_until_async(at)
    }
}

impl Alarm {
    /// An alarm that is overdue does not count, since it may be on a runtime that stands still.
    fn rings_between(&self, now: Timestamp, latest: Timestamp) -> bool {
        self.set.as_ref().is_some_and(|(at, _)| (now..=latest).contains(at))
    }
}

impl<C: Clock> Wake for Bell<C> {
    fn wake(self: Arc<Self>) {
        if self.state.swap(WOKEN, Relaxed) == SET
            && let Some(queue) = self.queue.upgrade()
        {
            // A sleep that was replaced may wake as it is dropped, as JavaScript's do. Its successor must stay.
            let _dropped_after_the_lock = lock(&queue.alarm).set.take_if(|(at, _)| *at == self.at);
            queue.pass_late_waiters();
        }
    }
}
