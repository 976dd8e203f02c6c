//! Wakers that are collected under a lock, to be woken or dropped after it.

use std::task::Waker;

#[derive(Default)]
#[must_use = "tasks are waiting to be woken"]
pub(crate) struct Wakers {
    pub(super) to_wake: Vec<Waker>,
    pub(super) to_drop: Vec<Waker>,
}

impl Wakers {
    #[cfg(feature = "keyed")]
    pub(crate) fn add(&mut self, more: Self) {
        self.to_wake.extend(more.to_wake);
        self.to_drop.extend(more.to_drop);
    }

    /// Call this with no lock held.
    pub(crate) fn wake(self) {
        self.to_wake.into_iter().for_each(Waker::wake);
    }
}
