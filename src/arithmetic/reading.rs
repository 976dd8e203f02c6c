//! A state seen at one tick, and what each verb makes of it.

use core::time::Duration;

use super::saturation::{UNTIL_RESUMED, saturate};
use super::widths::{EMPTY_STORE_HORIZON_UNITS, WARM_UP_REST_UNITS};
use super::{Algorithm, BucketRules, Quote, Rules, State};
use crate::error::{Denied, Reason};
use crate::units::{Moment, WaitInUnits};

/// Past every horizon, yet small enough that sums of a few such deficits fit 64 bits.
pub(super) const MAX_AHEAD_UNITS: u64 = 2 * EMPTY_STORE_HORIZON_UNITS;

/// A state, settled to the tick at which it was read.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    pub(crate) rules: &'a Rules,
    /// The state as it was stored.
    pub(crate) found: State,
    pub(crate) tick: u64,
    /// For a reading at the end of a pause, how far that end is from the present. Otherwise 0.
    pub(super) held_ticks: u64,
    pub(super) now: Moment,
    /// How far `now` was moved up to keep the deficit in range, after the clock stepped far back.
    pub(super) lag_units: u64,
    pub(super) deficit_units: u64,
    pub(super) drawn: u64,
}

/// A request that can be granted.
#[derive(Clone, Copy)]
pub(crate) struct Taken {
    /// The state with the request charged.
    pub(crate) state: State,
    pub(crate) wait: Duration,
}

impl Rules {
    #[inline(always)]
    pub(crate) fn read(&self, found: State, tick: u64) -> Reading<'_> {
        let (mut now, time_units) = (self.moment(tick), self.time_after_pause(found, tick));
        let lag_units = time_units.saturating_sub(now.units + u128::from(MAX_AHEAD_UNITS));
        now.units += lag_units;
        let ahead_units = time_units.saturating_sub(now.units) as u64;
        let (deficit_units, drawn) = match &self.algorithm {
            Algorithm::Bucket(rule) => {
                (rule.bucket.settle(ahead_units as i64, found.lease_left), 0)
            }
            Algorithm::WarmUp(warm_up) => {
                let idle_units = saturate(now.units.saturating_sub(found.time_units));
                (ahead_units, warm_up.cool(found.drawn, idle_units))
            }
            Algorithm::Unlimited | Algorithm::Closed => (0, 0),
        };
        Reading {
            rules: self,
            found,
            tick,
            held_ticks: 0,
            now,
            lag_units: saturate(lag_units),
            deficit_units,
            drawn,
        }
    }

    /// The largest request that can ever be granted.
    #[inline]
    pub(crate) fn max_request(&self) -> u64 {
        match &self.algorithm {
            Algorithm::Bucket(rule) => rule.max_request,
            Algorithm::WarmUp(warm_up) => warm_up.max_request(),
            Algorithm::Unlimited => u64::MAX,
            Algorithm::Closed => 0,
        }
    }

    /// The most permits that a charge can leave a full bucket short.
    pub(crate) fn most_owed_permits(&self) -> u64 {
        match &self.algorithm {
            Algorithm::Bucket(rule) => rule.most_debt_units() / rule.bucket.permit_units,
            _ => self.max_request(),
        }
    }

    /// The largest request if this is a bucket that refills steadily, or else 0. One comparison with it
    /// tells a check that it can take the short way.
    pub(crate) fn max_steady_request(&self) -> u64 {
        match &self.algorithm {
            Algorithm::Bucket(rule) if self.window.is_none() => rule.max_request,
            _ => 0,
        }
    }

    /// Whether a grant changes the state.
    #[inline]
    pub(crate) fn keeps_count(&self) -> bool {
        matches!(self.algorithm, Algorithm::Bucket(_) | Algorithm::WarmUp(_))
    }

    /// Refuses a request that no amount of waiting would allow.
    #[inline]
    pub(crate) fn admit(&self, permits: u64) -> Result<(), Denied> {
        if permits <= self.max_request() {
            return Ok(());
        }
        let reason = match &self.algorithm {
            Algorithm::Closed => Reason::ZeroRate,
            Algorithm::Bucket(rule) if rule.bucket.upfront_units > 0 => Reason::ExceedsBurst,
            _ => self.overflow_reason(),
        };
        Err(Denied::new(reason, None))
    }

    pub(crate) fn overflow_reason(&self) -> Reason {
        match self.algorithm {
            Algorithm::Bucket(BucketRules { is_queue: true, .. }) => Reason::QueueFull,
            _ => Reason::BeyondHorizon,
        }
    }
}

impl Reading<'_> {
    /// The state that stands for this reading: idleness accounted for, and no lease open.
    #[inline]
    pub(crate) fn settled(&self) -> State {
        State { drawn: self.drawn, ..State::at(self.now.units + u128::from(self.deficit_units)) }
    }

    /// The state as found, with its time moved up as far as can be done without changing what
    /// it means, now or later. However long the idleness, that time is recent.
    pub(crate) fn caught_up(&self) -> State {
        let rest_units = match self.rules.algorithm {
            Algorithm::WarmUp(_) => WARM_UP_REST_UNITS,
            _ => 0,
        };
        let rested_since_units = self.now.units.saturating_sub(rest_units.into());
        State { time_units: self.found.time_units.max(rested_since_units), ..self.found }
    }

    /// Grants `permits`, at least one, if they are due within `max_wait`.
    #[inline]
    pub(crate) fn take(&self, permits: u64, max_wait: Duration) -> Result<Taken, Denied> {
        let permits = self.rules.permits_for(permits);
        self.rules.admit(permits)?;
        self.resumed().take_resumed(permits, max_wait)
    }

    #[inline]
    pub(super) fn take_resumed(&self, permits: u64, max_wait: Duration) -> Result<Taken, Denied> {
        let (wait_units, after) = self.decide(permits);
        let wait = match (wait_units, self.held_ticks) {
            (0, 0) => Duration::ZERO,
            (_, 0) if max_wait.is_zero() => return Err(Denied::not_yet(self.wait(wait_units))),
            (_, UNTIL_RESUMED) => return Err(Denied::new(Reason::NotYet, None)),
            _ => self.duration_until(wait_units),
        };
        if wait > max_wait {
            return Err(Denied::new(Reason::NotYet, Some(wait)));
        }
        let horizon_units = after.horizon_units(|rule| rule.horizon_units);
        Ok(Taken { state: after.within(horizon_units, self.rules.overflow_reason())?, wait })
    }

    /// The state with `permits` charged for work that is already done, if it can hold the debt.
    pub(crate) fn charge(&self, permits: u64) -> Result<State, Denied> {
        if !self.rules.keeps_count() {
            return self.rules.admit(permits).map(|()| self.settled());
        }
        if permits > self.rules.most_owed_permits() {
            return Err(Denied::new(Reason::BeyondHorizon, None));
        }
        // A warm-up's horizon counts from the end of a debt that is held as a pause.
        let is_held =
            matches!(self.rules.algorithm, Algorithm::WarmUp(_)) && !self.drains_in_pause();
        let after = if is_held { self.resumed() } else { *self }.charged(permits);
        after.within(after.horizon_units(BucketRules::most_debt_units), Reason::BeyondHorizon)
    }

    /// How long `permits` wait, not counting a pause, and the reading once they are taken.
    #[inline]
    pub(super) fn decide(&self, permits: u64) -> (u64, Self) {
        let Algorithm::Bucket(rule) = &self.rules.algorithm else {
            return (self.deficit_units, self.charged(permits));
        };
        let start_units = (self.rules.window)
            .map_or(self.deficit_units, |window| window.start_units(self.deficit_units, permits));
        let Quote { wait_units, deficit_units } = rule.bucket.decide(start_units, permits);
        (wait_units, Self { deficit_units, ..*self })
    }

    #[inline]
    fn horizon_units(&self, of_bucket: impl FnOnce(&BucketRules) -> u64) -> u64 {
        match &self.rules.algorithm {
            Algorithm::Bucket(rule) => of_bucket(rule),
            Algorithm::WarmUp(warm_up) => warm_up.horizon_units(self.drawn),
            Algorithm::Unlimited | Algorithm::Closed => 0,
        }
    }

    /// The settled state, or a refusal that says when its deficit would fit.
    #[inline]
    fn within(&self, horizon_units: u64, reason: Reason) -> Result<State, Denied> {
        match self.deficit_units.saturating_sub(horizon_units) {
            0 => Ok(self.settled()),
            excess_units => Err(Denied::new(reason, Some(self.duration_until(excess_units)))),
        }
    }

    /// The deficit in other units, of which a permit is `permit_units`. Rounds up.
    #[inline]
    pub(crate) fn deficit_in(&self, permit_units: u64) -> u64 {
        let deficit_units = u128::from(self.deficit_units) + u128::from(self.lag_units);
        let own_permit_units = self.rules.permit_units().max(1);
        saturate((deficit_units * u128::from(permit_units)).div_ceil(own_permit_units.into()))
    }

    /// How far short of full a bucket is.
    #[cfg(feature = "keyed")]
    pub(crate) fn deficit_units(&self) -> u64 {
        self.deficit_units
    }

    /// The whole permits that are stored.
    #[inline]
    pub(crate) fn available(&self) -> u64 {
        match &self.rules.algorithm {
            _ if self.is_paused() => 0,
            Algorithm::Bucket(BucketRules { bucket, .. }) => {
                bucket.stored_units(self.deficit_units) / bucket.permit_units
            }
            Algorithm::Unlimited => u64::MAX,
            Algorithm::WarmUp(_) | Algorithm::Closed => 0,
        }
    }

    /// Whether earlier requests are not yet paid for.
    pub(crate) fn is_in_debt(&self) -> bool {
        self.decide(0).0 > 0
    }

    /// The permits that are owed beyond the burst, rounded up.
    #[inline]
    pub(crate) fn debt_permits(&self) -> u64 {
        match self.decide(0).0 {
            0 => 0,
            debt_units => debt_units.div_ceil(self.rules.permit_units().max(1)),
        }
    }

    /// How long it is until any pause is over and one more whole permit is stored, and until the bucket
    /// is full. Where the burst has no room for one more, the first is how long until nothing is owed.
    #[cfg(any(feature = "async", feature = "keyed"))]
    #[inline]
    pub(crate) fn until_next_and_full(&self, available: u64) -> (Duration, Duration) {
        let resumed = self.resumed();
        let next_units = match &self.rules.algorithm {
            Algorithm::Bucket(BucketRules { bucket, .. }) => {
                let room_units =
                    bucket.burst_units.checked_sub((available + 1) * bucket.permit_units);
                resumed.deficit_units.saturating_sub(room_units.unwrap_or(bucket.burst_units))
            }
            _ => resumed.deficit_units,
        };
        (resumed.duration_until(next_units), resumed.duration_until(resumed.deficit_units))
    }

    /// How long it is until the present fixed window ends.
    #[cfg(any(feature = "async", feature = "keyed"))]
    #[inline]
    pub(crate) fn until_window_ends(&self) -> Option<Duration> {
        self.rules.window.map(|_| self.rules.wait(self.tick, 1).duration())
    }

    /// The state with `permits` given back, as far as the burst can hold them.
    pub(crate) fn refunded(&self, permits: u64) -> State {
        let floor_units = match &self.rules.algorithm {
            Algorithm::Bucket(rule) => rule.bucket.floor_units,
            _ => 0,
        };
        let units = permits.saturating_mul(self.rules.permit_units());
        Self { deficit_units: self.deficit_units.saturating_sub(units).max(floor_units), ..*self }
            .settled()
    }

    /// How much of a transfer of `wanted` permits to ask for at once: what is stored, or else what
    /// `span` earns. At least one, so that a quota which can grant nothing says so.
    pub(crate) fn instalment(&self, wanted: u64, span: Duration) -> u64 {
        let earned = self.rules.permits_earned_in(span);
        wanted.min(self.available().max(earned)).min(self.rules.max_request()).max(1)
    }

    #[inline]
    pub(super) fn charged(&self, permits: u64) -> Self {
        match &self.rules.algorithm {
            Algorithm::Bucket(rule) => {
                Self { deficit_units: rule.bucket.charge(self.deficit_units, permits), ..*self }
            }
            Algorithm::WarmUp(warm_up) => {
                let (drawn, cost_units) = warm_up.draw(self.drawn, permits);
                Self { deficit_units: self.deficit_units + cost_units, drawn, ..*self }
            }
            Algorithm::Unlimited | Algorithm::Closed => *self,
        }
    }

    #[inline]
    pub(super) fn wait(&self, units: u64) -> WaitInUnits {
        self.rules.wait(self.tick, units.saturating_add(self.lag_units))
    }

    /// The time from the reading until a pause is over and `units` more have passed.
    pub(crate) fn duration_until(&self, units: u64) -> Duration {
        match self.held_ticks {
            UNTIL_RESUMED => Duration::MAX,
            held_ticks => {
                self.rules.tick_length.duration(self.wait(units).ticks() + u128::from(held_ticks))
            }
        }
    }
}
