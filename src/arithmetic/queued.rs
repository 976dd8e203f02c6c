//! What a reading says about requests that wait in a queue, and are not yet charged.

use core::time::Duration;

use super::reading::{MAX_AHEAD_UNITS, saturate};
use super::{Debit, Reading};

impl Reading<'_> {
    /// The first tick at which `permits` could be taken, which is the reading's own if they can be
    /// now. They must be no more than the largest request.
    pub(crate) fn due_tick(&self, permits: u64) -> u64 {
        let start_tick = self.tick.max(self.rules.resume_tick);
        match self.decide(permits).0 {
            0 => start_tick,
            wait_units => start_tick.saturating_add(saturate(self.wait(wait_units).ticks())),
        }
    }

    /// This reading as it will be for a request behind `permits` that are queued.
    pub(crate) fn behind(&self, permits: u128) -> Self {
        self.charged(saturate(permits).min(MAX_AHEAD_UNITS / self.rules.permit_units().max(1)))
    }

    /// What is left of a fixed window, if `permits` do not fit in it and so give it up.
    pub(crate) fn forfeited(&self, permits: u64) -> u64 {
        let start_units =
            self.rules.window.map(|window| window.start_units(self.deficit_units, permits));
        start_units.map_or(0, |start_units| start_units - self.deficit_units)
    }

    /// Takes `permits` if they fell due between `since_tick` and now, as of the moment they did.
    /// A caller who has been waiting that long then loses nothing to a late timer.
    pub(crate) fn take_since(&self, permits: u64, since_tick: u64) -> Option<Debit> {
        let take = |reading: &Self, max_wait| {
            let grant = reading.take(permits, max_wait).ok()?;
            Some(reading.debit(permits, grant.state))
        };
        // Leased permits may have been taken a moment ago, and nothing may be dated before them.
        if self.found.lease_left.is_none() && since_tick < self.tick {
            let earlier = self.rules.read(self.found, since_tick);
            if earlier.due_tick(permits) <= self.tick
                && let Some(debit) = take(&earlier, Duration::MAX)
            {
                return Some(debit);
            }
        }
        take(self, Duration::ZERO)
    }
}
