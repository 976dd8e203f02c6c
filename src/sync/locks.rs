#[cfg(feature = "keyed")]
pub(crate) use std::hash::RandomState;
use std::sync::PoisonError;
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::{Thread, current as current_thread, park_timeout as park_for};

/// The locks that a map of keys is spread over: enough that threads seldom meet, and that growing
/// one of their tables is a short pause.
#[cfg(feature = "keyed")]
pub(crate) const SHARDS: usize = 256;

/// Locks `mutex` even if it is poisoned. The user's code that runs under our locks is a key's own
/// methods, a waker's `clone` and a clock's `now`. None runs in the middle of a change that must be whole.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` if another thread holds `mutex`, or if it is poisoned.
#[cfg(feature = "keyed")]
#[inline]
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    mutex.try_lock().ok()
}

/// Locks a `mutex` that another thread was just found to hold.
///
/// A thread that watches the lock takes its cache line from the holder, and a sleep in the kernel takes
/// far longer than a check. So this keeps away for 16, 32, 64 and 128 pauses before it does either.
#[cfg(feature = "keyed")]
#[cold]
pub(crate) fn lock_contended<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let after_pauses = |pauses| {
        (0..pauses).for_each(|_| std::hint::spin_loop());
        try_lock(mutex)
    };
    [16, 32, 64, 128].into_iter().find_map(after_pauses).unwrap_or_else(|| lock(mutex))
}

/// How many threads can refuse a flood with no lock in common.
#[cfg(feature = "keyed")]
pub(crate) const STRIPES: usize = 64;

/// This thread's number below [`STRIPES`]. Threads are numbered in the order in which they first ask.
#[cfg(feature = "keyed")]
#[inline]
pub(crate) fn stripe_index() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static THREADS: AtomicUsize = AtomicUsize::new(0);
    // Relaxed: the numbers need only differ.
    thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed));
    INDEX.with(|index| index % STRIPES)
}

#[cfg(feature = "keyed")]
thread_local!(static LAST_FLOODED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// Names the map that refused this thread's last call from a copy of the key, or is 0. It is only a hint.
#[cfg(feature = "keyed")]
#[inline]
pub(crate) fn last_flooded() -> usize {
    LAST_FLOODED.get()
}

#[cfg(feature = "keyed")]
#[inline]
pub(crate) fn set_last_flooded(map_id: usize) {
    LAST_FLOODED.set(map_id);
}

#[cfg(feature = "async")]
thread_local!(static ASYNC_CALLS: std::cell::Cell<u16> = const { std::cell::Cell::new(0) });

/// How many async calls this thread has made. The count wraps.
#[cfg(feature = "async")]
#[inline]
pub(crate) fn async_calls() -> u16 {
    ASYNC_CALLS.get()
}

#[cfg(feature = "async")]
#[inline]
pub(crate) fn set_async_calls(calls: u16) {
    ASYNC_CALLS.set(calls);
}
