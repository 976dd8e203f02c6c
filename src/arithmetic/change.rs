//! What a state keeps across a change of quota or of rate.
//!
//! There are two rules. Between two steady quotas, `set_quota` in process keeps the *share* of the burst:
//! 500 left of `1000/h` become 50 of `100/h`. Everything else keeps the *permits used*.

use super::reading::MAX_AHEAD_UNITS;
use super::saturation::saturate;
use super::widths::EMPTY_STORE_HORIZON_UNITS;
use super::{Algorithm, BucketRules, Reading, Rules, State, WarmUp};

/// A state under new rules.
pub(crate) struct Converted {
    pub(crate) state: State,
    /// Whether its debt is within the horizon of those rules.
    pub(crate) fits: bool,
    /// Where one state cannot say both "stored" and "in debt", nothing may be released before this tick.
    pub(crate) held_tick: u64,
    /// What was used beyond a new window's allowance. It is not owed, since the old quota allowed it.
    pub(crate) excess_permits: u64,
}

impl Reading<'_> {
    /// This state under `rules`, which must keep a count. The reading is under the last rules that did.
    /// `in_force` differs from those if `unlimited` or a rate of zero has come between.
    pub(crate) fn converted(
        &self,
        in_force: &Rules,
        rules: &Rules,
        excess_permits: u64,
    ) -> Converted {
        match &rules.algorithm {
            Algorithm::Bucket(rule) if rules.window.or(self.rules.window).is_some() => {
                self.with_permits_kept(rules, rule, excess_permits)
            }
            _ => self.with_share_kept(in_force, rules),
        }
    }

    fn with_permits_kept(
        &self,
        rules: &Rules,
        rule: &BucketRules,
        excess_permits: u64,
    ) -> Converted {
        let BucketRules { bucket, .. } = rule;
        let excess_units = excess_permits.saturating_mul(bucket.permit_units);
        let used_units = self.deficit_in(bucket.permit_units).saturating_add(excess_units);
        let most_units =
            rules.window.map_or(u64::MAX, |window| window.allowance + self.debt_permits());
        let deficit_units = used_units.min(most_units);
        Converted {
            state: State::at(rules.moment(self.tick).units + u128::from(deficit_units)),
            fits: deficit_units <= rule.most_debt_units(),
            held_tick: 0,
            excess_permits: used_units - deficit_units,
        }
    }

    fn with_share_kept(&self, in_force: &Rules, rules: &Rules) -> Converted {
        let was_unlimited = matches!(in_force.algorithm, Algorithm::Unlimited);
        let (now_units, debt_units) = (rules.moment(self.tick).units, self.debt_under(rules));
        let debt_units = if was_unlimited { 0 } else { debt_units };
        // A burst of zero leaves a bucket empty and a warm-up cold. No limit leaves them full and warm.
        let stored_of = |capacity: u64, after_zero: u64| match self.stored_share() {
            _ if was_unlimited => capacity - after_zero,
            (stored, old @ 1..) if in_force.keeps_count() => {
                (u128::from(stored) * u128::from(capacity) / u128::from(old)) as u64
            }
            _ => after_zero,
        };

        let paid = State::at(now_units + u128::from(debt_units));
        let (state, horizon_units, holds_debt) = match &rules.algorithm {
            Algorithm::Bucket(rule @ BucketRules { bucket, .. }) => {
                let stored_units = stored_of(bucket.burst_units, 0);
                let state =
                    State::at(paid.time_units + u128::from(bucket.burst_units - stored_units));
                (state, rule.most_debt_units() - bucket.burst_units, stored_units == 0)
            }
            Algorithm::WarmUp(warm_up @ WarmUp { store_count, .. }) => {
                let drawn = store_count - stored_of(*store_count, *store_count);
                let holds_debt = warm_up.can_hold_debt(debt_units.min(MAX_AHEAD_UNITS), drawn);
                (State { drawn, ..paid }, EMPTY_STORE_HORIZON_UNITS, holds_debt)
            }
            Algorithm::Unlimited | Algorithm::Closed => (paid, u64::MAX, true),
        };
        let paid_tick =
            self.tick.saturating_add(saturate(rules.wait(self.tick, debt_units).ticks()));
        Converted {
            state,
            fits: debt_units <= horizon_units && paid_tick < u64::MAX,
            held_tick: if holds_debt || debt_units == 0 { 0 } else { paid_tick },
            excess_permits: 0,
        }
    }

    /// What is stored, and how much could be.
    fn stored_share(&self) -> (u64, u64) {
        match &self.rules.algorithm {
            Algorithm::Bucket(BucketRules { bucket, .. }) => {
                (bucket.stored_units(self.deficit_units), bucket.burst_units)
            }
            Algorithm::WarmUp(warm_up) => (warm_up.store_count - self.drawn, warm_up.store_count),
            Algorithm::Unlimited | Algorithm::Closed => (0, 0),
        }
    }

    /// The debt in the units of `rules`. It is permits, except between two policies that pay later, where it
    /// is time, as in Guava. One rule for both directions keeps a debt from growing by going to and fro.
    fn debt_under(&self, rules: &Rules) -> u64 {
        let debt_units = self.decide(0).0;
        let pays_first = |rules: &Rules| matches!(rules.algorithm, Algorithm::Bucket(rule) if rule.bucket.upfront_units > 0);
        if pays_first(self.rules) || pays_first(rules) {
            return Self { deficit_units: debt_units, ..*self }.deficit_in(rules.permit_units());
        }
        let paid_tick = u64::try_from(u128::from(self.tick) + self.wait(debt_units).ticks());
        paid_tick.map_or(u64::MAX, |tick| {
            saturate(rules.moment(tick).units - rules.moment(self.tick).units)
        })
    }
}

#[cfg(feature = "keyed")]
impl Rules {
    /// The burst and the policy of this steady bucket, at the rate and in the units of `other`. `None`
    /// if that burst would take years to refill at the other rate, and so might not fit in 64 bits.
    pub(crate) fn at_rate_of(&self, other: &Self) -> Option<Self> {
        let Algorithm::Bucket(rule) = self.algorithm else { return None };
        let (own_units, permit_units) = (rule.bucket.permit_units, other.permit_units());
        let scaled =
            |units| saturate(u128::from(units) * u128::from(permit_units) / u128::from(own_units));
        let bucket = super::BucketCosts {
            permit_units,
            upfront_units: scaled(rule.bucket.upfront_units),
            burst_units: Some(scaled(rule.bucket.burst_units))
                .filter(|units| *units < MAX_AHEAD_UNITS / 2)?,
            ..rule.bucket
        };
        let least_units = if rule.is_queue { 0 } else { rule.horizon_units };
        let horizon_units = scaled(rule.horizon_units).clamp(least_units, MAX_AHEAD_UNITS);
        let algorithm = Algorithm::Bucket(BucketRules { bucket, horizon_units, ..rule });
        Some(Self { algorithm, ..*other })
    }

    /// The state of a steady bucket that has the same permits used at `tick` under the rules `to`.
    ///
    /// A state's time is whole units. `fraction` is the part of a unit that an earlier call left over, out
    /// of 2⁶⁴, and the part that this call leaves over is returned.
    pub(crate) fn restate(
        &self,
        state: State,
        fraction: u64,
        to: &Self,
        tick: u64,
    ) -> (State, u64) {
        let (from_units, to_units) =
            (u128::from(self.permit_units()), u128::from(to.permit_units()));
        if (from_units, self.scale.whole, self.scale.fraction)
            == (to_units, to.scale.whole, to.scale.fraction)
        {
            return (state, fraction);
        }
        let (now, to_now) = (self.scale.at(tick), to.scale.at(tick));
        if (state.time_units, fraction) <= (now.units, now.fraction) {
            return (State::at(to_now.units), 0);
        }

        let (ahead_fraction, borrow) = fraction.overflowing_sub(now.fraction);
        let whole = (state.time_units - now.units - u128::from(borrow)) * to_units;
        let rest = ((whole % from_units) << 64) + u128::from(ahead_fraction) * to_units;
        let rest = rest.div_ceil(from_units) + u128::from(to_now.fraction);
        let deficit_units = (whole / from_units + (rest >> 64)).min(u64::MAX.into());
        (State::at(to_now.units + deficit_units), rest as u64)
    }
}
