#[cfg(feature = "keyed")]
pub(crate) use std::hash::RandomState as KeyHasher;
use std::sync::PoisonError;
pub(crate) use std::sync::{Mutex, MutexGuard};

/// The locks that a map of keys is spread over: enough that threads seldom meet, and that growing
/// one of their tables is a short pause.
#[cfg(feature = "keyed")]
pub(crate) const SHARDS: usize = 256;

/// Locks `mutex` even if it is poisoned. The user's code that runs under our locks is a key's own
/// methods and a clock's `now`. Neither runs in the middle of a change that must be whole.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
