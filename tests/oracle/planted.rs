//! Limiters with a planted flaw, which the oracle must catch. A check that has stopped finding
//! anything would otherwise look the same as a limiter that keeps the contract.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use tickbucket::{Denied, Quota, Reason, Usage};

use super::check::{Failure, check, report};
use super::fault::ONLY_PROMISE;
use super::script::{Door, Front, Kind, Script, Wait};
use super::subject::{Answer, Call, Make, Reply, ScriptClock, Subject, Verb};
use super::{STEPS, local};

/// No more than the test of an honest limiter plays.
const MAX_SEEDS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    ChargesOnePermitTooFew,
    ChargesOnePermitTooMany,
    RefillsAtAChangeOfPlan,
    CancelsAsARefund,
    IgnoresPauses,
    IgnoresAnEndlessPause,
    IgnoresResume,
    ResumesByAReset,
    IgnoresRefunds,
    IgnoresRows,
    IgnoresTheCap,
    NeverSweeps,
    ShowsOnePermitTooMany,
    TellsHalfTheWait,
    RefusesWithoutCause,
    HidesTheWait,
    ReversesBalances,
    RefundsADroppedWaiter,
    NeverWakesAWaiter,
    ReleasesWaitersLate,
    WaitsByTryingAgain,
    SpinsWhileItWaits,
    ReversesPriorities,
    IgnoresTenants,
    SwapsWeights,
    IgnoresMaxWait,
    HalvesMaxWait,
    GivesUpLate,
    ChargesForARefusal,
    SweepsAKeyInUse,
    ExportsTooLittle,
    #[cfg(feature = "redis")]
    KeepsKeysApartByInstance,
}

/// A flaw, the limiter that it is planted in, and a promise that it must be seen to break.
type Planted = (Flaw, Kind, &'static str);

const FLAWS_IN_PROCESS: &[Planted] = &[
    (Flaw::IgnoresTheCap, Kind::Keyed, "the cap holds"),
    (Flaw::NeverSweeps, Kind::Keyed, "a sweep forgets the full keys"),
    (Flaw::ChargesForARefusal, Kind::Single, "a refusal or a look changes nothing"),
    (Flaw::SweepsAKeyInUse, Kind::Plans, "a sweep changes nothing"),
    (Flaw::ExportsTooLittle, Kind::Plans, "an export and a restore change nothing"),
];

/// These are planted in the limiter's twin on Redis too.
const FLAWS_ANYWHERE: &[Planted] = &[
    (Flaw::ChargesOnePermitTooFew, Kind::Single, "never early"),
    (Flaw::ChargesOnePermitTooMany, Kind::Single, "a caller gets what it is owed"),
    (Flaw::ChargesOnePermitTooMany, Kind::Plans, "`used` is true"),
    (Flaw::RefillsAtAChangeOfPlan, Kind::Plans, "a change of plan mints nothing"),
    (Flaw::CancelsAsARefund, Kind::Plans, "`available` is true"),
    (Flaw::IgnoresPauses, Kind::Keyed, "a pause holds"),
    (Flaw::IgnoresAnEndlessPause, Kind::Plans, "a pause holds"),
    (Flaw::IgnoresResume, Kind::Plans, "a caller gets what it is owed"),
    (Flaw::ResumesByAReset, Kind::Plans, "`used` is true"),
    (Flaw::IgnoresRefunds, Kind::Plans, "`used` is true"),
    (Flaw::ShowsOnePermitTooMany, Kind::Plans, "`available` is true"),
    (Flaw::TellsHalfTheWait, Kind::Plans, "`retry_after` is true"),
    (Flaw::RefusesWithoutCause, Kind::Plans, "a refusal has a cause"),
    (Flaw::HidesTheWait, Kind::Plans, "a receipt is true"),
    (Flaw::ReversesBalances, Kind::Plans, "balances are true"),
    (Flaw::RefundsADroppedWaiter, Kind::Plans, "`available` is true"),
    (Flaw::NeverWakesAWaiter, Kind::Single, "no waiter is late"),
    (Flaw::ReleasesWaitersLate, Kind::Plans, "no waiter is late"),
    (Flaw::WaitsByTryingAgain, Kind::Plans, "tries cannot starve a waiter"),
    (Flaw::SpinsWhileItWaits, Kind::Plans, "no waiter spins"),
    (Flaw::ReversesPriorities, Kind::Plans, "waiters go in order"),
    (Flaw::IgnoresTenants, Kind::Plans, "tenants take turns"),
    (Flaw::SwapsWeights, Kind::Plans, "tenants take turns"),
    (Flaw::IgnoresRows, Kind::Plans, "`used` is true"),
    (Flaw::IgnoresMaxWait, Kind::Plans, "a hopeless wait is refused at once"),
    (Flaw::HalvesMaxWait, Kind::Plans, "a wait that can be served is not refused"),
    (Flaw::GivesUpLate, Kind::Plans, "`max_wait` holds"),
];

/// Passes each call on to an honest limiter, except where its flaw has it do otherwise.
struct Flawed {
    honest: Rc<dyn Subject>,
    flaw: Flaw,
    /// The calls so far, by their numbers.
    calls: RefCell<BTreeMap<usize, Call>>,
}

/// Makes its call if it is dropped.
struct OnDrop(Option<Reply>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.0.iter_mut().for_each(|reply| _ = reply.as_mut().poll(context));
    }
}

impl Subject for Flawed {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let answer = self.misbehave(&call).await;
            self.calls.borrow_mut().insert(call.number, call);
            answer
        })
    }
}

impl Flawed {
    async fn misbehave(&self, call: &Call) -> Result<Answer, Denied> {
        let ask = |verb| Rc::clone(&self.honest).call(call.with(verb));
        let sleep = |ms| tokio::time::sleep(Duration::from_millis(ms));
        match (self.flaw, call.verb) {
            (Flaw::ChargesOnePermitTooFew, Verb::Try(permits @ 2.., door)) => {
                ask(Verb::Try(permits - 1, door)).await
            }
            (Flaw::ChargesOnePermitTooMany, Verb::Try(..)) => {
                ask(call.verb).await?;
                ask(Verb::Charge(1)).await
            }
            (Flaw::RefillsAtAChangeOfPlan, Verb::Try(..)) => {
                let last = self.calls.borrow().values().last().map(|last| last.terms.index);
                if last != Some(call.terms.index) {
                    ask(Verb::Reset).await?;
                }
                ask(call.verb).await
            }
            (Flaw::CancelsAsARefund, Verb::Settle(number, None)) => {
                let paid = self.calls.borrow()[&number].verb;
                ask(if let Verb::Spend(permits) = paid { Verb::Refund(permits) } else { call.verb })
                    .await
            }
            (Flaw::IgnoresPauses, Verb::Pause(_))
            | (Flaw::IgnoresAnEndlessPause, Verb::Pause(Duration::MAX))
            | (Flaw::IgnoresRows, Verb::Restore(_))
            | (Flaw::IgnoresResume, Verb::Resume)
            | (Flaw::IgnoresRefunds, Verb::Refund(_)) => Ok(Answer::Done),
            #[cfg(feature = "redis")]
            (Flaw::KeepsKeysApartByInstance, _) => {
                let key = call.key + super::script::KEYS * call.instance as u8;
                Rc::clone(&self.honest).call(Call { key, ..call.clone() }).await
            }
            (Flaw::ResumesByAReset, Verb::Resume) => ask(Verb::Reset).await,
            (Flaw::NeverSweeps, Verb::Sweep) => ask(Verb::CountKeys).await,
            (Flaw::RefundsADroppedWaiter, Verb::Wait(wait)) => {
                let mut refund = OnDrop(Some(ask(Verb::Refund(wait.permits))));
                let answer = ask(call.verb).await;
                refund.0.take();
                answer
            }
            (Flaw::NeverWakesAWaiter, Verb::Wait(_)) => {
                let mut reply = ask(call.verb);
                poll_fn(|_| reply.as_mut().poll(&mut Context::from_waker(Waker::noop()))).await
            }
            (Flaw::SpinsWhileItWaits, Verb::Wait(_)) => {
                let mut reply = ask(call.verb);
                poll_fn(|context| {
                    context.waker().wake_by_ref();
                    reply.as_mut().poll(context)
                })
                .await
            }
            (Flaw::ReleasesWaitersLate, Verb::Wait(_)) => {
                let (start, answer) = (tokio::time::Instant::now(), ask(call.verb).await);
                sleep(if start.elapsed().is_zero() { 0 } else { 5 }).await;
                answer
            }
            (Flaw::WaitsByTryingAgain, Verb::Wait(wait @ Wait { max_wait_ms: None, .. })) => loop {
                let answer = ask(Verb::Try(wait.permits, Door::Plain)).await;
                let Some(pause) = answer.as_ref().err().and_then(Denied::retry_after) else {
                    return answer;
                };
                tokio::time::sleep(pause).await;
            },
            (Flaw::GivesUpLate, Verb::Wait(wait @ Wait { max_wait_ms: Some(1..), .. })) => {
                let (start, answer) = (tokio::time::Instant::now(), ask(call.verb).await);
                sleep(if start.elapsed() < wait.max_wait() { 0 } else { 1 }).await;
                answer
            }
            (_, Verb::Wait(wait)) => {
                self.distort(call.verb, ask(Verb::Wait(self.misread(wait))).await)
            }
            (Flaw::SweepsAKeyInUse, Verb::Sweep) => {
                ask(Verb::Reset).await?;
                ask(call.verb).await
            }
            (Flaw::ChargesForARefusal, Verb::Try(..)) => {
                let answer = ask(call.verb).await;
                if answer.is_err() {
                    ask(Verb::Charge(1)).await?;
                }
                answer
            }
            _ => self.distort(call.verb, ask(call.verb).await),
        }
    }

    fn misread(&self, wait: Wait) -> Wait {
        match self.flaw {
            Flaw::ReversesPriorities => Wait { priority: !wait.priority, ..wait },
            Flaw::IgnoresTenants => Wait { tenant: 0, ..wait },
            Flaw::SwapsWeights => Wait { tenant: 2 - wait.tenant, ..wait },
            Flaw::IgnoresMaxWait => Wait { max_wait_ms: None, ..wait },
            Flaw::HalvesMaxWait => Wait { max_wait_ms: wait.max_wait_ms.map(|ms| ms / 2), ..wait },
            _ => wait,
        }
    }

    fn distort(&self, verb: Verb, mut answer: Result<Answer, Denied>) -> Result<Answer, Denied> {
        match (self.flaw, verb, &mut answer) {
            (Flaw::ShowsOnePermitTooMany, Verb::Available, Ok(Answer::Count(count))) => {
                *count = count.saturating_add(1);
            }
            (Flaw::TellsHalfTheWait, _, Err(denied)) => {
                *denied = denied.with_retry_after(denied.retry_after().unwrap_or_default() / 2);
            }
            (Flaw::RefusesWithoutCause, _, Err(denied)) => *denied = Reason::ExceedsBurst.into(),
            (Flaw::HidesTheWait, _, Ok(Answer::Spent { waited, .. })) => *waited = Duration::ZERO,
            (Flaw::ReversesBalances, _, Ok(Answer::Balances(balances))) => balances.reverse(),
            (Flaw::ExportsTooLittle, _, Ok(Answer::Rows(rows))) => {
                for (_, row) in rows {
                    *row =
                        Usage::new(row.quota(), row.permits().saturating_sub(1), row.at()).unwrap();
                }
            }
            _ => {}
        }
        answer
    }
}

fn with_flaw(
    flaw: Flaw,
    make: Make<'_>,
) -> impl Fn(&Script, Quota, &ScriptClock) -> Rc<dyn Subject> {
    move |script, quota, clock| {
        let max_keys = script.max_keys.filter(|_| flaw != Flaw::IgnoresTheCap);
        let honest = make(&Script { max_keys, ..script.clone() }, quota, clock);
        Rc::new(Flawed { honest, flaw, calls: RefCell::default() })
    }
}

/// The first script in which the check of `promise`, with no help from the others, finds the flaw.
fn catch(
    flaw: Flaw,
    kind: Kind,
    promise: &'static str,
    make: Make<'_>,
) -> Option<(Script, Failure)> {
    ONLY_PROMISE.set(Some(promise));
    (0..MAX_SEEDS).find_map(|seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let script = Script::choose(random, kind, Front::Direct, STEPS);
        let failure = check(&script, &with_flaw(flaw, make)).err()?;
        assert!(check(&script, make).is_ok(), "{flaw:?} was not the cause, in seed {seed}");
        (failure.fault.promise == promise).then_some((script, failure))
    })
}

fn assert_all_are_caught(flaws: impl Iterator<Item = Planted>, make: Make<'_>) {
    let missed = flaws.filter(|&(flaw, kind, promise)| catch(flaw, kind, promise, make).is_none());
    assert_eq!(missed.collect::<Vec<_>>(), []);
}

#[test]
fn each_planted_flaw_is_caught_as_the_promise_that_it_breaks() {
    assert_all_are_caught([FLAWS_ANYWHERE, FLAWS_IN_PROCESS].concat().into_iter(), &local::subject);
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn each_flaw_planted_on_redis_is_caught() {
    let moved = FLAWS_ANYWHERE.iter().map(|&(flaw, kind, promise)| {
        (flaw, if kind.takes_plans() { Kind::RedisPlans } else { Kind::Redis }, promise)
    });
    let own = [
        (Flaw::KeepsKeysApartByInstance, Kind::Redis, "never early"),
        (Flaw::ChargesOnePermitTooMany, Kind::Redis, "Rust and Lua agree"),
        (Flaw::CancelsAsARefund, Kind::RedisPlans, "Rust and Lua agree"),
        (Flaw::IgnoresRows, Kind::RedisPlans, "an export and a restore change nothing"),
    ];
    let server = super::on_redis::Server::start();
    assert_all_are_caught(moved.chain(own), &|script, _, _| {
        super::on_redis::subject(&server, script)
    });
}

#[test]
fn a_failure_is_reported_as_a_few_calls() {
    let (flaw, make) = (Flaw::IgnoresPauses, &local::subject);
    let (script, failure) = catch(flaw, Kind::Plans, "a pause holds", make).unwrap();
    let report = report(script, failure, &with_flaw(flaw, make));
    let calls = report.lines().filter(|line| line.contains(" ms  key ")).count();
    assert!(report.starts_with("broken: a pause holds") && (2..=8).contains(&calls), "{report}");
}
