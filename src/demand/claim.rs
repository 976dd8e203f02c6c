//! What keeps tries from starving the first waiter.

// Relaxed throughout: a claim only ever refuses. A try that sees it late, or sees parts of two, is
// granted or refused a moment apart from the claim's change, and the limit holds either way.
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{Denied, Reason};
use crate::sync::AtomicU64;
use crate::units::Timestamp;

/// A stretch of time in which the callers that do not queue are refused. The queue sets it, under its
/// lock, and the limit reads it. It charges nothing, so there is nothing to give back when it ends.
#[derive(Default)]
pub(crate) struct Claim {
    from_nanos: AtomicU64,
    due_nanos: AtomicU64,
    until_nanos: AtomicU64,
}

impl Claim {
    /// What a try is told if the waiter is due or woken, and has yet to run.
    pub(crate) const LEAST_WAIT: Duration = Duration::from_millis(1);

    /// Refuses tries from `from` to `until`, for a waiter whose permits are due at `due`.
    pub(crate) fn set(&self, from: Timestamp, due: Timestamp, until: Timestamp) {
        self.from_nanos.store(from.as_nanos(), Relaxed);
        self.due_nanos.store(due.as_nanos(), Relaxed);
        self.until_nanos.store(until.as_nanos(), Relaxed);
    }

    /// Says whether there was a claim to end.
    pub(crate) fn end(&self) -> bool {
        let was_set = self.until_nanos.load(Relaxed) > 0;
        self.until_nanos.store(0, Relaxed);
        was_set
    }

    pub(crate) fn until(&self) -> Timestamp {
        Timestamp::from_nanos(self.until_nanos.load(Relaxed))
    }

    /// The refusal of a try at `now`, if the claim holds. It tells the caller when the waiter is due.
    #[inline]
    pub(crate) fn refusal(&self, now: Timestamp) -> Option<Denied> {
        (now < self.until() && now.as_nanos() >= self.from_nanos.load(Relaxed)).then(|| {
            let wait = now.until(Timestamp::from_nanos(self.due_nanos.load(Relaxed)));
            Denied::new(Reason::NotYet, Some(wait.max(Self::LEAST_WAIT)))
        })
    }
}
