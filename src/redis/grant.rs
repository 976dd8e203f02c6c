//! What a granted request is told.

use std::time::Duration;

use super::key_state::KeyState;
use super::reply::Reply;
use crate::error::Denied;

/// Permits that a limiter on Redis has granted, and where they came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    waited: Duration,
    remaining: Option<u64>,
    is_fallback: bool,
}

impl Grant {
    pub(super) fn from_reply(reply: &Reply) -> Result<Self, Denied> {
        let remaining = reply.state.as_ref().map(KeyState::remaining);
        Ok(Self { waited: reply.outcome?, remaining, is_fallback: reply.is_fallback })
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
        self.remaining
    }

    /// Whether the [`Fallback`](super::Fallback) granted this, because the server did not answer.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }
}
