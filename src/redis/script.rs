//! What is sent to the script, and what it answers.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{RedisResult, Script};

use super::link::Connection;
use crate::arithmetic::{Rules, TickLength};
use crate::error::{Denied, Reason};
use crate::quota::{CENTURY, Policy, Quota, QuotaError};

const SOURCE: &str = include_str!("decide.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Lua's numbers have 53 bits. With this many spent on the burst, a call rounds by less than a
/// millionth of a permit.
const MAX_BURST: f64 = (1_u64 << 32) as f64;

/// A quota as the script takes it.
pub(super) struct Terms {
    pub(super) quota: Quota,
    /// Answers what needs no server.
    rules: Rules,
    /// The script's first five arguments.
    arguments: [String; 5],
    horizon_permits: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) permits: u64,
    pub(super) max_wait: Duration,
    /// How many more to take, as far as they are stored.
    pub(super) batch_permits: u64,
}

pub(super) struct Reply {
    pub(super) wait: Duration,
    pub(super) batch_permits: u64,
    /// What is stored after the grant, and how long after it one more permit can be had.
    pub(super) left_permits: u64,
    pub(super) until_more: Duration,
}

impl Terms {
    pub(super) fn new(quota: Quota) -> Result<Self, QuotaError> {
        let rules = Rules::for_keys(&quota, TickLength::NANOSECOND)?;
        let century_permits = quota.rate() * CENTURY.as_secs_f64();
        let (span_permits, horizon_permits) = match quota.policy {
            Policy::Leaky { queue } => (f64::from(queue) + 1.0, f64::from(queue) + 1.0),
            _ => (quota.burst(), century_permits),
        };
        let most = MAX_BURST.min(century_permits.floor());
        if rules.keeps_count() && span_permits > most {
            let range = format!("at most {most} permits on Redis (2^32, or a century's worth)");
            return Err(QuotaError::out_of_range("burst or queue", span_permits, range));
        }
        let cost = quota.period.as_nanos() as f64 / 1000.0;
        let rate = quota.earned_permits();
        let upfront = if quota.policy == Policy::PayFirst { cost } else { 0.0 };
        let arguments = [cost, rate, quota.burst() * cost, upfront, horizon_permits * cost];
        Ok(Self {
            quota,
            rules,
            arguments: arguments.map(|number| number.to_string()),
            horizon_permits,
        })
    }

    /// Whether the request needs the server. Refuses one that no amount of waiting would allow.
    pub(super) fn admit(&self, permits: u64) -> Result<bool, Denied> {
        self.rules.admit(permits)?;
        let is_charged = permits > 0 && self.rules.keeps_count();
        if is_charged && permits as f64 > self.horizon_permits {
            return Err(Denied::new(Reason::BeyondHorizon, None));
        }
        Ok(is_charged)
    }

    /// The time that `permits` take to earn.
    pub(super) fn earning_time(&self, permits: u64) -> Duration {
        Duration::try_from_secs_f64(permits as f64 / self.quota.rate()).unwrap_or(Duration::MAX)
    }

    /// How much longer a request waits for being `permits` larger.
    pub(super) fn upfront_time(&self, permits: u64) -> Duration {
        if self.quota.policy == Policy::PayFirst {
            self.earning_time(permits)
        } else {
            Duration::ZERO
        }
    }

    /// One round trip, and one more if the server has forgotten the script.
    pub(super) async fn decide(
        &self,
        mut connection: Connection,
        name: &str,
        request: Request,
    ) -> RedisResult<Result<Reply, Denied>> {
        let connection = &mut connection;
        let max_wait_micros = request.max_wait.min(CENTURY).as_micros() as u64;
        let command = |verb: &str, script: &str| {
            let mut command = redis::cmd(verb);
            command.arg(script).arg(1).arg(name).arg(&self.arguments);
            command.arg(&[request.permits, max_wait_micros, request.batch_permits]);
            command
        };
        // `EVAL` also loads the script. `SCRIPT LOAD` would fail while any node of a cluster is down.
        let (verdict, wait_micros, batch_permits, left_permits, until_more_micros): (
            u8,
            u64,
            u64,
            u64,
            u64,
        ) = match command("EVALSHA", SCRIPT.get_hash()).query_async(connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                command("EVAL", SOURCE).query_async(connection).await
            }
            reply => reply,
        }?;
        let (wait, until_more) =
            (Duration::from_micros(wait_micros), Duration::from_micros(until_more_micros));
        Ok(match verdict {
            0 => Ok(Reply { wait, batch_permits, left_permits, until_more }),
            1 => Err(Denied::new(Reason::NotYet, Some(wait))),
            2 => Err(Denied::new(self.rules.overflow_reason(), Some(wait))),
            3 => Err(Denied::new(Reason::UnknownFormat, None)),
            _ => Err(Denied::new(Reason::DamagedState, None)),
        })
    }
}
