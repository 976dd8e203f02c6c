//! Rows of usage, restored into a `KeyedLimiter` or a `PlanLimiter`.

use std::collections::HashMap;

use serde::Deserialize;
use tickbucket::{KeyedLimiter, ManualClock, PlanLimiter, Timestamp, Usage};

use crate::fixture::{self, Answer, Fixture, Limit, Step};
use crate::quota;

const KEY: &u64 = &7;

#[derive(Deserialize)]
pub struct Row {
    quota: String,
    permits: u64,
    at_nanos: u64,
}

impl Row {
    pub fn usage(&self) -> Usage {
        Usage::new(quota(&self.quota), self.permits, Timestamp::from_nanos(self.at_nanos)).unwrap()
    }
}

/// Restores `rows` at the time of the first step, into one `PlanLimiter` and into a `KeyedLimiter`
/// for each lone quota, and then takes the steps.
pub fn answers(rows: &[&Row], steps: &[Step]) -> Vec<Answer> {
    let clock = ManualClock::new();
    clock.set(steps[0].at.0);
    let plans = PlanLimiter::<u64, _>::with_clock(clock.clone());
    let mut lone = HashMap::new();
    for step in steps {
        if let Limit::Lone(text) = step.limit() {
            lone.insert(
                text,
                KeyedLimiter::<u64, _>::with_clock(quota(text), clock.clone()).unwrap(),
            );
        }
    }
    for row in rows {
        let usage = row.usage();
        plans.restore(KEY, &usage).unwrap();
        lone.values().for_each(|limiter| limiter.restore(KEY, &usage).unwrap());
    }
    let answer = |step: &Step| {
        clock.set(step.at.0);
        match step.limit() {
            Limit::Lone(text) => Answer {
                tried: step.cost().map(|cost| lone[text].try_acquire_n(KEY, cost)),
                remaining: Ok(vec![lone[text].available(KEY)]),
            },
            Limit::Plan(plan) => Answer {
                tried: step.cost().map(|cost| plans.try_acquire_n(KEY, &plan, cost)),
                remaining: Ok(fixture::remaining(plans.balances(KEY, &plan))),
            },
        }
    };
    steps.iter().map(answer).collect()
}

pub fn fixtures() -> Vec<Fixture<Vec<Row>>> {
    fixture::read(include_str!("rows.toml"))
}

fn faults(fixture: &Fixture<Vec<Row>>, restores: usize, first_step: usize) -> Vec<String> {
    let rows: Vec<_> = (0..restores).flat_map(|_| &fixture.stored).collect();
    let steps = &fixture.steps[first_step..];
    fixture::faults(&fixture.name, steps, &answers(&rows, steps))
}

#[test]
fn rows_open_with_their_balances() {
    let faults: Vec<_> = fixtures().iter().flat_map(|fixture| faults(fixture, 1, 0)).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn rows_that_are_restored_twice_count_once() {
    let faults: Vec<_> = fixtures().iter().flat_map(|fixture| faults(fixture, 2, 0)).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn rows_that_are_restored_later_give_the_same_answers() {
    let mut found = Vec::new();
    for fixture in fixtures() {
        let looks = fixture.steps.iter().take_while(|step| step.cost().is_none()).count();
        for first_step in 1..fixture.steps.len().min(looks + 1) {
            found.extend(faults(&fixture, 1, first_step));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn rows_may_be_restored_in_any_order() {
    let (mut found, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for mut fixture in (0..8).flat_map(|_| fixtures()) {
        random.shuffle(&mut fixture.stored);
        found.extend(faults(&fixture, 1, 0));
    }
    assert!(found.is_empty(), "{found:#?}");
}
