//! A timer for any executor: one thread, which wakes each sleep when it is due.
//!
//! The child of a `fork` inherits its parent's memory, but no thread, and perhaps a lock that will
//! never be released. So each process has a timer of its own, and never touches its parent's.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{process, thread};

/// When a sleep is due, and a number that tells it from others that are due then.
type Key = (Instant, u64);

#[derive(Default)]
struct Timer {
    process_id: u32,
    /// No waker is woken or dropped under this lock, since either may start or drop a sleep.
    wakers: Mutex<BTreeMap<Key, Waker>>,
    has_new_first: Condvar,
    has_thread: Mutex<bool>,
    /// Set only in a child's copy of the memory.
    child: OnceLock<Box<Timer>>,
}

impl Timer {
    fn of_this_process() -> &'static Self {
        static FIRST: OnceLock<Box<Timer>> = OnceLock::new();
        let (process_id, mut slot) = (process::id(), &FIRST);
        loop {
            let timer = slot.get_or_init(|| Box::new(Self { process_id, ..Self::default() }));
            // An ancestor that has ended may have had the same id.
            if timer.process_id == process_id && timer.child.get().is_none() {
                return timer;
            }
            slot = &timer.child;
        }
    }

    /// `None` if the thread cannot be started. The next call tries again.
    fn running() -> Option<&'static Self> {
        let timer = Self::of_this_process();
        let mut has_thread = timer.has_thread.lock().unwrap_or_else(PoisonError::into_inner);
        if !*has_thread {
            thread::Builder::new().name("tickbucket".into()).spawn(|| timer.run()).ok()?;
            *has_thread = true;
        }
        Some(timer)
    }

    fn wakers(&self) -> MutexGuard<'_, BTreeMap<Key, Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        loop {
            let (mut wakers, now) = (self.wakers(), Instant::now());
            match wakers.first_entry() {
                None => drop(self.has_new_first.wait(wakers)),
                Some(first) if first.key().0 > now => {
                    let left = first.key().0 - now;
                    drop(self.has_new_first.wait_timeout(wakers, left));
                }
                Some(first) => {
                    let waker = first.remove();
                    drop(wakers);
                    // One executor's panic must not leave every other sleep with no thread.
                    _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
                }
            }
        }
    }
}

/// Whether [`delay`] can work. It starts the thread.
pub(super) fn is_available() -> bool {
    // WASI has neither threads nor process ids.
    !cfg!(target_os = "wasi") && Timer::running().is_some()
}

/// Sleeps for `length` by the OS clock, or returns `false` if there is no timer for that.
pub(crate) async fn delay(length: Duration) -> bool {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    if !is_available() {
        return false;
    }
    // Relaxed: the number only has to be unique.
    let entry = Entry((Instant::now() + length, SERIAL.fetch_add(1, Relaxed)));
    poll_fn(|context| entry.poll(context)).await
}

/// One sleep's place among the wakers, which it gives up when it is dropped.
struct Entry(Key);

impl Entry {
    /// Looks the timer up each time, since the process may have forked since the last poll.
    fn poll(&self, context: &mut Context<'_>) -> Poll<bool> {
        if Instant::now() >= self.0.0 {
            return Poll::Ready(true);
        }
        let Some(timer) = Timer::running() else { return Poll::Ready(false) };
        let (waker, mut wakers) = (context.waker().clone(), timer.wakers());
        let is_new_first = wakers.first_key_value().is_none_or(|(first, _)| self.0 < *first);
        let _replaced = wakers.insert(self.0, waker);
        drop(wakers);
        if is_new_first {
            timer.has_new_first.notify_one();
        }
        Poll::Pending
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _dropped_after_the_lock = Timer::of_this_process().wakers().remove(&self.0);
    }
}
