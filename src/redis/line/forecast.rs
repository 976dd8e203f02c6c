//! What a newcomer to a line would wait, if no other instance took permits meanwhile.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::Denied;
use crate::redis::key_state::KeyState;
use crate::redis::terms::Terms;

/// The key once everyone who is in the line has been served.
pub(super) struct LineForecast {
    state: KeyState,
    /// The moment that is `state`'s now.
    made: Instant,
    /// The permits and the due time of each abandoned reservation that no waiter is in line for.
    unclaimed: Vec<(u64, Instant)>,
}

impl LineForecast {
    pub(super) fn new(state: KeyState, abandoned: Vec<(u64, Instant)>, now: Instant) -> Self {
        Self { state, made: now, unclaimed: abandoned }
    }

    /// Adds a waiter, who takes over an abandoned reservation if one is large enough.
    pub(super) fn add(&mut self, permits: u64) {
        match self.unclaimed_for(permits) {
            Some(index) => _ = self.unclaimed.remove(index),
            None => _ = self.state.reserve(permits),
        }
    }

    /// Refuses a newcomer who would wait longer than `max_wait`, or overflow a leaky bucket's queue.
    pub(super) fn admit(
        &self,
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        now: Instant,
    ) -> Result<(), Denied> {
        match self.unclaimed_for(permits).map(|index| self.unclaimed[index]) {
            Some((_, due)) if due <= now + max_wait => Ok(()),
            _ => {
                self.state.clone().after(now - self.made).quote(terms, permits, max_wait).map(drop)
            }
        }
    }

    fn unclaimed_for(&self, permits: u64) -> Option<usize> {
        self.unclaimed.iter().position(|(reserved, _)| *reserved >= permits)
    }
}
