//! What is sent to the scripts, and how their replies are read.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use redis::{Cmd, ErrorKind, RedisError, RedisResult, Value};

use super::key_state::{KeyState, duration};
use super::link::{Deadline, Link};
use super::reply::Reply;
use super::terms::{ScriptUnits, Terms};
use super::windows::{LISTED_STARTS, WindowStarts};
use crate::error::{Denied, Reason};
use crate::quota::{CENTURY, Policy};
use crate::units::Timestamp;

static DECIDE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("decide.lua")));
static PLAN: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("begin.lua"),
        include_str!("buckets.lua"),
        include_str!("read_key.lua"),
        include_str!("plan.lua")
    ))
});

// The verdicts that a script's reply starts with.
const GRANTED: u8 = 0;
const NOT_YET: u8 = 1;
const NO_ROOM: u8 = 2;
const UNKNOWN_FORMAT: u8 = 3;
const NEEDS_WINDOWS: u8 = 5;

/// How often a call is sent before it gives up on having the calendar windows that the server needs.
/// A second sending covers a server whose clock is far from ours, and a third the end of a long wait.
/// More are needed only if another instance changes the key in between.
const MAX_WINDOW_LISTS: usize = 5;

/// What a script is asked to do to a key.
#[derive(Clone, Copy)]
pub(super) enum ScriptCall {
    /// Takes `permits` if they are due within `max_wait`, and up to `batch_permits` more that are stored.
    Take {
        permits: u64,
        max_wait: Duration,
        batch_permits: u64,
    },
    Charge {
        permits: u64,
    },
    Refund {
        permits: u64,
    },
    /// A refund that leaves out fixed windows which began after `paid_at`, and may give a call back.
    Return {
        permits: u64,
        calls: u64,
        paid_at: Timestamp,
    },
    Look,
    Pause {
        length: Duration,
    },
}

struct Script {
    source: &'static str,
    hash: String,
}

impl ScriptCall {
    pub(super) fn take(permits: u64, max_wait: Duration) -> Self {
        Self::Take { permits, max_wait, batch_permits: 0 }
    }

    /// Makes the call on the key called `name`. Without `terms`, which only a pause may lack, the key
    /// stays on the plan that it has.
    ///
    /// It is one round trip. It takes another if the server has forgotten the script, if a lone quota
    /// finds a format that `decide.lua` does not read, or if the server needs other calendar windows.
    pub(super) async fn send(
        self,
        link: &Link,
        name: &str,
        terms: Option<&Terms>,
        deadline: Deadline,
    ) -> RedisResult<Reply> {
        if let Self::Take { permits, max_wait, batch_permits } = self
            && let Some(terms @ Terms { decide_arguments: Some(arguments), .. }) = terms
        {
            let reply = DECIDE.run(link, name, deadline, |command| {
                let is_try = max_wait.is_zero() && batch_permits == 0;
                if is_try && permits == 1 && terms.quota().policy == Policy::PayFirst {
                    command.arg(&arguments[..3]);
                } else {
                    command.arg(arguments).arg(permits);
                }
                if !is_try {
                    command.arg(&[max_wait.min(CENTURY).as_micros() as u64, batch_permits]);
                }
            });
            let reply = read_decide_reply(terms, &reply.await?).ok_or_else(unreadable)?;
            if !reply.outcome.is_err_and(|denied| denied.reason() == Reason::UnknownFormat) {
                return Ok(reply);
            }
        }
        let mut span_micros = None;
        for _ in 0..MAX_WINDOW_LISTS {
            let reply = PLAN.run(link, name, deadline, |command| {
                self.add_plan_arguments(command, terms, span_micros);
            });
            let Value::BulkString(bytes) = reply.await? else { break };
            let mut numbers = bytes.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
            match numbers.next().ok_or_else(unreadable)? as u8 {
                NEEDS_WINDOWS => span_micros = numbers.next().zip(numbers.next()),
                verdict => {
                    return self.read_plan_reply(terms, verdict, numbers).ok_or_else(unreadable);
                }
            }
        }
        Err(unreadable())
    }

    /// `span_micros` is the stretch of time whose calendar windows the server has asked for. Until it
    /// asks, it is sent those around this machine's own time.
    fn add_plan_arguments(
        self,
        command: &mut Cmd,
        terms: Option<&Terms>,
        span_micros: Option<(f64, f64)>,
    ) {
        let (verb, permits, calls, verb_micros, batch_permits) = match self {
            Self::Take { permits, max_wait, batch_permits } => {
                (0, permits, 1, max_wait.min(CENTURY).as_micros() as u64, batch_permits)
            }
            Self::Charge { permits } => (1, permits, 0, 0, 0),
            Self::Refund { permits } => (2, permits, 0, 0, 0),
            Self::Return { permits, calls, paid_at } => {
                (3, permits, calls, paid_at.as_nanos() / 1000, 0)
            }
            Self::Look => (4, 0, 0, 0, 0),
            Self::Pause { length } => (5, 0, 0, length.as_nanos().div_ceil(1000) as u64, 0),
        };
        let mut call = [0; 34];
        (call[0], call[1]) = (verb, terms.is_some_and(|terms| !terms.is_plan).into());
        let numbers = [permits, calls, verb_micros, batch_permits]
            .map(|number| (number as f64).to_le_bytes());
        call[2..].copy_from_slice(numbers.as_flattened());
        command.arg(terms.map_or(&[][..], |terms| &terms.packed)).arg(&call[..]);

        let Some(terms) = terms else { return };
        for calendar in terms.counted().filter_map(|index| terms.plan.quotas()[index].calendar()) {
            let (from_micros, to_micros) = span_micros.unwrap_or_else(|| {
                let now_micros =
                    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as f64;
                (now_micros, now_micros)
            });
            command
                .arg(&WindowStarts::Calendar(calendar).packed_starts(from_micros, to_micros)[..]);
        }
    }

    /// Reads the numbers that follow the verdict:
    ///
    /// - the wait;
    /// - a detail: the size of a grant's batch, or which quota has no room for more debt;
    /// - the three times of a [`KeyState`];
    /// - the deficit of each counted quota;
    /// - for each window from an earlier plan that binds a quota: which quota that is, and the window's
    ///   use, allowance and starts.
    fn read_plan_reply(
        self,
        terms: Option<&Terms>,
        verdict: u8,
        mut numbers: impl Iterator<Item = f64>,
    ) -> Option<Reply> {
        if verdict > NO_ROOM {
            return Some(unreadable_value(verdict));
        }
        let Some(terms) = terms else { return Some(Reply::new(Ok(Duration::ZERO))) };
        let (wait, detail) = (duration(numbers.next()?), numbers.next()?);
        let mut state = KeyState::new(numbers.next()?, numbers.next()?, numbers.next()?);
        for index in terms.counted() {
            state.add_bucket(terms, index, numbers.next()?);
        }
        while let Some(bound) = numbers.next() {
            let (permits, mut starts) = (numbers.next().zip(numbers.next())?, [0.0; LISTED_STARTS]);
            for start in &mut starts {
                *start = numbers.next()?;
            }
            state.add_binding_window(terms, terms.counted().nth(bound as usize)?, permits, starts);
        }
        let (reason, wait, index) = match (verdict, self) {
            (GRANTED, _) => {
                return Some(Reply {
                    batch_permits: detail as u64,
                    ..Reply::with_state(Ok(wait), state)
                });
            }
            // The script estimates calendar windows that it was not sent, and the state does not.
            (NOT_YET, Self::Take { permits, .. }) => {
                let (wait, index) = state.wait_for(permits);
                (Reason::NotYet, wait, index)
            }
            (_, Self::Take { .. }) => {
                let index = terms.counted().nth(detail as usize)?;
                (terms.overflow_reason(index), wait, index)
            }
            _ => (Reason::BeyondHorizon, wait, terms.counted().nth(detail as usize)?),
        };
        Some(Reply::with_state(Err(terms.blame(Denied::new(reason, Some(wait)), index)), state))
    }
}

/// The header of `decide.lua` describes the reply's two forms.
fn read_decide_reply(terms: &Terms, reply: &Value) -> Option<Reply> {
    // A steady bucket does not depend on the time of day, so the reply's moment can count as zero.
    let state = |held_micros, deficit_units| {
        let mut state = KeyState::new(0.0, held_micros, 0.0);
        state.add_bucket(terms, 0, deficit_units);
        state
    };
    if let Value::Int(deficit_units) = reply {
        return Some(Reply::with_state(Ok(Duration::ZERO), state(0.0, *deficit_units as f64)));
    }
    let mut numbers = reply.as_sequence()?.iter().map_while(|value| match value {
        Value::Int(number) => Some(*number as f64),
        other => redis::from_redis_value_ref(other).ok(),
    });
    let (verdict, wait_micros, detail) = (numbers.next()? as u8, numbers.next()?, numbers.next()?);
    let refusal = |reason| Err(Denied::new(reason, Some(duration(wait_micros))));
    let (outcome, held_micros, batch_permits) = match verdict {
        GRANTED => (Ok(duration(wait_micros)), wait_micros, detail as u64),
        NOT_YET => (refusal(Reason::NotYet), detail, 0),
        NO_ROOM => (refusal(terms.overflow_reason(0)), detail, 0),
        _ => return Some(unreadable_value(verdict)),
    };
    let deficit_units =
        numbers.next()? * ScriptUnits::of(&terms.quota()).cost + numbers.next()? / 1024.0;
    Some(Reply { batch_permits, ..Reply::with_state(outcome, state(held_micros, deficit_units)) })
}

fn unreadable_value(verdict: u8) -> Reply {
    let reason =
        if verdict == UNKNOWN_FORMAT { Reason::UnknownFormat } else { Reason::DamagedState };
    Reply::new(Err(Denied::new(reason, None)))
}

fn unreadable() -> RedisError {
    (ErrorKind::UnexpectedReturnType, "the script's reply cannot be read").into()
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().into() }
    }

    async fn run(
        &self,
        link: &Link,
        name: &str,
        deadline: Deadline,
        add_arguments: impl Fn(&mut Cmd),
    ) -> RedisResult<Value> {
        let (mut verb, mut script) = ("EVALSHA", self.hash.as_str());
        loop {
            let mut command = Cmd::with_capacity(12, 256 + name.len());
            add_arguments(command.arg(verb).arg(script).arg(1).arg(name));
            match link.send(name, &command, deadline).await {
                // `EVAL` also loads the script, and unlike `SCRIPT LOAD` goes only to the key's node.
                Err(error) if error.code() == Some("NOSCRIPT") && verb == "EVALSHA" => {
                    (verb, script) = ("EVAL", self.source);
                }
                reply => return reply,
            }
        }
    }
}
