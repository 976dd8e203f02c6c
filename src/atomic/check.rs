//! The check that never waits, with its common cases cut short.
//!
//! This is [`AtomicState::update`] for one verb. It reads only the fields of the rules that it needs,
//! stays in 64 bits, and is the only place that opens or spends a lease. Whatever is rare goes to
//! `update`.

use super::AtomicState;
use super::rules_cell::kind;
use super::word::Word;
use crate::arithmetic::{Quote, Version, WarmUp};
use crate::clock::{Clock, Ticks};
use crate::demand;
use crate::error::{Denied, Reason};
use crate::units::{WaitInUnits, keep_as_a_branch};

/// How many `pause` instructions a thread sits out after it loses a race. Each further loss in the same
/// call doubles that, so a processor whose pauses are short still gets out of the winner's way.
const FIRST_BACKOFF_PAUSES: u32 = 3;
/// The same after a race for a lease. Its grants are so quick that the winner gains more from each pause.
const LEASE_BACKOFF_PAUSES: u32 = 8;
const MAX_BACKOFF_PAUSES: u32 = 64;

enum Attempt {
    Granted,
    NotYet(WaitInUnits),
    /// Another thread changed the word, and this one should sit out so many pauses.
    Lost(u32),
    /// Another thread changed the word, with too little stored for both. The next try will probably write nothing.
    LostTheLast,
    /// A pause, a claim, a warm-up, a time near the bound, or anything else that needs more of the rules.
    Rare,
}

/// What the cold part of a check returns. If that were the check's own result, it would write it in place,
/// and the common answers would have to go through memory too.
#[repr(u8)]
enum ColdAnswer {
    Granted,
    Refused(Denied),
}

impl<C: Clock> AtomicState<C> {
    // Always inlined: saving registers for a call would cost as much as the arithmetic does.
    #[inline(always)]
    pub(crate) fn check(&self, permits: u64) -> Result<(), Denied> {
        if permits == 0 {
            return Ok(());
        }
        match self.attempt(permits, false) {
            Attempt::Granted => return Ok(()),
            Attempt::NotYet(wait) => return Err(Denied::not_yet(wait)),
            Attempt::Lost(pauses) => back_off(pauses),
            Attempt::LostTheLast | Attempt::Rare => {}
        }
        match self.finish_check(permits) {
            ColdAnswer::Granted => Ok(()),
            ColdAnswer::Refused(denied) => Err(denied),
        }
    }

    /// Takes a handle's batch in one try, if it is stored and the quota has not changed since the
    /// handle took its seat in `version`. `false` leaves it to [`Self::update`].
    #[inline]
    pub(crate) fn try_take_batch(&self, permits: u64, version: Version) -> bool {
        let word = self.load();
        let cell = &self.cells[word.cell_index()];
        // The attempt sees the word unchanged after this, which vouches for what is read here too.
        cell.changed_in(&cell.codec()) <= version
            && matches!(self.attempt_by_clock(word, permits), Attempt::Granted)
    }

    /// Closing a lease is rare. The first attempt, which is inlined into the caller, leaves it out.
    #[inline(always)]
    fn attempt(&self, permits: u64, may_close_lease: bool) -> Attempt {
        let word = self.load();
        match word.spend_lease(permits) {
            Some(next) => self.grant(word, next, LEASE_BACKOFF_PAUSES),
            None if may_close_lease || word.lease_left().is_none() => {
                self.attempt_by_clock(word, permits)
            }
            None => Attempt::Rare,
        }
    }

    #[inline(always)]
    fn attempt_by_clock(&self, word: Word, permits: u64) -> Attempt {
        // A branch, and not an index: the CPU then loads the cell without waiting for the word.
        let cell = if word.cell_index() == 0 {
            &self.cells[0]
        } else {
            keep_as_a_branch();
            &self.cells[1]
        };
        if permits > cell.max_steady_request() {
            return Attempt::Rare;
        }
        let tick = self.clock.ticks();
        if tick < cell.hold_tick() {
            return Attempt::Rare;
        }
        let (scale, codec) = (cell.scale(), cell.codec());
        let now = scale.at_short_tick(tick);
        if !codec.is_bucket_bound_near(now.units) {
            return Attempt::Rare;
        }
        let now_low = now.units as u64;
        let ahead_units = word.units_after(codec.pack_bucket(now_low));
        let costs = cell.bucket();
        let Quote { wait_units, deficit_units } =
            costs.decide(costs.settle(ahead_units, word.lease_left()), permits);
        if wait_units > 0 {
            if !self.still_is(word) {
                return Attempt::LostTheLast;
            }
            // A refusal has to close the lease, which is a write.
            if word.lease_left().is_some()
                || !codec.covers_bucket(now_low.wrapping_add_signed(ahead_units))
            {
                return Attempt::Rare;
            }
            return Attempt::NotYet(WaitInUnits {
                units: wait_units,
                passed: now.fraction,
                scale,
                tick_length: self.clock.tick_length(),
            });
        }
        let full_at_low = now_low.wrapping_add(deficit_units);
        if !codec.covers_bucket(full_at_low) {
            return Attempt::Rare;
        }
        let mut next = codec.pack_bucket(full_at_low);
        // A lease that is smaller than the requests would only be closed again.
        if costs.lease_permits >= permits {
            keep_as_a_branch();
            next = next.with_lease(costs.can_lease(deficit_units).then_some(costs.lease_permits));
        }
        // The swap is the second look at the word. Its Release keeps the reads above from seeing a
        // cell or a bound that was stored after it.
        match self.grant(word, next, FIRST_BACKOFF_PAUSES) {
            Attempt::Lost(_) if cell.bucket().decide(deficit_units, permits).wait_units > 0 => {
                Attempt::LostTheLast
            }
            attempt => attempt,
        }
    }

    #[inline(always)]
    fn grant(&self, seen: Word, next: Word, pauses: u32) -> Attempt {
        if self.commit(seen, next) { Attempt::Granted } else { Attempt::Lost(pauses) }
    }

    #[cold]
    #[inline(never)]
    fn finish_check(&self, permits: u64) -> ColdAnswer {
        let mut pauses = 0;
        loop {
            match self.attempt(permits, true) {
                Attempt::Granted => return ColdAnswer::Granted,
                Attempt::NotYet(wait) => return ColdAnswer::Refused(Denied::not_yet(wait)),
                Attempt::Lost(first) => {
                    pauses = MAX_BACKOFF_PAUSES.min(pauses.max(first) * 2);
                    back_off(pauses);
                }
                Attempt::LostTheLast => {}
                Attempt::Rare => return self.check_other_algorithms(permits),
            }
        }
    }

    /// The answers that need no write under an algorithm that is not a steady bucket.
    #[inline(always)]
    fn check_other_algorithms(&self, permits: u64) -> ColdAnswer {
        let word = self.load();
        let cell = &self.cells[word.cell_index()];
        let answer = match cell.kind() {
            kind::UNLIMITED if cell.hold_tick() == 0 => Some(ColdAnswer::Granted),
            kind::CLOSED => Some(ColdAnswer::Refused(Denied::new(Reason::ZeroRate, None))),
            kind::WARM_UP => self
                .warm_up_wait(word, permits)
                .map(|wait| ColdAnswer::Refused(Denied::not_yet(wait))),
            _ => None,
        };
        match answer {
            Some(answer) if self.still_is(word) => answer,
            _ => self.check_in_full(permits),
        }
    }

    /// Under a warm-up, a request waits for just the debt, whatever is in the store.
    #[inline(always)]
    fn warm_up_wait(&self, word: Word, permits: u64) -> Option<WaitInUnits> {
        let (tick, cell) = (self.clock.ticks(), &self.cells[word.cell_index()]);
        let is_plain = tick >= cell.hold_tick()
            && permits.checked_mul(cell.permit_units())? <= WarmUp::MAX_COST_UNITS;
        let scale = cell.scale();
        let now = scale.at_short_tick(tick);
        let (paid_units, _) = cell.codec().unpack_warm_up(word);
        let units = u64::try_from(paid_units.checked_sub(now.units)?).ok()?;
        (is_plain && units > 0).then(|| WaitInUnits {
            units,
            passed: now.fraction,
            scale,
            tick_length: self.clock.tick_length(),
        })
    }

    #[cold]
    #[inline(never)]
    fn check_in_full(&self, permits: u64) -> ColdAnswer {
        self.update(|reading| match self.attempt_in_full(reading, permits, demand::Attempt::TRY) {
            Ok(state) => (Some(state), ColdAnswer::Granted),
            Err(denied) => (None, ColdAnswer::Refused(denied)),
        })
    }
}

#[cold]
#[inline(never)]
fn back_off(pauses: u32) {
    (0..pauses).for_each(|_| std::hint::spin_loop());
}
