//! What a limiter has said about one request.

use std::time::Duration;

use crate::arithmetic::{Reading, Version};
use crate::error::{Denied, Reason};
use crate::plan::MAX_QUOTAS;

/// The whole permits that a quota has left, and how long it is until it has more.
pub(super) type Standing = (u64, Duration);

#[inline]
pub(super) fn standing_of(reading: &Reading<'_>) -> Standing {
    (reading.available(), reading.until_more())
}

#[derive(Debug)]
pub struct Verdict {
    /// How long the request waited, or why it was refused.
    pub(super) answer: Result<Duration, Denied>,
    /// In the order of the quotas, as far as each is known.
    pub(super) standings: [Option<Standing>; MAX_QUOTAS],
    /// Stands for the quota of a local limiter of one quota.
    pub(super) version: Version,
    pub(super) is_fallback: bool,
}

impl Verdict {
    #[inline]
    pub(super) fn new(
        answer: Result<Duration, Denied>,
        known: impl IntoIterator<Item = Option<Standing>>,
    ) -> Self {
        let mut standings = [None; MAX_QUOTAS];
        standings.iter_mut().zip(known).for_each(|(standing, known)| *standing = known);
        Self { answer, standings, version: Version::default(), is_fallback: false }
    }

    /// The wait, if the request was refused only for needing one.
    pub(super) fn wait_needed(&self) -> Option<Duration> {
        self.answer.err().filter(|denied| denied.reason() == Reason::NotYet)?.retry_after()
    }

    /// That wait, if `max_wait` allows it. Zero allows none.
    pub(super) fn wait_within(&self, max_wait: Duration) -> Option<Duration> {
        self.wait_needed().filter(|wait| !max_wait.is_zero() && *wait <= max_wait)
    }
}

/// Whether the limiter is at fault, and not the client.
pub(super) fn is_fault(denied: &Denied) -> bool {
    matches!(denied.reason(), Reason::Unavailable | Reason::UnknownFormat | Reason::DamagedState)
}
