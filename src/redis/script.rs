//! What is sent to the scripts, and what they answer.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, ErrorKind, RedisResult, Value};

use super::link::{Deadline, Link, Message};
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::quota::CENTURY;

static DECIDE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("decide.lua")));
static PLAN: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("plan.lua")));

/// The whole permits that a quota has left for a key, and how long it is until it has one more.
/// That is zero if it is full.
pub(crate) type Standing = (u64, Duration);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Take,
    Charge,
    Refund,
    Look,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) verb: Verb,
    pub(super) permits: u64,
    pub(super) max_wait: Duration,
    /// How many more to take, as far as they are stored.
    pub(super) batch_permits: u64,
}

pub(super) struct Reply {
    /// How long it is until the permits are due.
    pub(super) outcome: Result<Duration, Denied>,
    pub(super) batch_permits: u64,
    /// In the order of the quotas. A quota that is past the end has no known standing either.
    pub(super) standings: Vec<Option<Standing>>,
}

struct Script {
    source: &'static str,
    hash: String,
}

impl Request {
    pub(super) fn new(verb: Verb, permits: u64) -> Self {
        Self { verb, permits, max_wait: Duration::ZERO, batch_permits: 0 }
    }

    /// One round trip. It takes another if the server has forgotten the script, or if a lone quota
    /// finds what a plan or a fixed window wrote.
    pub(super) async fn send(
        self,
        link: &Link,
        name: &str,
        terms: &Terms,
        deadline: Deadline,
    ) -> RedisResult<Reply> {
        let max_wait_micros = self.max_wait.min(CENTURY).as_micros() as u64;
        // A charge that runs twice takes too much, which is safe. A refund would give too much.
        let may_repeat = self.verb != Verb::Refund;
        if let (Verb::Take, Some(arguments)) = (self.verb, &terms.decide_arguments) {
            let reply = DECIDE.run(link, name, may_repeat, deadline, |command| {
                command.arg(arguments).arg(self.permits);
                if max_wait_micros > 0 || self.batch_permits > 0 {
                    command.arg(&[max_wait_micros, self.batch_permits]);
                }
            });
            let mut reply = self.read(terms, &reply.await?)?;
            match reply.outcome {
                Ok(_) => return Ok(reply),
                Err(denied) if denied.reason() == Reason::UnknownFormat => {}
                Err(_) => {
                    // This script leaves the standing out of a refusal.
                    reply.standings.clear();
                    return Ok(reply);
                }
            }
        }
        let verb = match self.verb {
            Verb::Take => "take",
            Verb::Charge => "charge",
            Verb::Refund => "refund",
            Verb::Look => "look",
        };
        let reply = PLAN.run(link, name, may_repeat, deadline, |command| {
            command.arg(&terms.packed[..]).arg(verb).arg(self.permits);
            if !terms.is_plan {
                command.arg(&[max_wait_micros, self.batch_permits]);
            }
        });
        self.read(terms, &reply.await?)
    }

    fn read(self, terms: &Terms, reply: &Value) -> RedisResult<Reply> {
        let unreadable = || (ErrorKind::UnexpectedReturnType, "the script's reply cannot be read");
        let values = reply.as_sequence().unwrap_or_default();
        let mut numbers = values.iter().map_while(|value| match value {
            Value::Int(number) => u64::try_from(*number).ok(),
            _ => None,
        });
        let mut next = || numbers.next().ok_or_else(unreadable);
        // The detail is the size of a grant's batch, or which of the counted quotas refuses.
        let (verdict, wait, detail) = (next()?, Duration::from_micros(next()?), next()?);
        let reason = match verdict {
            0..=2 => None,
            3 => Some(Reason::UnknownFormat),
            _ => Some(Reason::DamagedState),
        };
        if let Some(reason) = reason {
            return Ok(Reply::refusal(Denied::new(reason, None)));
        }
        let mut standings = vec![None; terms.plan.quotas().len()];
        for index in terms.counted() {
            standings[index] = Some((next()?, Duration::from_micros(next()?)));
        }
        if verdict == 0 {
            return Ok(Reply { outcome: Ok(wait), batch_permits: detail, standings });
        }
        let index = terms.counted().nth(detail as usize).ok_or_else(unreadable)?;
        let reason = match (verdict, self.verb) {
            (1, _) => Reason::NotYet,
            (_, Verb::Take) => terms.overflow_reason(index),
            _ => Reason::BeyondHorizon,
        };
        Ok(Reply {
            standings,
            ..Reply::refusal(terms.blame(Denied::new(reason, Some(wait)), index))
        })
    }
}

impl Reply {
    /// A grant that needed no trip.
    pub(super) const GRANT: Self =
        Self { outcome: Ok(Duration::ZERO), batch_permits: 0, standings: Vec::new() };

    pub(super) fn refusal(denied: Denied) -> Self {
        Self { outcome: Err(denied), ..Self::GRANT }
    }

    /// That of the quota with the least left, and of those the one that is slowest to have more.
    pub(super) fn standing(&self) -> Option<Standing> {
        let standings = self.standings.iter().flatten().copied();
        standings.min_by_key(|&(left, until_more)| (left, std::cmp::Reverse(until_more)))
    }
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().into() }
    }

    async fn run(
        &self,
        link: &Link,
        name: &str,
        may_repeat: bool,
        deadline: Deadline,
        add_arguments: impl Fn(&mut Cmd),
    ) -> RedisResult<Value> {
        let (mut verb, mut script) = ("EVALSHA", self.hash.as_str());
        loop {
            let mut command = Cmd::with_capacity(12, 256 + name.len());
            add_arguments(command.arg(verb).arg(script).arg(1).arg(name));
            match link.send(name, Message { command: &command, may_repeat, deadline }).await {
                // `EVAL` also loads the script, and unlike `SCRIPT LOAD` goes only to the key's node.
                Err(error) if error.code() == Some("NOSCRIPT") && verb == "EVALSHA" => {
                    (verb, script) = ("EVAL", self.source);
                }
                reply => return reply,
            }
        }
    }
}
