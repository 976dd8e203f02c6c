//! Plays a script on a subject, and records what happens. It checks nothing but that no waiter spins.
//!
//! Waits are polled by hand, so that a script can neglect or drop any of them.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tickbucket::{Clock, Denied, Usage};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::fault::ensure;
use super::limit::Terms;
use super::script::{Door, Front, KEYS, Kind, Script, Step, Wait};
use super::subject::{
    Answer, Call, Make, Reply, START_MS, ScriptClock, Subject, Verb, on_paused_time,
};

/// This many of a script's longest period outlast its debts and pauses.
const PERIODS_TO_FINISH: u64 = 1000;
/// A waiter that is polled this often is spinning.
const MAX_POLLS: u32 = 2000;
/// A waiter on Redis makes a trip every 3 s, so callers there give up this far into a sleep.
const REDIS_PATIENCE_MS: u64 = 20_000;

/// A task that makes a trip to Redis has ended after this many turns of the runtime.
const YIELDS_A_TRIP: usize = 4;

/// One line of the record.
#[derive(Clone)]
pub struct Entry {
    pub ms: u64,
    pub call: Call,
    pub what: What,
}

#[derive(Clone, Debug)]
pub enum What {
    Answered(Result<Answer, Denied>),
    Began,
    Neglected(bool),
    Dropped,
    /// The script is over.
    End,
}

pub fn play(script: &Script, plans: &[Arc<Terms>], make: Make<'_>, record: &mut Vec<Entry>) {
    on_paused_time(async |clock| {
        let terms = Arc::clone(&plans[0]);
        let caller = Call { number: 0, key: 0, terms, instance: 0, verb: Verb::Available };
        let mut run = Run {
            script,
            plans,
            subject: make(script, caller.quota(), &clock),
            clock,
            caller,
            waiters: Vec::new(),
            any_is_woken: Arc::default(),
            undoable: Vec::new(),
            record,
        };
        for &step in &script.steps {
            run.step(step).await;
            run.sleep(0).await;
            if script.max_keys.is_some() {
                _ = run.ask(Verb::CountKeys).await;
            }
        }
        let periods = plans.iter().flat_map(|terms| &terms.limits).map(|it| it.id.period_ms);
        let forever_ms = PERIODS_TO_FINISH * periods.fold(script.period_ms, u64::max);
        // The neglected waiters are still held, and must not keep the others from ending.
        run.sleep(forever_ms).await;
        run.drop_waiters();
        _ = run.ask(Verb::Sweep).await;
        let last = run.next_call(Verb::Available);
        run.note(last, What::End);
    });
}

struct Run<'a> {
    script: &'a Script,
    plans: &'a [Arc<Terms>],
    subject: Rc<dyn Subject>,
    clock: ScriptClock,
    /// The latest call, whose key and plan the next one has too.
    caller: Call,
    waiters: Vec<Waiter>,
    any_is_woken: Arc<Notify>,
    /// The calls that have left a receipt or a reservation.
    undoable: Vec<Call>,
    record: &'a mut Vec<Entry>,
}

struct Waiter {
    call: Call,
    reply: Reply,
    bell: Arc<Bell>,
    is_neglected: bool,
    polls: u32,
}

/// A waiter's waker. Relaxed: one thread does everything.
struct Bell {
    is_woken: AtomicBool,
    any_is_woken: Arc<Notify>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
        self.any_is_woken.notify_one();
    }
}

impl Run<'_> {
    async fn step(&mut self, step: Step) {
        let ms = Duration::from_millis;
        let verb = match step {
            Step::Sleep { ms } => return self.sleep(ms).await,
            Step::Serve => return self.serve().await,
            Step::Key(key) => return self.caller.key = key,
            Step::Plan(index) => {
                // A record does not show when a waiter's trip converts a lone count on Redis.
                if self.script.kind == Kind::Redis && !self.script.has_one_count() {
                    self.drop_waiters();
                }
                self.caller.terms = Arc::clone(&self.plans[index]);
                self.caller.instance = index % self.script.instances;
                Verb::SetQuota
            }
            Step::Try(permits, door) => Verb::Try(permits, door),
            Step::Drain => match self.ask(Verb::Available).await {
                Ok(Answer::Count(count)) => Verb::Try(count.clamp(1, 200), Door::Plain),
                _ => return,
            },
            Step::Retry(permits) => {
                let refusal = self.ask(Verb::Try(permits, Door::Plain)).await.err();
                let Some(wait) = refusal.and_then(|denied| denied.retry_after()) else { return };
                self.sleep(wait.as_nanos().div_ceil(1_000_000) as u64).await;
                Verb::Try(permits, Door::Plain)
            }
            Step::Look(index) if self.script.kind.takes_plans() => {
                let terms = Arc::clone(&self.plans[index]);
                let call = Call { terms, ..self.next_call(Verb::Balances) };
                return drop(self.send(call).await);
            }
            Step::Look(_) => Verb::Available,
            // A layer that may not wait makes a try.
            Step::Wait(Wait { permits, max_wait_ms: Some(0), .. })
                if matches!(self.script.front, Front::RateLimitLayer | Front::WaitLayer) =>
            {
                Verb::Try(permits, Door::Plain)
            }
            Step::Wait(wait) => return self.start_waiter(wait),
            Step::Neglect(back) => {
                let Some(index) = from_last(&self.waiters, back) else { return };
                self.waiters[index].is_neglected ^= true;
                let Waiter { call, is_neglected, .. } = &self.waiters[index];
                return self.note(call.clone(), What::Neglected(*is_neglected));
            }
            Step::Drop(back) => {
                let Some(index) = from_last(&self.waiters, back) else { return };
                let call = self.waiters.remove(index).call;
                return self.note(call, What::Dropped);
            }
            Step::Reserve(permits) => Verb::Reserve(permits),
            Step::Spend(permits)
                if (self.script.kind, self.script.front) == (Kind::Redis, Front::WaitLayer) =>
            {
                Verb::Try(permits, Door::Plain)
            }
            // On Redis the trait has no try that leaves a receipt, and only a plan limiter has its own.
            Step::Spend(permits)
                if matches!(
                    (self.script.kind, self.script.front),
                    (Kind::Redis, Front::Direct | Front::Trait) | (Kind::RedisPlans, Front::Trait)
                ) =>
            {
                return self.start_waiter(Wait { max_wait_ms: Some(0), ..Wait::of(permits) });
            }
            Step::Spend(permits) => Verb::Spend(permits),
            Step::Settle(back, true_cost) => return self.undo(back, true_cost, 0).await,
            Step::CancelElsewhere(back) => return self.undo(back, None, 1).await,
            Step::Charge(permits) => Verb::Charge(permits),
            Step::Refund(permits) => Verb::Refund(permits),
            Step::Pause { ms: length } => Verb::Pause(length.map_or(Duration::MAX, ms)),
            Step::Resume => Verb::Resume,
            Step::PauseOther { ms: length } => Verb::PauseOther(ms(length)),
            Step::DropHandle => Verb::DropHandle,
            Step::Reset => Verb::Reset,
            Step::Sweep => Verb::Sweep,
            Step::Restore(permits)
                if !matches!(self.script.kind, Kind::Single | Kind::Redis)
                    && self.caller.terms.limits[0].counts() =>
            {
                // A row whose slack names its slot is exactly that count. `replay` restores plain rows.
                let mark = Duration::from_nanos(self.caller.terms.limits[0].id.slot as u64 + 1);
                let quota = self.caller.quota().with_slack(mark);
                Verb::Restore(Usage::new(quota, permits, self.clock.now()).unwrap())
            }
            Step::Restore(_) => return,
        };
        _ = self.ask(verb).await;
    }

    fn next_call(&mut self, verb: Verb) -> Call {
        self.caller.number += 1;
        self.caller.with(verb)
    }

    async fn ask(&mut self, verb: Verb) -> Result<Answer, Denied> {
        let call = self.next_call(verb);
        self.send(call).await
    }

    async fn send(&mut self, call: Call) -> Result<Answer, Denied> {
        let answer = Rc::clone(&self.subject).call(call.clone()).await;
        if answer != Ok(Answer::NoSuchVerb) {
            self.note(call, What::Answered(answer.clone()));
        }
        answer
    }

    fn note(&mut self, call: Call, what: What) {
        if matches!(what, What::Answered(Ok(Answer::Spent { .. } | Answer::Reserved(_))))
            || matches!(call.verb, Verb::Spend(_))
        {
            // Waiters that go at one instant may do so in any order.
            let place = self.undoable.partition_point(|earlier| earlier.number < call.number);
            self.undoable.insert(place, call.clone());
        }
        self.record.push(Entry { ms: self.clock.now_ms(), call, what });
    }

    /// Hands a receipt or a reservation back, under the key that is `keys_on` from its own.
    async fn undo(&mut self, back: usize, true_cost: Option<u64>, keys_on: u8) {
        let Some(index) = from_last(&self.undoable, back) else { return };
        let paid = self.undoable.remove(index);
        let verb = match paid.verb {
            Verb::Reserve(_) => Verb::Unreserve(paid.number),
            _ => Verb::Settle(paid.number, true_cost),
        };
        let (number, key) = (self.next_call(verb).number, (paid.key + keys_on) % KEYS);
        _ = self.send(Call { number, key, verb, ..paid }).await;
    }

    fn start_waiter(&mut self, wait: Wait) {
        let call = self.next_call(Verb::Wait(wait));
        self.note(call.clone(), What::Began);
        let any_is_woken = Arc::clone(&self.any_is_woken);
        let bell = Arc::new(Bell { is_woken: true.into(), any_is_woken });
        let reply = Rc::clone(&self.subject).call(call.clone());
        self.waiters.push(Waiter { call, reply, bell, is_neglected: false, polls: 0 });
    }

    fn drop_waiters(&mut self) {
        while let Some(Waiter { call, .. }) = self.waiters.pop() {
            self.note(call, What::Dropped);
        }
    }

    async fn serve(&mut self) {
        for _ in 0..20 {
            if self.waiters.iter().any(|waiter| !waiter.is_neglected) {
                self.sleep(self.script.period_ms / 10).await;
            }
        }
    }

    async fn sleep(&mut self, ms: u64) {
        let (start, after) = (Instant::now(), Duration::from_millis);
        if self.script.kind.is_on_redis() && ms > REDIS_PATIENCE_MS {
            self.poll_until(start + after(REDIS_PATIENCE_MS)).await;
            self.drop_waiters();
        }
        self.poll_until(start + after(ms)).await;
    }

    /// Lets time pass, and polls each waiter that is woken and not neglected.
    async fn poll_until(&mut self, deadline: Instant) {
        loop {
            self.yield_to_tasks().await;
            if let Some(index) = self.waiters.iter().position(Waiter::is_to_be_polled) {
                self.poll_waiter(index).await;
                continue;
            }
            if Instant::now() >= deadline {
                return;
            }
            _ = timeout_at(deadline, self.any_is_woken.notified()).await;
        }
    }

    /// The runtime fires its timers, and runs the limiter's own tasks, during a yield.
    async fn yield_to_tasks(&self) {
        for _ in 0..if self.script.kind.is_on_redis() { YIELDS_A_TRIP } else { 1 } {
            tokio::task::yield_now().await;
        }
    }

    /// Polls a waiter until it rests. So trips do not overlap, and the record has the server's order.
    async fn poll_waiter(&mut self, index: usize) {
        while self.waiters[index].is_to_be_polled() {
            let waiter = &mut self.waiters[index];
            waiter.bell.is_woken.store(false, Relaxed);
            waiter.polls += 1;
            ensure!(waiter.polls < MAX_POLLS, "no waiter spins", "#{} does", waiter.call.number);
            let waker = Waker::from(Arc::clone(&waiter.bell));
            if let Poll::Ready(answer) =
                waiter.reply.as_mut().poll(&mut Context::from_waker(&waker))
            {
                let call = self.waiters.remove(index).call;
                return self.note(call, What::Answered(answer));
            }
            self.yield_to_tasks().await;
        }
    }
}

impl Waiter {
    fn is_to_be_polled(&self) -> bool {
        !self.is_neglected && self.bell.is_woken.load(Relaxed)
    }
}

fn from_last<T>(items: &[T], back: usize) -> Option<usize> {
    back.checked_rem(items.len()).map(|back| items.len() - 1 - back)
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call { number, key, terms, instance, verb } = &self.call;
        let (ms, plan) = (self.ms - START_MS, terms.index);
        write!(f, "{ms:>9} ms  key {key}  plan {plan}  instance {instance}  #{number} {verb:?}: ")?;
        match &self.what {
            What::Answered(Ok(Answer::Spent { balances, .. })) => write!(f, "leaves {balances:?}"),
            What::Answered(answer) => write!(f, "{answer:?}"),
            what => write!(f, "{what:?}"),
        }
    }
}
