//! Keeps transfers that wait on one limiter level with each other.

// Relaxed throughout: this is a hint, and any mix of old and new values gives a size that works.
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The smallest instalment that a transfer has lately had to queue for. Waiters are served in order,
/// so each gets the rate in proportion to what it asks for, and the others ask for no more than this.
#[derive(Default)]
pub(crate) struct InstalmentLimit {
    permits: AtomicU64,
    until_tick: AtomicU64,
}

impl InstalmentLimit {
    pub(crate) fn at(&self, tick: u64) -> Option<u64> {
        (tick < self.until_tick.load(Relaxed)).then(|| self.permits.load(Relaxed))
    }

    /// Sets the limit for `ticks`, unless a lower one holds.
    pub(crate) fn lower_to(&self, permits: u64, tick: u64, ticks: u64) {
        if self.at(tick).is_none_or(|limit| permits <= limit) {
            self.permits.store(permits, Relaxed);
            self.until_tick.store(tick.saturating_add(ticks), Relaxed);
        }
    }
}
