//! What a queue and the limit behind it tell each other. The queue does no bucket arithmetic, and the
//! limit knows nothing of the waiters' order, so these few types are all that they share.

mod claim;

use std::time::Duration;

use crate::error::Denied;
pub(crate) use claim::Claim;

/// How far back a waiter's grant may be dated. Timers tick about once a millisecond, so at `20000/s burst 1`
/// twenty permits fall due in each tick. Dated as of their due times, none of them overflows the bucket.
pub(crate) const MAX_DATING: Duration = Duration::from_millis(3);

/// What some waiters will take from a limit together.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) permits: u128,
    pub(crate) calls: u64,
}

/// When a request should be due. The default is a request that is due now.
#[derive(Clone, Copy, Default)]
pub(crate) struct Forecast {
    /// What a try would be told, unless the request is due.
    pub(crate) not_yet: Option<Denied>,
    /// Set if the limit has no room for one more waiter, as in a full leaky bucket.
    pub(crate) no_room: Option<Denied>,
    /// The part of the wait that is for a later fixed window.
    pub(crate) window_wait: Duration,
    /// Set if the limit is a copy of one that others may change: when the copy should be made again.
    pub(crate) stale_after: Option<Duration>,
}

/// How permits are taken.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// The permits must be there now, but a steady quota is charged as of this long ago.
    pub(crate) dated_back: Duration,
    /// Whether the queue has given the caller its turn, so that no claim stands in its way.
    pub(crate) is_turn: bool,
}

impl Attempt {
    pub(crate) const TRY: Self = Self { dated_back: Duration::ZERO, is_turn: false };
}

impl Load {
    pub(crate) fn of(cost: u64) -> Self {
        Self { permits: cost.into(), calls: 1 }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { permits: self.permits + other.permits, calls: self.calls + other.calls }
    }

    pub(crate) fn less(self, other: Self) -> Self {
        Self { permits: self.permits - other.permits, calls: self.calls - other.calls }
    }
}

impl Forecast {
    /// `Duration::MAX` if the limit is paused until it is resumed.
    pub(crate) fn wait(&self) -> Duration {
        self.not_yet.map_or(Duration::ZERO, |denied| denied.retry_after().unwrap_or(Duration::MAX))
    }
}
