//! Refusing a key that floods the limiter, without its shard's lock.
//!
//! When a shard sees one key refused again and again, the shard *marks* the key's
//! hash, in a word that is seldom written. Each thread then keeps a *copy* of the key's state, and
//! refuses from the copy for as long as the mark stays the same. Anything that changes the key takes the
//! mark away first, so the answer is the one that the lock would have given.

use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::ledger::Ledger;
use super::shard::{FloodWatch, SweepCursor};
use crate::sync::{AtomicU64, Mutex, MutexGuard, SHARDS, STRIPES, lock, stripe_index};

/// How many flooding keys a stripe can hold at once, if their shards differ in their low bits.
const COPIES_PER_STRIPE: usize = 8;
/// A mark is a count of the shard's marks, above this many bits of the key's hash. No mark is zero.
const TAG_BITS: u32 = u16::BITS;

/// Marks are Relaxed. They are written under the shard's lock, and they publish nothing, since a copy holds
/// all that a refusal needs. A call that starts after a change has ended sees that the mark is gone,
/// because no load of an atomic reads a value older than a store that happened before it.
pub(super) struct Floods<K, L: Ledger> {
    marks: Box<[AtomicU64; SHARDS]>,
    /// Each stripe has a lock, so the limiter is `Sync` even if its keys are not.
    stripes: Box<[LockableStripe<K, L>]>,
}

type LockableStripe<K, L> = CachePadded<Mutex<Stripe<K, L>>>;

/// The copies of one thread, or of a few where there are more threads than stripes.
pub(super) struct Stripe<K, L: Ledger> {
    pub(super) sweep_cursor: SweepCursor,
    /// The shard of the last key that was refused from a copy.
    pub(super) last_shard: usize,
    copies: [Option<KeyCopy<K, L>>; COPIES_PER_STRIPE],
}

pub(super) struct KeyCopy<K, L: Ledger> {
    pub(super) mark: u64,
    pub(super) key: K,
    pub(super) view: L::View,
    pub(super) entry: L::Entry,
}

impl<K, L: Ledger> Floods<K, L> {
    pub(super) fn new() -> Self {
        let stripe = |index| Stripe {
            sweep_cursor: SweepCursor::new(index),
            last_shard: 0,
            copies: Default::default(),
        };
        let stripes =
            (0..STRIPES).map(|index| CachePadded::new(Mutex::new(stripe(index)))).collect();
        Self { marks: Box::new(std::array::from_fn(|_| 0.into())), stripes }
    }

    /// A number for this map that is not 0. Another map may have had it before.
    #[inline]
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub(super) fn mark(&self, shard: usize) -> u64 {
        self.marks[shard % SHARDS].load(Relaxed)
    }

    /// The shard's mark, if it is for this hash. Other keys may share the hash, so a copy also holds its key.
    #[inline]
    pub(super) fn mark_of(&self, shard: usize, hash: u64) -> Option<u64> {
        Some(self.mark(shard)).filter(|mark| *mark as u16 == tag(hash))
    }

    /// Call this under the shard's lock, for a key that changes.
    #[inline]
    pub(super) fn unmark(&self, shard: usize, hash: u64) {
        if self.mark_of(shard, hash).is_some() {
            self.marks[shard].store(0, Relaxed);
        }
    }

    /// Call this under the shard's lock, when any of its keys may change.
    pub(super) fn unmark_any(&self, shard: usize) {
        if self.marks[shard].load(Relaxed) != 0 {
            self.marks[shard].store(0, Relaxed);
        }
    }

    /// Call this under the shard's lock, for a key that was refused and is suspected of
    /// flooding. The second such refusal in a row marks the key. Returns the key's mark, if it has one now.
    pub(super) fn suspect(&self, watch: &mut FloodWatch, shard: usize, hash: u64) -> Option<u64> {
        self.mark_of(shard, hash).or_else(|| {
            (std::mem::replace(&mut watch.suspect_hash, hash) == hash).then(|| {
                watch.marks_made += 1;
                let mark = watch.marks_made << TAG_BITS | u64::from(tag(hash));
                self.marks[shard].store(mark, Relaxed);
                mark
            })
        })
    }

    /// This thread's stripe. Never lock it under a shard's lock, or a shard under it.
    #[inline]
    pub(super) fn stripe(&self) -> MutexGuard<'_, Stripe<K, L>> {
        lock(&self.stripes[stripe_index()])
    }

    pub(super) fn drop_copies(&self) {
        for stripe in &self.stripes {
            lock(stripe).copies = Default::default();
        }
    }
}

impl<K, L: Ledger> Stripe<K, L> {
    /// The place for a copy of a key in `shard`.
    #[inline]
    pub(super) fn place(&mut self, shard: usize) -> &mut Option<KeyCopy<K, L>> {
        &mut self.copies[shard % COPIES_PER_STRIPE]
    }
}

#[inline]
fn tag(hash: u64) -> u16 {
    (hash >> TAG_BITS) as u16 | 1
}
