//! The judge's checks on waiters: their order, their shares, and that none is late.

use tickbucket::{Denied, Reason};

use super::books::{LEAST, MOST, Payment};
use super::fault::{count, ensure, excuse};
use super::judge::{HEARING, Judge, ROUNDING};
use super::limit::{MS, NEVER, Nanos};
use super::script::{Door, WEIGHTS, Wait};
use super::subject::{Call, Verb};

/// A timer may end this long after its time.
const TIMER: Nanos = MS + ROUNDING;
/// A waiter that is not polled is passed this long after its turn. Each missed turn doubles that.
const PATIENCE: Nanos = 2 * MS;
/// A claim, or a mark on Redis, outlasts its waiter's turn by this much.
const CLAIM_GRACE: Nanos = 20 * MS;
/// The check for lateness has reached a waiter if the books gave its line's times this closely.
const CLOSE: Nanos = 10 * MS;
/// A multiple of every weight.
const SHARE: i64 = 3;

/// One key's waiters, on all instances.
#[derive(Default)]
pub struct Line {
    waiters: Vec<Waiter>,
    /// The time that the first waiter was told, while only tries have come since.
    pub promised: Option<Nanos>,
    /// How far each tenant has drawn ahead of each other one, while that one waited.
    leads: [[i64; WEIGHTS.len()]; WEIGHTS.len()],
    /// The largest request of each tenant since the line formed.
    largest: [u64; WEIGHTS.len()],
}

struct Waiter {
    number: usize,
    instance: usize,
    wait: Wait,
    began: Nanos,
    /// The earliest time that it can have been told.
    told: Nanos,
    is_hopeless: bool,
    is_neglected: bool,
    neglects: u32,
    /// Whether its turn has come and gone, and its claim too, without its being polled.
    is_passed: bool,
    /// Whether the second limiter of [`Door::All`] may have made it step out of this line.
    may_step_out: bool,

    is_reached: bool,
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    fn index_of(&self, call: &Call) -> usize {
        self.waiters.iter().position(|waiter| waiter.number == call.number).unwrap()
    }

    /// The waiters that may be first: one for each tenant, and the neglected ones ahead of those.
    fn front(&self) -> impl Iterator<Item = &Waiter> {
        let is_behind = |it| self.waiters.iter().any(|by| !by.is_neglected && by.goes_before(it));
        self.waiters.iter().filter(move |waiter| !is_behind(waiter))
    }
}

impl Waiter {
    /// Whether the contract puts it first, whatever the tenants' turns.
    fn goes_before(&self, other: &Self) -> bool {
        let is_earlier = self.wait.tenant == other.wait.tenant && self.number < other.number;
        self.instance == other.instance
            && (self.wait.priority, is_earlier) > (other.wait.priority, false)
    }

    fn deadline(&self) -> Nanos {
        self.wait.max_wait_ms.map_or(NEVER, |ms| self.began + Nanos::from(ms) * MS)
    }
}

impl Judge<'_> {
    /// When a waiter passes if it is first, or is failed.
    fn turn(&self, key: usize, waiter @ Waiter { wait, instance, .. }: &Waiter) -> [Nanos; 2] {
        let terms = &self.keys[key].terms[*instance];
        if terms.never_grants(wait.permits) {
            // One that has stepped out hears of that when the second limiter lets it come back.
            let back = self.other.0.due(MOST, &self.other.1, 1, self.now);
            return [self.now, if waiter.may_step_out { back } else { self.now }];
        }
        self.due(key, terms, wait.permits, wait.door)
    }

    pub fn join_line(&mut self, call: &Call) {
        let (Verb::Wait(wait), key) = (call.verb, usize::from(call.key)) else { unreachable!() };
        let mut waiter = Waiter {
            number: call.number,
            instance: call.instance,
            wait,
            began: self.now,
            told: NEVER,
            is_hopeless: false,
            is_neglected: false,
            neglects: 0,
            is_passed: false,
            may_step_out: false,

            is_reached: true,
        };
        // A pause with no end may be lifted at any time, so it makes no wait hopeless.
        waiter.is_hopeless = (waiter.deadline() + 1..NEVER)
            .contains(&self.turn(key, &waiter)[LEAST])
            && !self.may_be_stale(call);
        let line = &mut self.keys[key].line;
        line.largest[wait.tenant] = line.largest[wait.tenant].max(wait.permits);
        line.waiters.push(waiter);
    }

    pub fn neglect(&mut self, call: &Call, is_neglected: bool) {
        let line = &mut self.keys[usize::from(call.key)].line;
        let index = line.index_of(call);
        let waiter = &mut line.waiters[index];
        (waiter.is_neglected, waiter.is_passed) = (is_neglected, false);
        waiter.neglects += u32::from(is_neglected);
        line.leads = Default::default();
    }

    pub fn began(&self, call: &Call) -> Nanos {
        let line = &self.keys[usize::from(call.key)].line;
        line.waiters[line.index_of(call)].began
    }

    /// A waiter that has just been paid for may have gone out of turn only if that left enough for the others.
    pub fn check_order(&self, call: &Call) {
        let key = usize::from(call.key);
        let line = &self.keys[key].line;
        let granted = &line.waiters[line.index_of(call)];
        for other in line.waiters.iter().filter(|it| !it.is_neglected && it.number != call.number) {
            let is_passed = other.goes_before(granted) && self.turn(key, other)[LEAST] > self.now;
            let is_misled = granted.began == self.now && self.may_be_stale(call);
            ensure!(unless is_passed && (other.may_step_out || is_misled), !is_passed, "waiters go in order", "#{} is passed", other.number);
        }
    }

    pub fn leave_line(&mut self, call: &Call, is_granted: bool) {
        let line = &mut self.keys[usize::from(call.key)].line;
        let waiter = line.waiters.remove(line.index_of(call));
        if waiter.began < self.now && waiter.neglects == 0 {
            (if waiter.is_reached { count } else { excuse })("no waiter is late");
        }
        if is_granted {
            note_share(line, &waiter);
        } else {
            line.leads = Default::default();
        }
        if line.is_empty() {
            *line = Line::default();
        }
    }

    /// Notes what the key's waiters may have been told by now.
    pub fn note_forecasts(&mut self, key: usize) {
        let waiters = &self.keys[key].line.waiters;
        let on_both = waiters.iter().filter(|waiter| waiter.wait.door == Door::All).count() as u64;
        let is_other_short = self.other.0.due(MOST, &self.other.1, on_both, self.now) > self.now;
        for index in 0..waiters.len() {
            let waiter = &self.keys[key].line.waiters[index];
            let terms = &self.keys[key].terms[waiter.instance];
            let told = self.due(key, terms, waiter.wait.permits, Door::Plain)[LEAST];
            let waiter = &mut self.keys[key].line.waiters[index];
            waiter.told = waiter.told.min(told);
            waiter.may_step_out |= is_other_short && waiter.wait.door == Door::All;
        }
    }

    /// Whether a waiter may be past the time that it was told, and so hold tries back.
    pub fn may_claim(&self, key: usize) -> bool {
        let claims = |it: &Waiter| !it.is_passed && (it.told <= self.now || it.neglects > 0);
        self.keys[key].line.waiters.iter().any(claims)
    }

    /// Nothing happens from now until `time`, so no waiter that is polled may be due before then.
    pub fn check_progress(&mut self, key: usize, time: Nanos) {
        let (line, now) = (&self.keys[key].line, self.now);
        if line.is_empty() {
            return;
        }
        for waiter in line.waiters.iter().filter(|waiter| !waiter.is_neglected) {
            let Waiter { number, is_hopeless, .. } = waiter;
            if waiter.wait.max_wait_ms.is_some() {
                ensure!(!is_hopeless, "a hopeless wait is refused at once", "#{number} is not");
                ensure!(time <= waiter.deadline(), "`max_wait` holds", "not for #{number}");
            }
        }
        check_shares(line);
        let (mut latest, mut grace, mut is_close) = (now, TIMER, true);
        for waiter in line.front() {
            let [least, mut most] =
                if waiter.is_passed { [now; 2] } else { self.turn(key, waiter) };
            most = most.max(self.keys[key].touched[1 - waiter.instance] + HEARING + CLAIM_GRACE);
            latest = latest.max(most);
            is_close &= most - least <= CLOSE;
            if waiter.is_neglected {
                grace += (PATIENCE << (waiter.neglects - 1)) + TIMER;
            }
        }
        let is_polled = line.waiters.iter().any(|waiter| !waiter.is_neglected);
        if is_polled && time > latest + grace {
            let late = time - latest;
            ensure!(false, "no waiter is late", "key {key}'s first is, by {late} ns or more");
        }
        let has_one_first = line.front().count() == 1 && line.front().all(|it| !it.is_neglected);
        let line = &mut self.keys[key].line;
        line.promised = line.promised.or(has_one_first.then_some(latest));
        for waiter in &mut line.waiters {
            waiter.is_reached &= is_close;

            waiter.is_passed |= time > latest + grace + CLAIM_GRACE;
        }
    }

    /// Tries and reservations may pass the first waiter only until the time that it was told.
    pub fn check_starving(&self, call: &Call, is_granted: bool) {
        let key = &self.keys[usize::from(call.key)];
        let is_overdue = key.line.promised.is_some_and(|promised| promised + TIMER < self.now);
        let Some(first) = key.line.front().next().filter(|_| is_overdue) else { return };
        let is_short = |limit| {
            let limits = std::slice::from_ref(limit);
            key.books.due(MOST, limits, first.wait.permits, self.now) > self.now
        };
        let needs_a_later_window =
            call.terms.limits.iter().any(|it| it.id.is_window && is_short(it));
        ensure!(
            unless needs_a_later_window || first.may_step_out || first.instance != call.instance,
            !is_granted,
            "tries cannot starve a waiter",
            "#{} is past its time",
            first.number
        );
    }

    /// A wait is refused before its `max_wait` is over only if the line is too long for it.
    pub fn check_refused_wait(&self, call: &Call, denied: &Denied) {
        let key = &self.keys[usize::from(call.key)];
        let own = &key.line.waiters[key.line.index_of(call)];
        if denied.reason() != Reason::NotYet || own.deadline() <= self.now && own.began < self.now {
            return;
        }
        // Any waiter that the contract does not put behind it may go first.
        let ahead = key.line.waiters.iter().filter(|it| it.number != own.number);
        let ahead = ahead.filter(|it| !own.goes_before(it));
        let (mut books, mut other, mut time) = (key.books.clone(), self.other.0.clone(), self.now);
        let mut is_alone = true;
        for Waiter { wait, number, .. } in ahead.chain([own]) {
            is_alone &= *number == own.number;
            time = books.due(MOST, &call.terms.limits, wait.permits, time);
            if wait.door == Door::All {
                time = other.due(MOST, &self.other.1, 1, time);
            }
            if time >= NEVER {
                break;
            }
            let payment = Payment { number: 0, permits: wait.permits, calls: 1, at: [time; 2] };
            books.pay(&call.terms.limits, payment);
            if wait.door == Door::All {
                other.pay(&self.other.1, Payment { permits: 1, ..payment });
            }
        }
        // One that may not wait at all cannot wait for another to be polled, either.
        let is_blocked = own.deadline() == self.now && !is_alone;
        ensure!(
            unless self.may_be_stale(call),
            is_blocked || time + self.slack > own.deadline(),
            "a wait that can be served is not refused",
            "it is due in {} ns",
            time - self.now
        );
    }
}

fn share(tenant: usize, permits: u64) -> i64 {
    permits as i64 * SHARE / i64::from(WEIGHTS[tenant])
}

/// While two tenants wait, neither draws ahead by more than one request of each, over its weight.
fn check_shares(line: &Line) {
    let largest = |tenant| share(tenant, line.largest[tenant]);
    for (tenant, leads) in line.leads.iter().enumerate() {
        for (other, lead) in leads.iter().enumerate().filter(|(_, lead)| **lead > 0) {
            let is_fair = *lead <= largest(tenant) + largest(other);
            ensure!(is_fair, "tenants take turns", "{tenant} is ahead of {other}");
        }
    }
}

fn note_share(line: &mut Line, granted: &Waiter) {
    let (tenant, taken) = (granted.wait.tenant, share(granted.wait.tenant, granted.wait.permits));
    let is_plain = |it: &Waiter| {
        (it.instance, it.wait.priority) == (granted.instance, granted.wait.priority)
            && !it.is_neglected
            && !it.may_step_out
    };
    if !line.waiters.iter().all(is_plain) {
        return line.leads = Default::default();
    }
    for other in (0..WEIGHTS.len()).filter(|other| *other != tenant) {
        let waits = |tenant| line.waiters.iter().any(|waiter| waiter.wait.tenant == tenant);
        let lead = if waits(other) { line.leads[tenant][other] + taken } else { 0 };
        let behind = if waits(tenant) { line.leads[other][tenant] - taken } else { 0 };
        (line.leads[tenant][other], line.leads[other][tenant]) = (lead, behind.max(0));
    }
}
