//! Goes through a record, keeps each key's books, and holds every answer to them.
//!
//! A limiter may grant only what the least use allows, and refuse only what the most use forbids.
//! `line` has the checks on waiters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tickbucket::{Balance, Denied, Reason};

use super::books::{BOTH, Books, LEAST, MOST, Payment, whole};
use super::fault::{ensure, excuse};
use super::limit::{Limit, MS, NEVER, Nanos, PERMIT, Policy, Terms};
use super::line::Line;
use super::run::{Entry, What};
use super::script::{Door, KEYS, Kind, Script, Wait};
use super::subject::{Answer, Call, START_MS, Verb};

/// A time that a limiter names may be out by this much. Redis counts in microseconds, and in process
/// the nanosecond of a fast quota is worth up to a microsecond under a slow one.
pub const ROUNDING: Nanos = 2000;
/// An instance on Redis hears of another's calls within this time.
pub const HEARING: Nanos = 3000 * MS;
/// A mark on Redis outlasts its waiter by at most this much.
const MARK_LIFE: Nanos = 3100 * MS;
/// A waiter may be charged as of this long before its release.
const DATING: Nanos = 3 * MS;

pub struct Judge<'a> {
    pub script: &'a Script,
    pub now: Nanos,
    pub keys: Vec<Key>,
    /// The second limiter of [`Door::All`].
    pub other: (Books, [Limit; 1]),
    /// The longest slack of the script's quotas.
    pub slack: Nanos,
    /// The books of a key that has made no call.
    unused: Books,
    /// A lone quota in process: the last one that counted, and the one in force.
    lone: [Limit; 2],
    /// For rule 7: of each period, the largest burst with the highest rate.
    widest: Vec<Limit>,
    payments: usize,
    last_change: usize,
    /// What each receipt and reservation paid, by the number of its call.
    paid: BTreeMap<usize, (Call, Payment)>,
    /// With a handle: whether its batch may be older than a pause, a change or a debt.
    handle_is_behind: Option<bool>,
    /// The calls so far as a list with no waits, in which a waiter's grant is a try.
    pub plain_calls: Vec<Entry>,
}

pub struct Key {
    pub books: Books,
    pub line: Line,
    /// The plan that each instance's waiters follow.
    pub terms: [Arc<Terms>; 2],
    /// When each instance last did something to the key, or when its mark will have ended.
    pub touched: [Nanos; 2],
    /// The grants, counted under the widest quotas.
    granted: Books,
    /// The last call, if it was a refused try: its plan and permits, and when it was told to come back.
    told: Option<((usize, u64), Nanos)>,
}

impl<'a> Judge<'a> {
    pub fn new(script: &'a Script, plans: &[Arc<Terms>]) -> Self {
        let (now, first) = (Nanos::from(START_MS) * MS, &plans[0].limits[0]);
        let limits = || plans.iter().flat_map(|terms| &terms.limits);
        let mut widest: Vec<Limit> = Vec::new();
        for limit in limits().filter(|limit| limit.counts() && script.kind.takes_plans()) {
            let Some(wide) = widest.iter_mut().find(|wide| is_alike(wide, limit)) else {
                widest.push(limit.clone());
                // Each has a count to itself, whatever its boundaries.
                widest.last_mut().unwrap().id.slot = widest.len();
                continue;
            };
            (wide.burst, wide.rate) = (wide.burst.max(limit.burst), wide.rate.max(limit.rate));
            wide.policy = if limit.pays_later() { limit.policy } else { wide.policy };
        }
        let unused = Books::starting(first, now);
        let key = |_| Key {
            books: unused.clone(),
            line: Line::default(),
            terms: [0, 0].map(|index| Arc::clone(&plans[index])),
            touched: [0; 2],
            granted: Books::default(),
            told: None,
        };
        Self {
            script,
            now,
            keys: (0..KEYS).map(key).collect(),
            other: (Books::default(), [Limit::new(script.other_quota)]),
            slack: limits().map(|limit| limit.slack).max().unwrap(),
            unused,
            lone: [first.clone(), first.clone()],
            widest,
            payments: 0,
            last_change: 0,
            paid: BTreeMap::new(),
            handle_is_behind: None,
            plain_calls: Vec::new(),
        }
    }

    /// Redis keeps only the next boundary of a calendar, and takes the later ones to be of average length
    /// for a caller who has another. The books cannot follow such a call.
    pub fn can_follow(&self, entry: &Entry) -> bool {
        let books = &self.keys[usize::from(entry.call.key)].books;
        let is_averaged =
            |limit: &Limit| limit.id.is_window && books.owes_long_elsewhere(limit, self.now);
        !(self.script.kind.is_on_redis() && entry.call.terms.limits.iter().any(is_averaged))
    }

    pub fn take(&mut self, entry: &Entry) {
        let time = Nanos::from(entry.ms) * MS;
        if time > self.now {
            (0..self.keys.len()).for_each(|key| self.check_progress(key, time));
            self.now = time;
        }
        let (mut call, index) = (entry.call.clone(), usize::from(entry.call.key));
        let is_a_look = matches!(call.verb, Verb::Available | Verb::Balances | Verb::CountKeys);
        self.follow_plan(&mut call, &entry.what);
        let before = (self.script.kind == Kind::Redis).then(|| self.keys[index].books.clone());
        if before.is_some() && self.takes_over(&call) {
            self.keys[index].books.take_over(&call.terms.limits[0], time);
        }
        match &entry.what {
            What::Began => self.join_line(&call),
            What::Neglected(is_neglected) => self.neglect(&call, *is_neglected),
            What::Dropped => self.leave_line(&call, false),
            What::Answered(answer) => {
                if let Some(plain) = self.check_answer(&call, answer) {
                    let what = entry.what.clone();
                    self.plain_calls.push(Entry { ms: entry.ms, call: call.with(plain), what });
                }
            }
            What::End => {}
        }
        if is_a_look {
            return before.into_iter().for_each(|books| self.keys[index].books = books);
        }
        let is_a_try = matches!(call.verb, Verb::Try(..) | Verb::Spend(_));
        let key = &mut self.keys[index];
        let may_leave_a_mark = matches!(call.verb, Verb::Wait(_))
            && matches!(entry.what, What::Dropped | What::Neglected(true) | What::Answered(Err(_)));
        let touched = time + if may_leave_a_mark { MARK_LIFE } else { 0 };
        key.touched[call.instance] = touched.max(key.touched[call.instance]);
        if !is_a_try {
            (key.told, key.line.promised) = (None, None);
        }
        self.note_forecasts(index);
    }

    /// Whether a `RedisLimiter`'s call brings its quota to the server.
    fn takes_over(&self, call: &Call) -> bool {
        match call.verb {
            Verb::Try(permits, _) | Verb::Spend(permits) | Verb::Wait(Wait { permits, .. }) => {
                !call.terms.never_grants(permits)
            }
            Verb::Settle(number, true_cost) => {
                let has_windows = call.terms.limits[0].id.is_window
                    || self.keys[usize::from(call.key)].books.has_windows();
                let paid = self.paid.get(&number);
                paid.is_some_and(|(_, paid)| !has_windows || true_cost > Some(paid.permits))
            }
            verb => matches!(verb, Verb::Available | Verb::Charge(_) | Verb::Refund(_)),
        }
    }

    /// A try or a wait sets the plan of the key's waiters, and `set_quota` that of all keys. Any
    /// other call on a lone quota in process, and a waiter's answer, is put under the plan that is in
    /// force. Elsewhere a receipt is settled under the plan that paid.
    fn follow_plan(&mut self, call: &mut Call, what: &What) {
        let is_new = matches!(call.verb, Verb::Try(..) | Verb::Spend(_) | Verb::SetQuota);
        for (index, key) in (0..).zip(&mut self.keys) {
            let terms = &mut key.terms[call.instance];
            if index != call.key && !matches!(call.verb, Verb::SetQuota) {
                continue;
            }
            if is_new || matches!(what, What::Began) {
                if terms.index != call.terms.index {
                    key.line.promised = None;
                }
                *terms = Arc::clone(&call.terms);
            } else if matches!(call.verb, Verb::Wait(_))
                || matches!(self.script.kind, Kind::Single | Kind::Keyed)
            {
                call.terms = Arc::clone(terms);
            } else if let Verb::Settle(number, _) = call.verb
                && let Some((payer, _)) = self.paid.get(&number)
            {
                let has_left = self.script.kind == Kind::Redis
                    && payer.terms.limits[0].id != terms.limits[0].id;
                call.terms = Arc::clone(if has_left { terms } else { &payer.terms });
            }
        }
    }

    /// Returns the verb that stands for the call in a list with no waits, if there is one.
    fn check_answer(&mut self, call: &Call, answer: &Result<Answer, Denied>) -> Option<Verb> {
        let (index, now, limits) = (usize::from(call.key), self.now, &call.terms.limits);
        match (call.verb, answer) {
            (Verb::Try(permits, door), Ok(_)) => self.grant_try(call, permits, door),
            (Verb::Spend(permits), Ok(answer)) => {
                self.grant_try(call, permits, Door::Plain);
                self.check_receipt(call, answer, now);
            }
            (Verb::Try(permits, door), Err(denied)) => {
                return self.refuse_try(call, permits, door, denied).then_some(call.verb);
            }
            (Verb::Spend(permits), Err(denied)) => {
                return self.refuse_try(call, permits, Door::Plain, denied).then_some(call.verb);
            }
            (Verb::Wait(wait), Ok(answer)) => {
                let began = self.began(call);
                self.grant(call, wait.permits, wait.door, began.max(now - DATING));
                self.check_order(call);
                self.leave_line(call, true);
                self.check_receipt(call, answer, began);
                let has_receipt = matches!(answer, Answer::Spent { .. });
                let tried = Verb::Try(wait.permits, wait.door);
                return Some(if has_receipt { Verb::Spend(wait.permits) } else { tried });
            }
            (Verb::Wait(wait), Err(denied)) => {
                self.check_cause(call, wait.permits, denied);
                self.check_refused_wait(call, denied);
                self.leave_line(call, false);
                return None;
            }
            (Verb::Reserve(permits), Ok(Answer::Reserved(delay))) => {
                self.check_starving(call, true);
                self.reserve(call, permits, *delay);
            }
            (Verb::Reserve(permits), Err(denied)) => {
                self.check_cause(call, permits, denied);
                let is_held = self.may_claim(index) || self.keys[index].books.pause_end == NEVER;
                let has_cause = denied.reason() != Reason::NotYet || is_held;
                ensure!(has_cause, "a refusal has a cause", "{denied:?}");
            }
            (Verb::Available, Ok(Answer::Count(count))) => self.check_available(call, *count),
            (Verb::Balances, Ok(Answer::Balances(balances))) => self.check_balances(call, balances),
            (Verb::Sweep | Verb::CountKeys, Ok(Answer::Count(held))) => {
                self.check_keys(call, *held as usize);
                return None;
            }
            (Verb::Settle(number, true_cost), Ok(_)) => self.settle(call, number, true_cost),
            (Verb::Unreserve(number), Ok(Answer::Count(1))) => {
                let permits = self.paid[&number].1.permits;
                _ = BOTH.map(|side| self.keys[0].books.refund(side, limits, permits, 0, now));
            }
            (Verb::Unreserve(_), Ok(_)) => {}
            (Verb::Charge(permits), Ok(_)) => self.charge(call, permits),
            // While new keys start empty, a refund to one needs a place under the cap.
            (Verb::Refund(permits), Ok(_))
                if self.may_lack_room(index) && self.unused.is_in_use(MOST, now) =>
            {
                self.refund(call, permits, LEAST)
            }
            (Verb::Refund(permits), Ok(_)) => _ = BOTH.map(|side| self.refund(call, permits, side)),
            (Verb::Pause(length), Ok(_)) => {
                pause(&mut self.keys[index].books, length, now);
                self.outdate_handle();
            }
            (Verb::PauseOther(length), Ok(_)) => pause(&mut self.other.0, length, now),
            (Verb::Resume, Ok(_)) => {
                let pause_end = &mut self.keys[index].books.pause_end;
                *pause_end = now.min(*pause_end);
            }
            (Verb::DropHandle, Ok(_)) => self.handle_is_behind = None,
            (Verb::SetQuota, Ok(_)) => self.set_quota(&limits[0]),
            (Verb::Reset, Ok(_)) => {
                let key = &mut self.keys[index];
                (key.books, key.granted) = (self.unused.clone(), Books::default());
            }
            (Verb::Restore(usage), Ok(_)) => {
                self.payments += 1;
                self.keys[index].books.restore(&limits[0], usage.permits(), self.payments, now);
                // While new keys start empty, a row that says no more than that adds no key.
                if self.unused.is_in_use(MOST, now) {
                    self.keys[index].books.refund(LEAST, limits, usage.permits(), 0, now);
                }
            }
            (_, Err(denied)) => {
                let is_a_charge = matches!(call.verb, Verb::Charge(_) | Verb::Settle(..));
                let may_fail = denied.reason() == Reason::TooManyKeys
                    || (is_a_charge && denied.reason() == Reason::ZeroRate);
                ensure!(may_fail, "a refusal has a cause", "{denied:?}");
                self.check_cause(call, 0, denied);
            }
            (verb, Ok(answer)) => unreachable!("{answer:?} is no answer to {verb:?}"),
        }
        Some(call.verb)
    }

    /// When a request passes, at the earliest and at the latest.
    pub fn due(&self, key: usize, terms: &Terms, permits: u64, door: Door) -> [Nanos; 2] {
        let mut due = BOTH.map(|side| {
            let own = self.keys[key].books.due(side, &terms.limits, permits, self.now);
            let other = self.other.0.due(side, &self.other.1, 1, self.now);
            if door == Door::All { own.max(other) } else { own }
        });
        due[LEAST] -= if due[LEAST] < NEVER { ROUNDING } else { 0 };
        due[MOST] += self.slack;
        due
    }

    /// Whether the instance may not have heard yet what the other one did to the key.
    pub fn may_be_stale(&self, call: &Call) -> bool {
        self.now <= self.keys[usize::from(call.key)].touched[1 - call.instance] + HEARING
    }

    fn payment(&mut self, permits: u64, calls: u64, earliest: Nanos) -> Payment {
        self.payments += 1;
        Payment { number: self.payments, permits, calls, at: [earliest, self.now] }
    }

    fn outdate_handle(&mut self) {
        self.handle_is_behind = self.handle_is_behind.map(|_| true);
    }

    fn grant_try(&mut self, call: &Call, permits: u64, door: Door) {
        self.keys[usize::from(call.key)].told = None;
        let has_batch = door == Door::Handle && self.slack > 0;
        if !has_batch {
            self.check_starving(call, true);
        }
        if has_batch && *self.handle_is_behind.get_or_insert(false) {
            // A handle follows when its batch is spent, so the permits may have been paid for before.
            excuse("never early");
            self.charge(call, permits);
            return self.refund(call, permits, LEAST);
        }
        self.grant(call, permits, door, self.now);
    }

    fn grant(&mut self, call: &Call, permits: u64, door: Door, earliest: Nanos) {
        let (index, now) = (usize::from(call.key), self.now);
        let (due, payment) = (
            self.due(index, &call.terms, permits, door)[LEAST],
            self.payment(permits, 1, earliest),
        );
        let key = &mut self.keys[index];
        if key.books.pause_end > 0 {
            ensure!(key.books.pause_end <= now, "a pause holds", "a grant in it");
        }
        for wide in &self.widest {
            let mut alike =
                call.terms.limits.iter().filter(|limit| is_alike(wide, limit)).peekable();
            if alike.peek().is_some() {
                // Of a plan's windows of one period, only the smallest is counted for the plans that have one.
                if wide.id.is_window && alike.all(|limit| limit.id.slot > 0) {
                    excuse("a change of plan mints nothing");
                    continue;
                }
                let wide = std::slice::from_ref(wide);
                let is_within = key.granted.due(LEAST, wide, permits, now) <= now + ROUNDING;
                ensure!(is_within, "a change of plan mints nothing", "under {}", wide[0].text);
                key.granted.pay(wide, payment);
            }
        }
        let is_due = due <= now && !call.terms.never_grants(permits);
        ensure!(is_due, "never early", "it is due in {} ns", due - now);
        key.books.pay(&call.terms.limits, payment);
        if door == Door::All {
            self.other.0.pay(&self.other.1, Payment { permits: 1, ..payment });
        }
        self.paid.insert(call.number, (call.clone(), payment));
    }

    /// Says whether the counts alone decided, with no claim and no remembered refusal.
    fn refuse_try(&mut self, call: &Call, permits: u64, door: Door, denied: &Denied) -> bool {
        let (index, now) = (usize::from(call.key), self.now);
        self.check_cause(call, permits, denied);
        let wait = denied.retry_after().map_or(NEVER, nanos);
        let is_plain = !self.may_claim(index) && !self.may_be_stale(call);
        let told =
            (door == Door::Plain && is_plain).then_some(((call.terms.index, permits), now + wait));
        let last = std::mem::replace(&mut self.keys[index].told, told);
        if denied.reason() != Reason::NotYet {
            self.keys[index].told = None;
            return !self.may_be_stale(call);
        }
        self.check_starving(call, false);
        let [least, most] = self.due(index, &call.terms, permits, door);
        // A handle may hold some of the permits, from before a pause, a change or a debt.
        let has_old_batch = door == Door::Handle && self.handle_is_behind == Some(true);
        let least = if has_old_batch { now } else { least };
        ensure!(unless !is_plain, most > now, "a caller gets what it is owed", "{denied:?}");
        let is_back = told.zip(last).is_some_and(|(told, last)| last.0 == told.0 && last.1 <= now);
        ensure!(
            unless !is_plain,
            !is_back && (least..=most + ROUNDING).contains(&(now + wait).min(NEVER)),
            "`retry_after` is true",
            "it is due in {} to {} ns",
            least - now,
            most - now
        );
        is_plain
    }

    fn check_cause(&self, call: &Call, permits: u64, denied: &Denied) {
        let (key, terms) = (usize::from(call.key), &call.terms);
        let has_cause = match denied.reason() {
            Reason::NotYet => !terms.never_grants(permits),
            Reason::ExceedsBurst => terms.is_too_small_for(permits),
            Reason::ZeroRate => terms.has(Policy::ZeroRate),
            Reason::QueueFull => terms.limits.iter().any(|limit| limit.text.contains("leaky")),
            Reason::TooManyKeys => self.may_lack_room(key),
            _ => false,
        };
        ensure!(has_cause, "a refusal has a cause", "{denied:?}");
    }

    fn reserve(&mut self, call: &Call, permits: u64, delay: Duration) {
        let [least, most] = self.due(0, &call.terms, permits, Door::Plain);
        let due = self.now + nanos(delay);
        let is_due = least <= due && !call.terms.never_grants(permits);
        ensure!(is_due, "never early", "it is due in {} ns", least - self.now);
        ensure!(due <= most + ROUNDING, "a caller gets what it is owed", "{} ns", most - self.now);
        let payment = self.payment(permits, 1, self.now);
        self.keys[0].books.reserve(&call.terms.limits[0], payment, due);
        self.paid.insert(call.number, (call.clone(), payment));
        self.outdate_handle();
    }

    fn charge(&mut self, call: &Call, permits: u64) {
        let payment = self.payment(permits, 0, self.now);
        self.keys[usize::from(call.key)].books.pay(&call.terms.limits, payment);
        self.outdate_handle();
    }

    fn refund(&mut self, call: &Call, permits: u64, side: usize) {
        let key = &mut self.keys[usize::from(call.key)];
        key.books.refund(side, &call.terms.limits, permits, 0, self.now);
        key.granted.refund(side, &self.widest, permits, 0, self.now);
    }

    fn settle(&mut self, call: &Call, number: usize, true_cost: Option<u64>) {
        let Some((payer, paid)) = self.paid.remove(&number) else { return };
        let (permits, calls) = match true_cost {
            _ if payer.key != call.key => return,
            None => (paid.permits, 1),
            Some(less) if less < paid.permits => (paid.permits - less, 0),
            Some(more) => return self.charge(call, more - paid.permits),
        };
        let (key, now) = (&mut self.keys[usize::from(call.key)], self.now);
        key.granted.refund(LEAST, &self.widest, permits, calls, now);
        let limit = &payer.terms.limits[0];
        let has_serial = self.script.kind.takes_plans()
            || (self.script.kind == Kind::Redis && self.script.has_one_count());
        if has_serial {
            key.books.give_back(&payer.terms.limits, Payment { permits, calls, ..paid }, now);
        } else if paid.number <= self.last_change {
            // After a change of quota, it is promised only that a window which is over gives nothing back.
            if limit.id.is_window && limit.window_end(paid.at[MOST]) <= now {
                return;
            }
            self.refund(call, permits, LEAST);
            if limit.id != call.terms.limits[0].id {
                self.refund(&payer, permits, LEAST);
            }
        } else if self.script.kind == Kind::Redis {
            key.books.give_back(&payer.terms.limits, Payment { permits, calls, ..paid }, now);
        } else if !limit.id.is_window || now < limit.window_end(paid.at[MOST]) {
            if limit.id.is_window && self.script.kind == Kind::Keyed {
                key.books.lower_own(MOST, limit, permits, now);
            } else {
                self.refund(call, permits, MOST);
            }
            self.refund(call, permits, LEAST);
        }
    }

    fn set_quota(&mut self, new: &Limit) {
        self.last_change = self.payments;
        self.outdate_handle();
        let last = std::mem::replace(&mut self.lone[1], new.clone());
        if self.script.kind != Kind::Redis && new.counts() {
            let old = std::mem::replace(&mut self.lone[0], new.clone());
            let unused = self.unused.clone();
            let books = self.keys.iter_mut().map(|key| &mut key.books).chain([&mut self.unused]);
            for books in books {
                if new.id.is_window && old.id == new.id && self.script.kind == Kind::Keyed {
                    books.keep_windows(new, self.now);
                    continue;
                }
                if new.id.is_window && !old.id.is_window && self.script.kind == Kind::Keyed {
                    books.leave_out(&unused, &old, self.now);
                }
                books.change_quota(&old, &last, new, self.now);
                if new.id.is_window && self.script.kind == Kind::Single {
                    books.keep_one_window(new);
                } else if new.id.is_window {
                    books.order_allowances();
                }
            }
        }
        for index in 0..self.keys.len() {
            (self.keys[index].told, self.keys[index].line.promised) = (None, None);
            self.note_forecasts(index);
        }
    }

    fn check_receipt(&self, call: &Call, answer: &Answer, began: Nanos) {
        let Answer::Spent { quotas, balances, waited } = answer else { return };
        let names_plan = call.terms.limits.iter().map(|limit| &limit.quota).eq(quotas);
        let tells_wait = nanos(*waited) == self.now - began;
        ensure!(names_plan && tells_wait, "a receipt is true", "{quotas:?}, {waited:?}");
        self.check_balances(call, balances);
    }

    fn check_available(&self, call: &Call, count: u64) {
        let key = usize::from(call.key);
        let [most, least] = BOTH.map(|side| {
            let remaining = |limit| self.keys[key].books.remaining(side, limit, self.now);
            call.terms.limits.iter().map(remaining).min().unwrap()
        });
        let may_be_hidden = self.slack > 0 || self.may_lack_room(key);
        if may_be_hidden && count < least {
            return excuse("`available` is true");
        }
        ensure!((least..=most).contains(&count), "`available` is true", "{least} to {most} are");
    }

    fn check_balances(&self, call: &Call, balances: &[Balance]) {
        let (key, now, limits) = (usize::from(call.key), self.now, &call.terms.limits);
        let books = &self.keys[key].books;
        ensure!(balances.len() == limits.len(), "balances are true", "{balances:?}");
        for (limit, balance) in limits.iter().zip(balances).filter(|(limit, _)| limit.counts()) {
            let between = |[a, b]: [i128; 2], it: i128| (a.min(b)..=a.max(b)).contains(&it);
            let used = BOTH.map(|side| whole(books.used(side, limit, now)));
            ensure!(
                unless self.slack > 0,
                between(used, balance.used().into()),
                "`used` is true",
                "{}: {used:?}",
                limit.text
            );
            let remaining = BOTH.map(|side| books.remaining(side, limit, now).into());
            let debt = BOTH.map(|side| whole(books.owed(side, limit, now)));
            let names = |wait: Duration, stored| {
                let [least, most] = BOTH.map(|side| books.stores_at(side, limit, stored, now));
                least == NEVER || between([least - ROUNDING, most + ROUNDING], now + nanos(wait))
            };
            let next = limit.burst.min((i128::from(balance.remaining()) + 1) * PERMIT);
            let window_end = limit.id.is_window.then(|| limit.window_end(now) - now);
            let truths = [
                between(remaining, balance.remaining().into()),
                between(debt, balance.debt().into()),
                names(balance.next_after(), next),
                names(balance.full_after(), limit.burst),
                balance.window_ends_after().map(nanos) == window_end,
            ];
            ensure!(
                unless self.slack > 0 || self.may_lack_room(key),
                truths == [true; 5],
                "balances are true",
                "{}: {truths:?}, with {remaining:?} left and {debt:?} owed",
                limit.text
            );
        }
    }

    fn is_in_use(&self, side: usize, key: usize) -> bool {
        let Key { books, line, .. } = &self.keys[key];
        // While new keys start empty, a key that has used no more than they need not be held.
        if side == LEAST && self.unused.is_in_use(MOST, self.now) {
            return false;
        }
        books.is_in_use(side, self.now) || (side == MOST && !line.is_empty())
    }

    /// Whether the key may be new to a limiter that is at its cap.
    fn may_lack_room(&self, key: usize) -> bool {
        let others = (0..self.keys.len()).filter(|it| *it != key && self.is_in_use(MOST, *it));
        self.script.max_keys.is_some_and(|max| others.count() >= max && !self.is_in_use(LEAST, key))
    }

    fn check_keys(&self, call: &Call, held: usize) {
        if matches!(call.verb, Verb::CountKeys) {
            ensure!(Some(held) <= self.script.max_keys, "the cap holds", "{held} keys");
            return;
        }
        let in_use = |side| (0..self.keys.len()).filter(|key| self.is_in_use(side, *key)).count();
        let [least, most] = BOTH.map(in_use);
        let is_right = (least..=most).contains(&held);
        ensure!(is_right, "a sweep forgets the full keys", "{least} to {most} are in use");
    }
}

/// Whether rule 7 gives the two one bound.
fn is_alike(a: &Limit, b: &Limit) -> bool {
    let kind = |it: &Limit| (it.id.period_ms, it.id.counts_calls, it.id.is_window);
    kind(a) == kind(b) && a.boundaries() == b.boundaries()
}

fn pause(books: &mut Books, length: Duration, now: Nanos) {
    if !length.is_zero() {
        books.pause_end = books.pause_end.max((now + nanos(length)).min(NEVER));
    }
}

pub fn nanos(time: Duration) -> Nanos {
    time.as_nanos() as Nanos
}
