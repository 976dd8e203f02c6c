//! Plays a script on a subject, on paused time, and records what happens.
//!
//! `waiters` has the steps for async waits, and `probes` the checks that need a second call.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tickbucket::{Denied, Plan, Reason};
use tokio::sync::Notify;

use super::fault::{Fault, catch, ensure};
use super::history::{Event, History, Manner, Moment, Outcome, Request, What};
use super::limit::Limit;
use super::script::{Door, KEYS, Script, Step};
use super::subject::{Answer, Call, Receipt, START_MS, ScriptClock, Subject, Verb};
use super::waiters::Waiter;
use super::{bounds, service};

/// This many of a script's longest period outlast its debts and pauses.
const PERIODS_TO_FINISH: u64 = 1000;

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

/// A way to undo the event at that place in the record.
pub enum Undo {
    Receipt(usize, Receipt),
    Reservation(usize, Box<dyn FnOnce() -> bool>),
}

pub struct Run<'a> {
    pub script: &'a Script,
    pub limits: &'a [Vec<Limit>],
    pub plans: Vec<Plan>,
    pub make: Make<'a>,
    pub clock: ScriptClock,
    pub subject: Rc<dyn Subject>,
    pub key: u8,
    pub plan: usize,
    pub waiters: Vec<Waiter>,
    pub any_has_rung: Arc<Notify>,
    pub undos: Vec<Undo>,
    handle_made: Option<Moment>,
    order: u32,
    pub events: Vec<Event>,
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
            self.ensure_none_is_kept_waiting().await;
            if let Some(max_keys) = self.script.max_keys {
                let held = self.count(self.call(Verb::CountKeys)).await;
                ensure!(held <= max_keys as u64, "the cap holds", "{held} keys");
            }
        }
        // The neglected waiters are still held, and must not keep the others from ending.
        let periods = self.limits.iter().flatten().map(|limit| limit.period_ms);
        let forever_ms = PERIODS_TO_FINISH * periods.fold(self.script.period_ms, u64::max);
        self.sleep(forever_ms).await;
        self.ensure_no_live_waiter();
        self.drop_waiters();
        self.sleep(forever_ms).await;
        self.sweep().await;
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
            Step::Look(index) => self.look(index % self.limits[self.plan].len()).await,
            Step::Undo(permits) => self.take_and_refund(permits).await,
            Step::Unspend(permits) => self.spend_and_cancel(permits).await,
            Step::Wait(wait) => self.start_waiter(wait),
            Step::Serve => self.serve().await,
            Step::Neglect(index) if !self.waiters.is_empty() => {
                self.neglect(from_last(&self.waiters, index))
            }
            Step::Drop(index) if !self.waiters.is_empty() => {
                self.end_waiter(from_last(&self.waiters, index), Outcome::Dropped);
            }
            Step::Reserve(permits) => _ = self.request(Verb::Reserve(permits)).await,
            Step::Spend(permits) => _ = self.request(Verb::Spend(permits)).await,
            Step::Cancel(index) if !self.undos.is_empty() => {
                self.cancel(from_last(&self.undos, index), None).await
            }
            Step::Settle(index, true_cost) if !self.undos.is_empty() => {
                self.cancel(from_last(&self.undos, index), Some(true_cost)).await
            }
            Step::Neglect(_) | Step::Drop(_) | Step::Cancel(_) | Step::Settle(..) => {}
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
            Step::Sweep => self.sweep().await,
            Step::Restore(permits) => self.restore(permits).await,
            Step::Restart => self.restart().await,
        }
    }

    pub fn now(&mut self) -> Moment {
        self.order += 1;
        Moment { ms: self.clock.now_ms(), order: self.order }
    }

    pub fn note(&mut self, key: u8, line: std::fmt::Arguments<'_>) {
        if let Some(log) = &mut self.log {
            **log += &format!("{:>9} ms  key {key}  {line}\n", self.clock.now_ms() - START_MS);
        }
    }

    pub fn record(&mut self, key: u8, plan: usize, what: What) -> usize {
        let now = self.now();
        self.events.push(Event { key, plan, began: now, ended: now, what });
        self.events.len() - 1
    }

    pub fn call(&self, verb: Verb) -> Call {
        let (plan, quota) = (self.plans[self.plan].clone(), self.limits[self.plan][0].quota);
        Call { key: self.key, plan, quota, instance: self.plan % self.script.instances, verb }
    }

    pub async fn ask(&mut self, verb: Verb) -> Result<Answer, Denied> {
        // The call is noted first, since a check may end the script before there is an answer.
        let plan = self.plan;
        self.note(self.key, format_args!("plan {plan}  {verb:?}"));
        let answer = Rc::clone(&self.subject).call(self.call(verb)).await;
        if let Some(log) = &mut self.log {
            log.insert_str(log.len() - "\n".len(), &format!(": {answer:?}"));
        }
        answer
    }

    pub async fn count(&self, call: Call) -> u64 {
        match Rc::clone(&self.subject).call(call).await {
            Ok(Answer::Count(count)) => count,
            other => panic!("{other:?} is not a count"),
        }
    }

    /// Makes a call, and records `what` if it is done.
    pub async fn act(&mut self, verb: Verb, what: What) {
        if let Ok(Answer::Done) = self.ask(verb).await {
            self.record(self.key, self.plan, what);
        }
    }

    /// Makes a request that is answered at once.
    pub async fn request(&mut self, verb: Verb) -> Result<(), Denied> {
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
        if answer.as_ref().is_err_and(|denied| denied.reason() == Reason::TooManyKeys) {
            self.ensure_cap_is_reached().await;
            return answer.map(drop);
        }
        match answer? {
            Answer::Spent(receipt, balances) => {
                self.undos.push(Undo::Receipt(index, receipt));
                self.compare_with_balances(&balances).await;
            }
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

    /// Cancels a receipt or a reservation. Given a true cost, it settles a receipt instead.
    pub async fn cancel(&mut self, index: usize, true_cost: Option<u64>) {
        match self.undos.remove(index) {
            Undo::Receipt(paid, receipt) => {
                let paid = self.events[paid];
                let (cost, paid_ms) = (paid.request().unwrap().permits, paid.ended.ms);
                let what = match true_cost {
                    None => What::GiveBack { permits: cost, calls: 1, paid_ms },
                    Some(less) if less < cost => {
                        What::GiveBack { permits: cost - less, calls: 0, paid_ms }
                    }
                    Some(more) => What::Charge(more - cost),
                };
                let (answer, at_ms) = (receipt(true_cost).await, paid_ms - START_MS);
                self.note(
                    paid.key,
                    format_args!("settles {cost} of {at_ms} ms at {true_cost:?}: {answer:?}"),
                );
                if answer.is_ok() && what != What::Charge(0) {
                    let plan = if self.follows_set_quota() { self.plan } else { paid.plan };
                    self.record(paid.key, plan, what);
                }
            }
            Undo::Reservation(event, cancel) => {
                if cancel() {
                    self.close(event, Outcome::Dropped);
                }
            }
        }
    }

    /// Whether one `set_quota` changes the quota of every caller, and of those that are waiting.
    pub fn follows_set_quota(&self) -> bool {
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
}

fn from_last<T>(items: &[T], count: usize) -> usize {
    items.len() - 1 - count % items.len()
}

pub fn whole_ms(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000) as u64
}
