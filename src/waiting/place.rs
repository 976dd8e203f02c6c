//! Places that the queue keeps for `acquire_all_async`.
//!
//! That call must take from several limiters at one moment, so no queue takes anything for it. Each
//! queue only keeps its *place*, until the call comes back to take the permits itself.

use std::task::Waker;
use std::time::Duration;

use super::Queue;
use super::limit::{Claim, Demand, Limit, Load};
use super::line::{Entry, Ticket};
use super::options::WaitOptions;
use super::sleep::Outlook;
use crate::error::Denied;

/// A place is given up if its holder has not come this long after it was due.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) struct Place {
    /// When the holder means to come back.
    back_tick: u64,
    /// The time that the holder's permits take to earn.
    earning_ticks: u64,
}

/// What a queue knows of whether its first place is starved, and of who would pass that place.
#[derive(Default)]
pub(super) struct Starvation {
    /// The first place, and when it was due as it came to the front or as the last pause began.
    pub(super) first_due: Option<(Ticket, u64)>,
    /// Every ticket before this is a place's, so a search for a plain waiter starts here.
    pub(super) plain_from: Ticket,
}

impl<C: Claim> Queue<C> {
    /// Takes a place for `ticket`, or looks again from that place. A holder that has stepped out, or has
    /// been passed over, gets its old place back. The outlook is due now if the holder may take its permits.
    pub(crate) fn stand(
        &mut self,
        limit: &dyn Limit<C>,
        ticket: Ticket,
        (permits, earning_ticks): (u64, u64),
        is_arrival: bool,
        waker: &Waker,
    ) -> Result<Outlook, Denied> {
        let tick = limit.tick();
        if is_arrival {
            self.join(limit, ticket, permits, WaitOptions::new())?;
        } else if !self.line.entries.contains_key(&ticket) {
            let (deadline_tick, promised_tick) = (u64::MAX, u64::MAX);
            let demand = Demand { permits, arrival_tick: tick, deadline_tick, promised_tick };
            self.line.insert(ticket, demand, Load::of(permits, 0));
        }
        // The holder is here now, so serving must not pass it over as late.
        self.line.entry_mut(ticket).place = Some(Place { back_tick: u64::MAX, earning_ticks });
        self.serve_for(limit, ticket);
        self.expect_back(ticket, tick);
        self.put_to_sleep(limit, ticket, waker)
    }

    /// Keeps the place of `ticket` until `back_tick`.
    pub(crate) fn expect_back(&mut self, ticket: Ticket, back_tick: u64) {
        if let Some(Entry { place: Some(place), .. }) = self.line.entries.get_mut(&ticket) {
            place.back_tick = back_tick;
        }
    }

    /// Serves a place that is first in the line, and says whether the place is still kept.
    pub(super) fn keep_place(&mut self, limit: &dyn Limit<C>, ticket: Ticket) -> bool {
        let entry = self.line.entry_mut(ticket);
        let Some(mut place) = entry.place else { return false };
        // A holder that can never be granted is due now, to be told so.
        let forecast = limit.forecast(Load::default(), entry.demand.permits, None);
        let tick = forecast.map_or_else(|_| limit.tick(), |forecast| forecast.tick);
        let due_tick = forecast.map_or(tick, |forecast| forecast.due_tick);
        let first_due = &mut self.starvation.first_due;
        *first_due = first_due.filter(|(first, _)| *first == ticket).or(Some((ticket, due_tick)));
        if due_tick > tick {
            place.back_tick = place.back_tick.max(due_tick);
        }
        entry.wake_if_later_than(due_tick, tick, &mut self.wakers);
        // Once the holder has been woken, the time that it named no longer holds.
        if entry.waker.is_none() && place.back_tick < u64::MAX {
            place.back_tick = place.back_tick.min(due_tick);
        }
        entry.place = Some(place);
        let last_tick = place.back_tick.saturating_add(self.tick_length.ticks(PATIENCE));
        if last_tick <= tick && last_tick < u64::MAX {
            let waker = self.dismiss(limit, ticket);
            self.wakers.to_wake.extend(waker);
            return false;
        }
        self.first_due_tick = if place.back_tick > tick { place.back_tick } else { last_tick };
        if let Ok(forecast) = forecast {
            self.line.set_load(ticket, forecast.load);
        }
        true
    }

    /// A place makes no claim, so tries could keep its holder waiting for ever, and the waiters behind
    /// too. So plain waiters go first once the holder and `ticket` are both late by `earning_ticks`.
    pub(super) fn pass_starved_places(&mut self, limit: &dyn Limit<C>, ticket: Ticket) {
        while let Some(place) = self.first().and_then(|first| self.line.entries[&first].place)
            && let Some(entry) = self.line.entries.get(&ticket)
            && let Some((_, holder_due_tick)) = self.starvation.first_due
            && let promised_tick = entry.demand.promised_tick.max(holder_due_tick)
            && limit.tick() > promised_tick.saturating_add(place.earning_ticks)
        {
            let mut later = self.line.entries.range(self.starvation.plain_from..);
            let next =
                later.find(|(_, entry)| entry.place.is_none()).map_or(ticket, |(next, _)| *next);
            (self.claimant, self.starvation.plain_from) = (Some(next), next);
            self.serve(limit);
            if self.line.entries.contains_key(&next) {
                return;
            }
        }
    }
}
