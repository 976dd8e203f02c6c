//! The atomic shell: one word, replaced by compare-and-swap, and two cells for its rules.
//!
//! Every operation looks in the same order: the word, the clock and the word's cell, then the word
//! again. If the word has not changed, then
//! - it was the state at the moment the clock was read, so a decision counts at that moment;
//! - its cell has not been refilled, since only the idle cell ever is, and going idle changes the
//!   word;
//! - the bound suits it, since a word is caught up before the bound moves far past it.
//!
//! A refusal ends there. Anything else swaps in a new word, and starts again if it loses. A check
//! that grants lets the swap be its second look.

mod check;
mod rules_cell;
mod word;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::{Backoff, CachePadded};

use crate::arithmetic::{Reading, Rules, State};
use crate::clock::{Clock, Ticks, WallClock, WallTime};
use crate::demand::{Attempt, Claim};
use crate::error::Denied;
use crate::sync::{AtomicU64, fence};
use rules_cell::RulesCell;
use word::{Word, WordCodec};

/// The cells are first, so that finding one takes no addition.
#[repr(C)]
pub(crate) struct AtomicState<C> {
    cells: [CachePadded<RulesCell>; 2],
    word: CachePadded<AtomicU64>,
    pub(crate) clock: C,
    wall: WallClock,
    claim: Arc<Claim>,
}

/// The right to replace the rules. There is one for each state, so only one change runs at a time.
pub(crate) struct RulesWriter(());

/// One consistent look at the word, its rules and the clock.
struct Snapshot {
    word: Word,
    codec: WordCodec,
    rules: Rules,
    tick: u64,
}

impl<C: Clock> AtomicState<C> {
    /// `initial` gives the state, from the rules and the tick.
    pub(crate) fn new(
        rules: Rules,
        initial: impl FnOnce(&Rules, u64) -> State,
        clock: C,
        claim: Arc<Claim>,
    ) -> (Self, RulesWriter) {
        let (wall, tick) = (WallClock::new(&clock), clock.ticks());
        let state = initial(&on_wall_time(rules, &wall, &clock, tick), tick);
        let codec = WordCodec::new(rules.version).covering(&rules.algorithm, &state);
        let word = CachePadded::new(AtomicU64::from(codec.pack(&rules.algorithm, &state).0));
        let atomic = Self { word, cells: Default::default(), clock, wall, claim };
        atomic.cells[codec.origin.cell_index()].store(&rules, &codec, 0);
        (atomic, RulesWriter(()))
    }

    /// The state after `attempt` has taken `permits`, which a waiter's claim may prevent.
    #[inline]
    pub(crate) fn attempt_in_full(
        &self,
        reading: &Reading<'_>,
        permits: u64,
        attempt: Attempt,
    ) -> Result<State, Denied> {
        let taken = reading.take_dated(permits, attempt.dated_back);
        match self.claim_refusal(reading).filter(|_| !attempt.is_turn) {
            Some(claimed) => Err(taken.err().map_or(claimed, |own| own.longer(claimed))),
            None => taken,
        }
    }

    #[inline]
    pub(crate) fn claim_refusal(&self, reading: &Reading<'_>) -> Option<Denied> {
        self.claim.refusal(self.clock.timestamp_at(reading.tick))
    }

    /// Sends checks the long way while a claim holds. They already compare the time with the end of a pause,
    /// so this costs them no instruction. Only the long way reads the claim, so a hold that lasts too long
    /// changes no answer. A lease that is open is still spent, but none opens.
    pub(crate) fn follow_claim(&self, _writer: &mut RulesWriter) {
        // With the writer held, the cell of any word is the current one. The store is Relaxed: the writer's lock
        // orders it with changes, and a check that sees it late counts as made before the claim.
        let cell = &self.cells[self.load().cell_index()];
        cell.hold_until(self.hold_tick(&cell.rules(&cell.codec())));
    }

    pub(crate) fn wall_at(&self, tick: u64) -> WallTime {
        self.wall.at(&self.clock, self.clock.timestamp_at(tick))
    }

    /// `rules`, with any fixed window following the wall clock as it is at `tick`.
    #[inline]
    pub(crate) fn on_wall_time(&self, rules: Rules, tick: u64) -> Rules {
        on_wall_time(rules, &self.wall, &self.clock, tick)
    }

    /// Runs `decide` on the current state, and stores the state that it returns, if any. It runs
    /// again for each race that it loses.
    #[inline]
    pub(crate) fn update<T>(
        &self,
        mut decide: impl FnMut(&Reading<'_>) -> (Option<State>, T),
    ) -> T {
        let backoff = Backoff::new();
        loop {
            if let Some(seen) = self.snapshot() {
                let reading = seen.read();
                let (next, outcome) = decide(&reading);
                // A lease left open would be charged afresh at each look, and never be earned back.
                match next.or_else(|| reading.found.lease_left.map(|_| reading.settled())) {
                    None => return outcome,
                    Some(next) if !seen.codec.covers(&seen.rules.algorithm, &next) => {
                        self.pass_bound(&seen, &next);
                        continue;
                    }
                    Some(next)
                        if self
                            .commit(seen.word, seen.codec.pack(&seen.rules.algorithm, &next)) =>
                    {
                        return outcome;
                    }
                    Some(_) => {}
                }
            }
            backoff.spin();
        }
    }

    /// Replaces the rules and the state together, with what `convert` makes of the current ones.
    /// The new rules must have the next version.
    pub(crate) fn replace_rules<E>(
        &self,
        _writer: &mut RulesWriter,
        mut convert: impl FnMut(&Reading<'_>) -> Result<(Rules, State), E>,
    ) -> Result<(), E> {
        // Release, paired with the fence in `still_is`: a stalled reader that sees anything stored
        // below also sees that the word has left that cell.
        fence(Release);
        // No backoff: a change is rare and slow, and would starve if it gave way to checks.
        loop {
            let Some(seen) = self.snapshot() else { continue };
            let (rules, state) = convert(&seen.read())?;
            let codec = WordCodec::new(rules.version).covering(&rules.algorithm, &state);
            self.cells[codec.origin.cell_index()].store(&rules, &codec, self.hold_tick(&rules));
            if self.commit(seen.word, codec.pack(&rules.algorithm, &state)) {
                return Ok(());
            }
        }
    }

    fn hold_tick(&self, rules: &Rules) -> u64 {
        let claim_tick = match self.claim.until().as_nanos() {
            0 => 0,
            // The clock's origin may be before its first timestamp.
            nanos => self.clock.tick_length().ticks(std::time::Duration::from_nanos(
                nanos.saturating_add_signed((self.clock.origin_nanos() as i64).wrapping_neg()),
            )),
        };
        rules.unpaused_tick().max(claim_tick)
    }

    /// Raises the bound for a state whose time is past it.
    #[cold]
    fn pass_bound(&self, seen: &Snapshot, next: &State) {
        // After long idleness the word's time may be more than a wrap before the new bound, where
        // it would read as debt. So it moves up first. Until the bound follows it reads as whole
        // wraps earlier, which means the same: fully rested.
        let caught_up = seen.codec.pack(&seen.rules.algorithm, &seen.read().caught_up());
        if self.commit(seen.word, caught_up) {
            self.cells[seen.codec.origin.cell_index()]
                .raise_bound(&seen.codec, &seen.codec.covering(&seen.rules.algorithm, next));
        }
    }

    #[inline]
    fn snapshot(&self) -> Option<Snapshot> {
        let word = self.load();
        let tick = self.clock.ticks();
        let cell = &self.cells[word.cell_index()];
        let codec = cell.codec();
        let rules = cell.rules(&codec);
        self.still_is(word).then(|| Snapshot {
            word,
            codec,
            rules: self.on_wall_time(rules, tick),
            tick,
        })
    }

    #[inline]
    fn load(&self) -> Word {
        // Acquire, paired with `commit`: the cell and bound are at least as new as this word.
        Word(self.word.load(Acquire))
    }

    /// Whether what has been read from the cell since `word` was loaded belongs to it.
    #[inline]
    fn still_is(&self, word: Word) -> bool {
        // Acquire, paired with `replace_rules` and `raise_bound`: if a cell or bound too new for `word`
        // was read, the load below sees a newer word. That fence is all the order it needs.
        fence(Acquire);
        self.word.load(Relaxed) == word.0
    }

    #[inline]
    fn commit(&self, seen: Word, next: Word) -> bool {
        // Release, paired with `load`: publishes the cell and bound that `next` was packed for.
        // Relaxed on failure: the loser starts again from `load`.
        self.word.compare_exchange_weak(seen.0, next.0, Release, Relaxed).is_ok()
    }
}

#[inline]
fn on_wall_time(rules: Rules, wall: &WallClock, clock: &impl Clock, tick: u64) -> Rules {
    if rules.window.is_none() {
        return rules;
    }
    let wall_nanos = wall.at(clock, clock.timestamp_at(tick)).now.as_nanos();
    rules.with_origin(wall_nanos.wrapping_sub(rules.scale.at(tick).units as u64))
}

impl Snapshot {
    #[inline]
    fn read(&self) -> Reading<'_> {
        self.rules.read(self.codec.unpack(&self.rules.algorithm, self.word), self.tick)
    }
}
