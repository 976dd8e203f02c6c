//! One request that waits, in one line or in several. Each time it runs, it makes one step.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::line::Ticket;
use super::options::WaitOptions;
use super::order::{NEVER, Queue, Standing};
use crate::clock::{Clock, Ticks};
use crate::demand::{Attempt, Forecast, Load, MAX_DATING};
use crate::error::{Denied, Reason};
use crate::units::Timestamp;

/// How long after it is woken or due a task becomes late. Each missed turn doubles that.
const PATIENCE: Duration = Duration::from_millis(2);
/// The longest sleep of a first waiter on a real clock, whose wall time may jump, and the shortest of any
/// other waiter on a limit that is a copy.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What stands behind a queue.
pub(crate) trait Limit {
    /// When `cost` should be due, after the load `ahead` has been taken. Fails if it never can be.
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied>;

    /// Called after this waiter has made a claim or given one up.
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

/// A waiter's part in one queue.
pub(crate) struct Place<C, L> {
    queue: Arc<Queue<C>>,
    limit: L,
    cost: u64,
    arrival: Timestamp,
    /// The earliest time at which the waiter has been told that its permits are due.
    promised_at: Timestamp,
    is_standing: bool,
    has_claimed: bool,
}

/// It joins its lines at its first step, and leaves them when it is dropped.
pub(crate) struct Waiter<C: Clock, L: Limit> {
    places: Vec<Place<C, L>>,
    ticket: Ticket,
    max_wait: Duration,
    pub(super) patience: Duration,
    /// The place with the longest wait at the last step, and how often that has changed.
    slowest: Option<usize>,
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
    Sleep { now: Timestamp, until: Timestamp, is_first: bool },
}

/// What a waiter sees from one place.
struct Outlook {
    standing: Standing,
    forecast: Forecast,
    wait: Duration,
    may_go: bool,
    now: Timestamp,
}

impl<C: Clock, L: Limit> Place<C, L> {
    /// The place of a request for a `cost` above 0, which arrives now.
    pub(crate) fn new(queue: Arc<Queue<C>>, limit: L, cost: u64) -> Self {
        let arrival = queue.clock.now();
        Self {
            queue,
            limit,
            cost,
            arrival,
            promised_at: NEVER,
            is_standing: false,
            has_claimed: false,
        }
    }

    fn look(&mut self, standing: Standing, needs_room: bool) -> Result<Outlook, Denied> {
        let most_ahead = if standing.is_first { Load::default() } else { standing.most_ahead };
        let mut forecast = self.limit.forecast(most_ahead, self.cost)?;
        let (may_go, no_room) =
            (forecast.not_yet.is_none(), forecast.no_room.filter(|_| needs_room));
        if !may_go && !standing.is_first && standing.least_ahead != most_ahead {
            forecast = self.limit.forecast(standing.least_ahead, self.cost)?;
        }

        let (wait, now) = (forecast.wait(), self.queue.clock.now());
        self.promised_at = self.promised_at.min(now.after(wait));
        Ok(Outlook { standing, forecast: Forecast { no_room, ..forecast }, wait, may_go, now })
    }

    /// Tells the queue to expect a first waiter after `wait`. One that is past its promised time claims,
    /// but does not hold tries back from the present fixed window for the sake of a later one.
    fn expect(&mut self, ticket: Ticket, outlook: &Outlook, wait: Duration) {
        let claims = outlook.now >= self.promised_at && wait < Duration::MAX;
        let claims_from = claims.then(|| outlook.now.after(outlook.forecast.window_wait));
        self.queue.expect(ticket, outlook.now.after(wait), claims_from);
        if claims {
            self.has_claimed = true;
            self.limit.follow_claim();
        }
    }

    fn leave(&mut self, ticket: Ticket, is_granted: bool) {
        if std::mem::take(&mut self.is_standing) {
            self.queue.leave(ticket, is_granted);
        }
        if std::mem::take(&mut self.has_claimed) {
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
            slowest: None,
            switches: 0,
            always_has_room: false,
        }
    }

    /// The clock of the limit that the waiter is waiting for.
    pub(super) fn clock(&self) -> &C {
        &self.places[self.slowest.unwrap_or(0)].queue.clock
    }

    /// Leaves the lines, and returns the time since the arrival. A further step comes back by the same ticket.
    pub(crate) fn leave(&mut self, is_granted: bool) -> Duration {
        let waited = |place: &Place<C, L>| place.arrival.until(place.queue.clock.now());
        let waited = self.places.iter().map(waited).max().unwrap_or_default();
        self.places.iter_mut().for_each(|place| place.leave(self.ticket, is_granted));
        self.ticket = if is_granted { self.ticket.with_turn_paid() } else { self.ticket };
        waited
    }

    /// Stands in every line, and looks at every limit. `waker` is woken when it is time to step again.
    pub(super) fn step(&mut self, waker: &Waker) -> Result<Step, Denied> {
        let is_arrival = self.slowest.is_none();
        let mut outlooks = Vec::with_capacity(self.places.len());
        for (index, place) in self.places.iter_mut().enumerate() {
            let standing = place.queue.stand(self.ticket, place.cost, self.patience, waker);
            if standing.has_joined && place.is_standing && self.slowest == Some(index) {
                self.patience = self.patience.saturating_mul(2);
            }
            place.is_standing = true;
            outlooks.push(place.look(standing, is_arrival && !self.always_has_room)?);
        }

        let longest = |index: &usize| (outlooks[*index].wait, !outlooks[*index].may_go);
        let slowest = (0..outlooks.len()).max_by_key(longest).unwrap_or(0);
        self.switches +=
            u32::from(self.slowest.replace(slowest).is_some_and(|last| last != slowest));
        let Outlook { ref standing, forecast, wait, may_go, now } = outlooks[slowest];
        let arrival = self.places[slowest].arrival;
        let deadline = arrival.after(self.max_wait);

        // Behind others, a later forecast may count those who came since, and so is no ground for a refusal.
        let is_hopeless =
            (standing.is_first || is_arrival) && wait < Duration::MAX && now.after(wait) > deadline;
        if !may_go && (is_hopeless || (now >= deadline && deadline < NEVER)) {
            return Err(forecast.not_yet.unwrap_or(Denied::new(Reason::NotYet, Some(PATIENCE))));
        }
        if let Some(no_room) = outlooks.iter().find_map(|outlook| outlook.forecast.no_room) {
            return Err(no_room);
        }
        if may_go {
            let dated_back = arrival.until(now).min(MAX_DATING);
            return Ok(Step::Take(Attempt { dated_back, is_turn: true }));
        }
        if wait < Duration::MAX && now.after(wait) == NEVER {
            // The wait would end after the clock does.
            return Err(Denied::new(Reason::CannotWait, None));
        }

        self.keep_needed_places(&outlooks, slowest);
        let until = match (standing.is_first, forecast.stale_after) {
            (true, Some(Duration::ZERO)) => return Ok(Step::Refresh),
            (true, Some(stale_after)) => now.after(wait.min(stale_after)),
            (true, None) if self.clock().is_real() => now.after(wait.min(RECHECK_INTERVAL)),
            (true, None) => now.after(wait),
            (false, _) if C::SLEEP_MOVES_TIME => standing.next_event_at,
            // The waiters ahead, and the alarm, may be on a runtime that stands still.
            (false, Some(_)) => now.after(wait.max(RECHECK_INTERVAL)),
            (false, None) => NEVER,
        };
        Ok(Step::Sleep { now, until: until.min(deadline), is_first: standing.is_first })
    }

    /// While the waiter waits for its slowest limit, it should not hold up the others. So it steps out of
    /// each line whose limit could earn twice its cost meanwhile. If the permits are gone all the same when
    /// it comes back, that limit becomes the slowest. Each such switch doubles the margin that the waiter
    /// needs before it steps out, so it is not sent to and fro for ever.
    fn keep_needed_places(&mut self, outlooks: &[Outlook], slowest: usize) {
        let (wait, margin) = (outlooks[slowest].wait, 2_u32.saturating_pow(self.switches));
        for (index, (place, outlook)) in self.places.iter_mut().zip(outlooks).enumerate() {
            let can_spare = |twice: Forecast| twice.wait().saturating_mul(margin) < wait;
            let twice = || place.limit.forecast(Load::of(place.cost), place.cost);
            if index != slowest && twice().is_ok_and(can_spare) {
                place.leave(self.ticket, false);
            } else if outlook.standing.is_first {
                place.expect(self.ticket, outlook, wait);
            }
        }
    }
}

impl<C: Clock, L: Limit> Drop for Waiter<C, L> {
    fn drop(&mut self) {
        self.places.iter_mut().for_each(|place| place.leave(self.ticket, false));
    }
}
