//! The check that never waits, with its common cases cut short.
//!
//! This is [`AtomicState::update`] for one verb. It reads only the fields of the rules that it needs,
//! stays in 64 bits, and is the only place that opens or spends a lease. Whatever is rare goes to
//! `update`.

use std::time::Duration;

use super::AtomicState;
use super::rules_cell::kind;
use super::word::Word;
use crate::arithmetic::{Decision, Version, Wait, WarmUp};
use crate::clock::{Clock, Ticks};
use crate::error::{Denied, Reason};

/// How many `pause` instructions a thread sits out after losing a race. `docs/performance.md` has
/// the curve that this was chosen from.
const BACKOFF_SPINS: u32 = 16;

enum Attempt {
    Granted,
    NotYet(Wait),
    /// Another thread changed the word.
    Lost,
    /// A pause, a warm-up, a time near the bound, or anything else that needs more of the rules.
    Rare,
}

impl AtomicState {
    // Always inlined: saving registers for a call would cost as much as the arithmetic does.
    #[inline(always)]
    pub(crate) fn check(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        if permits == 0 {
            return Ok(());
        }
        match self.attempt(clock, permits) {
            Attempt::Granted => Ok(()),
            Attempt::NotYet(wait) => Err(Denied::not_yet(wait)),
            Attempt::Lost => self.check_contended(clock, permits),
            Attempt::Rare => self.check_other_algorithms(clock, permits),
        }
    }

    /// Takes a handle's batch in one try, if it is stored and the quota has not changed since the
    /// handle took its seat in `version`. `false` leaves it to [`Self::update`].
    #[inline]
    pub(crate) fn try_take_batch(
        &self,
        clock: &impl Clock,
        permits: u64,
        version: Version,
    ) -> bool {
        let word = self.load();
        let cell = &self.cells[word.cell_index()];
        // The attempt sees the word unchanged after this, which vouches for what is read here too.
        cell.changed_in(&cell.codec(word.cell_index())) <= version
            && matches!(self.attempt_by_clock(word, clock, permits), Attempt::Granted)
    }

    #[inline(always)]
    fn attempt(&self, clock: &impl Clock, permits: u64) -> Attempt {
        let word = self.load();
        match word.spend_lease(permits) {
            Some(next) => self.grant(word, next),
            None => self.attempt_by_clock(word, clock, permits),
        }
    }

    #[inline(always)]
    fn attempt_by_clock(&self, word: Word, clock: &impl Clock, permits: u64) -> Attempt {
        let cell = &self.cells[word.cell_index()];
        if permits > cell.max_steady_request() {
            return Attempt::Rare;
        }
        let tick = clock.ticks();
        if tick < cell.resume_tick() {
            return Attempt::Rare;
        }
        let (scale, codec) = (cell.scale(), cell.codec(word.cell_index()));
        let now = scale.at(tick);
        let Some(units_to_bound) = codec.units_to_bucket_bound(now.units) else {
            return Attempt::Rare;
        };
        let ahead_units = units_to_bound - codec.bucket_below_bound_units(word) as i64;
        // Loaded this late to keep registers free. Nothing above can overflow on a torn cell.
        let costs = cell.bucket();
        if !self.still_is(word) {
            return Attempt::Lost;
        }

        let Decision { wait_units, deficit_units } =
            costs.decide(costs.settle(ahead_units, word.lease_left()), permits);
        if wait_units > 0 {
            // A refusal has to close the lease, which is a write.
            if word.lease_left().is_some() {
                return Attempt::Rare;
            }
            return Attempt::NotYet(Wait {
                units: wait_units,
                passed: now.fraction,
                scale,
                tick_length: clock.tick_length(),
            });
        }
        if deficit_units as i64 > units_to_bound {
            return Attempt::Rare;
        }
        let lease = costs.can_lease(deficit_units).then_some(costs.lease_permits);
        self.grant(word, codec.pack_bucket((now.units as u64).wrapping_add(deficit_units), lease))
    }

    #[inline(always)]
    fn grant(&self, seen: Word, next: Word) -> Attempt {
        if self.commit(seen, next) { Attempt::Granted } else { Attempt::Lost }
    }

    #[cold]
    #[inline(never)]
    fn check_contended(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        loop {
            for _ in 0..BACKOFF_SPINS {
                std::hint::spin_loop();
            }
            match self.attempt(clock, permits) {
                Attempt::Granted => return Ok(()),
                Attempt::NotYet(wait) => return Err(Denied::not_yet(wait)),
                Attempt::Lost => {}
                Attempt::Rare => return self.check_in_full(clock, permits),
            }
        }
    }

    /// The answers that need no write under an algorithm that is not a steady bucket.
    #[cold]
    #[inline(never)]
    fn check_other_algorithms(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        let word = self.load();
        let cell = &self.cells[word.cell_index()];
        let answer = match cell.kind() {
            kind::UNLIMITED if cell.resume_tick() == 0 => Some(Ok(())),
            kind::CLOSED => Some(Err(Denied::new(Reason::ZeroRate, None))),
            kind::WARM_UP => {
                self.warm_up_wait(word, clock, permits).map(|wait| Err(Denied::not_yet(wait)))
            }
            _ => None,
        };
        match answer {
            Some(answer) if self.still_is(word) => answer,
            _ => self.check_in_full(clock, permits),
        }
    }

    /// Under a warm-up, a request waits for just the debt, whatever is in the store.
    #[inline(always)]
    fn warm_up_wait(&self, word: Word, clock: &impl Clock, permits: u64) -> Option<Wait> {
        let (tick, cell) = (clock.ticks(), &self.cells[word.cell_index()]);
        let is_plain = tick >= cell.resume_tick()
            && permits.checked_mul(cell.permit_units())? <= WarmUp::MAX_COST_UNITS;
        let scale = cell.scale();
        let now = scale.at(tick);
        let (paid_units, _) = cell.codec(word.cell_index()).unpack_warm_up(word);
        let units = u64::try_from(paid_units.checked_sub(now.units)?).ok()?;
        (is_plain && units > 0).then(|| Wait {
            units,
            passed: now.fraction,
            scale,
            tick_length: clock.tick_length(),
        })
    }

    #[cold]
    #[inline(never)]
    fn check_in_full(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        self.update(clock, |reading| match reading.take(permits, Duration::ZERO) {
            Ok(grant) => (Some(grant.state), Ok(())),
            Err(denied) => (None, Err(denied)),
        })
    }
}
