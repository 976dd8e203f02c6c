//! Who is in a line, what is reserved for them, and what the line's task does next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::forecast::LineForecast;
use crate::error::{Denied, Reason};
use crate::redis::key_cache::MAX_MEMORY;
use crate::redis::key_state::KeyState;
use crate::redis::reply::Reply;
use crate::redis::terms::Terms;

/// A waiter's permits are usually reserved once the waiter before it has gone. But then a line could
/// release only one waiter in each round trip, however high the rate. So where waiters are due less than
/// this far apart, each one's permits are reserved this long before they are due.
const LOOK_AHEAD: Duration = Duration::from_millis(10);
/// The most calls that a line has in flight.
const MAX_BOOKINGS: usize = 128;
/// Making the [`LineForecast`] takes a step for each waiter, so it is not made again at every change. A line of
/// 160 waiters makes it again after 10 changes, and a line of up to 16 after each one.
const WAITERS_PER_CHANGE: usize = 16;

/// The state of one line. It makes no calls itself, and is given the time, so it holds no lock
/// across an `await`.
pub(super) struct Roster {
    /// By ticket. Tickets count up, so the first is the one who came first.
    waiters: BTreeMap<u64, LineWaiter>,
    next_ticket: u64,
    /// For each waiter that has no reservation, when its `max_wait` runs out, and its ticket.
    time_limits: BTreeSet<(Instant, u64)>,
    /// In the order in which they fall due.
    reservations: Vec<ServerReservation>,
    /// What the server last said of the key, and when.
    state: KeyState,
    heard: Instant,
    /// When the server is to be asked again, in case another instance has reset or refunded the key.
    next_look: Option<Instant>,
    forecast: Option<LineForecast>,
    changes_since_forecast: usize,
}

struct LineWaiter {
    permits: u64,
    joined: Instant,
    time_limit: Instant,
    has_reservation: bool,
    /// Dropping it tells the waiter that the server did not answer.
    answer: oneshot::Sender<Reply>,
}

/// Permits that the server has charged for. They are abandoned if `ticket` has left the line.
struct ServerReservation {
    ticket: u64,
    permits: u64,
    due: Instant,
    reply: Reply,
}

/// A reservation to ask the server for.
pub(super) struct Booking {
    ticket: u64,
    pub(super) permits: u64,
    pub(super) max_wait: Duration,
    /// Whether `max_wait` is less than the waiter allows. A refusal then leaves the waiter in the line.
    is_tentative: bool,
}

/// What a line's task is to do next.
pub(super) enum Chore {
    Reserve(Vec<Booking>),
    /// Read the key's state.
    Look,
    SleepUntil(Instant),
    End,
}

impl Roster {
    pub(super) fn new(state: KeyState, now: Instant) -> Self {
        Self {
            waiters: BTreeMap::new(),
            next_ticket: 0,
            time_limits: BTreeSet::new(),
            reservations: Vec::new(),
            state,
            heard: now,
            next_look: None,
            forecast: None,
            changes_since_forecast: 0,
        }
    }

    /// Adds a waiter, and gives its ticket and the way to its answer.
    ///
    /// # Errors
    /// The refusal, if the wait would be too long. `None` if the caller must read the key first, because
    /// the state is [distrusted](Self::distrust_state) or too old to refuse by.
    pub(super) fn add(
        &mut self,
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        now: Instant,
    ) -> Result<(u64, oneshot::Receiver<Reply>), Option<Box<Reply>>> {
        if self.next_look == Some(self.heard) {
            return Err(None);
        }
        let forecast = self.forecast(now);
        if let Err(denied) = forecast.admit(terms, permits, max_wait, now) {
            let is_recent = now < self.heard + MAX_MEMORY;
            return Err(
                is_recent.then(|| Box::new(Reply::with_state(Err(denied), self.state_at(now))))
            );
        }
        forecast.add(permits);
        let (ticket, time_limit, (answer, receiver)) =
            (self.next_ticket, now + max_wait, oneshot::channel());
        self.next_ticket += 1;
        self.waiters.insert(
            ticket,
            LineWaiter { permits, joined: now, time_limit, has_reservation: false, answer },
        );
        self.time_limits.insert((time_limit, ticket));
        self.ask_for_look();
        Ok((ticket, receiver))
    }

    /// Refuses a try unless its permits are stored even after every waiter has been served.
    ///
    /// The server refuses a try while a reservation is not yet due. But between two reservations it
    /// does not know that anybody is waiting.
    pub(super) fn refuse_try(
        &mut self,
        terms: &Terms,
        permits: u64,
        now: Instant,
    ) -> Option<Reply> {
        if self.waiters.is_empty() {
            return None;
        }
        let denied = self.forecast(now).admit(terms, permits, Duration::ZERO, now).err()?;
        Some(Reply::with_state(Err(denied), self.state_at(now)))
    }

    /// Says whether the waiter was still in the line.
    pub(super) fn remove(&mut self, ticket: u64) -> bool {
        self.take_waiter(ticket).is_some()
    }

    /// Tells every waiter that the server did not answer.
    pub(super) fn dismiss_all(&mut self) {
        self.waiters.clear();
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiters.is_empty() && self.reservations.is_empty()
    }

    pub(super) fn set_state(&mut self, state: KeyState, now: Instant) {
        (self.state, self.heard, self.next_look) = (state, now, None);
        self.changes_since_forecast += 1;
    }

    /// Has the key read again once the state is too old to trust, unless a reply comes before that.
    pub(super) fn ask_for_look(&mut self) {
        self.next_look.get_or_insert(self.heard + MAX_MEMORY);
    }

    /// Has the key read again at once, and before any waiter is added.
    pub(super) fn distrust_state(&mut self) {
        (self.next_look, self.forecast) = (Some(self.heard), None);
    }

    /// Follows a reset of the key, which has wiped every reservation from the server. A waiter still
    /// goes at its reserved time. But if it is dropped, it has no permits to leave to another waiter.
    pub(super) fn reset(&mut self, now: Instant) {
        let mut state = self.state_at(now);
        state.reset();
        self.set_state(state, now);
        self.reservations.retain(|reservation| self.waiters.contains_key(&reservation.ticket));
        self.reservations.iter_mut().for_each(|reservation| reservation.permits = 0);
        self.forecast = None;
    }

    /// Answers the waiters who can be answered now, and says what must be done for the rest.
    pub(super) fn next_chore(&mut self, terms: &Terms, now: Instant) -> Chore {
        while let Some(reservation) = self.reservations.first().filter(|first| first.due <= now) {
            let is_abandoned = !self.waiters.contains_key(&reservation.ticket);
            if is_abandoned && self.first_waiter_within(reservation.permits).is_some() {
                // The reservation must not carry another waiter past a pause that has begun since.
                return Chore::Look;
            }
            let ServerReservation { ticket, due, reply, .. } = self.reservations.remove(0);
            self.release(ticket, due, reply);
        }
        let (bookings, next_booking) = self.bookings(now);
        if !bookings.is_empty() {
            return Chore::Reserve(bookings);
        }
        let Some(first) = self.reservations.first() else { return Chore::End };
        let wake = next_booking.map_or(first.due, |next| next.min(first.due));
        self.refuse_those_limited_before(wake, terms, now);
        match self.next_look.filter(|_| !self.time_limits.is_empty()) {
            Some(look) if look <= now => Chore::Look,
            look => Chore::SleepUntil(look.map_or(wake, |look| look.min(wake))),
        }
    }

    /// `reply` is `None` if the server did not answer.
    pub(super) fn record_booking(&mut self, booking: &Booking, reply: Option<Reply>, now: Instant) {
        let Some(reply) = reply else {
            // All who have no reservation go to the fallback now. If each asked the server in its turn,
            // the last would sit through a deadline for every waiter ahead of it.
            self.waiters.retain(|_, waiter| waiter.has_reservation);
            self.time_limits.clear();
            self.forecast = None;
            return;
        };
        if let Some(state) = &reply.state {
            self.set_state(state.clone(), now);
        }
        let Booking { ticket, permits, .. } = *booking;
        match reply.outcome {
            Ok(wait) => {
                if let Some(waiter) = self.waiters.get_mut(&ticket) {
                    waiter.has_reservation = true;
                    self.time_limits.remove(&(waiter.time_limit, ticket));
                }
                let (due, reply) = (now + wait, reply.when_due());
                let place = self.reservations.partition_point(|earlier| earlier.due <= due);
                self.reservations.insert(place, ServerReservation { ticket, permits, due, reply });
            }
            Err(denied) if booking.is_tentative && denied.reason() == Reason::NotYet => {}
            Err(_) => self.answer(ticket, reply),
        }
    }

    /// Takes in the key's state, which is `None` if the server did not give it. Then hands the abandoned
    /// reservations that are due to other waiters, unless the key is paused.
    pub(super) fn record_look(&mut self, terms: &Terms, state: Option<KeyState>, now: Instant) {
        let is_paused = state.as_ref().is_some_and(KeyState::is_paused);
        state.into_iter().for_each(|state| self.set_state(state, now));
        self.next_look = None;
        while self.reservations.first().is_some_and(|first| first.due <= now) {
            let ServerReservation { ticket, mut permits, due, reply } = self.reservations.remove(0);
            if self.waiters.contains_key(&ticket) {
                self.release(ticket, due, reply);
                continue;
            }
            while !is_paused && let Some((heir, its_permits)) = self.first_waiter_within(permits) {
                self.release(heir, due, reply.clone());
                permits = if terms.may_split_reservations() { permits - its_permits } else { 0 };
            }
        }
    }

    /// The reservations to ask for now, and when the next one is to be asked for.
    fn bookings(&self, now: Instant) -> (Vec<Booking>, Option<Instant>) {
        let (mut state, mut bookings) = (self.state_at(now), Vec::new());
        let mut last_wait = self.reservations.last().map(|last| last.due - now);
        let unreserved = self.waiters.iter().filter(|(_, waiter)| !waiter.has_reservation);
        for (&ticket, waiter) in unreserved.take(MAX_BOOKINGS) {
            let (wait, allowed_wait) = (state.reserve(waiter.permits), waiter.time_limit - now);
            let mut max_wait = allowed_wait;
            if let Some(last_wait) = last_wait {
                let is_close_behind = wait > last_wait && wait - last_wait < LOOK_AHEAD;
                let lead = if is_close_behind { LOOK_AHEAD } else { Duration::ZERO };
                if wait > lead {
                    return (bookings, Some(now + (wait - lead)));
                }
                // If other instances have taken the permits, the true wait is far longer. Only the first
                // waiter may reserve that far ahead, so the server is to refuse this booking then.
                max_wait = max_wait.min(2 * LOOK_AHEAD);
            }
            let is_tentative = max_wait < allowed_wait;
            bookings.push(Booking { ticket, permits: waiter.permits, max_wait, is_tentative });
            last_wait = Some(wait);
        }
        (bookings, None)
    }

    /// Nobody is served before `wake`, so a waiter whose time runs out sooner is refused now.
    fn refuse_those_limited_before(&mut self, wake: Instant, terms: &Terms, now: Instant) {
        while let Some(&(_, ticket)) = self.time_limits.first().filter(|(limit, _)| *limit < wake) {
            let state = self.state_at(now);
            let (wait, index) = state.wait_for(self.waiters[&ticket].permits);
            let denied = Denied::new(Reason::NotYet, Some(wait.max(wake - now)));
            self.answer(ticket, Reply::with_state(Err(terms.blame(denied, index)), state));
        }
    }

    /// The ticket and the permits of the first waiter for whom `permits` are enough.
    fn first_waiter_within(&self, permits: u64) -> Option<(u64, u64)> {
        let waiters = self.waiters.iter().map(|(ticket, waiter)| (*ticket, waiter.permits));
        waiters.take(MAX_BOOKINGS).find(|(_, wanted)| *wanted <= permits)
    }

    fn release(&mut self, ticket: u64, due: Instant, reply: Reply) {
        let waited = self.waiters.get(&ticket).map(|waiter| due - waiter.joined);
        self.answer(ticket, Reply { outcome: Ok(waited.unwrap_or_default()), ..reply });
    }

    fn answer(&mut self, ticket: u64, reply: Reply) {
        if let Some(waiter) = self.take_waiter(ticket) {
            let _lost_if_just_dropped = waiter.answer.send(reply);
        }
    }

    fn take_waiter(&mut self, ticket: u64) -> Option<LineWaiter> {
        self.changes_since_forecast += 1;
        let waiter = self.waiters.remove(&ticket)?;
        self.time_limits.remove(&(waiter.time_limit, ticket));
        Some(waiter)
    }

    fn state_at(&self, now: Instant) -> KeyState {
        self.state.clone().after(now - self.heard)
    }

    fn forecast(&mut self, now: Instant) -> &mut LineForecast {
        let is_current = self.changes_since_forecast * WAITERS_PER_CHANGE < self.waiters.len();
        let forecast = self.forecast.take().filter(|_| is_current).unwrap_or_else(|| {
            self.changes_since_forecast = 0;
            let abandoned = (self.reservations.iter())
                .filter(|reservation| !self.waiters.contains_key(&reservation.ticket))
                .map(|reservation| (reservation.permits, reservation.due));
            let mut forecast = LineForecast::new(self.state_at(now), abandoned.collect(), now);
            let unreserved = self.waiters.values().filter(|waiter| !waiter.has_reservation);
            unreserved.for_each(|waiter| forecast.add(waiter.permits));
            forecast
        });
        self.forecast.insert(forecast)
    }
}
