//! Atomics and locks. The loom models put loom's in the place of this module.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicU64, fence};
use std::sync::{MutexGuard, PoisonError};

/// Locks `mutex` even if it is poisoned. The only user code that runs under our locks is a key's
/// own methods, and a table survives their panics, so poison never means a half-made change.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
