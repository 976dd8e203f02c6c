//! Giving back permits that were charged and never released, without ever adding a grant.

use super::reading::saturate;
use super::{Algorithm, BucketRules, Reading, State, Version};

/// What one charge did to the state, kept so that it can be taken back.
#[derive(Clone, Copy)]
pub(crate) struct Debit {
    pub(crate) permits: u64,
    pub(crate) version: Version,
    pub(crate) before: State,
    pub(crate) after: State,
    /// How many permits had ever been given back to the bucket before this debit, or fewer.
    pub(crate) gains_stamp: u64,
}

impl Debit {
    fn cost_units(&self) -> u64 {
        saturate(self.after.time_units - self.before.time_units)
    }
}

impl Reading<'_> {
    pub(crate) fn debit(&self, permits: u64, after: State) -> Debit {
        Debit {
            permits,
            version: self.rules.version,
            before: self.settled(),
            after,
            gains_stamp: 0,
        }
    }

    /// The state from before `debit`, which must be the last thing that changed the bucket.
    pub(crate) fn undone(&self, debit: &Debit) -> Option<State> {
        (self.rules.version == debit.version)
            .then(|| self.rules.read(debit.before, self.tick).settled())
    }

    /// The one way to give back permits that were never released. The bucket ends up no fuller than
    /// it would be had they never been taken. `None` if nothing can safely be given back.
    ///
    /// At `10/s`, a grant of 5 from a full bucket is rolled back 300 ms later, just after another
    /// caller has taken 8. Only 2 come back: without the grant, the other 3 would have overflowed.
    /// `gained_permits` have been given back since the debit, and fill the bucket just as time does.
    pub(crate) fn rolled_back(&self, debit: &Debit, gained_permits: u64) -> Option<State> {
        if gained_permits == 0
            && self.found == debit.after
            && let Some(state) = self.undone(debit)
        {
            return Some(state);
        }
        let Algorithm::Bucket(BucketRules { bucket, .. }) = &self.rules.algorithm else {
            return None;
        };
        // In debt, a reservation may be due after this grant, and a newcomer would share its due time.
        if self.is_in_debt() || self.rules.has_changed_since(debit.version) {
            return None;
        }
        // Only the part of the debit that time and gains would not have paid off by now can come back.
        let own_deficit_units = saturate(debit.after.time_units.saturating_sub(self.now.units));
        let gained_units = gained_permits.saturating_mul(bucket.permit_units);
        let safe_units =
            own_deficit_units.saturating_sub(gained_units).saturating_sub(bucket.floor_units);
        Some(self.credited(debit.cost_units().min(safe_units)).settled())
    }

    /// When the reservation of `debit` would be due if it stood behind everything else that is
    /// charged. A refund or a change of quota can make that earlier than the time it was given.
    pub(crate) fn due_tick_if_last(&self, debit: &Debit) -> u64 {
        match self.rules.has_changed_since(debit.version) {
            true => self.due_tick(0),
            false => self.credited(debit.cost_units()).due_tick(debit.permits),
        }
    }

    /// The state without a reservation that is not yet due, unless another now stands behind it.
    pub(crate) fn without(&self, debit: &Debit) -> Option<State> {
        let is_last = !self.rules.has_changed_since(debit.version)
            && self.found.time_units <= debit.after.time_units;
        let state = self.credited(debit.cost_units()).settled();
        is_last.then_some(State { drawn: debit.before.drawn, ..state })
    }

    /// [`Self::without`], for only the permits that are still to be earned, and how many those are.
    /// If 4 were reserved and 3 have been earned, 1 comes off. The 3 stay charged, so that no other
    /// caller can take them.
    pub(crate) fn without_debt_of(&self, debit: &Debit) -> Option<(State, u64)> {
        let whole = self.without(debit)?;
        match &self.rules.algorithm {
            Algorithm::Bucket(rule)
                if rule.bucket.upfront_units > 0 && self.rules.window.is_none() =>
            {
                let debt_units = self.decide(0).0;
                let permits = debt_units.div_ceil(rule.bucket.permit_units).clamp(1, debit.permits);
                Some((self.refunded(permits), permits))
            }
            _ => Some((whole, debit.permits)),
        }
    }
}
