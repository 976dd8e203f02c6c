//! A race: some calls made first, then several threads' calls at once, then a look at the result.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Denied;
use crate::limiter::{LocalLimiter, RateLimiter, Reservation};
use crate::loom_clock::{LoomClock, last_reading_nanos};
use crate::quota::Quota;
use crate::sync::SPURIOUS_FAILURES;

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Try(u64),
    UpTo(u64),
    Available,
    Reserve(u64),
    /// Cancels this thread's last reservation. Each thread inherits one from the set-up, in order.
    Cancel,
    Refund(u64),
    Charge(u64),
    Change(&'static str),
    Pause(Duration),
    Resume,
    /// Through this thread's handle. The first thread inherits the set-up's.
    Local(u64),
    DropLocal,
    Advance(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Nothing,
    /// How many permits, and when they are due.
    Granted(u64, u64),
    /// When a retry would pass, if ever.
    Refused(Option<u64>),
    Count(u64),
    Cancelled(bool),
}

#[derive(Clone, Debug)]
pub struct Race {
    pub quota: &'static str,
    pub before: Vec<Call>,
    pub threads: Vec<Vec<Call>>,
    pub after: Vec<Call>,
    /// `None` searches every interleaving.
    pub max_preemptions: Option<usize>,
    pub spurious_failures: u32,
}

/// The answers of each thread, and then those of the calls after the race.
pub type Outcome = Vec<Vec<Answer>>;

pub type Limiter = Arc<RateLimiter<LoomClock>>;

pub fn limiter(text: &str, clock: &LoomClock) -> Limiter {
    Arc::new(RateLimiter::with_clock(quota(text), clock.clone()))
}

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

impl Race {
    pub fn new(quota: &'static str, before: &[Call], threads: &[&[Call]]) -> Self {
        let threads = threads.iter().map(|calls| calls.to_vec()).collect();
        Self {
            quota,
            before: before.to_vec(),
            threads,
            after: Vec::new(),
            max_preemptions: None,
            spurious_failures: 0,
        }
    }

    pub fn preempted(self, times: usize) -> Self {
        Self { max_preemptions: Some(times), ..self }
    }

    /// Runs `check` on the outcome of each execution that loom finds.
    pub fn explore(&self, check: impl Fn(&Outcome) -> bool + Send + Sync + 'static) {
        let race = self.clone();
        explore(self.max_preemptions, move || {
            let outcome = race.run();
            assert!(check(&outcome), "{race:?} gave {outcome:?}");
        });
    }

    fn run(&self) -> Outcome {
        let moves = self.threads.iter().flatten().any(|call| matches!(call, Call::Advance(_)));
        let clock = if moves { LoomClock::moving() } else { LoomClock::default() };
        let limiter = limiter(self.quota, &clock);
        let caller = || Caller {
            limiter: Arc::clone(&limiter),
            clock: clock.clone(),
            reservations: Vec::new(),
            local: None,
        };
        let mut main = caller();
        main.make(&self.before);

        SPURIOUS_FAILURES.set(self.spurious_failures);
        let mut inherited = std::mem::take(&mut main.reservations).into_iter();
        let threads: Vec<_> = (self.threads.iter().cloned())
            .map(|calls| {
                let reservations =
                    if matches!(calls[0], Call::Cancel) { inherited.next() } else { None };
                let mut caller = Caller {
                    reservations: Vec::from_iter(reservations),
                    local: main.local.take(),
                    ..caller()
                };
                spawn(move || (caller.make(&calls), caller.local))
            })
            .collect();
        let (mut outcome, locals): (Outcome, Vec<_>) =
            threads.into_iter().map(|thread| thread.join().unwrap()).unzip();
        main.local = locals.into_iter().flatten().next();
        outcome.push(main.make(&self.after));
        outcome
    }
}

struct Caller {
    limiter: Limiter,
    clock: LoomClock,
    reservations: Vec<Reservation>,
    local: Option<LocalLimiter<'static, LoomClock>>,
}

impl Caller {
    fn make(&mut self, calls: &[Call]) -> Vec<Answer> {
        calls.iter().map(|call| self.call(*call)).collect()
    }

    fn call(&mut self, call: Call) -> Answer {
        let limiter = &self.limiter;
        let after = |wait: Duration| last_reading_nanos() + wait.as_nanos() as u64;
        let answer = |permits, result: Result<Duration, Denied>| match result {
            Ok(wait) => Answer::Granted(permits, after(wait)),
            Err(denied) => Answer::Refused(denied.retry_after().map(after)),
        };
        match call {
            Call::Try(permits) => {
                return answer(permits, limiter.try_acquire_n(permits).map(|()| Duration::ZERO));
            }
            Call::UpTo(permits) => {
                return answer(limiter.try_acquire_up_to(permits), Ok(Duration::ZERO));
            }
            Call::Available => return Answer::Count(limiter.available()),
            Call::Reserve(permits) => {
                let reserved = limiter.reserve(permits);
                let delay = reserved.as_ref().map(Reservation::delay).map_err(|denied| *denied);
                self.reservations.extend(reserved);
                return answer(permits, delay);
            }
            Call::Cancel => {
                return Answer::Cancelled(
                    self.reservations.pop().is_some_and(|last| limiter.cancel(last)),
                );
            }
            Call::Local(permits) => {
                let local = self.local.get_or_insert_with(|| limiter.local_owned());
                return answer(permits, local.try_acquire_n(permits).map(|()| Duration::ZERO));
            }
            Call::DropLocal => self.local = None,
            Call::Refund(permits) => limiter.refund(permits),
            Call::Charge(permits) => limiter.charge(permits).unwrap(),
            Call::Change(text) => limiter.set_quota(quota(text)).unwrap(),
            Call::Pause(pause) => limiter.pause_for(pause).unwrap(),
            Call::Resume => limiter.resume(),
            Call::Advance(by) => self.clock.advance(by),
        }
        Answer::Nothing
    }
}

/// Runs `work` on a thread of the model.
pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(work).unwrap()
}

/// Runs `work` on a thread of the model, with a clone of `shared`.
pub fn on_thread<S: Clone + Send + 'static, T: Send + 'static>(
    shared: &S,
    work: impl FnOnce(&S) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || work(&shared))
}

/// Runs `model` in each order that loom finds with up to that many preemptions, or with any number.
pub fn explore(max_preemptions: Option<usize>, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` deepens the bounded models, and leaves the others unbounded.
    builder.preemption_bound =
        max_preemptions.map(|times| times.max(builder.preemption_bound.unwrap_or(0)));
    builder.max_branches = 20_000;
    builder.check(move || {
        SPURIOUS_FAILURES.set(0);
        model();
    });
}
