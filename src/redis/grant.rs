use std::time::Duration;

use super::script::{Reply, Standing};
use crate::error::Denied;

/// Permits that a limiter on Redis has granted, and how it came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    waited: Duration,
    /// What the server had left, and how long after the grant it would have one more.
    pub(crate) standing: Option<Standing>,
    is_fallback: bool,
}

impl Grant {
    pub(super) fn from_reply(reply: &Reply) -> Result<Self, Denied> {
        Ok(Self { waited: reply.outcome?, standing: reply.standing(), is_fallback: false })
    }

    pub(super) fn fallback(waited: Duration) -> Self {
        Self { waited, standing: None, is_fallback: true }
    }

    /// How long the permits took to fall due, not counting the round trip.
    #[must_use]
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// The whole permits that the key had left on the server: under a plan, the least of its
    /// quotas'. `None` if the answer came from a batch or the fallback, or needed no count.
    #[must_use]
    pub fn remaining(&self) -> Option<u64> {
        self.standing.map(|(left_permits, _)| left_permits)
    }

    /// Whether the [`Fallback`](super::Fallback) granted this, because the server did not answer.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}
