//! What a map needs to know of its entries.

use std::sync::Arc;

use crate::account::{Account, Now};
use crate::clock::WallClock;
use crate::error::Denied;
use crate::plan::{Plan, Receipt};
use crate::queue::Queue;
use crate::units::Timestamp;

/// The idle time of a key that must be kept.
pub(super) const NEVER: Timestamp = Timestamp::from_nanos(u64::MAX);

/// A key's entry, unpacked for a call that is not a plain try.
pub(crate) struct OpenKey<C> {
    pub(super) account: Account,
    /// The plan that the key's waiters follow, or else the plan of its last payment.
    pub(super) plan: Option<Plan>,
    /// While anyone waits: the key's queue, and how many waiters have it.
    pub(super) waiting: Option<(Arc<Queue<C>>, usize)>,
}

/// The time of a plain try. It gets the wall time only if it needs it.
#[derive(Clone, Copy)]
pub(crate) struct TryTime<'a> {
    pub(super) now: Timestamp,
    pub(super) wall: &'a WallClock,
}

/// What gives a shard's entries their meaning. Each kind of limiter has its own.
pub(crate) trait Ledger {
    type Clock;
    /// A key's state as the table holds it.
    type Entry;
    /// What a try needs of the ledger, beside the key's entry.
    type View: Clone;
    /// What comes with each call: a plan, or nothing where the limiter has the quota.
    type Terms;

    fn view(&self) -> &Self::View;

    fn plan_of(terms: &Self::Terms) -> Option<&Plan>;

    /// Answers a try for a `cost` above 0, by a key that has no waiters. `None` leaves it to the account.
    fn check(
        view: &Self::View,
        entry: &mut Self::Entry,
        terms: &Self::Terms,
        cost: u64,
        time: TryTime<'_>,
    ) -> Option<Result<(), Denied>>;

    /// [`Self::check`], with a receipt. `owner` stands for the limiter and the key.
    fn spend(
        view: &Self::View,
        entry: &mut Self::Entry,
        terms: &Self::Terms,
        cost_and_owner: (u64, u32),
        time: TryTime<'_>,
    ) -> Option<Receipt>;

    /// Reads anything of `entry`, so that the CPU fetches the entry from memory.
    fn any_word(entry: &Self::Entry) -> u64;

    fn copy(entry: &Self::Entry) -> Self::Entry;

    /// The entry of a key that is not held, if a try can be answered on that.
    fn new_entry(&self) -> Option<Self::Entry>;

    /// A copy of the key that has `entry`, or of a key that is not held.
    fn open(&self, entry: Option<&Self::Entry>, now: Now) -> OpenKey<Self::Clock>;

    fn close(&mut self, key: OpenKey<Self::Clock>, now: Now) -> Self::Entry;

    /// The wall time from which the key answers as a new key does, and so can be forgotten.
    fn idle_at(&self, entry: &Self::Entry, now: Now) -> Timestamp;

    /// Frees what the ledger holds for an entry that is gone.
    fn forget(&mut self, _entry: &Self::Entry) {}

    /// Rewrites the entries if they could not hold a time near `now`, and says whether it did.
    fn make_current<'a>(
        &mut self,
        _entries: impl Iterator<Item = &'a mut Self::Entry>,
        _now: Now,
    ) -> bool
    where
        Self::Entry: 'a,
    {
        false
    }
}

impl TryTime<'_> {
    /// `None` if the wall clock has to be read again.
    #[inline]
    pub(super) fn both(self) -> Option<Now> {
        Some(Now { wall: self.wall.quick(self.now)?, ..Now::at(self.now) })
    }
}

impl<C> Clone for OpenKey<C> {
    fn clone(&self) -> Self {
        Self {
            account: self.account.clone(),
            plan: self.plan.clone(),
            waiting: self.waiting.clone(),
        }
    }
}

impl<C> OpenKey<C> {
    /// Whether the counts are all that has to be kept of this key.
    pub(super) fn has_only_counts(&self) -> bool {
        self.waiting.is_none() && self.account.resume_at.is_none()
    }

    pub(super) fn idle_at(&self, now: Now) -> Timestamp {
        if self.waiting.is_some() { NEVER } else { self.account.idle_at(now) }
    }
}

/// Runs the rare part of a try in a function of its own.
///
/// That function returns another type than the try does. Otherwise it would write the try's answer in place,
/// and the common answers would have to go through memory too.
#[inline(always)]
pub(super) fn out_of_line<T>(rare: impl FnOnce() -> Option<T>) -> Option<T> {
    #[repr(u8)]
    enum Returned<T> {
        Answer(T),
        Nothing,
    }

    #[inline(never)]
    fn call<T>(rare: impl FnOnce() -> Option<T>) -> Returned<T> {
        rare().map_or(Returned::Nothing, Returned::Answer)
    }

    match call(rare) {
        Returned::Answer(answer) => Some(answer),
        Returned::Nothing => None,
    }
}
