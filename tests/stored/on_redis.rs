//! Values on Redis, and rows that are restored there, opened by a `RedisLimiter` or a `RedisPlanLimiter`.

use std::collections::BTreeSet;

use serde::Deserialize;
use tokio::time::{Instant, advance};

use crate::Server;
use crate::fixture::{self, Answer, Limit, Step, Time};
use crate::mock_time::{MockTime, START};
use crate::rows;

#[derive(Deserialize)]
pub struct Value {
    #[serde(flatten)]
    bytes: Bytes,
    expires: Time,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Bytes {
    Text(String),
    Hex(String),
}

impl Bytes {
    fn to_vec(&self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.as_bytes().to_vec(),
            Self::Hex(hex) => {
                let digits: String = hex.split_whitespace().collect();
                let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
                (0..digits.len()).step_by(2).map(byte).collect()
            }
        }
    }
}

/// A script on the key, since only scripts see the mock's time and its expiries.
fn script(source: &str) -> redis::Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(source).arg(1).arg("tickbucket:test:k");
    command
}

/// Takes the steps on a server whose time began at `started`.
async fn answers(time: &MockTime, started: Instant, steps: &[Step]) -> Vec<Answer> {
    let mut answers = Vec::new();
    for step in steps {
        advance(step.at.0 - START - started.elapsed()).await;
        // Each step has a new instance, which remembers nothing and so must ask the server.
        answers.push(match step.limit() {
            Limit::Lone(text) => {
                let limiter = time.limiter(text);
                let tried = match step.cost() {
                    Some(cost) => Some(limiter.try_acquire_n("k", cost).await.map(drop)),
                    None => None,
                };
                Answer { tried, remaining: limiter.available("k").await.map(|left| vec![left]) }
            }
            Limit::Plan(plan) => {
                let limiter = time.plan_limiter();
                let tried = match step.cost() {
                    Some(cost) => Some(limiter.try_acquire_n("k", &plan, cost).await.map(drop)),
                    None => None,
                };
                Answer {
                    tried,
                    remaining: limiter.balances("k", &plan).await.map(fixture::remaining),
                }
            }
        });
    }
    answers
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn values_open_with_their_balances() {
    let (server, mut faults) = (Server::start(), Vec::new());
    for fixture in fixture::read(include_str!("redis.toml")) {
        let (mut time, started) = (MockTime::new(&server), Instant::now());
        let value: Value = fixture.stored;
        let mut set = script("redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])");
        set.arg(value.bytes.to_vec()).arg((value.expires.0 - START).as_millis() as u64);
        set.exec_async(&mut time).await.unwrap();
        let answers = answers(&time, started, &fixture.steps).await;
        faults.extend(fixture::faults(&fixture.name, &fixture.steps, &answers));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn rows_open_with_their_balances_however_often_they_are_restored() {
    let (server, mut faults) = (Server::start(), Vec::new());
    for (fixture, restores) in rows::fixtures().iter().flat_map(|it| [(it, 1), (it, 2)]) {
        // Each lone quota is a limiter of its own, and all plans share one.
        let lone = |step: &Step| match step.limit() {
            Limit::Lone(text) => Some(text.to_owned()),
            Limit::Plan(_) => None,
        };
        for limit in BTreeSet::from_iter(fixture.steps.iter().map(lone)) {
            let (time, started) = (MockTime::new(&server), Instant::now());
            advance(fixture.steps[0].at.0 - START).await;
            for row in (0..restores).flat_map(|_| &fixture.stored) {
                match &limit {
                    Some(text) => time.limiter(text).restore("k", &row.usage()).await.unwrap(),
                    None => time.plan_limiter().restore("k", &row.usage()).await.unwrap(),
                }
            }
            for step in fixture.steps.iter().filter(|step| lone(step) == limit) {
                let steps = std::slice::from_ref(step);
                faults.extend(fixture::faults(
                    &fixture.name,
                    steps,
                    &answers(&time, started, steps).await,
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
