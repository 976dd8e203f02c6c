//! What is sent to `script.lua`, and how its reply is read.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, RedisResult};

use super::counts::rounded_up;
use super::link::{Deadline, Link};
use super::value::{FOREVER_MICROS, Reader, Record, VERSION, Value, micros, put, timestamp};
use crate::account::{Account, Now};
use crate::bucket::PreparedQuota;
use crate::demand::Load;
use crate::error::{Denied, Reason};
use crate::plan::{Plan, Receipt, ReceiptPlan, Serials};
use crate::quota::Policy;
use crate::units::Timestamp;

const SOURCE: &str = include_str!("script.lua");
/// The server's clock moves in steps of this.
pub(super) const MICROSECOND: Duration = Duration::from_micros(1);
/// Where a value with no hold has the time of its first count.
const FIRST_TIME_AT: usize = 26;
/// How long a reply is trusted. Another instance may reset the key, resume it or give permits back.
pub(super) const COPY_LIFE: Duration = Duration::from_secs(3);
/// In place of [`Verb::Take`], if the script may take its shortcut.
const PLAIN_TRY: u8 = 8;
pub(super) const REFUSED: u8 = 1;
pub(super) const NEEDS_CONVERSION: u8 = 2;
pub(super) const WRONG_WINDOW: u8 = 3;

/// Numbered as in the script.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Verb {
    #[default]
    Take,
    Look,
    Charge,
    Refund,
    /// Gives back to the counts that a receipt paid into.
    Return,
    Pause,
    Resume,
    /// Writes a value, if the key still has the one that it was made from.
    Replace,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Call {
    pub(super) verb: Verb,
    /// What goes to or from the quotas that count cost, and those that count calls.
    pub(super) cost: u64,
    pub(super) calls: u64,
    /// A pause's length in microseconds, or the permits that a take would like for a batch.
    pub(super) extra: f64,
    /// Those of a receipt, or else the serial of any count that the call begins.
    pub(super) serials: Option<Serials>,
    /// The server's time as of which a waiter pays.
    pub(super) paid_at: Option<Timestamp>,
    /// How long a waiter's instance has gone without a grant, and whether it may mark the key.
    pub(super) age: Duration,
    pub(super) claims: bool,
    /// Not sent: all that this instance's waiters have asked of the key, up to this waiter's trip.
    pub(super) sent: Load,
}

/// The server's answer, and the key as the call left it.
#[derive(Clone, Default)]
pub(super) struct Reply {
    pub(super) is_refused: bool,
    pub(super) now: Timestamp,
    /// The permits that were taken for a batch, beside the caller's own.
    pub(super) batch_permits: u64,
    pub(super) value: Value,
}

impl Call {
    pub(super) fn new(verb: Verb, cost: u64, calls: u64) -> Self {
        Self { verb, cost, calls, ..Self::default() }
    }

    pub(super) fn permits_for(&self, quota: &PreparedQuota) -> u64 {
        let permits = if quota.meter.counts_calls { self.calls } else { self.cost };
        if quota.rules.keeps_count() { permits } else { 0 }
    }

    /// The script's first argument. Calendars are sent with the windows of `time`, which is a guess of the server's.
    pub(super) fn to_bytes(
        self,
        plan: &Plan,
        takes_over: bool,
        (instance, time): (u32, Timestamp),
    ) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(192);
        let is_plain = self.verb == Verb::Take && self.extra == 0.0 && self.paid_at.is_none();
        bytes.extend([if is_plain { PLAIN_TRY } else { self.verb as u8 }, takes_over.into()]);
        put(&mut bytes, &[], &[instance]);
        let claim = if self.claims { self.cost as f64 } else { 0.0 };
        let paid_at = self.paid_at.map_or(FOREVER_MICROS, micros);
        put(&mut bytes, &[self.extra, paid_at, micros(self.age), claim, pace(plan)], &[]);

        // Steady quotas go first, so that the value's first count can tell the time.
        let terms = |is_window| {
            plan.terms()
                .zip(self.serials.unwrap_or_default())
                .filter(move |((id, _), _)| id.is_window == is_window)
        };
        for ((id, prepared), serial) in terms(false).chain(terms(true)) {
            let (quota, rules) = (&prepared.quota, &prepared.rules);
            let permits = self.permits_for(prepared);
            if permits == 0 {
                continue;
            }
            let record = Record::empty(id, quota);
            let unit = record.unit();
            let (burst, amount) = (rounded_up(quota.burst() * unit), permits as f64 * unit);
            let pays_first = matches!(quota.policy, Policy::PayFirst | Policy::FixedWindow);
            let limit = match self.verb {
                Verb::Charge => rules.most_owed_permits() as f64 * unit - amount,
                _ => burst - if pays_first { amount } else { 0.0 },
            };
            let is_quick = rules.paused_until(0, quota).resume_deficit_units > 0;
            let least = if is_quick { burst - if pays_first { unit } else { 0.0 } } else { 0.0 };
            bytes.push(record.kind);
            put(
                &mut bytes,
                &[record.period, record.rate, amount, limit, record.burst, least],
                &[serial, record.calendar],
            );

            if let Some(window) = rules.window.filter(|_| record.calendar > 0) {
                let number = window.number_at(time);
                let [start, end, next_end] = [0, 1, 2].map(|ahead| window.start_of(number + ahead));
                put(
                    &mut bytes,
                    &[micros(start), micros(end)],
                    &[end.until(next_end).as_secs() as u32],
                );
            }
        }
        bytes
    }
}

impl Reply {
    /// The key as `instance` must expect to find it: with the cost of another instance's mark taken from its
    /// steady quotas.
    pub(super) fn expected_account(&self, plan: &Plan, instance: u32) -> Account {
        let (mut account, mark, now) =
            (self.value.account(plan, self.now), self.value.mark, Now::at(self.now));
        if mark.instance != instance && mark.pace == pace(plan) && self.now < timestamp(mark.end) {
            account.pay(plan, mark.cost as u64, 1, self.now, now);
            account.subtract(plan, mark.cost as u64, 1, now, |_, count| count.id.is_window);
        }
        account
    }

    /// The receipt of a take of `cost`.
    pub(super) fn receipt(&self, plan: &Plan, cost: u64, instance: u32) -> Receipt {
        let now = Now::at(self.now);
        let result = match self.is_refused {
            true => Err(refusal(&self.expected_account(plan, instance), plan, cost, now)
                .unwrap_or(Denied::new(Reason::NotYet, Some(MICROSECOND)))),
            false => Ok(()),
        };
        let balances = self.value.account(plan, self.now).balances(plan, now);
        Receipt { balances, serials: self.value.serials(plan), ..bare_receipt(plan, cost, result) }
    }
}

/// The sum of the plan's steady rates, by which a mark tells the callers that wait for the same permits.
fn pace(plan: &Plan) -> f64 {
    let steady = plan.terms().filter(|(id, quota)| !id.is_window && quota.rules.keeps_count());
    steady.map(|(_, it)| it.quota.rate()).sum()
}

/// What a try would be told, with the wait rounded up to a step of the server's clock.
pub(super) fn refusal(account: &Account, plan: &Plan, cost: u64, now: Now) -> Option<Denied> {
    let denied =
        account.forecast(plan, Load::default(), cost, now).map_or_else(Some, |it| it.not_yet)?;
    let round = |wait: Duration| Duration::from_micros(wait.as_nanos().div_ceil(1000) as u64);
    Some(denied.retry_after().map_or(denied, |wait| denied.with_retry_after(round(wait))))
}

/// A receipt with no balances.
pub(super) fn bare_receipt(plan: &Plan, cost: u64, result: Result<(), Denied>) -> Receipt {
    Receipt { plan: ReceiptPlan::Plan(plan.clone()), permits: cost, ..result.into() }
}

/// Splits a reply into its verdict, the server's time, the permits of a batch, and the value.
pub(super) fn split(reply: &[u8]) -> Option<(u8, [f64; 2], &[u8])> {
    let mut bytes = Reader(reply);
    if reply.starts_with(VERSION) {
        return Some((0, [Reader(reply.get(FIRST_TIME_AT..)?).f64()?, 0.0], reply));
    }
    Some((bytes.u8()?, bytes.f64s()?, bytes.0))
}

/// Runs the script on the key called `name`.
pub(super) async fn run(
    link: &Link,
    name: &str,
    call: &[u8],
    swap: &[Vec<u8>],
    deadline: Deadline,
) -> RedisResult<Vec<u8>> {
    static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().into());
    let (mut verb, mut script) = ("EVALSHA", HASH.as_str());
    loop {
        let mut command = Cmd::with_capacity(7, 256 + name.len());
        command.arg(verb).arg(script).arg("1").arg(name).arg(call).arg(swap);
        match link.send(name, &command, deadline).await {
            // `EVAL` also loads the script, and unlike `SCRIPT LOAD` goes only to the key's node.
            Err(error) if error.code() == Some("NOSCRIPT") && verb == "EVALSHA" => {
                (verb, script) = ("EVAL", SOURCE);
            }
            reply => return Ok(redis::from_redis_value(reply?)?),
        }
    }
}
