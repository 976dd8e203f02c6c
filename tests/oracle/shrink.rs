//! Cuts a failing script down to a short one that breaks the same promise.

use super::fault::Fault;
use super::run::{Make, check};
use super::script::{Door, Script, Step};

/// The shortest script found, each of its calls with the answer, and the broken promise.
pub fn report(mut script: Script, fault: &Fault, make: Make<'_>) -> String {
    let still_fails = |script: &Script| {
        check(script, make, None).is_err_and(|found| found.promise == fault.promise)
    };
    let simplify = |script: &Script| simpler_scripts(script).find(still_fails);
    while let Some(simpler) = simplify(&script) {
        script = simpler;
    }
    let mut log = String::new();
    let shrunk = check(&script, make, Some(&mut log)).err();
    let Fault { promise, detail } = shrunk.as_ref().unwrap_or(fault);
    format!("broken: {promise}: {detail}\n{script}{log}")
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
    others.retain(|other| other.plans.iter().all(|plan| script.kind.can_play(plan)));
    others.push(changed(&|script| script.steps = unrolled(script)));
    others.retain(|other| (&other.plans, &other.steps) != (&script.plans, &script.steps));
    let last_plan = script.plans.len() - 1;
    if last_plan > 0 && !script.steps.contains(&Step::Plan(last_plan)) {
        others.push(changed(&|script| _ = script.plans.pop()));
    }
    others.extend(script.max_keys.map(|_| changed(&|script| script.max_keys = None)));
    others.extend((script.instances > 1).then(|| changed(&|script| script.instances = 1)));
    fewer_steps.chain(others)
}

/// The steps with each flood and tour written out, so that single calls of them can be cut.
fn unrolled(script: &Script) -> Vec<Step> {
    let (mut steps, mut plan) = (Vec::new(), 0);
    for &step in &script.steps {
        match step {
            Step::Flood { tries, gap_ms } => {
                for _ in 0..tries {
                    steps.extend([Step::Try(1, Door::Plain), Step::Sleep { ms: gap_ms }]);
                }
            }
            Step::Tour { stops, gap_ms } => {
                for _ in 0..stops {
                    plan = (plan + 1) % script.plans.len();
                    steps.extend([Step::Plan(plan), Step::Drain, Step::Sleep { ms: gap_ms }]);
                }
            }
            Step::Plan(next) => {
                plan = next;
                steps.push(step);
            }
            _ => steps.push(step),
        }
    }
    steps
}
