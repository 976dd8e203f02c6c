//! Plays a script and makes every check. A script that fails is cut down to a few calls.

use std::fmt::Write;
use std::sync::Arc;

use super::fault::{Fault, ONLY_PROMISE, catch, excuse};
use super::judge::Judge;
use super::limit::Terms;
use super::replay;
use super::run::{self, Entry};
use super::script::{Script, Step};
use super::subject::Make;

/// A broken promise, with the record up to the call that broke it.
pub struct Failure {
    pub fault: Fault,
    record: Vec<Entry>,
}

pub fn check(script: &Script, make: Make<'_>) -> Result<(), Failure> {
    let terms = |(index, texts): (usize, &Vec<_>)| Arc::new(Terms::new(index, texts));
    let plans: &Vec<Arc<Terms>> = &script.plans.iter().enumerate().map(terms).collect();
    let (mut record, mut judged, mut replayed) = (Vec::new(), 0, usize::MAX);
    let outcome = catch(|| {
        run::play(script, plans, make, &mut record);
        let mut judge = Judge::new(script, plans);
        for entry in &record {
            if !judge.can_follow(entry) {
                excuse("Rust and Lua agree");
                break;
            }
            judged += 1;
            judge.take(entry);
        }
        // The checks below take most of the time, and are of no use to the test of another check.
        if ONLY_PROMISE.get().is_some_and(|only| !replay::PROMISES.contains(&only)) {
            return;
        }
        if script.kind.is_on_redis() {
            replay::compare_with_rust(
                script,
                plans,
                &record[..judged],
                &judge.plain_calls,
                &mut replayed,
            );
        }
        replay::check(script, plans, &judge.plain_calls, make, &mut replayed);
    });
    outcome.map_err(|fault| {
        let last = record.iter().rposition(|entry| entry.call.number == replayed);
        record.truncate(last.map_or(if judged > 0 { judged } else { usize::MAX }, |last| last + 1));
        Failure { fault, record }
    })
}

/// The shortest script found that breaks the same promise, with each of its calls and answers.
pub fn report(mut script: Script, mut failure: Failure, make: Make<'_>) -> String {
    let promise = failure.fault.promise;
    let still_fails = |script: Script| {
        let failure = check(&script, make).err().filter(|found| found.fault.promise == promise)?;
        Some((script, failure))
    };
    while let Some(simpler) = simpler_scripts(&script.clone()).find_map(still_fails) {
        (script, failure) = simpler;
    }
    let mut text = format!("broken: {promise}: {}\n{script}", failure.fault.detail);
    failure.record.iter().for_each(|entry| writeln!(text, "{entry}").unwrap());
    text
}

/// Scripts with fewer steps, the shortest first, and then those that are simpler in another way.
fn simpler_scripts(script: &Script) -> impl Iterator<Item = Script> {
    let changed = |change: &dyn Fn(&mut Script)| {
        let mut script = script.clone();
        change(&mut script);
        script
    };
    let length = script.steps.len();
    let cuts = [32, 16, 8, 4, 2, 1].into_iter().filter(move |cut| *cut <= length);
    let cuts = cuts.flat_map(move |cut| {
        (0..=length - cut).rev().step_by(cut).map(move |from| from..from + cut)
    });
    let fewer_steps = cuts.map(move |cut| changed(&|script| _ = script.steps.drain(cut.clone())));

    let mut others = Vec::new();
    for (plan, quotas) in script.plans.iter().enumerate().filter(|(_, quotas)| quotas.len() > 1) {
        others.extend(
            (0..quotas.len()).map(|index| changed(&|script| _ = script.plans[plan].remove(index))),
        );
    }
    let last = script.plans.len() - 1;
    if last > 0 && ![Step::Plan(last), Step::Look(last)].iter().any(|it| script.steps.contains(it))
    {
        others.push(changed(&|script| _ = script.plans.pop()));
    }
    others.extend(script.max_keys.map(|_| changed(&|script| script.max_keys = None)));
    others.extend((script.instances > 1).then(|| changed(&|script| script.instances = 1)));
    fewer_steps.chain(others)
}
