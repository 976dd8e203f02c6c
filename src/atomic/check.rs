//! The check that never waits, with its common cases cut short.
//!
//! This is [`AtomicState::update`] for one verb and one algorithm. It reads only a bucket's own parameters,
//! stays in 64 bits, and is the only place that opens or spends a lease. Whatever is rare goes to
//! `update`.

use std::time::Duration;

use crossbeam_utils::Backoff;

use super::AtomicState;
use super::word::Word;
use crate::arithmetic::{Decision, Wait};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;

/// The first steps of a backoff are shorter than a cache line's trip between cores, so a retry
/// after one of them only pulls the line away from the winner. A loser sits these out in one go.
const SHORT_BACKOFF_STEPS: u32 = 4;

enum Attempt {
    Granted,
    NotYet(Wait),
    /// Another thread changed the word.
    Lost,
    /// A pause, a warm-up, a time near the bound, or anything else that needs the whole rules.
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
            Attempt::Rare => self.check_in_full(clock, permits),
        }
    }

    #[inline(always)]
    fn attempt(&self, clock: &impl Clock, permits: u64) -> Attempt {
        let word = self.load();
        match word.spend_lease(permits) {
            Some(next) => self.grant(word, next),
            None => self.attempt_by_clock(word, clock, permits, |next| self.grant(word, next)),
        }
    }

    #[inline(always)]
    fn attempt_by_clock(
        &self,
        word: Word,
        clock: &impl Clock,
        permits: u64,
        grant: impl FnOnce(Word) -> Attempt,
    ) -> Attempt {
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
        let ahead_units = units_to_bound as i64 - codec.bucket_below_bound_units(word) as i64;
        // Loaded this late to keep registers free. Nothing above can overflow on a torn cell.
        let bucket = cell.bucket();
        if !self.still_is(word) {
            return Attempt::Lost;
        }

        let Decision { wait_units, deficit_units } =
            bucket.decide(bucket.settle(ahead_units, word.lease_left()), permits);
        if wait_units > 0 {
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

        if deficit_units > units_to_bound {
            return Attempt::Rare;
        }
        let lease = bucket.can_lease(deficit_units).then_some(bucket.lease_permits);
        grant(codec.pack_bucket((now.units as u64).wrapping_add(deficit_units), lease))
    }

    #[inline(always)]
    fn grant(&self, seen: Word, next: Word) -> Attempt {
        if self.commit(seen, next) { Attempt::Granted } else { Attempt::Lost }
    }

    #[cold]
    #[inline(never)]
    fn check_contended(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        // On a saturated limiter the winner took the last permit, and a refusal need not give way.
        let word = self.load();
        if word.lease_left().is_none()
            && let Attempt::NotYet(wait) =
                self.attempt_by_clock(word, clock, permits, |_| Attempt::Lost)
        {
            return Err(Denied::not_yet(wait));
        }
        let backoff = Backoff::new();
        for _ in 0..SHORT_BACKOFF_STEPS {
            backoff.spin();
        }
        loop {
            backoff.spin();
            match self.attempt(clock, permits) {
                Attempt::Granted => return Ok(()),
                Attempt::NotYet(wait) => return Err(Denied::not_yet(wait)),
                Attempt::Lost => {}
                Attempt::Rare => return self.check_in_full(clock, permits),
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn check_in_full(&self, clock: &impl Clock, permits: u64) -> Result<(), Denied> {
        let word = self.load();
        if self.cells[word.cell_index()].is_wide_open() && self.still_is(word) {
            return Ok(());
        }
        self.update(clock, |reading| match reading.take(permits, Duration::ZERO) {
            Ok(grant) => (Some(grant.state), Ok(())),
            Err(denied) => (None, Err(denied)),
        })
    }
}
