//! The atomic shell: one word, replaced by compare-and-swap, and two slots for its plan.
//!
//! Every operation looks in the same order: the word, the clock and the word's slot, then the word
//! again. If the word has not changed, then
//! - it was the state at the moment the clock was read, so a decision counts at that moment;
//! - its slot has not been refilled, since only the idle slot ever is, and going idle changes the
//!   word;
//! - the bound suits it, since a word is caught up before the bound moves far past it.
//!
//! A refusal ends there. Anything else swaps in a new word, and starts again if it loses.

mod check;
mod slot;
mod word;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::{Backoff, CachePadded};

use crate::arithmetic::{Plan, Reading, State};
use crate::clock::Clock;
use crate::sync::{AtomicU64, fence};
use slot::Slot;
use word::{Frame, Word};

/// 2⁶⁴ over the golden ratio. Its multiples lie far apart, in their low bits too.
const SALT_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) struct Shell {
    word: CachePadded<AtomicU64>,
    slots: [CachePadded<Slot>; 2],
}

/// The right to replace a shell's plan. There is one for each shell, so changes take turns.
pub(crate) struct Planner {
    salt: u64,
}

/// Names one of the plans that a shell has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PlanId(pub(crate) u64);

/// One consistent look at the shell.
struct Snapshot {
    word: Word,
    frame: Frame,
    plan: Plan,
    tick: u64,
}

impl Shell {
    pub(crate) fn new(plan: &Plan, state: &State) -> (Self, Planner) {
        let frame =
            Frame { generation: 0, salt: SALT_STEP, bound_epoch: 0 }.covering(&plan.rule, state);
        let word = CachePadded::new(AtomicU64::new(frame.pack(&plan.rule, state).0));
        let shell = Self { word, slots: Default::default() };
        shell.slots[frame.generation].store(plan, &frame);
        (shell, Planner { salt: frame.salt })
    }

    /// Runs `decide` on the current state, and stores the state that it returns, if any. It runs
    /// again for each race that it loses.
    #[inline]
    pub(crate) fn update<T>(
        &self,
        clock: &impl Clock,
        mut decide: impl FnMut(&Reading<'_>, PlanId) -> (Option<State>, T),
    ) -> T {
        let backoff = Backoff::new();
        loop {
            if let Some(seen) = self.snapshot(clock) {
                let reading = seen.read();
                let (next, outcome) = decide(&reading, PlanId(seen.frame.salt));
                // A lease left open would be charged afresh at each look, and never be earned back.
                match next.or_else(|| reading.found.lease_left.map(|_| reading.settled())) {
                    None => return outcome,
                    Some(next) if !seen.frame.covers(&seen.plan.rule, &next) => {
                        self.pass_bound(&seen, &next);
                        continue;
                    }
                    Some(next)
                        if self.commit(seen.word, seen.frame.pack(&seen.plan.rule, &next)) =>
                    {
                        return outcome;
                    }
                    Some(_) => {}
                }
            }
            backoff.spin();
        }
    }

    /// Replaces the plan and the state together, with what `convert` makes of the current ones.
    pub(crate) fn replan<E>(
        &self,
        planner: &mut Planner,
        clock: &impl Clock,
        mut convert: impl FnMut(&Reading<'_>) -> Result<(Plan, State), E>,
    ) -> Result<(), E> {
        planner.salt = planner.salt.wrapping_add(SALT_STEP);
        // Release, paired with the fence in `still_is`: a stalled reader that sees anything stored
        // below also sees that the word has left that slot.
        fence(Release);
        // No backoff: a change is rare and slow, and would starve if it gave way to checks.
        loop {
            let Some(seen) = self.snapshot(clock) else { continue };
            let (plan, state) = convert(&seen.read())?;
            let idle =
                Frame { generation: 1 - seen.frame.generation, salt: planner.salt, bound_epoch: 0 };
            let frame = idle.covering(&plan.rule, &state);
            self.slots[frame.generation].store(&plan, &frame);
            if self.commit(seen.word, frame.pack(&plan.rule, &state)) {
                return Ok(());
            }
        }
    }

    /// Makes room for a state whose time is past the bound.
    #[cold]
    fn pass_bound(&self, seen: &Snapshot, next: &State) {
        // After long idleness the word's time may be more than a turn before the new bound, where
        // it would read as debt. So it moves up first. Until the bound follows it reads as whole
        // turns earlier, which means the same: fully rested.
        let caught_up = seen.frame.pack(&seen.plan.rule, &seen.read().caught_up());
        if self.commit(seen.word, caught_up) {
            self.slots[seen.frame.generation]
                .raise_bound(&seen.frame, &seen.frame.covering(&seen.plan.rule, next));
        }
    }

    #[inline]
    fn snapshot(&self, clock: &impl Clock) -> Option<Snapshot> {
        let word = self.load();
        let tick = clock.ticks();
        let slot = &self.slots[word.generation()];
        let (plan, frame) = (slot.plan(), slot.frame(word.generation()));
        self.still_is(word).then_some(Snapshot { word, frame, plan, tick })
    }

    #[inline]
    fn load(&self) -> Word {
        // Acquire, paired with `commit`: the slot and bound are at least as new as this word.
        Word(self.word.load(Acquire))
    }

    /// Whether what has been read from the slot since `word` was loaded belongs to it.
    #[inline]
    fn still_is(&self, word: Word) -> bool {
        // Acquire, paired with `replan` and `raise_bound`: if a slot or bound too new for `word`
        // was read, the load below sees a newer word. That fence is all the order it needs.
        fence(Acquire);
        self.word.load(Relaxed) == word.0
    }

    #[inline]
    fn commit(&self, seen: Word, next: Word) -> bool {
        // Release, paired with `load`: publishes the slot and bound that `next` was packed for.
        // Relaxed on failure: the loser starts again from `load`.
        self.word.compare_exchange_weak(seen.0, next.0, Release, Relaxed).is_ok()
    }
}

impl Snapshot {
    #[inline]
    fn read(&self) -> Reading<'_> {
        self.plan.read(self.frame.unpack(&self.plan.rule, self.word), self.tick)
    }
}
