//! The count of a quota that refills little by little.
//!
//! A steady count is what is used, when, and the rate of the last grant. It drains at the higher of that
//! rate and the caller's, and a request passes if the count plus its cost fits the caller's burst. With 90
//! used under `100/min`, a caller under `10/min` needs the count down to 9, which takes 48.6 s. Its grant
//! then leaves the count draining at 10 a minute. So the count never passes the largest burst, and never
//! drains faster than the highest rate.

use std::sync::Arc;

use super::count::{Count, Tally};
use crate::arithmetic::{Quote, Reading, Rules, State};
use crate::bucket::PreparedQuota;
use crate::error::Denied;
use crate::plan::CountId;
use crate::units::{Timestamp, WaitInUnits};

/// A count as one caller sees it.
pub(super) struct Steady<'a> {
    id: CountId,
    pub(super) caller: &'a Arc<PreparedQuota>,
    count: Option<&'a Count>,
    /// The quota with the higher rate.
    drain: &'a Arc<PreparedQuota>,
    /// The caller's burst and policy, at the rate and in the units of `drain`.
    pub(super) rules: Rules,
    pub(super) state: State,
    fraction: u64,
}

impl<'a> Steady<'a> {
    /// Without a `count`, the key has used nothing as of `rested_at`.
    pub(super) fn new(
        id: CountId,
        caller: &'a Arc<PreparedQuota>,
        count: Option<&'a Count>,
        rested_at: Timestamp,
    ) -> Self {
        let state = Tally { at: rested_at, amount: 0 }.state(&caller.rules);
        let own =
            Self { id, caller, count, drain: caller, rules: caller.rules, state, fraction: 0 };
        let Some(Count { quota, tally, fraction, .. }) = count else { return own };

        let (state, fraction) = (tally.state(&quota.rules), *fraction);
        if quota.quota.rate() > caller.quota.rate()
            && let Some(rules) = caller.rules.at_rate_of(&quota.rules)
        {
            return Self { drain: quota, rules, state, fraction, ..own };
        }
        let (state, fraction) =
            quota.rules.restate(state, fraction, &own.rules, tally.at.as_nanos());
        Self { state, fraction, ..own }
    }

    /// Refuses a charge that would leave more debt than can be held. The count may come out with either rate.
    pub(super) fn admit_charge(&self, permits: u64, now: Timestamp) -> Result<(), Denied> {
        self.caller.rules.read(State::at(0), now.as_nanos()).charge(permits)?;
        self.rules.read(self.state, now.as_nanos()).charge(permits).map(drop)
    }

    /// The time of a payment that is to be dated `since`. It is not before the last payment. Nor is it before
    /// `now` if the count was still draining at a higher rate than the caller's: a waiter's request fits only
    /// from when it is due, and any earlier it would look like a debt, which keeps that rate.
    fn payment_time(&self, since: Timestamp, now: Timestamp) -> Timestamp {
        let Some(count) = self.count else { return since };
        let lowers_rate =
            !Arc::ptr_eq(self.drain, self.caller) && count.read(since).deficit_units() > 0;
        count.tally.at.max(if lowers_rate { now } else { since })
    }

    /// The count after a payment of `permits` that is dated `since`. It is first raised to what a pause has left
    /// used, which is how an unused bucket reads under the rules `floor`. If it is empty `now`, a new count begins.
    ///
    /// The count takes the caller's rate, unless it is above the caller's burst. Otherwise one charge
    /// after a downgrade would leave the whole count to be earned back at the lower rate.
    pub(super) fn pay(
        &self,
        permits: u64,
        since: Timestamp,
        now: Timestamp,
        floor: Option<Rules>,
    ) -> Count {
        let at = self.payment_time(since, now);
        let (tick, seen) = (at.as_nanos(), self.rules.read(self.state, at.as_nanos()));
        let (quota, floor) =
            if seen.is_in_debt() { (self.drain, None) } else { (self.caller, floor) };
        let (state, fraction) = self.rules.restate(self.state, self.fraction, &quota.rules, tick);

        let permit_units = quota.rules.permit_units();
        let least_units = floor.map_or(0, |rules| rules.read(State::at(0), tick).deficit_units());
        let used_units = quota.rules.read(state, tick).deficit_in(permit_units);
        let fraction =
            if least_units > used_units || seen.deficit_units() == 0 { 0 } else { fraction };
        let amount =
            used_units.max(least_units).saturating_add(permits.saturating_mul(permit_units));
        let new = Count::begin(self.id, quota, Tally { at, amount }, self.count);
        let is_in_use = self.rules.read(self.state, now.as_nanos()).deficit_units() > 0;
        let serial = self.count.filter(|_| is_in_use).map_or(new.serial, |it| it.serial);
        Count { fraction, serial, ..new }
    }
}

impl Count {
    /// A steady count at its own rate.
    pub(super) fn read(&self, at: Timestamp) -> Reading<'_> {
        self.quota.rules.read(self.tally.state(&self.quota.rules), at.as_nanos())
    }
}

impl Tally {
    #[inline]
    pub(crate) fn state(self, rules: &Rules) -> State {
        State::at(rules.scale.at(self.at.as_nanos()).units + u128::from(self.amount))
    }

    /// A try on a steady count that has the caller's own quota, in 64 bits. Returns the new tally, and
    /// whether it begins a new count. `None` leaves the try to the account.
    #[inline(always)]
    pub(crate) fn try_steady(
        self,
        rules: &Rules,
        permits: u64,
        now: Timestamp,
    ) -> Option<Result<(Self, bool), Denied>> {
        let (costs, scale) = (rules.bucket_for(permits)?, rules.scale);
        let moment = scale.at(now.as_nanos());
        let earned_units = moment.units.checked_sub(scale.at(self.at.as_nanos()).units)?;
        let used_units = self.amount.saturating_sub(earned_units.try_into().unwrap_or(u64::MAX));
        // A row of usage may hold a debt so large that the sums in `decide` would wrap.
        i64::try_from(used_units).ok()?;

        let Quote { wait_units: units, deficit_units } = costs.decide(used_units, permits);
        if units > 0 {
            let (passed, tick_length) = (moment.fraction, rules.tick_length);
            return Some(Err(Denied::not_yet(WaitInUnits { units, passed, scale, tick_length })));
        }
        Some(Ok((Self { at: now, amount: deficit_units }, used_units == 0)))
    }
}
