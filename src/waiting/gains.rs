//! A count of the permits that have been given back to a limit.
//!
//! A grant can be rolled back only as far as the bucket has been short of full ever since. Time fills a
//! bucket, and so does a *gain*, such as a refund or another rollback. So each debit is stamped with
//! this count, and its rollback allows for the gains that came after it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// There are two counts, which wrap, so that a gain which races a debit counts as later than the debit.
#[derive(Default)]
pub(crate) struct Gains {
    begun_permits: AtomicU64,
    stored_permits: AtomicU64,
}

impl Gains {
    /// Runs `store`, which gives back at most `permits` and says whether it gave any.
    pub(crate) fn count(&self, permits: u64, store: impl FnOnce() -> bool) -> bool {
        // Relaxed: the store's own Release shows this to whoever reads the new state.
        self.begun_permits.fetch_add(permits, Relaxed);
        let is_stored = store();
        match is_stored {
            // Release, paired with `stamp`: a debit whose stamp has this gain sees the gain's state.
            true => self.stored_permits.fetch_add(permits, Release),
            // Relaxed: a reader that misses this only rolls back less.
            false => self.begun_permits.fetch_sub(permits, Relaxed),
        };
        is_stored
    }

    /// Call this before the debit is stored.
    pub(crate) fn stamp(&self) -> u64 {
        // Acquire, paired with `count`.
        self.stored_permits.load(Acquire)
    }

    /// The permits that may have come back since `stamp`. Call this after reading the state.
    pub(crate) fn since(&self, stamp: u64) -> u64 {
        // Relaxed: the state was read with Acquire, or under a lock.
        self.begun_permits.load(Relaxed).wrapping_sub(stamp)
    }
}
