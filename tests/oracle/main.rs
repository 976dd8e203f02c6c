//! The oracle: random scripts of every verb, played on every limiter, and checked against the contract.
//!
//! It knows only the public API. `script` makes a script, `run` plays it on a `subject`, and
//! `bounds` and `service` check the `history` of each key. A failure is cut short by `shrink`.
//! `planted` tests the oracle itself, on limiters that are flawed on purpose.
//!
//! `ORACLE_SECONDS=10` runs each test for that long, from seed `ORACLE_SEED` or 0. With
//! `--nocapture` it prints how many seeds and steps it ran, and how often each check ran or was excused.

mod bounds;
#[cfg(feature = "calendar")]
mod calendar;
mod fault;
mod history;
mod layers;
mod limit;
mod local;
#[cfg(feature = "redis")]
mod on_redis;
mod planted;
mod probes;
mod quotas;
mod run;
mod script;
mod service;
mod shrink;
mod subject;
mod waiters;

use std::collections::BTreeMap;
use std::time::Instant;

use history::Outcome;
use run::Make;
use script::{Choices, Front, Kind, Script};

const STEPS: usize = 80;
const FRONTS: &[Front] = &[Front::Direct, Front::Direct, Front::RateLimitLayer, Front::WaitLayer];

impl Choices for fastrand::Rng {
    fn below(&mut self, end: u64) -> u64 {
        self.u64(..end)
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.trim().parse().expect("a whole number"))
}

/// Plays `seeds` scripts, and reports the first that breaks each promise.
fn play(kind: Kind, fronts: &[Front], seeds: u64, make: Make<'_>) {
    let (start, seconds) = (Instant::now(), setting("ORACLE_SECONDS"));
    let first_seed = setting("ORACLE_SEED").unwrap_or(0);
    let (mut played, mut steps, mut grants, mut refusals, mut reports) =
        (0, 0, 0, 0, BTreeMap::new());
    while seconds.map_or(played < seeds, |seconds| start.elapsed().as_secs() < seconds) {
        let seed = first_seed + played;
        let random = &mut fastrand::Rng::with_seed(seed);
        let front = random.pick(fronts);
        let script = Script::choose(random, kind, front, STEPS);
        steps += script.steps.len();
        match run::check(&script, make, None) {
            Ok(events) => {
                for request in events.iter().filter_map(|event| event.request()) {
                    grants += u64::from(request.outcome == Outcome::Granted);
                    refusals += u64::from(matches!(request.outcome, Outcome::Refused(_)));
                }
            }

            Err(fault) => {
                let report = || format!("seed {seed}: {}", shrink::report(script, &fault, make));
                reports.entry(fault.promise).or_insert_with(report);
            }
        }
        played += 1;
    }

    println!("{kind:?}: {played} seeds, {steps} steps, {grants} grants, {refusals} refusals");
    for (promise, fault::Tally { ran, excused }) in fault::TALLIES.take() {
        println!("  {promise:<48} ran {ran:>7}, excused {excused:>7}");
    }
    assert!(reports.is_empty(), "\n{}", reports.into_values().collect::<Vec<_>>().join("\n"));
    assert!(grants > 3 * played && refusals > played, "the scripts do too little");
}

#[test]
fn a_rate_limiter_keeps_the_contract() {
    play(Kind::Single, FRONTS, 400, &local::subject);
}

#[test]
fn a_keyed_limiter_keeps_the_contract() {
    play(Kind::Keyed, FRONTS, 250, &local::subject);
}

#[test]
fn a_plan_limiter_keeps_the_contract() {
    play(Kind::Plans, FRONTS, 600, &local::subject);
}

#[cfg(feature = "redis")]
fn play_on_redis(kind: Kind, fronts: &[Front], seeds: u64) {
    let server = on_redis::Server::start();
    play(kind, fronts, seeds, &|script, first, clock| {
        on_redis::subject(&server, script, clock, first)
    });
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn redis_limiters_keep_the_contract() {
    play_on_redis(Kind::Redis, FRONTS, 80);
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn redis_plan_limiters_keep_the_contract() {
    play_on_redis(Kind::RedisPlans, FRONTS, 80);
}

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn plans_get_the_same_answers_in_process_and_on_redis() {
    play_on_redis(Kind::Twins, &[Front::Direct], 80);
}
