//! Loom's primitives, in the place of `src/sync`.

use std::cell::Cell;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use loom::sync::Condvar;
pub use loom::sync::atomic::fence;
pub use loom::sync::{Mutex, MutexGuard};

thread_local! {
    /// A bit for each coming weak CAS, lowest first: whether it fails for no reason. Loom never
    /// does that itself. All the threads of a model run on one OS thread, and so share this.
    pub static SPURIOUS_FAILURES: Cell<u32> = const { Cell::new(0) };
    /// Lets one thread start a flood, which otherwise takes two that meet at a lock.
    pub static LOCKS_SEEM_CONTENDED: Cell<bool> = const { Cell::new(false) };
}

/// Few enough that keys meet, and that a sweep's look at every shard stays cheap to explore.
pub const SHARDS: usize = 2;
/// A model must do the same at each run, so there is no random seed.
pub type RandomState = BuildHasherDefault<DefaultHasher>;
/// The threads of a model share one copy of a flooding key, so they race over that too.
pub const STRIPES: usize = 1;

pub fn stripe_index() -> usize {
    0
}

loom::thread_local!(static LAST_FLOODED: Cell<usize> = Cell::new(0));

pub fn last_flooded() -> usize {
    LAST_FLOODED.with(Cell::get)
}

pub fn set_last_flooded(map_id: usize) {
    LAST_FLOODED.with(|last| last.set(map_id));
}

/// A count that went on from one run of a model to the next would make some runs yield.
pub fn async_calls() -> u16 {
    0
}

pub fn set_async_calls(_: u16) {}

/// What a thread parks on. Loom's own `unpark` also wakes a thread that is waiting for a lock.
#[derive(Clone, Default)]
pub struct Thread(Arc<(Mutex<bool>, Condvar)>);

loom::thread_local!(static THREAD: Thread = Thread::default());

pub fn current_thread() -> Thread {
    THREAD.with(Thread::clone)
}

/// The timeout never ends, so a lost wake-up is a deadlock, which loom reports.
pub fn park_for(_: Duration) {
    let (is_unparked, changed) = &*current_thread().0;
    let mut is_unparked = lock(is_unparked);
    while !std::mem::take(&mut *is_unparked) {
        is_unparked = changed.wait(is_unparked).unwrap();
    }
}

impl Thread {
    pub fn unpark(&self) {
        let (is_unparked, changed) = &*self.0;
        *lock(is_unparked) = true;
        changed.notify_one();
    }
}

pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    if LOCKS_SEEM_CONTENDED.get() { None } else { mutex.try_lock().ok() }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub use lock as lock_contended;

pub struct AtomicU64 {
    /// Loom's cannot be made in a `const fn`. One from `new` must be used once before it is shared.
    atomic: OnceLock<loom::sync::atomic::AtomicU64>,
    /// The value last written, out of loom's sight.
    latest: std::sync::atomic::AtomicU64,
}

impl From<u64> for AtomicU64 {
    fn from(value: u64) -> Self {
        Self { atomic: loom::sync::atomic::AtomicU64::new(value).into(), latest: value.into() }
    }
}

impl Default for AtomicU64 {
    fn default() -> Self {
        Self::from(0)
    }
}

impl AtomicU64 {
    pub const fn new(value: u64) -> Self {
        Self { atomic: OnceLock::new(), latest: std::sync::atomic::AtomicU64::new(value) }
    }

    fn atomic(&self) -> &loom::sync::atomic::AtomicU64 {
        self.atomic.get_or_init(|| loom::sync::atomic::AtomicU64::new(self.latest.load(Relaxed)))
    }

    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.atomic().fetch_add(value, order)
    }

    pub fn fetch_sub(&self, value: u64, order: Ordering) -> u64 {
        self.atomic().fetch_sub(value, order)
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        self.atomic().fetch_update(set, fetch, change)
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.atomic().load(order)
    }

    /// Skips a relaxed store of the value that is already there. Loom would try every mix of old
    /// and new among a slot's cells, and most of them do not change.
    pub fn store(&self, value: u64, order: Ordering) {
        if order != Relaxed || self.latest.load(Relaxed) != value {
            // Loom does not order a plain store against a racing CAS, and lets the CAS's value
            // outlive it. A swap is ordered.
            self.atomic().swap(value, order);
            self.latest.store(value, Relaxed);
        }
    }

    pub fn compare_exchange(
        &self,
        seen: u64,
        next: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.atomic()
            .compare_exchange(seen, next, success, failure)
            .inspect(|_| self.latest.store(next, Relaxed))
    }

    pub fn compare_exchange_weak(
        &self,
        seen: u64,
        next: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        match SPURIOUS_FAILURES.replace(SPURIOUS_FAILURES.get() >> 1) & 1 {
            0 => self.compare_exchange(seen, next, success, failure),
            _ => Err(self.atomic().load(failure)),
        }
    }
}
