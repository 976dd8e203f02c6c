//! Plays a script on a subject, on paused time, and records what happens.
//!
//! The checks that need a second call, such as a retry, are made here. The rest read the record.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tickbucket::{Denied, Plan, Reason, Timestamp, Usage};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::fault::{Fault, catch, ensure};
use super::history::{Event, History, Manner, Moment, Outcome, Request, What};
use super::limit::Limit;
use super::script::{Door, KEYS, Script, Step, Wait};
use super::subject::{Answer, Call, Receipt, Reply, START_MS, ScriptClock, Subject, Verb};
use super::{bounds, service};

/// Longer than any script's debts and pauses.
const FOREVER_MS: u64 = 40 * 86_400_000;
/// A waiter that is polled this often is spinning.
const MAX_POLLS: u32 = 2000;

/// Makes a script's subject, given a call with the plan to start on.
pub type Make<'a> = &'a dyn Fn(&Script, &Call, &ScriptClock) -> Rc<dyn Subject>;

/// Plays the script and makes every check. If there is a `log`, each call adds a line to it.
pub fn check(
    script: &Script,
    make: Make<'_>,
    log: Option<&mut String>,
) -> Result<Vec<Event>, Fault> {
    let limits = |plan: &Vec<&'static str>| plan.iter().copied().map(Limit::new).collect();
    let limits: &Vec<Vec<Limit>> = &script.plans.iter().map(limits).collect();
    catch(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let play = async { Run::new(script, limits, make, log).play().await };
        let mut events = runtime.block_on(tokio::task::unconstrained(play));
        events.sort_by_key(|event| event.ended);
        for key in 0..KEYS {
            let events = events.iter().filter(|event| event.key == key).copied().collect();
            let history = History { script, plans: limits, events };
            bounds::check(&history);
            service::check(&history);
        }
        events
    })
}

struct Waiter {
    reply: Reply,
    /// Its place in the record.
    event: usize,
    alarm: Arc<Alarm>,
    is_neglected: bool,
    polls: u32,
}

struct Alarm {
    has_rung: AtomicBool,
    any_has_rung: Arc<Notify>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.any_has_rung.notify_one();
    }
}

/// A way to undo the event at that place in the record.
enum Undo {
    Receipt(usize, Receipt),
    Reservation(usize, Box<dyn FnOnce() -> bool>),
}

struct Run<'a> {
    script: &'a Script,
    limits: &'a [Vec<Limit>],
    plans: Vec<Plan>,
    make: Make<'a>,
    clock: ScriptClock,
    subject: Rc<dyn Subject>,
    key: u8,
    plan: usize,
    waiters: Vec<Waiter>,
    any_has_rung: Arc<Notify>,
    undos: Vec<Undo>,
    handle_made: Option<Moment>,
    order: u32,
    events: Vec<Event>,
    log: Option<&'a mut String>,
}

impl<'a> Run<'a> {
    fn new(
        script: &'a Script,
        limits: &'a [Vec<Limit>],
        make: Make<'a>,
        log: Option<&'a mut String>,
    ) -> Self {
        let text = |plan: &Vec<&str>| {
            if script.kind.takes_plans() { plan.join(";") } else { "unlimited".into() }
        };
        let plans: Vec<Plan> =
            script.plans.iter().map(|plan| text(plan).parse().unwrap()).collect();
        let clock = ScriptClock::default();
        let first = Call {
            key: 0,
            plan: plans[0].clone(),
            quota: limits[0][0].quota,
            instance: 0,
            verb: Verb::SetQuota,
        };
        Self {
            subject: make(script, &first, &clock),
            script,
            limits,
            plans,
            make,
            clock,
            key: 0,
            plan: 0,
            waiters: Vec::new(),
            any_has_rung: Arc::default(),
            undos: Vec::new(),
            handle_made: None,
            order: 0,
            events: Vec::new(),
            log,
        }
    }

    async fn play(mut self) -> Vec<Event> {
        for &step in &self.script.steps {
            self.step(step).await;
            self.sleep(0).await;
            if let Some(max_keys) = self.script.max_keys {
                let held = self.count(self.call(Verb::CountKeys)).await;
                ensure!(held <= max_keys as u64, "the cap holds", "{held} keys");
            }
        }
        // The neglected waiters are still held, and must not keep the others from ending.
        self.sleep(FOREVER_MS).await;
        let live =
            self.waiters.iter().find(|waiter| !waiter.is_neglected).map(|waiter| waiter.event);
        ensure!(live.is_none(), "every live waiter ends", "#{} has not", live.unwrap());
        self.drop_waiters();
        self.events
    }

    async fn step(&mut self, step: Step) {
        match step {
            Step::Sleep { ms } => self.sleep(ms).await,
            Step::Key(key) => self.key = key,
            Step::Plan(plan) => self.change_plan(plan).await,
            Step::Try(permits, door) => _ = self.request(Verb::Try(permits, door)).await,
            Step::Drain => self.drain().await,
            Step::Tour { stops, gap_ms } => {
                for _ in 0..stops {
                    self.change_plan((self.plan + 1) % self.plans.len()).await;
                    self.drain().await;
                    self.sleep(gap_ms).await;
                }
            }
            Step::Flood { tries, gap_ms } => {
                for _ in 0..tries {
                    _ = self.request(Verb::Try(1, Door::Plain)).await;
                    self.sleep(gap_ms).await;
                }
            }
            Step::Probe(permits) => self.probe(permits).await,
            Step::Undo(permits) => self.take_and_refund(permits).await,
            Step::Wait(wait) => self.start_waiter(wait),
            Step::Neglect(index) if !self.waiters.is_empty() => {
                self.neglect(index % self.waiters.len())
            }
            Step::Drop(index) if !self.waiters.is_empty() => {
                self.end_waiter(index % self.waiters.len(), Outcome::Dropped);
            }
            Step::Reserve(permits) => _ = self.request(Verb::Reserve(permits)).await,
            Step::Spend(permits) => _ = self.request(Verb::Spend(permits)).await,
            Step::Cancel(index) if !self.undos.is_empty() => {
                self.cancel(index % self.undos.len()).await
            }
            Step::Neglect(_) | Step::Drop(_) | Step::Cancel(_) => {}
            Step::Charge(permits) => self.act(Verb::Charge(permits), What::Charge(permits)).await,
            Step::Refund(permits) => self.act(Verb::Refund(permits), What::Refund(permits)).await,
            Step::Pause { ms } => {
                let until_ms = self.clock.now_ms() + ms;
                self.act(Verb::Pause(Duration::from_millis(ms)), What::Pause { until_ms }).await;
            }
            Step::PauseOther { ms } => {
                _ = self.ask(Verb::PauseOther(Duration::from_millis(ms))).await
            }
            Step::DropHandle => {
                _ = self.ask(Verb::DropHandle).await;
                self.handle_made = None;
            }
            Step::Reset => self.act(Verb::Reset, What::Reset).await,
            Step::Restore(permits) => self.restore(permits).await,
            Step::Restart => self.restart().await,
        }
    }

    fn now(&mut self) -> Moment {
        self.order += 1;
        Moment { ms: self.clock.now_ms(), order: self.order }
    }

    fn note(&mut self, key: u8, line: std::fmt::Arguments<'_>) {
        if let Some(log) = &mut self.log {
            **log += &format!("{:>9} ms  key {key}  {line}\n", self.clock.now_ms() - START_MS);
        }
    }

    fn record(&mut self, key: u8, plan: usize, what: What) -> usize {
        let now = self.now();
        self.events.push(Event { key, plan, began: now, ended: now, what });
        self.events.len() - 1
    }

    fn call(&self, verb: Verb) -> Call {
        let (plan, quota) = (self.plans[self.plan].clone(), self.limits[self.plan][0].quota);
        Call { key: self.key, plan, quota, instance: self.plan % self.script.instances, verb }
    }

    async fn ask(&mut self, verb: Verb) -> Result<Answer, Denied> {
        let (answer, plan) = (Rc::clone(&self.subject).call(self.call(verb)).await, self.plan);
        self.note(self.key, format_args!("plan {plan}  {verb:?}: {answer:?}"));
        answer
    }

    async fn count(&self, call: Call) -> u64 {
        match Rc::clone(&self.subject).call(call).await {
            Ok(Answer::Count(count)) => count,
            other => panic!("{other:?} is not a count"),
        }
    }

    /// Makes a call, and records `what` if it is done.
    async fn act(&mut self, verb: Verb, what: What) {
        if let Ok(Answer::Done) = self.ask(verb).await {
            self.record(self.key, self.plan, what);
        }
    }

    /// Makes a request that is answered at once.
    async fn request(&mut self, verb: Verb) -> Result<(), Denied> {
        let (permits, manner) = match verb {
            Verb::Try(permits, door) => (permits, Manner::Try(door)),
            Verb::Spend(permits) => (permits, Manner::Try(Door::Plain)),
            Verb::Reserve(permits) => (permits, Manner::Reserve),
            _ => unreachable!("{verb:?} is not such a request"),
        };
        let answer = match self.ask(verb).await {
            Ok(Answer::NoSuchVerb) => return Ok(()),
            answer => answer,
        };
        let outcome = answer.as_ref().err().copied().map_or(Outcome::Granted, Outcome::Refused);
        let index =
            self.record(self.key, self.plan, What::Request(Request { permits, manner, outcome }));
        let event = &mut self.events[index];
        if manner == Manner::Try(Door::Handle) {
            event.began = *self.handle_made.get_or_insert(event.began);
        }
        match answer? {
            Answer::Spent(receipt) => self.undos.push(Undo::Receipt(index, receipt)),
            Answer::Reserved(delay, cancel) => {
                event.ended.ms += whole_ms(delay);
                self.undos.push(Undo::Reservation(index, cancel));
            }
            _ => {}
        }
        Ok(())
    }

    async fn drain(&mut self) {
        let permits = self.count(self.call(Verb::Available)).await.clamp(1, 200);
        _ = self.request(Verb::Try(permits, Door::Plain)).await;
    }

    async fn cancel(&mut self, index: usize) {
        match self.undos.remove(index) {
            Undo::Receipt(paid, receipt) => {
                let paid = self.events[paid];
                let (permits, paid_ms) = (paid.request().unwrap().permits, paid.ended.ms);
                receipt().await.unwrap();
                self.note(
                    paid.key,
                    format_args!("gives back {permits} of {} ms", paid_ms - START_MS),
                );
                let plan = if self.follows_set_quota() { self.plan } else { paid.plan };
                self.record(paid.key, plan, What::GiveBack { permits, paid_ms });
            }
            Undo::Reservation(event, cancel) => {
                if cancel() {
                    self.close(event, Outcome::Dropped);
                }
            }
        }
    }

    /// Whether one `set_quota` changes the quota of every caller, and of those that are waiting.
    fn follows_set_quota(&self) -> bool {
        !self.script.kind.takes_plans() && self.script.instances == 1
    }

    async fn change_plan(&mut self, plan: usize) {
        self.plan = plan;
        if !self.script.kind.takes_plans() {
            self.ask(Verb::SetQuota).await.unwrap();
            (0..KEYS).for_each(|key| _ = self.record(key, plan, What::SetQuota));
            self.sleep(0).await;
        }
    }

    /// What `key` has under each plan that it could come with.
    async fn available_under_each_plan(&self, key: u8) -> Vec<u64> {
        let here = Call { key, ..self.call(Verb::Available) };
        let mut counts = Vec::new();
        for plan in &self.plans {
            counts.push(self.count(Call { plan: plan.clone(), ..here.clone() }).await);
        }
        counts
    }

    /// Whether nothing but the next call can change the key, or the answers about it.
    fn is_quiet(&self) -> bool {
        // An instance may remember a refusal that the other has since made untrue.
        self.waiters.is_empty() && self.script.instances == 1
    }

    async fn probe(&mut self, permits: u64) {
        let (verb, is_quiet) = (Verb::Try(permits, Door::Plain), self.is_quiet());
        let available = self.count(self.call(Verb::Available)).await;
        let answer = self.request(verb).await;
        if !is_quiet {
            return;
        }
        let may_exceed =
            self.limits[self.plan].iter().any(|limit| limit.pays_later() || limit.slack_ms > 0);
        let agrees =
            if answer.is_ok() { available >= permits || may_exceed } else { available < permits };
        ensure!(agrees, "`available` is true", "it said {available}, and {permits} got {answer:?}");
        if let Err(denied) = answer
            && denied.reason() == Reason::NotYet
        {
            self.sleep(whole_ms(denied.retry_after().unwrap())).await;
            // A key that has become full may have lost its place.
            let retry = self
                .request(verb)
                .await
                .err()
                .filter(|denied| denied.reason() != Reason::TooManyKeys);
            ensure!(retry.is_none(), "`retry_after` is true", "{denied:?}, and then {retry:?}");
        }
    }

    async fn take_and_refund(&mut self, permits: u64) {
        let before = self.available_under_each_plan(self.key).await;
        if self.request(Verb::Try(permits, Door::Plain)).await.is_ok() {
            self.act(Verb::Refund(permits), What::Refund(permits)).await;
        }
        self.ensure_no_gain(self.key, &before).await;
    }

    async fn restore(&mut self, permits: u64) {
        let before = self.available_under_each_plan(self.key).await;
        let at = Timestamp::from_nanos(self.clock.now_ms() * 1_000_000);
        if let Ok(usage) = Usage::new(self.limits[self.plan][0].quota, permits, at) {
            self.act(Verb::Restore(usage), What::Restore).await;
        }
        self.ensure_no_gain(self.key, &before).await;
    }

    /// No time has passed, and no more was refunded than taken, so no plan may have more to give.
    async fn ensure_no_gain(&mut self, key: u8, before: &[u64]) -> Vec<u64> {
        let after = self.available_under_each_plan(key).await;
        // A lease or a batch is not counted as available, and nor is anything for a new key at the cap.
        let has_slack = self.limits.iter().flatten().any(|limit| limit.slack_ms > 0);

        let is_exact = self.is_quiet()
            && !has_slack
            && !self.script.may_empty_new_keys()
            && self.script.max_keys.is_none();
        let has_gained = is_exact && after.iter().zip(before).any(|(after, before)| after > before);
        ensure!(
            !has_gained,
            "nothing is gained in no time",
            "key {key} had {before:?}, and has {after:?}"
        );
        after
    }

    async fn restart(&mut self) {
        if !matches!(self.ask(Verb::CountKeys).await, Ok(Answer::Count(_))) {
            return;
        }
        self.drop_waiters();
        self.undos.clear();
        let mut before = Vec::new();
        for key in 0..KEYS {
            before.push(self.available_under_each_plan(key).await);
        }
        let Ok(Answer::Rows(rows)) = self.ask(Verb::Export).await else { panic!("no usage") };
        self.subject = (self.make)(self.script, &self.call(Verb::SetQuota), &self.clock);
        for (key, row) in rows {
            let (quota, permits) = (row.quota().to_string(), row.permits());
            self.note(key, format_args!("imports {permits} of {quota}"));
            let usage = Usage::new(quota.parse().unwrap(), permits, row.at()).unwrap();
            let call = Call { key, ..self.call(Verb::Restore(usage)) };
            Rc::clone(&self.subject).call(call).await.unwrap();
        }
        for (key, before) in (0..KEYS).zip(before) {
            let after = self.ensure_no_gain(key, &before).await;
            // Counts are rounded up, which may cost one permit.
            let has_lost =
                after.iter().zip(&before).any(|(after, before)| before.saturating_sub(*after) > 1);
            ensure!(
                !has_lost,
                "a restart loses nothing",
                "key {key} had {before:?}, and has {after:?}"
            );
            self.record(key, self.plan, What::Restart);
        }
    }

    fn start_waiter(&mut self, wait: Wait) {
        let manner = Manner::Wait { wait, was_neglected: false };
        let request = Request { permits: wait.permits, manner, outcome: Outcome::Dropped };
        let (event, plan) = (self.record(self.key, self.plan, What::Request(request)), self.plan);
        self.note(self.key, format_args!("plan {plan}  #{event} {wait:?}"));
        let any_has_rung = Arc::clone(&self.any_has_rung);
        self.waiters.push(Waiter {
            reply: Rc::clone(&self.subject).call(self.call(Verb::Wait(wait))),
            event,
            alarm: Arc::new(Alarm { has_rung: AtomicBool::new(true), any_has_rung }),
            is_neglected: false,
            polls: 0,
        });
    }

    fn neglect(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        waiter.is_neglected = !waiter.is_neglected;
        let (event, is_neglected) = (waiter.event, waiter.is_neglected);
        if let What::Request(Request { manner: Manner::Wait { was_neglected, .. }, .. }) =
            &mut self.events[event].what
        {
            *was_neglected = true;
        }
        self.note(self.events[event].key, format_args!("#{event} is neglected: {is_neglected}"));
    }

    fn end_waiter(&mut self, index: usize, outcome: Outcome) {
        let event = self.waiters.remove(index).event;
        if self.follows_set_quota() && !self.script.kind.is_on_redis() {
            self.events[event].plan = self.plan;
        }
        self.close(event, outcome);
    }

    fn drop_waiters(&mut self) {
        while !self.waiters.is_empty() {
            self.end_waiter(self.waiters.len() - 1, Outcome::Dropped);
        }
    }

    fn close(&mut self, event: usize, outcome: Outcome) {
        self.events[event].ended = self.now();
        if let What::Request(request) = &mut self.events[event].what {
            request.outcome = outcome;
        }
        self.note(self.events[event].key, format_args!("#{event} ends: {outcome:?}"));
    }

    /// Lets time pass, and polls each waiter that is woken and not neglected.
    async fn sleep(&mut self, ms: u64) {
        let deadline = Instant::now() + Duration::from_millis(ms);
        loop {
            // The runtime fires its timers, and runs the limiter's own tasks, during a yield.
            tokio::task::yield_now().await;
            if self.poll_one_waiter() {
                continue;
            }
            if Instant::now() >= deadline {
                return;
            }
            _ = timeout_at(deadline, self.any_has_rung.notified()).await;
        }
    }

    /// Says whether there was one to poll.
    fn poll_one_waiter(&mut self) -> bool {
        let is_due =
            |waiter: &Waiter| !waiter.is_neglected && waiter.alarm.has_rung.swap(false, Relaxed);
        let Some(index) = self.waiters.iter().position(is_due) else { return false };
        let waiter = &mut self.waiters[index];
        waiter.polls += 1;
        ensure!(waiter.polls < MAX_POLLS, "no waiter spins", "#{} does", waiter.event);
        let waker = Waker::from(Arc::clone(&waiter.alarm));
        match waiter.reply.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => {}
            Poll::Ready(Ok(Answer::NoSuchVerb)) => {
                self.waiters.pop();
                self.events.pop();
            }
            Poll::Ready(answer) => {
                self.end_waiter(index, answer.map_or_else(Outcome::Refused, |_| Outcome::Granted))
            }
        }
        true
    }
}

pub fn whole_ms(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000) as u64
}
