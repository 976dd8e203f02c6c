//! What a state keeps across a change of quota or a pause.
//!
//! There are four rules for a change of quota. Take a key that has used 500 of `1000/h`:
//!
//! | Rule | Used by | Code | Left under `100/h` | Under `2000/day` |
//! |---|---|---|---|---|
//! | Keep the share | `set_quota` in process | [`Reading::portable`] | 50 | 1,000 |
//! | Keep all the permits | `Bucket::convert`, `set_quota` on Redis | [`Reading::deficit_in`] | a debt of 400 | 1,500 |
//! | Keep the permits, up to empty | `KeyedLimiter::restore` | `Reading::carried_units` | 0 | 1,500 |
//! | The same, within one period | a change of plan | `carried_units`, in `keyed/plan_change.rs` | 0 | 2,000 |

use super::widths::EMPTY_STORE_HORIZON_UNITS;
use super::{Algorithm, BucketRules, Reading, Rules, State, WarmUp, Window};

/// A state in terms that mean the same under every quota.
#[derive(Clone, Copy)]
pub(crate) struct PortableState {
    share: Share,
    /// The share at `free_tick`. A fixed window has some then, since its debt ends with a whole refill.
    freed_share: Share,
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
    /// Nothing could be stored. That leaves a bucket empty and a warm-up cold.
    ZeroCapacity,
    /// There was no limit. That leaves a bucket full and a warm-up warm.
    Unlimited,
}

impl Reading<'_> {
    /// `earlier_free_tick` is the debt that went into a rate of zero, which cannot store it.
    pub(crate) fn portable(&self, earlier_free_tick: u64) -> PortableState {
        let share = |stored, capacity| {
            if capacity == 0 { Share::ZeroCapacity } else { Share::Of { stored, capacity } }
        };
        let tick = self.tick.max(self.rules.resume_tick);
        let after = |debt_units| {
            u64::try_from(u128::from(tick) + self.wait(debt_units).ticks()).unwrap_or(u64::MAX)
        };
        let (share, free_tick) = match &self.rules.algorithm {
            Algorithm::Bucket(BucketRules { bucket, .. }) => (
                share(bucket.stored_units(self.deficit_units), bucket.burst_units),
                after(bucket.decide(self.deficit_units, 0).wait_units),
            ),
            Algorithm::WarmUp(warm_up) => (
                share(warm_up.store_count - self.drawn, warm_up.store_count),
                after(self.deficit_units),
            ),
            Algorithm::Unlimited => (Share::Unlimited, tick),
            Algorithm::Closed => (Share::ZeroCapacity, tick.max(earlier_free_tick)),
        };
        // Forgetting a pause that is over lets an unlimited check skip the clock again.
        let resume_tick = if tick > self.tick { tick } else { 0 };
        let freed_share = match self.rules.window {
            Some(Window { allowance, .. }) if self.deficit_units > allowance => Share::Of {
                stored: self.deficit_units.next_multiple_of(allowance) - self.deficit_units,
                capacity: allowance,
            },
            _ => share,
        };
        PortableState { share, freed_share, tick, free_tick, resume_tick }
    }

    /// The deficit of a key that takes its used permits over to `rules`, on the same clock.
    ///
    /// Under a smaller quota those permits could be a debt of many periods. So the deficit is capped:
    /// at an empty bucket, plus a debt that lasts as long as any that the key has now.
    #[cfg(feature = "keyed")]
    pub(crate) fn carried_units(&self, rules: &Rules) -> u64 {
        let Algorithm::Bucket(BucketRules { bucket, .. }) = &rules.algorithm else { return 0 };
        let debt_units = rules.moment(self.due_tick(0)).units - rules.moment(self.tick).units;
        let most_units = debt_units + u128::from(bucket.burst_units);
        most_units.min(self.deficit_in(bucket.permit_units).into()) as u64
    }

    /// The rules and state that release nothing before `resume_tick`, and then one permit at most.
    /// A fixed window keeps what is left of its allowance, which it could not earn back.
    pub(crate) fn paused_until(&self, resume_tick: u64) -> (Rules, State) {
        let rules = Rules { resume_tick: resume_tick.max(self.rules.resume_tick), ..*self.rules };
        let mut resumed = rules.read(self.settled(), self.tick);
        if let Algorithm::Bucket(BucketRules { bucket, .. }) = rules.algorithm
            && rules.window.is_none()
        {
            resumed.deficit_units =
                resumed.deficit_units.max(bucket.burst_units.saturating_sub(bucket.upfront_units));
        }
        (rules, resumed.settled())
    }
}

impl PortableState {
    /// This state under `rules`, or `None` if its debt is beyond their horizon.
    pub(crate) fn apply(&self, rules: &Rules) -> Option<(Rules, State)> {
        let debt_units = rules.moment(self.free_tick).units - rules.moment(self.tick).units;
        let within = |horizon_units: u64| {
            u64::try_from(debt_units)
                .ok()
                .filter(|units| *units <= horizon_units && self.free_tick < u64::MAX)
        };
        let state = self.state(rules);
        let state_holds_debt = match &rules.algorithm {
            Algorithm::Bucket(rule @ BucketRules { bucket, .. }) => {
                within(rule.most_debt_units() - bucket.burst_units)?;
                debt_units == 0 || self.share.of(bucket.burst_units, 0) == 0
            }
            Algorithm::WarmUp(warm_up) => {
                warm_up.can_hold_debt(within(EMPTY_STORE_HORIZON_UNITS)?, state.drawn)
            }
            Algorithm::Unlimited | Algorithm::Closed => true,
        };
        // Where one state cannot say both "stored" and "in debt", a pause stands in for the debt.
        let resume_tick = if state_holds_debt { self.resume_tick } else { self.free_tick };
        Some((Rules { resume_tick, ..*rules }, state))
    }

    /// This state under `rules`, however far ahead it lies.
    pub(crate) fn state(&self, rules: &Rules) -> State {
        let free_units = rules.moment(self.free_tick).units;
        match &rules.algorithm {
            Algorithm::Bucket(BucketRules { bucket, .. }) => {
                let is_in_later_window =
                    rules.window.is_some() && free_units > rules.moment(self.tick).units;
                let share = if is_in_later_window { self.freed_share } else { self.share };
                let unstored_units = bucket.burst_units - share.of(bucket.burst_units, 0);
                State::at(free_units + u128::from(unstored_units))
            }
            Algorithm::WarmUp(WarmUp { store_count, .. }) => {
                let drawn = store_count - self.share.of(*store_count, *store_count);
                State { drawn, ..State::at(free_units) }
            }
            Algorithm::Unlimited => State::at(rules.moment(self.tick).units),
            Algorithm::Closed => State::at(free_units),
        }
    }
}

impl Share {
    /// This share of `new_capacity`, given what to store if nothing could be stored before.
    fn of(self, new_capacity: u64, after_zero_capacity: u64) -> u64 {
        match self {
            Self::Of { stored, capacity } => {
                (u128::from(stored) * u128::from(new_capacity) / u128::from(capacity)) as u64
            }
            Self::ZeroCapacity => after_zero_capacity,
            Self::Unlimited => new_capacity - after_zero_capacity,
        }
    }
}
