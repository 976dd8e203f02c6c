//! When each waiter's timer ends, and which waiters to wake when their forecasts come nearer.

use std::task::Waker;
use std::time::Duration;

use super::limit::{Claim, Demand, Forecast, Limit, Load};
use super::line::{Entry, Ticket};
use super::{Queue, Wakers};
use crate::error::{Denied, Reason};

/// After a drop, a refund or a change, this many waiters at the front get a new forecast at once.
/// So does the last waiter, which often belongs to the very task that has stopped polling the others.
const FRONT_WAITERS: usize = 16;
/// Each arrival, drop, refund or change pays for this many new forecasts. So 1,000 waiters all get a
/// new forecast once in 500 such events, and the work stays linear.
pub(super) const FORECASTS_PER_EVENT: usize = 2;
/// A waiter behind others sleeps until exactly its forecast this many times. After that it sleeps
/// for twice its forecast wait, then four times, and so on, so forecasts that keep moving cost few
/// polls. A waiter is woken when it is first, so a long sleep delays it only behind unpolled waiters.
/// The last waiter always sleeps exactly, and so does every waiter in a short queue.
const EXACT_SLEEPS: u32 = 4;

/// What a waiter that has no answer yet is told.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outlook {
    pub(crate) tick: u64,
    pub(crate) due_tick: u64,
    /// When the waiter is to look again, unless it is woken first.
    pub(crate) wake_tick: u64,
    pub(crate) ahead_permits: u128,
}

impl<C: Claim> Queue<C> {
    /// Gives a waiter its forecast and its timer, unless it is past its deadline.
    pub(super) fn put_to_sleep(
        &mut self,
        limit: &dyn Limit<C>,
        ticket: Ticket,
        waker: &Waker,
    ) -> Result<Outlook, Denied> {
        let (ahead, is_first) = (self.line.ahead_of(ticket), self.first() == Some(ticket));
        let entry = &self.line.entries[&ticket];
        let Demand { permits, deadline_tick, .. } = entry.demand;
        let ahead = if is_first { Load::default() } else { ahead };
        let (mut outlook, _) = self.outlook(limit, ahead, entry, is_first)?;
        let Outlook { tick, due_tick, wake_tick, .. } = outlook;
        // A poll that comes before the timer ends, as in a `join`, starts no new sleep.
        let sleeps = entry.sleeps + u32::from(tick >= entry.wake_tick);
        if !is_first {
            // Only a waiter that may have been passed is held to its deadline to the tick.
            let grace_ticks = if self.has_passed { 0 } else { self.lateness_ticks() };
            let overdue_tick = deadline_tick.saturating_add(grace_ticks);
            if tick >= overdue_tick && overdue_tick < u64::MAX {
                let wait = self.tick_length.between(tick, due_tick);
                let overdue = Denied::new(Reason::NotYet, Some(wait));
                let refusal = limit.forecast(ahead, permits, Some(Duration::ZERO)).err();
                return Err(refusal.map_or(overdue, |denied| denied.longer(overdue)));
            }
            let timer_tick = match self.sleep_moves_time {
                // Where a sleep moves the time, a longer sleep would make the first waiter late.
                true => self.first_due_tick,
                false => self.stretched(ticket, outlook, sleeps),
            };
            self.has_late_timers |= timer_tick > wake_tick;
            outlook.wake_tick =
                timer_tick.min(if tick < deadline_tick { deadline_tick } else { overdue_tick });
        }
        let entry = self.line.entry_mut(ticket);
        (entry.wake_tick, entry.sleeps) = (outlook.wake_tick, sleeps);
        self.wakers.to_drop.extend(entry.waker.replace(waker.clone()));
        Ok(outlook)
    }

    /// The end of a waiter's `sleeps`-th timer. See [`EXACT_SLEEPS`].
    fn stretched(
        &self,
        ticket: Ticket,
        Outlook { tick, wake_tick, .. }: Outlook,
        sleeps: u32,
    ) -> u64 {
        let entries = &self.line.entries;
        let is_exact = sleeps <= EXACT_SLEEPS
            || entries[&ticket].place.is_some()
            || entries.len() <= FRONT_WAITERS
            || entries.keys().next_back() == Some(&ticket);
        let factor = if is_exact { 1 } else { 2_u64.saturating_pow(sleeps - EXACT_SLEEPS) };
        // The wait until the first waiter is due is certain, and may be a long pause.
        let certain_tick = self.first_due_tick.max(tick).min(wake_tick);
        certain_tick.saturating_add((wake_tick - certain_tick).saturating_mul(factor))
    }

    /// When a waiter should be due behind `ahead`, when its timer should end, and its own load.
    fn outlook(
        &self,
        limit: &dyn Limit<C>,
        ahead: Load,
        entry: &Entry,
        is_first: bool,
    ) -> Result<(Outlook, Load), Denied> {
        let Forecast { tick, mut due_tick, load, .. } =
            limit.forecast(ahead, entry.demand.permits, None)?;
        let mut wake_tick = due_tick;
        if !is_first {
            // An executor runs tasks whose timers end together in any order, so this timer keeps
            // clear of the timer of the waiter just ahead.
            let before_last = (ahead - Load::of(1, 0)).zip(Load::default(), i128::max);
            let ahead_due_tick =
                limit.forecast(before_last, 1, None)?.due_tick.max(self.first_due_tick);
            due_tick = due_tick.max(self.first_due_tick);
            wake_tick = due_tick.max(ahead_due_tick.saturating_add(self.lateness_ticks()));
        } else if entry.place.is_none() {
            (due_tick, wake_tick) = (self.first_due_tick, self.first_due_tick);
        }
        Ok((Outlook { tick, due_tick, wake_tick, ahead_permits: ahead.permits as u128 }, load))
    }

    /// Wakes each waiter that would now set an earlier timer than it has. Looks at all the waiters if
    /// that many forecasts have been paid for, or else at the front waiters and the last.
    pub(super) fn wake_late_sleepers(&mut self, limit: &dyn Limit<C>) {
        self.paid_forecasts += FORECASTS_PER_EVENT;
        let waiters = self.line.entries.len();
        let count = self.paid_forecasts.checked_sub(waiters).map_or(FRONT_WAITERS, |left| {
            self.paid_forecasts = left.min(waiters);
            waiters
        });
        self.has_late_timers = waiters > count;
        let mut tickets = self.line.entries.keys().copied();
        let front: Vec<Ticket> = tickets.by_ref().take(count).collect();
        let (last, first, mut ahead) = (tickets.next_back(), self.first(), Load::default());
        for ticket in front {
            if first != Some(ticket) {
                self.forecast_again(limit, ticket, ahead);
            }
            self.line.retotal(ticket);
            ahead = ahead + self.line.entries[&ticket].load;
        }
        if let Some(last) = last.filter(|last| first != Some(*last)) {
            self.forecast_again(limit, last, self.line.load() - self.line.entries[&last].load);
        }
    }

    fn forecast_again(&mut self, limit: &dyn Limit<C>, ticket: Ticket, ahead: Load) {
        let entry = &self.line.entries[&ticket];
        // A waiter that can never be granted is woken to be told so.
        let (tick, timer_tick) = match self.outlook(limit, ahead, entry, false) {
            Ok((outlook @ Outlook { tick, wake_tick, .. }, load)) => {
                let timer_tick = self.stretched(ticket, outlook, entry.sleeps + 1);
                self.has_late_timers |= timer_tick > wake_tick;
                self.line.set_load(ticket, load);
                (tick, timer_tick)
            }
            Err(_) => (limit.tick(), 0),
        };
        self.line.entry_mut(ticket).wake_if_later_than(timer_tick, tick, &mut self.wakers);
    }
}

impl Entry {
    /// Wakes the waiter at `tick` to set an earlier timer, if its timer ends after `timer_tick`.
    pub(super) fn wake_if_later_than(&mut self, timer_tick: u64, tick: u64, wakers: &mut Wakers) {
        if timer_tick < self.wake_tick {
            wakers.to_wake.extend(self.waker.take());
            self.wake_tick = self.wake_tick.min(tick);
        }
    }
}
