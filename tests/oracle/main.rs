//! The oracle: random scripts of every verb, played on every limiter, and checked against the contract.
//!
//! It knows only the public API. `script` makes a script, and `run` plays it on a `subject` and keeps a
//! record. `judge` and `line` hold the record to the oracle's own `books`, and `replay` makes its calls
//! again on limiters that must answer alike. `check` does all that, and cuts a failure short.
//! `planted` tests the oracle itself, on limiters that are flawed on purpose.
//!
//! `ORACLE_SECONDS=10` runs each test for that long, from seed `ORACLE_SEED` or 0. With
//! `--nocapture` it prints how often each check ran, and how often it was excused.

mod books;
#[cfg(feature = "calendar")]
mod calendar;
mod check;
mod fault;
mod floors;
mod fronts;
mod judge;
mod limit;
mod line;
mod local;
#[cfg(feature = "redis")]
mod on_redis;
mod planted;
mod quotas;
mod replay;
mod run;
mod script;
mod subject;

use std::collections::BTreeSet;
use std::time::Instant;

use script::{Choices, Front, Kind, Script};
use subject::Make;

const STEPS: usize = 70;
const FRONTS: &[Front] =
    &[Front::Direct, Front::Direct, Front::Trait, Front::RateLimitLayer, Front::WaitLayer];

impl Choices for fastrand::Rng {
    fn below(&mut self, end: u64) -> u64 {
        self.u64(..end)
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.trim().parse().expect("a whole number"))
}

/// Plays `seeds` scripts, and reports the first that breaks each promise.
fn play(kind: Kind, seeds: u64, make: Make<'_>) {
    let (start, seconds) = (Instant::now(), setting("ORACLE_SECONDS"));
    let first_seed = setting("ORACLE_SEED").unwrap_or(0);
    let (mut played, mut steps, mut failures, mut broken) = (0, 0, 0, BTreeSet::new());
    while seconds.map_or(played < seeds, |seconds| start.elapsed().as_secs() < seconds) {
        let seed = first_seed + played;
        let random = &mut fastrand::Rng::with_seed(seed);
        let front = random.pick(FRONTS);
        let script = Script::choose(random, kind, front, STEPS);
        (played, steps) = (played + 1, steps + script.steps.len());
        let Err(failure) = check::check(&script, make) else { continue };
        failures += 1;
        if broken.insert(failure.fault.promise) {
            println!("seed {seed}: {}", check::report(script, failure, make));
        }
    }

    println!("{kind:?}: {played} seeds from {first_seed}, {steps} steps");
    let tallies = fault::TALLIES.take();
    for (promise, fault::Tally { ran, excused }) in &tallies {
        println!("  {promise:<44} ran {ran:>8}, excused {excused:>7}");
    }
    assert!(broken.is_empty(), "{failures} scripts broke {broken:?}");
    floors::check(kind, played, &tallies);
}

#[test]
fn a_rate_limiter_keeps_the_contract() {
    play(Kind::Single, 400, &local::subject);
}

#[test]
fn a_keyed_limiter_keeps_the_contract() {
    play(Kind::Keyed, 120, &local::subject);
}

#[test]
fn a_plan_limiter_keeps_the_contract() {
    play(Kind::Plans, 250, &local::subject);
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn redis_limiters_keep_the_contract_and_answer_as_in_process() {
    let server = on_redis::Server::start();
    play(Kind::Redis, 100, &|script, _, _| on_redis::subject(&server, script));
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn redis_plan_limiters_keep_the_contract_and_answer_as_in_process() {
    let server = on_redis::Server::start();
    play(Kind::RedisPlans, 120, &|script, _, _| on_redis::subject(&server, script));
}
