//! One request that waits, in one line or in several. Each time it runs, it makes one step.

use std::cmp::Reverse;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::line::Ticket;
use super::options::WaitOptions;
use super::order::{ClaimTimes, NEVER, Queue, Standing};
use super::relay::Relay;
use crate::clock::{Clock, Ticks};
use crate::demand::{Attempt, Forecast, Load, MAX_DATING};
use crate::error::{Denied, Reason};
use crate::units::Timestamp;

/// How long after it is woken or due a task becomes late. Each turn that it misses as the first waiter
/// doubles that, so a slow task is served in the end. The most bounds how long one can hold up the others.
const PATIENCE: Duration = Duration::from_millis(2);
const MAX_PATIENCE: Duration = Duration::from_millis(1024);
/// The longest sleep for a fixed window on a real clock, whose wall time may jump. Also the shortest sleep
/// of a waiter that is not first, on a limit that is a copy.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What stands behind a queue.
pub(crate) trait Limit {
    /// When `cost` should be due, after the load `ahead` has been taken. Fails if it never can be.
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied>;

    /// Called after this waiter has changed the queue's claim.
    fn follow_claim(&self) {}
}

impl<P: std::ops::Deref<Target: Limit>> Limit for P {
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied> {
        (**self).forecast(ahead, cost)
    }

    fn follow_claim(&self) {
        (**self).follow_claim();
    }
}

/// A waiter's part in one queue. Each time is by that queue's clock.
pub(crate) struct Place<C, L> {
    queue: Arc<Queue<C>>,
    limit: L,
    cost: u64,
    arrival: Timestamp,
    /// When the waiter was told that it would be served: on arrival, or sooner once it was first.
    promised_at: Timestamp,
    is_standing: bool,
    /// What the waiter saw when it last stood here.
    outlook: Outlook,
}

/// It joins its lines at its first step, and leaves them when it is dropped.
pub(crate) struct Waiter<C: Clock, L: Limit> {
    /// The first is the *slowest*: the one with the longest wait at the last step.
    places: Vec<Place<C, L>>,
    ticket: Ticket,
    max_wait: Duration,
    pub(super) patience: Duration,
    /// When the waiter will have missed its turn, if it was first at its last step.
    late_at: Timestamp,
    is_arrival: bool,
    /// How often another place has become the slowest.
    switches: u32,
    /// Whether it joins even a leaky bucket's full queue.
    pub(crate) always_has_room: bool,
}

/// What a waiter does after a step.
pub(super) enum Step {
    /// It tries for its permits. After a refusal it steps again.
    Take(Attempt),
    /// It is first, and has the limit's copy made again.
    Refresh,
    /// It sleeps from `now` until then, or until it is woken. The times are those of [`Waiter::clock`].
    Sleep { now: Timestamp, until: Timestamp, standing: Standing },
}

/// What a waiter sees from one place.
#[derive(Clone, Copy, Default)]
struct Outlook {
    standing: Standing,
    /// Exact for the first waiter. For any other it leaves out the other tenants.
    forecast: Forecast,
    may_go: bool,
    now: Timestamp,
}

impl<C: Clock, L: Limit> Place<C, L> {
    /// The place of a request for a `cost` above 0, which arrives now.
    pub(crate) fn new(queue: Arc<Queue<C>>, limit: L, cost: u64) -> Self {
        let (arrival, outlook) = (queue.clock.now(), Outlook::default());
        Self { queue, limit, cost, arrival, promised_at: NEVER, is_standing: false, outlook }
    }

    /// Looks at the limit from `standing`. Only a waiter that `needs_room` is told of a full queue.
    fn look(&mut self, standing: Standing, needs_room: bool) -> Result<(), Denied> {
        let (is_first, before) =
            (standing.is_first, C::SLEEP_MOVES_TIME.then(|| self.queue.clock.now()));
        let ahead = if is_first { Load::default() } else { standing.least_ahead };
        let forecast = self.limit.forecast(ahead, self.cost)?;
        let behind_all = needs_room.then(|| self.limit.forecast(standing.most_ahead, self.cost));
        let no_room = behind_all.transpose()?.and_then(|it| it.no_room);
        // Any but the first may go only if everyone's cost is stored, so that it leaves no debt for those ahead.
        let all = standing.most_ahead.plus(Load::of(self.cost));
        let may_go = forecast.not_yet.is_none()
            && (is_first || self.limit.forecast(all, 0)?.not_yet.is_none());
        self.outlook = Outlook {
            standing,
            forecast: Forecast { no_room, ..forecast },
            may_go,
            // A sleep should not end early, unless it moves the time, and would then move it too far.
            now: before.unwrap_or_else(|| self.queue.clock.now()),
        };
        Ok(())
    }

    /// Whether the limit could earn twice the cost during `wait`, with a margin that doubles at each switch.
    fn can_spare(&self, wait: Duration, switches: u32) -> bool {
        let twice = self.limit.forecast(Load::of(self.cost), self.cost);
        let with_margin =
            |it: Duration| it.max(PATIENCE).saturating_mul(2_u32.saturating_pow(switches));
        twice.is_ok_and(|twice| with_margin(twice.wait()) < wait)
    }

    /// Tells the queue to expect a first waiter once `slowest` is due, or a copy is stale. One that is past its
    /// promised time claims, but does not hold tries back from the present fixed window for a later one's sake.
    fn expect(&self, ticket: Ticket, slowest: &Outlook) {
        let Outlook { forecast, now, .. } = self.outlook;
        let window_wait = forecast.window_wait.max(slowest.forecast.window_wait);
        let due = now.after(slowest.forecast.wait());
        let claim =
            (now >= self.promised_at).then(|| ClaimTimes { from: now.after(window_wait), due });
        let runs_at = due.min(now.after(forecast.stale_after.unwrap_or(Duration::MAX)));
        self.queue.expect(ticket, runs_at, claim, !slowest.standing.is_first);
        if claim.is_some() {
            self.limit.follow_claim();
        }
    }

    fn leave(&mut self, ticket: Ticket, is_granted: bool) {
        if std::mem::take(&mut self.is_standing) && self.queue.leave(ticket, is_granted) {
            self.limit.follow_claim();
        }
    }
}

impl<C: Clock, L: Limit> Waiter<C, L> {
    /// There must be at least one place.
    pub(crate) fn new(places: Vec<Place<C, L>>, options: WaitOptions) -> Self {
        Self {
            places,
            ticket: Ticket::next(options),
            max_wait: options.max_wait(),
            patience: PATIENCE,
            late_at: NEVER,
            is_arrival: true,
            switches: 0,
            always_has_room: false,
        }
    }

    /// The clock of the limit that the waiter is waiting for.
    pub(super) fn clock(&self) -> &C {
        &self.places[0].queue.clock
    }

    /// Leaves the lines, and returns the time since the arrival. A further step comes back by the same ticket.
    pub(crate) fn leave(&mut self, is_granted: bool) -> Duration {
        let waited = self.places[0].arrival.until(self.clock().now());
        self.places.iter_mut().for_each(|place| place.leave(self.ticket, is_granted));
        self.ticket = if is_granted { self.ticket.with_turn_paid() } else { self.ticket };
        waited
    }

    /// Looks at the limits, and says what to do. `waker` is woken when it is time to step again.
    pub(super) fn step(&mut self, waker: &Waker) -> Result<Step, Denied> {
        let is_arrival = std::mem::take(&mut self.is_arrival);
        let has_missed_a_turn = std::mem::replace(&mut self.late_at, NEVER) <= self.clock().now();
        if has_missed_a_turn && self.patience < MAX_PATIENCE {
            self.patience *= 2;
        }
        let relay = (self.places.len() > 1).then(|| self.relay_to(waker));
        let waker = relay.as_ref().unwrap_or(waker);
        self.look(waker, is_arrival, false)?;
        // Tenants take turns in each line apart, so two waiters can each be first where the other is not. The
        // one that finds this out counts as first in both.
        let is_first = |place: &Place<C, L>| place.is_standing && place.outlook.standing.is_first;
        if self.places[0].outlook.standing.is_first_held_up && self.places.iter().any(is_first) {
            self.look(waker, is_arrival, true)?;
        }

        let Outlook { standing, forecast, may_go, now } = self.places[0].outlook;
        let Standing { is_first, next_event_at, .. } = standing;
        let (arrival, due) = (self.places[0].arrival, now.after(forecast.wait()));
        let (deadline, is_shut) = (arrival.after(self.max_wait), forecast.wait() == Duration::MAX);
        // A copy may only seem to have enough for everyone, so a waiter that has a place and can wait keeps it.
        let keeps_place = forecast.stale_after.is_some() && !is_arrival && now < deadline;
        let may_go = may_go && (is_first || !keeps_place);

        // Behind others, a later forecast may count those who came since, and so is no ground for a refusal.
        let is_hopeless = (is_first || is_arrival) && !is_shut && due > deadline;
        if !may_go && (is_hopeless || (now >= deadline && deadline < NEVER)) {
            return Err(forecast.not_yet.unwrap_or(Denied::new(Reason::NotYet, Some(PATIENCE))));
        }
        self.places.iter().find_map(|place| place.outlook.forecast.no_room).map_or(Ok(()), Err)?;
        if may_go {
            let dated_back = arrival.until(now).min(MAX_DATING);
            return Ok(Step::Take(Attempt { dated_back, is_turn: true }));
        }
        if due == NEVER && !is_shut {
            // The wait would end after the clock does.
            return Err(Reason::CannotWait.into());
        }

        self.keep_needed_places();
        let until = match forecast.stale_after {
            Some(Duration::ZERO) if is_first => return Ok(Step::Refresh),
            stale_after if is_first => {
                self.late_at = due.after(self.patience);
                let follows_wall = self.clock().is_real() && !forecast.window_wait.is_zero();
                let recheck = stale_after.or(follows_wall.then_some(RECHECK_INTERVAL));
                // It wakes at its promised time too, to claim.
                let promised_at = Some(self.places[0].promised_at).filter(|at| *at > now);
                promised_at.unwrap_or(due).min(now.after(recheck.unwrap_or(Duration::MAX)))
            }
            // A first waiter with no time is running, or is a thread that is about to. The clock waits for it.
            _ if C::SLEEP_MOVES_TIME && next_event_at == NEVER && !is_shut => now,
            _ if C::SLEEP_MOVES_TIME => next_event_at,
            // The waiters ahead, and the alarm, may be on a runtime that stands still.
            Some(_) => due.max(now.after(RECHECK_INTERVAL)),
            None => NEVER,
        };
        Ok(Step::Sleep { now, until: until.min(deadline), standing })
    }

    fn relay_to(&self, task: &Waker) -> Waker {
        let queues = self.places.iter().map(|place| Arc::downgrade(&place.queue)).collect();
        Arc::new(Relay { task: task.clone(), ticket: self.ticket, queues }).into()
    }

    /// Stands in each line that the waiter needs, and puts the slowest place first.
    fn look(
        &mut self,
        waker: &Waker,
        is_arrival: bool,
        passes_held_up: bool,
    ) -> Result<(), Denied> {
        for index in 0..self.places.len() {
            let (wait, place) = (self.places[0].outlook.forecast.wait(), &mut self.places[index]);
            // It does not look in at a line that it would leave at once. That would wake the waiters there,
            // who could wake it in the same way, for ever.
            if is_arrival
                || index == 0
                || place.is_standing
                || !place.can_spare(wait, self.switches)
            {
                let has_stood = std::mem::replace(&mut place.is_standing, true);
                let mut standing =
                    place.queue.stand(self.ticket, place.cost, has_stood, self.patience, waker);
                standing.is_first |= passes_held_up && standing.is_first_held_up;
                place.look(standing, is_arrival && !self.always_has_room)?;
            }
        }

        let standing = self.places.iter().enumerate().filter(|(_, place)| place.is_standing);
        let slowest =
            standing.min_by_key(|(_, it)| (Reverse(it.outlook.forecast.wait()), it.outlook.may_go));
        let slowest = slowest.map_or(0, |(index, _)| index);
        self.switches += u32::from(slowest > 0 && !is_arrival);
        self.places.swap(0, slowest);
        Ok(())
    }

    /// While the waiter waits for its slowest limit, it should not hold up the others. So it steps out of
    /// each line whose limit can spare its cost. If the permits are gone all the same when it comes back, that
    /// limit becomes the slowest. The margin then grows, so the waiter is not sent to and fro for ever.
    fn keep_needed_places(&mut self) {
        let (slowest, wait) = (self.places[0].outlook, self.places[0].outlook.forecast.wait());
        for (index, place) in self.places.iter_mut().enumerate().filter(|(_, it)| it.is_standing) {
            // Behind others it is polled only by chance, which must not decide when it claims.
            if place.outlook.standing.is_first || place.promised_at == NEVER {
                place.promised_at = place.promised_at.min(place.outlook.now.after(wait));
            }
            if index > 0 && place.can_spare(wait, self.switches) {
                place.leave(self.ticket, false);
            } else if place.outlook.standing.is_first {
                place.expect(self.ticket, &slowest);
            }
        }
    }
}

impl<C: Clock, L: Limit> Drop for Waiter<C, L> {
    fn drop(&mut self) {
        self.leave(false);
    }
}
