//! The queue of async waiters in front of a limit: plain functions to run under the queue's lock.
//!
//! Whoever holds the lock *serves* the queue: it takes the permits of the waiters at the front that
//! are due, and leaves their answers for them to collect. Each waiter sleeps until its own forecast,
//! and then serves the queue. So a waiter is released even if nobody polls the waiters ahead.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::task::Waker;
use std::time::Duration;

use super::Wakers;
use super::limit::{Claim, Dating, Demand, Forecast, Limit, Load, Progress};
use super::line::{Line, Ticket};
use super::options::WaitOptions;
use super::place::Starvation;
use super::sleep::{FORECASTS_PER_EVENT, Outlook};
use crate::error::Denied;
use crate::units::TickLength;

/// How late a timer may be without costing the queue any of its rate. Waiters that fell due
/// meanwhile are charged as of their due times, and released together.
const TIMER_LATENESS: Duration = Duration::from_millis(3);

#[derive(Default)]
pub(crate) struct Queue<C: Claim> {
    pub(super) line: Line,
    /// Answers that have not been collected.
    answers: BTreeMap<Ticket, Result<Uncollected<C>, Denied>>,
    /// Counts pauses, resets and changes of plan. No grant is rolled back across any of those.
    version: u64,
    pub(super) claim: C,
    /// The waiter that has made the claim, or is passing a starved place. It is first, whatever tickets
    /// come before its own.
    pub(super) claimant: Option<Ticket>,
    /// When the first waiter next needs serving.
    pub(super) first_due_tick: u64,
    /// Until when the queue was held up by a first waiter that left without a grant. No grant is dated
    /// earlier, or the permits that overflowed the bucket meanwhile would all be released at once.
    /// If a waiter holds up `1000/s burst 1` for 2 s, the next waiters are not owed 2 s of permits.
    held_up_until_tick: u64,
    pub(super) starvation: Starvation,
    pub(super) paid_forecasts: usize,
    /// Whether some waiter's timer may end after its forecast.
    pub(super) has_late_timers: bool,
    /// Whether a waiter has gone ahead of another since the queue was last empty.
    pub(super) has_passed: bool,
    pub(super) tick_length: TickLength,
    pub(super) sleep_moves_time: bool,
    pub(super) wakers: Wakers,
}

struct Uncollected<C: Claim> {
    turn: Turn,
    debit: C::Debit,
    version: u64,
}

/// A waiter's grant.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub(crate) wait: Duration,
    /// A time in the fixed window that paid for the grant, and no later than the charge.
    pub(crate) paid_tick: u64,
}

impl<C: Claim> Queue<C> {
    pub(crate) fn new(tick_length: TickLength, sleep_moves_time: bool) -> Self {
        Self { tick_length, sleep_moves_time, ..Self::default() }
    }

    pub(crate) fn waiter_count(&self) -> usize {
        self.line.entries.len()
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.line.entries.is_empty()
    }

    /// Whether no waiter will come back to this queue, even for an answer.
    #[cfg(feature = "keyed")]
    pub(crate) fn is_unused(&self) -> bool {
        !self.has_waiters() && self.answers.is_empty()
    }

    pub(crate) fn take_wakers(&mut self) -> Wakers {
        std::mem::take(&mut self.wakers)
    }

    /// Adds a waiter for at least one permit, unless its wait behind the others would be too long.
    pub(super) fn join(
        &mut self,
        limit: &dyn Limit<C>,
        ticket: Ticket,
        permits: u64,
        options: WaitOptions,
    ) -> Result<(), Denied> {
        self.serve(limit);
        if let Some(claimant) = self.claimant.filter(|claimant| claimant.lane() > ticket.lane()) {
            // Makes way for the higher priority, unless a later reservation depends on the claim.
            limit.release(&mut self.claim);
            if !self.claim.is_made() {
                self.claimant = None;
                self.line
                    .set_load(claimant, Load::of(self.line.entries[&claimant].demand.permits, 0));
            }
        }
        let forecast = limit.forecast(self.line.ahead_of(ticket), permits, options.max_wait);
        let Forecast { tick, due_tick, load, .. } = forecast.inspect_err(|_| self.serve(limit))?;
        let max_wait_ticks = self.tick_length.ticks(options.max_wait.unwrap_or(Duration::MAX));
        let deadline_tick = tick.saturating_add(max_wait_ticks);
        self.has_passed = (self.line.entries.last_key_value())
            .is_some_and(|(last, _)| self.has_passed || *last > ticket);
        self.paid_forecasts += FORECASTS_PER_EVENT;
        let demand = Demand { permits, arrival_tick: tick, deadline_tick, promised_tick: due_tick };
        self.line.insert(ticket, demand, load);
        self.starvation.plain_from = self.starvation.plain_from.min(ticket);
        Ok(())
    }

    /// Serves the queue, and says whether `ticket` has its answer.
    pub(super) fn is_answered(&mut self, limit: &dyn Limit<C>, ticket: Ticket) -> bool {
        self.serve_for(limit, ticket);
        self.pass_starved_places(limit, ticket);
        self.answers.contains_key(&ticket)
    }

    /// Gives `ticket` its answer, or else its next time to look. Call this just after the queue has been
    /// served. A waiter that is refused has left the queue.
    pub(super) fn collect(
        &mut self,
        limit: &dyn Limit<C>,
        ticket: Ticket,
        waker: &Waker,
    ) -> Result<ControlFlow<Turn, Outlook>, Denied> {
        let Some(answer) = self.answers.remove(&ticket) else {
            let outlook = self.put_to_sleep(limit, ticket, waker);
            return outlook.map(ControlFlow::Continue).inspect_err(|_| self.leave(limit, ticket));
        };
        if self.has_late_timers {
            self.follow(limit);
        }
        answer.map(|grant| ControlFlow::Break(grant.turn))
    }

    /// Takes a waiter out, and rolls back a grant that it has not collected.
    pub(crate) fn leave(&mut self, limit: &dyn Limit<C>, ticket: Ticket) {
        if self.claimant == Some(ticket) {
            // A claim can be released only while it is not yet due.
            self.serve(limit);
        }
        if let Some(Ok(grant)) = self.answers.remove(&ticket)
            && grant.version == self.version
        {
            limit.roll_back(&mut self.claim, &grant.debit);
        }
        let waker = self.dismiss(limit, ticket);
        self.wakers.to_drop.extend(waker);
        self.follow(limit);
    }

    /// Call this before a pause or a reset, and [`Self::follow`] after it, under one lock.
    pub(crate) fn before_restart(&mut self, limit: &dyn Limit<C>) {
        self.serve(limit);
        limit.release(&mut self.claim);
        self.forget_debits();
        self.starvation.first_due = None;
    }

    /// Keeps the grants that have been made so far from being rolled back.
    pub(crate) fn forget_debits(&mut self) {
        self.version += 1;
    }

    /// Has the waiters follow a refund, a change, or anything else that may move their times.
    pub(crate) fn follow(&mut self, limit: &dyn Limit<C>) {
        self.serve(limit);
        self.wake_late_sleepers(limit);
    }

    /// Refuses a try that would pass a waiter who has made its claim.
    #[cfg(feature = "keyed")]
    pub(crate) fn admit_try(&mut self, limit: &dyn Limit<C>, permits: u64) -> Result<(), Denied> {
        if self.claimant.is_some() {
            self.serve(limit);
        }
        let Some(claimant) = self.claimant else { return Ok(()) };
        limit.forecast(self.line.entries[&claimant].load, permits, Some(Duration::ZERO)).map(drop)
    }

    pub(super) fn first(&self) -> Option<Ticket> {
        self.claimant.or_else(|| self.line.entries.keys().next().copied())
    }

    pub(super) fn serve(&mut self, limit: &dyn Limit<C>) {
        while self.serve_first(limit, false) {}
    }

    /// [`Self::serve`], by a waiter that is being polled.
    ///
    /// The waiters ahead may be long overdue, for one of two reasons. If the executor has stalled,
    /// then `ticket` is late too, and the lost time is not made up, since that would release a burst.
    /// If `ticket` is on time, then nobody polls the others, and they are charged as of their due times.
    pub(super) fn serve_for(&mut self, limit: &dyn Limit<C>, ticket: Ticket) {
        let (is_first, lateness_ticks) = (self.first() == Some(ticket), self.lateness_ticks());
        let Some(entry) = self.line.entries.get_mut(&ticket) else { return };
        // This waiter is awake, so serving need not wake it.
        self.wakers.to_drop.extend(entry.waker.take());
        let on_time = entry.wake_tick..=entry.wake_tick.saturating_add(lateness_ticks);
        let is_on_time = !is_first && entry.sleeps > 0 && on_time.contains(&limit.tick());
        while self.serve_first(limit, is_on_time) {}
    }

    /// Serves the first waiter, and says whether another waiter is first now. With `are_late_ones_absent`,
    /// a waiter whose timer ended at 1 s and which is served at 5 s is charged as of 1 s.
    fn serve_first(&mut self, limit: &dyn Limit<C>, are_late_ones_absent: bool) -> bool {
        let Some(ticket) = self.first() else { return false };
        let entry = &self.line.entries[&ticket];
        if entry.place.is_some() {
            return !self.keep_place(limit, ticket);
        }
        let arrival_tick = entry.demand.arrival_tick;
        let dating = Dating {
            earliest_tick: arrival_tick.max(self.held_up_until_tick),
            lateness_ticks: self.lateness_ticks(),
            absent_since_tick: are_late_ones_absent.then_some(entry.wake_tick),
        };
        let (answer, waker) = match limit.take(&mut self.claim, &entry.demand, dating) {
            Ok(Progress::Waiting(Forecast { tick, due_tick, load, .. })) => {
                self.claimant = self.claim.is_made().then_some(ticket);
                self.first_due_tick = due_tick;
                self.line.set_load(ticket, load);
                let entry = self.line.entry_mut(ticket);
                entry.demand.promised_tick = entry.demand.promised_tick.min(due_tick);
                entry.wake_if_later_than(due_tick, tick, &mut self.wakers);
                return self.first() != Some(ticket);
            }
            Ok(Progress::Granted { tick, paid_tick, debit }) => {
                (self.claim, self.claimant) = (C::default(), None);
                let turn = Turn { wait: self.tick_length.between(arrival_tick, tick), paid_tick };
                let waker = self.line.remove(ticket).and_then(|entry| entry.waker);
                (Ok(Uncollected { turn, debit, version: self.version }), waker)
            }
            Err(denied) => {
                // The waiters behind have counted on this one's permits being taken.
                self.has_late_timers = true;
                (Err(denied), self.dismiss(limit, ticket))
            }
        };
        self.answers.insert(ticket, answer);
        self.wakers.to_wake.extend(waker);
        true
    }

    /// Removes a waiter that the queue has granted nothing, and returns its waker.
    pub(super) fn dismiss(&mut self, limit: &dyn Limit<C>, ticket: Ticket) -> Option<Waker> {
        let was_first = self.first() == Some(ticket);
        let entry = self.line.remove(ticket)?;
        if was_first {
            let due_tick = if entry.place.is_some() { u64::MAX } else { self.first_due_tick };
            self.held_up_until_tick = limit.tick().min(due_tick);
            limit.release(&mut self.claim);
            (self.claim, self.claimant) = (C::default(), None);
        }
        entry.waker
    }

    pub(super) fn lateness_ticks(&self) -> u64 {
        self.tick_length.ticks(TIMER_LATENESS)
    }
}
