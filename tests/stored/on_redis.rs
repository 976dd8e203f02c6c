//! Values on Redis, opened by a `RedisLimiter` or a `RedisPlanLimiter`.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, advance};

use crate::Server;
use crate::fixture::{self, Answer, Limit, Step, Time};
use crate::mock_time::MockTime;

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

/// Stores `value` in an empty server, and takes the steps.
pub async fn answers(server: &Server, value: &Value, steps: &[Step]) -> Vec<Answer> {
    let (mut time, started) = (MockTime::new(server), Instant::now());
    let [seconds, micros]: [u64; 2] =
        script("return redis.call('TIME')").query_async(&mut time).await.unwrap();
    let start = Duration::from_secs(seconds) + Duration::from_micros(micros);
    let mut set = script("redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])");
    set.arg(value.bytes.to_vec()).arg((value.expires.0 - start).as_millis() as u64);
    set.exec_async(&mut time).await.unwrap();

    let mut answers = Vec::new();
    for step in steps {
        advance(step.at.0 - start - started.elapsed()).await;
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
        let answers = answers(&server, &fixture.stored, &fixture.steps).await;
        faults.extend(fixture::faults(&fixture.name, &fixture.steps, &answers));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
