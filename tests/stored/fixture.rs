//! A stored key, and the answers that it must give.

use std::time::Duration;

use serde::Deserialize;
use tickbucket::{Balance, Denied, Plan, Reason};

#[derive(Deserialize)]
pub struct Fixture<Stored> {
    pub name: String,
    pub stored: Stored,
    pub steps: Vec<Step>,
}

/// A look at the key's balance, after a try if the step has one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub at: Time,
    quota: Option<String>,
    plan: Option<String>,
    granted: Option<u64>,
    refused: Option<u64>,
    v0_1: String,
    v0_2: Option<String>,
    why: Option<String>,
}

/// The time since the Unix epoch.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

/// What a step's calls are made under.
pub enum Limit<'a> {
    /// The text of the quota of a `KeyedLimiter` or a `RedisLimiter`.
    Lone(&'a str),
    Plan(Plan),
}

pub struct Answer {
    pub tried: Option<Result<(), Denied>>,
    pub remaining: Result<Vec<u64>, Denied>,
}

pub fn read<Stored: for<'de> Deserialize<'de>>(text: &str) -> Vec<Fixture<Stored>> {
    #[derive(Deserialize)]
    struct File<Stored> {
        fixture: Vec<Fixture<Stored>>,
    }
    toml::from_str::<File<Stored>>(text).unwrap().fixture
}

pub fn remaining(balances: Vec<Balance>) -> Vec<u64> {
    balances.iter().map(Balance::remaining).collect()
}

/// Describes each answer that is not its step's.
pub fn faults(name: &str, steps: &[Step], answers: &[Answer]) -> Vec<String> {
    assert_eq!(steps.len(), answers.len());
    let fault = |(step, answer): (&Step, &Answer)| {
        let at = jiff::Timestamp::UNIX_EPOCH + step.at.0;
        let limit = step.quota.as_ref().or(step.plan.as_ref()).unwrap();
        step.fault(answer).map(|fault| format!("{name}: at {at}, under {limit}: {fault}"))
    };
    steps.iter().zip(answers).filter_map(fault).collect()
}

impl Step {
    pub fn limit(&self) -> Limit<'_> {
        match (&self.quota, &self.plan) {
            (Some(quota), None) => Limit::Lone(quota),
            (None, Some(plan)) => Limit::Plan(plan.parse().unwrap()),
            _ => panic!("a step has either a quota or a plan"),
        }
    }

    /// The permits to try for.
    pub fn cost(&self) -> Option<u64> {
        self.granted.or(self.refused)
    }

    fn fault(&self, answer: &Answer) -> Option<String> {
        assert_eq!(self.v0_2.is_some(), self.why.is_some(), "a new answer needs its reason");
        let tried = answer.tried.map(|tried| tried.map_err(|denied| denied.reason()));
        let expected = self.granted.map(|_| Ok(())).or(self.refused.map(|_| Err(Reason::NotYet)));
        if tried != expected {
            return Some(format!("the try gave {tried:?}, and not {expected:?}"));
        }
        let expected = self.v0_2.as_ref().unwrap_or(&self.v0_1);
        let left = answer.remaining_text();
        (left != *expected).then(|| format!("{left} left, and not {expected}"))
    }
}

impl Answer {
    pub fn remaining_text(&self) -> String {
        let text = |permits: &u64| match *permits {
            u64::MAX => "unlimited".into(),
            permits => permits.to_string(),
        };
        match &self.remaining {
            Ok(remaining) => remaining.iter().map(text).collect::<Vec<_>>().join("; "),
            Err(denied) => format!("{denied:?}"),
        }
    }
}

impl TryFrom<String> for Time {
    type Error = jiff::Error;

    fn try_from(text: String) -> Result<Self, jiff::Error> {
        Ok(Self(text.parse::<jiff::Timestamp>()?.as_duration().unsigned_abs()))
    }
}
