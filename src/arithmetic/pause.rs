//! A pause: nothing is released until it ends, and no burst follows it.
//!
//! A pause is part of the rules, and leaves the state alone, so it can be lifted with nothing lost. The
//! state goes on draining meanwhile. From the pause's end on, a *quick* quota, whose burst refills within
//! a minute, is read as if it had had at most one permit at that end. A slower quota and a fixed window
//! are allowances, and lose nothing.

use core::time::Duration;

use super::saturation::{UNTIL_RESUMED, saturate};
use super::{Algorithm, BucketRules, Reading, Rules, State};
use crate::error::{Denied, Reason};
use crate::quota::{CENTURY, Quota};

/// A pause has no effect this long after its end, since every quick quota has refilled by then.
pub(crate) const PAUSE_MEMORY: Duration = Duration::from_secs(60);

/// When a pause ends, given the tick `after` any length of time. Over a century counts as for good.
pub(crate) fn pause_end(pause: Duration, after: impl FnOnce(Duration) -> u64) -> u64 {
    if pause > CENTURY { UNTIL_RESUMED } else { after(pause) }
}

impl Rules {
    /// These rules for `quota`, with a pause that ends, or has ended, at `resume_tick`.
    pub(crate) fn paused_until(self, resume_tick: u64, quota: &Quota) -> Self {
        // The margin is for the rounding of floats: `7/min` refills in exactly a minute.
        let is_quick = quota.burst() <= quota.rate() * PAUSE_MEMORY.as_secs_f64() * (1.0 + 1e-12);
        let resume_deficit_units = match self.algorithm {
            Algorithm::Bucket(BucketRules { bucket, .. }) if is_quick && self.window.is_none() => {
                bucket.burst_units.saturating_sub(bucket.upfront_units)
            }
            _ => 0,
        };
        Self { resume_tick, resume_deficit_units, ..self }
    }

    /// These rules without what the pause takes from the burst. That is not use, so a refund and a change
    /// of quota must not write it into the state.
    pub(crate) fn without_floor(self) -> Self {
        Self { resume_deficit_units: 0, ..self }
    }

    /// These rules, whose pause also ends behind all that was reserved in an `earlier` pause.
    pub(crate) fn behind(self, earlier: &Self) -> Self {
        let is_later = (earlier.resume_tick..UNTIL_RESUMED).contains(&self.resume_tick);
        let reserved_units =
            if is_later { earlier.read(State::at(0), self.resume_tick).deficit_units } else { 0 };
        Self { resume_deficit_units: self.resume_deficit_units.max(reserved_units), ..self }
    }

    /// The first tick from which the pause plays no part in an answer.
    pub(crate) fn unpaused_tick(&self) -> u64 {
        let refill_ticks = self.wait(self.resume_tick, self.resume_deficit_units).ticks();
        self.resume_tick.saturating_add(saturate(refill_ticks))
    }

    /// The time of `found` at `tick`, with what a pause that is over has taken from it.
    #[inline]
    pub(super) fn time_after_pause(&self, found: State, tick: u64) -> u128 {
        if self.resume_deficit_units == 0 || tick < self.resume_tick {
            return found.time_units;
        }
        found
            .time_units
            .max(self.moment(self.resume_tick).units + u128::from(self.resume_deficit_units))
    }
}

impl Reading<'_> {
    pub(crate) fn is_paused(&self) -> bool {
        self.tick < self.rules.resume_tick
    }

    /// The settled state, without what a pause takes from the burst.
    pub(crate) fn used(&self) -> State {
        self.rules.without_floor().read(self.found, self.tick).settled()
    }

    /// Whether a pause will end after all that is charged has been earned back.
    pub(crate) fn drains_in_pause(&self) -> bool {
        self.is_paused() && self.found.time_units < self.rules.moment(self.rules.resume_tick).units
    }

    /// This reading as a request will find it: at the end of any pause.
    #[inline]
    pub(super) fn resumed(&self) -> Self {
        match self.rules.resume_tick {
            resume_tick if resume_tick <= self.tick => *self,
            UNTIL_RESUMED => Self { held_ticks: UNTIL_RESUMED, ..*self },
            resume_tick => Self {
                held_ticks: resume_tick - self.tick,
                ..self.rules.read(self.settled(), resume_tick)
            },
        }
    }

    /// Reserves `permits` in a bucket that drains in a pause. They are charged now, and also added to what the
    /// pause leaves used, so that later reservations are due behind this one, and yet `resume` need not wait for it.
    pub(crate) fn reserved_in_pause(&self, permits: u64) -> Result<(Rules, State), Denied> {
        let (resumed, permits) = (self.resumed(), self.rules.permits_for(permits));
        let added_units = resumed.decide(permits).1.deficit_units - resumed.deficit_units;
        let resume_deficit_units = self.rules.resume_deficit_units + added_units;
        // A window's units are permits, and include those that the request leaves unused.
        let charged = self.charge(if self.rules.window.is_some() { added_units } else { permits });
        let state =
            charged.map_err(|denied| Denied::new(Reason::BeyondHorizon, denied.retry_after()))?;
        Ok((Rules { resume_deficit_units, ..*self.rules }, state))
    }
}
