//! Limiters with a planted flaw, which the oracle must catch. A check that has stopped finding
//! anything would otherwise look the same as a limiter that keeps the contract.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tickbucket::Plan;

use super::fault::Fault;
use super::script::{Front, KEYS, Kind, Script, Wait};
use super::subject::{Answer, Call, Reply, ScriptClock, Subject, Verb};
use super::{STEPS, local, run, shrink};

/// Fewer than the test of an honest limiter plays, so that test would catch each flaw too.
const MAX_SEEDS: u64 = 250;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    ChargesOnePermitTooFew,
    ChargesOnePermitTooMany,
    ChargesForARefusal,
    RefillsAtAChangeOfPlan,
    CancelsIntoALaterWindow,
    RefundsADroppedWaiter,
    NeverWakesAWaiter,
    ReversesPriorities,
    IgnoresMaxWait,
    IgnoresPauses,
    IgnoresRefunds,
    IgnoresSavedUsage,
    IgnoresTheCap,
    NeverSweeps,
    ShowsOnePermitTooMany,
}

/// Passes each call on to an honest limiter, except where its flaw has it do otherwise.
struct Flawed {
    honest: Rc<dyn Subject>,
    flaw: Flaw,
    last_plans: RefCell<[Option<Plan>; KEYS as usize]>,
}

/// Runs its call when it is dropped.
struct OnDrop(Option<Reply>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|reply| _ = poll_without_waker(reply));
    }
}

fn poll_without_waker(reply: &mut Reply) -> Poll<Result<Answer, tickbucket::Denied>> {
    reply.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

impl Subject for Flawed {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let ask = |verb| Rc::clone(&self.honest).call(Call { verb, ..call.clone() });
            match (self.flaw, call.verb) {
                (Flaw::ChargesOnePermitTooFew, Verb::Try(permits @ 2.., door)) => {
                    ask(Verb::Try(permits - 1, door)).await
                }
                (Flaw::ChargesOnePermitTooMany, Verb::Try(..)) => {
                    ask(call.verb).await?;
                    ask(Verb::Charge(1)).await
                }
                (Flaw::ChargesForARefusal, Verb::Try(..)) => match ask(call.verb).await {
                    Err(denied) => ask(Verb::Charge(1)).await.and(Err(denied)),
                    granted => granted,
                },
                (Flaw::RefillsAtAChangeOfPlan, Verb::Try(..)) => {
                    let key = usize::from(call.key);
                    let last_plan = self.last_plans.borrow_mut()[key].replace(call.plan.clone());
                    if last_plan.is_some_and(|last| last != call.plan) {
                        ask(Verb::Reset).await?;
                    }
                    ask(call.verb).await
                }
                (Flaw::CancelsIntoALaterWindow, Verb::Spend(permits)) => {
                    let Answer::Spent(receipt, balances) = ask(call.verb).await? else {
                        unreachable!("a plan limiter gives receipts")
                    };
                    let refund = ask(Verb::Refund(permits));
                    let close = |true_cost: Option<u64>| match true_cost {
                        Some(_) => receipt(true_cost),
                        None => refund,
                    };
                    Ok(Answer::Spent(Box::new(close), balances))
                }
                (Flaw::RefundsADroppedWaiter, Verb::Wait(wait)) => {
                    let mut refund = OnDrop(Some(ask(Verb::Refund(wait.permits))));
                    let answer = ask(call.verb).await;
                    refund.0.take();
                    answer
                }
                (Flaw::NeverWakesAWaiter, Verb::Wait(_)) => {
                    let mut reply = ask(call.verb);
                    poll_fn(|_| poll_without_waker(&mut reply)).await
                }
                (Flaw::ReversesPriorities, Verb::Wait(wait)) => {
                    ask(Verb::Wait(Wait { priority: !wait.priority, ..wait })).await
                }
                (Flaw::IgnoresMaxWait, Verb::Wait(wait)) => {
                    ask(Verb::Wait(Wait { max_wait_ms: None, ..wait })).await
                }
                (Flaw::IgnoresPauses, Verb::Pause(_))
                | (Flaw::IgnoresRefunds, Verb::Refund(_))
                | (Flaw::IgnoresSavedUsage, Verb::Restore(_)) => Ok(Answer::Done),
                (Flaw::NeverSweeps, Verb::Sweep) => Ok(Answer::Count(0)),
                (Flaw::ShowsOnePermitTooMany, Verb::Available) => match ask(call.verb).await? {
                    Answer::Count(count) => Ok(Answer::Count(count.saturating_add(1))),
                    other => Ok(other),
                },
                _ => ask(call.verb).await,
            }
        })
    }
}

fn with_flaw(flaw: Flaw) -> impl Fn(&Script, &Call, &ScriptClock) -> Rc<dyn Subject> {
    move |script, first, clock| {
        let max_keys = script.max_keys.filter(|_| flaw != Flaw::IgnoresTheCap);
        let honest = local::subject(&Script { max_keys, ..script.clone() }, first, clock);
        Rc::new(Flawed { honest, flaw, last_plans: RefCell::default() })
    }
}

/// The first script in which the oracle finds that the flawed limiter breaks `promise`.
fn catch(flaw: Flaw, kind: Kind, promise: &str) -> Option<(Script, Fault)> {
    (0..MAX_SEEDS).find_map(|seed| {
        let script =
            Script::choose(&mut fastrand::Rng::with_seed(seed), kind, Front::Direct, STEPS);
        let fault = run::check(&script, &with_flaw(flaw), None).err()?;
        (fault.promise == promise).then_some((script, fault))
    })
}

#[test]
fn each_planted_flaw_is_caught_as_the_promise_that_it_breaks() {
    let flaws = [
        (Flaw::ChargesOnePermitTooFew, Kind::Single, "rule 1: never early"),
        (Flaw::ChargesOnePermitTooMany, Kind::Single, "a caller gets what it is owed"),
        (Flaw::ChargesForARefusal, Kind::Single, "`retry_after` is true"),
        (Flaw::RefillsAtAChangeOfPlan, Kind::Plans, "rule 7: a change mints nothing"),
        (Flaw::CancelsIntoALaterWindow, Kind::Plans, "rule 1: never early"),
        (Flaw::RefundsADroppedWaiter, Kind::Plans, "rule 1: never early"),
        (Flaw::NeverWakesAWaiter, Kind::Single, "every live waiter ends"),
        (Flaw::ReversesPriorities, Kind::Single, "waiters are served in order"),
        (Flaw::IgnoresMaxWait, Kind::Plans, "`max_wait` holds"),
        (Flaw::IgnoresPauses, Kind::Keyed, "a pause holds"),
        (Flaw::IgnoresRefunds, Kind::Plans, "what is given back arrives"),
        (Flaw::IgnoresSavedUsage, Kind::Plans, "nothing is gained in no time"),
        (Flaw::IgnoresTheCap, Kind::Keyed, "the cap holds"),
        (Flaw::NeverSweeps, Kind::Keyed, "a sweep forgets the full keys"),
        (Flaw::ShowsOnePermitTooMany, Kind::Plans, "`available` is true"),
    ];
    let is_missed = |&(flaw, kind, promise): &(Flaw, Kind, &str)| {
        let Some((script, _)) = catch(flaw, kind, promise) else { return true };
        let honest = run::check(&script, &local::subject, None);
        assert!(honest.is_ok(), "{flaw:?} was not the cause: {:?}", honest.err());
        false
    };
    assert_eq!(flaws.into_iter().filter(is_missed).collect::<Vec<_>>(), []);
}

#[test]
fn a_failure_is_reported_as_a_few_calls() {
    let (script, fault) = catch(Flaw::IgnoresPauses, Kind::Plans, "a pause holds").unwrap();
    let report = shrink::report(script, &fault, &with_flaw(Flaw::IgnoresPauses));
    let calls = report.lines().filter(|line| line.contains(" ms  key ")).count();
    assert!(report.starts_with("broken: a pause holds") && (2..=8).contains(&calls), "{report}");
}
