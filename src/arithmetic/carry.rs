//! What a state keeps across a change of quota or a pause.

use super::room::{BUCKET_HORIZON_UNITS, EMPTY_STORE_HORIZON_UNITS};
use super::{BucketRule, Plan, Reading, Rule, State, WarmUp};

/// A state in terms that mean the same under every quota.
#[derive(Clone, Copy)]
pub(crate) struct Carry {
    share: Share,
    /// When the change takes effect: now, or at the end of a pause.
    tick: u64,
    /// When the waits already promised are over: not before `tick`, and `u64::MAX` if that is past
    /// the end of the clock's range.
    pub(crate) free_tick: u64,
    resume_tick: u64,
}

/// How full the bucket or the warm-up's store was.
#[derive(Clone, Copy)]
enum Share {
    Of {
        stored: u64,
        capacity: u64,
    },
    /// There was no room to store anything. That leaves a bucket empty and a warm-up cold.
    NoRoom,
    /// There was no limit. That leaves a bucket full and a warm-up warm.
    Unlimited,
}

impl Reading<'_> {
    /// `earlier_free_tick` is the debt that went into a rate of zero, which cannot store it.
    pub(crate) fn carry(&self, earlier_free_tick: u64) -> Carry {
        let share = |stored, capacity| {
            if capacity == 0 { Share::NoRoom } else { Share::Of { stored, capacity } }
        };
        let tick = self.tick.max(self.plan.resume_tick);
        let after = |debt_units| {
            u64::try_from(u128::from(tick) + self.wait(debt_units).ticks()).unwrap_or(u64::MAX)
        };
        let (share, free_tick) = match &self.plan.rule {
            Rule::Bucket(BucketRule { bucket, .. }) => (
                share(bucket.stored_units(self.deficit_units), bucket.burst_units),
                after(bucket.wait_units(self.deficit_units, 0)),
            ),
            Rule::WarmUp(warm_up) => (
                share(warm_up.store_count - self.drawn, warm_up.store_count),
                after(self.deficit_units),
            ),
            Rule::Unlimited => (Share::Unlimited, tick),
            Rule::Closed => (Share::NoRoom, tick.max(earlier_free_tick)),
        };
        // Forgetting a pause that is over lets an unlimited check skip the clock again.
        let resume_tick = if tick > self.tick { tick } else { 0 };
        Carry { share, tick, free_tick, resume_tick }
    }

    /// The plan and state that release nothing before `resume_tick`, and then one permit at most.
    pub(crate) fn paused_until(&self, resume_tick: u64) -> (Plan, State) {
        let plan = Plan { resume_tick: resume_tick.max(self.plan.resume_tick), ..*self.plan };
        let mut resumed = plan.read(self.settled(), self.tick);
        if let Rule::Bucket(BucketRule { bucket, .. }) = plan.rule {
            resumed.deficit_units =
                resumed.deficit_units.max(bucket.burst_units.saturating_sub(bucket.upfront_units));
        }
        (plan, resumed.settled())
    }
}

impl Carry {
    /// The carried state under `plan`, or `None` if its debt is beyond that plan's horizon.
    pub(crate) fn apply(&self, plan: &Plan) -> Option<(Plan, State)> {
        let debt_units = plan.scale.at(self.free_tick).units - plan.scale.at(self.tick).units;
        let within = |horizon_units: u64| {
            u64::try_from(debt_units)
                .ok()
                .filter(|units| *units <= horizon_units && self.free_tick < u64::MAX)
        };
        let state = self.state(plan);
        let state_holds_debt = match &plan.rule {
            Rule::Bucket(BucketRule { bucket, .. }) => {
                within(BUCKET_HORIZON_UNITS - bucket.burst_units)?;
                debt_units == 0 || self.share.of(bucket.burst_units, 0) == 0
            }
            Rule::WarmUp(warm_up) => {
                warm_up.has_room_for(within(EMPTY_STORE_HORIZON_UNITS)?, state.drawn)
            }
            Rule::Unlimited | Rule::Closed => true,
        };
        // Where one state cannot say both "stored" and "in debt", a pause stands in for the debt.
        let resume_tick = if state_holds_debt { self.resume_tick } else { self.free_tick };
        Some((Plan { resume_tick, ..*plan }, state))
    }

    /// The carried state under `plan`, however far ahead it lies.
    pub(crate) fn state(&self, plan: &Plan) -> State {
        let free_units = plan.scale.at(self.free_tick).units;
        match &plan.rule {
            Rule::Bucket(BucketRule { bucket, .. }) => {
                let unstored_units = bucket.burst_units - self.share.of(bucket.burst_units, 0);
                State::at(free_units + u128::from(unstored_units))
            }
            Rule::WarmUp(WarmUp { store_count, .. }) => {
                let drawn = store_count - self.share.of(*store_count, *store_count);
                State { drawn, ..State::at(free_units) }
            }
            Rule::Unlimited | Rule::Closed => State::at(free_units),
        }
    }
}

impl Share {
    /// This share of `new_capacity`, given what to store if there was no room before.
    fn of(self, new_capacity: u64, after_no_room: u64) -> u64 {
        match self {
            Self::Of { stored, capacity } => {
                (u128::from(stored) * u128::from(new_capacity) / u128::from(capacity)) as u64
            }
            Self::NoRoom => after_no_room,
            Self::Unlimited => new_capacity - after_no_room,
        }
    }
}
