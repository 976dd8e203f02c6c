//! Taking back permits that were charged and never released, without ever adding a grant.

use super::reading::saturate;
use super::{Algorithm, BucketRules, Reading, State, Version};

/// What a charge did to the state.
#[derive(Clone, Copy)]
pub(crate) struct Debit {
    pub(crate) permits: u64,
    pub(crate) version: Version,
    pub(crate) before: State,
    pub(crate) after: State,
}

impl Debit {
    fn cost_units(&self) -> u64 {
        saturate(self.after.time_units - self.before.time_units)
    }
}

impl Reading<'_> {
    pub(crate) fn debit(&self, permits: u64, after: State) -> Debit {
        Debit { permits, version: self.rules.version, before: self.settled(), after }
    }

    /// The state with as much of `debit` given back as is safe after others have come in between.
    pub(crate) fn rolled_back(&self, debit: &Debit) -> Option<State> {
        let Algorithm::Bucket(BucketRules { bucket, .. }) = &self.rules.algorithm else {
            return None;
        };
        // In debt, someone may hold a due time behind ours, which a newcomer would come to share.
        if self.is_in_debt() || self.rules.has_changed_since(debit.version) {
            return None;
        }
        // Had we never come, the bucket might have filled, and what it earned then been lost. It has
        // at no time since been nearer to full than our own charge alone leaves it now.
        let own_deficit_units = saturate(debit.after.time_units.saturating_sub(self.now.units));
        let safe_units = own_deficit_units.saturating_sub(bucket.floor_units);
        Some(self.credited(debit.cost_units().min(safe_units)).settled())
    }

    /// The tick at which a reservation would be due if it came after everything else that is
    /// charged. A refund or a change of quota can bring that before its own time.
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
    /// The rest stay charged, so that nothing is left stored for another caller to take.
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
