//! The models' clock. It moves only when a model moves it, or when a thread sleeps on it.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::clock::{Clock, Private, Sleep};
use crate::units::Timestamp;

loom::thread_local!(static LAST_READING: Cell<u64> = Cell::new(0));

/// The time that this thread last read.
pub fn last_reading_nanos() -> u64 {
    LAST_READING.with(Cell::get)
}

/// Always gives the latest time, as a real clock does, and orders no other memory.
#[derive(Clone, Debug, Default)]
pub struct LoomClock {
    nanos: Arc<AtomicU64>,
    timers: Arc<Mutex<Vec<Weak<Timer>>>>,
    /// Touched before each use of a clock that moves during the race, so that loom tries the uses
    /// in every order. For a clock that stands still that would only repeat executions.
    ordered: Option<Arc<loom::sync::atomic::AtomicU64>>,
    is_real: bool,
}

/// Its sleep owns it, so a sleep that is dropped wakes nobody.
struct Timer {
    deadline: Timestamp,
    waker: Mutex<Option<Waker>>,
}

impl LoomClock {
    /// A clock that will move while several threads are running.
    pub fn moving() -> Self {
        Self { ordered: Some(Arc::default()), ..Self::default() }
    }

    /// This clock, passing for a real one, so that a thread in the queue parks. It is not for tasks, whose
    /// alarm would then be on the OS timer.
    pub fn parking(self) -> Self {
        Self { is_real: true, ..self }
    }

    /// Moves the time, and wakes the sleeps that have ended, on this thread.
    pub fn advance(&self, by: Duration) {
        self.touch();
        self.nanos.fetch_add(by.as_nanos() as u64, Relaxed);
        while let Some(waker) = self.take_ended() {
            waker.wake();
        }
    }

    fn take_ended(&self) -> Option<Waker> {
        let timers = self.timers.lock().unwrap();
        (timers.iter().filter_map(Weak::upgrade))
            .filter(|timer| timer.deadline.as_nanos() <= self.nanos.load(Relaxed))
            .find_map(|timer| timer.waker.lock().unwrap().take())
    }

    fn touch(&self) {
        if let Some(ordered) = &self.ordered {
            ordered.fetch_add(0, Relaxed);
        }
    }
}

impl Clock for LoomClock {
    const KEY_GRACE: Duration = Duration::ZERO;

    fn now(&self) -> Timestamp {
        self.touch();
        let nanos = self.nanos.load(Relaxed);
        LAST_READING.with(|reading| reading.set(nanos));
        Timestamp::from_nanos(nanos)
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        if deadline > Timestamp::default() {
            self.advance(self.now().until(deadline));
        }
        true
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        let (clock, timer) = (self.clone(), Arc::new(Timer { deadline, waker: Mutex::default() }));
        self.timers.lock().unwrap().push(Arc::downgrade(&timer));
        Some(Box::pin(poll_fn(move |context| {
            if clock.now() >= timer.deadline {
                return Poll::Ready(());
            }
            *timer.waker.lock().unwrap() = Some(context.waker().clone());
            Poll::Pending
        })))
    }

    fn runs_in_real_time(&self, _: Private) -> bool {
        self.is_real
    }
}
