//! Quotas and plans, as `Display` and serde wrote them.

use std::fmt::Debug;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tickbucket::{ManualClock, Plan, PlanLimiter, Quota, RateLimiter};

use crate::fixture::Time;

#[derive(Deserialize)]
struct File {
    at: Time,
    quotas: Vec<Line>,
    plans: Vec<Line>,
}

#[derive(Deserialize)]
struct Line {
    text: String,
    json: String,
    means: String,
}

/// The rate and the burst, what a new limiter has, and how long a limiter that is spent refuses for.
pub fn quota_meaning(quota: Quota, clock: ManualClock) -> String {
    let limiter = RateLimiter::with_clock(quota, clock);
    let stored = limiter.available();
    _ = limiter.try_acquire_n(stored.max(1));
    let next = match limiter.try_acquire() {
        Ok(()) => "at once".into(),
        Err(denied) => denied
            .retry_after()
            .map_or("never".into(), |wait| format!("in {} us", wait.as_micros())),
    };
    format!(
        "rate {:.9e}, burst {:.3}, starts with {stored}, next {next}",
        quota.rate(),
        quota.burst()
    )
}

/// What each quota has left after a request that costs 3, and when it is full again.
pub fn plan_meaning(plan: &Plan, clock: ManualClock) -> String {
    let receipt = PlanLimiter::<u64, _>::with_clock(clock).spend(&7, plan, 3);
    receipt.result().unwrap();
    let balances = (receipt.balances().iter()).map(|left| {
        format!("{} left, full in {} ms", left.remaining(), left.full_after().as_millis())
    });
    balances.collect::<Vec<_>>().join("; ")
}

fn open<T: FromStr<Err: Debug> + DeserializeOwned + PartialEq + Debug>(line: &Line) -> T {
    let parsed = line.text.parse().unwrap_or_else(|error| panic!("{}: {error:?}", line.text));
    assert_eq!(serde_json::from_str::<T>(&line.json).unwrap(), parsed);
    parsed
}

#[test]
fn text_opens_with_its_meaning() {
    let file: File = toml::from_str(include_str!("text.toml")).unwrap();
    let clock = ManualClock::new();
    clock.set(file.at.0);
    for line in &file.quotas {
        assert_eq!(quota_meaning(open(line), clock.clone()), line.means, "{}", line.text);
    }
    for line in &file.plans {
        assert_eq!(plan_meaning(&open(line), clock.clone()), line.means, "{}", line.text);
    }
}
