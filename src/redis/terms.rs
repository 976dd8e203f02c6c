//! Quotas as the scripts take them, and what can be said of a request without the server.

use std::time::Duration;

use crate::arithmetic::Rules;
use crate::error::{Denied, Reason};
use crate::plan::Plan;
use crate::quota::{CENTURY, Policy, Quota, QuotaError};

/// Lua's numbers have 53 bits. With this many spent on the burst, a call rounds by less than a
/// millionth of a permit.
const MAX_LONE_BURST: f64 = (1_u64 << 32) as f64;
/// A byte for the policy, and five doubles.
const PACKED_QUOTA_BYTES: usize = 41;

/// A plan's quotas, or the lone quota of a [`RedisLimiter`](super::RedisLimiter).
pub(super) struct Terms {
    /// A lone quota is kept as a plan of one.
    pub(super) plan: Plan,
    pub(super) is_plan: bool,
    /// The quotas that keep a count, for `plan.lua`.
    pub(super) packed: Vec<u8>,
    /// The first five arguments of `decide.lua`, if it can decide.
    pub(super) decide_arguments: Option<[String; 5]>,
}

/// A quota in the scripts' units.
struct Units {
    cost: f64,
    per_microsecond: f64,
    burst: f64,
    horizon: f64,
}

impl Terms {
    pub(super) fn lone(quota: Quota) -> Result<Self, QuotaError> {
        let mut terms = Self::new(Plan::new([quota])?, false);
        let span_permits = queue_permits(&quota).unwrap_or(quota.burst());
        let most = MAX_LONE_BURST.min(century_permits(&quota).floor());
        if terms.keeps_count() && span_permits > most {
            let range = format!("at most {most} permits on Redis (2^32, or a century's worth)");
            return Err(QuotaError::out_of_range("burst or queue", span_permits, range));
        }
        if quota.policy != Policy::FixedWindow {
            let Units { cost, per_microsecond, burst, horizon } = Units::of(&quota);
            let upfront = if quota.policy == Policy::PayFirst { cost } else { 0.0 };
            let arguments = [cost, per_microsecond, burst, upfront, horizon];
            terms.decide_arguments = Some(arguments.map(|number| number.to_string()));
        }
        Ok(terms)
    }

    pub(super) fn of(plan: &Plan) -> Self {
        Self::new(plan.clone(), true)
    }

    fn new(plan: Plan, is_plan: bool) -> Self {
        let mut packed = Vec::with_capacity(plan.quotas().len() * PACKED_QUOTA_BYTES);
        for quota in counted(&plan).map(|index| &plan.quotas()[index]) {
            let Units { cost, per_microsecond, burst, horizon } = Units::of(quota);
            packed.push(match quota.policy {
                Policy::PayFirst => 0,
                Policy::FixedWindow => 2,
                _ => 1,
            });
            for number in [micros(quota.nominal_period()), cost, per_microsecond, burst, horizon] {
                packed.extend(number.to_le_bytes());
            }
        }
        Self { plan, is_plan, packed, decide_arguments: None }
    }

    /// The lone quota, or a plan's first.
    pub(super) fn quota(&self) -> Quota {
        self.plan.quotas()[0]
    }

    /// The most that can be available.
    pub(super) fn least_burst(&self) -> u64 {
        self.plan.quotas().iter().map(Quota::burst).fold(f64::INFINITY, f64::min) as u64
    }

    /// Whether the server has anything to count.
    pub(super) fn keeps_count(&self) -> bool {
        !self.packed.is_empty()
    }

    /// The indexes of the quotas that the server is told of.
    pub(super) fn counted(&self) -> impl Iterator<Item = usize> {
        counted(&self.plan)
    }

    /// Refuses a request that no amount of waiting would allow.
    pub(super) fn admit(&self, permits: u64) -> Result<(), Denied> {
        self.check_each(|quota, rules| {
            rules.admit(permits)?;
            within_century(quota, rules, permits)
        })
    }

    /// Refuses a charge whose debt could never be held.
    pub(super) fn admit_charge(&self, permits: u64) -> Result<(), Denied> {
        self.check_each(|quota, rules| {
            if rules.keeps_count() {
                within_century(quota, rules, permits)
            } else {
                rules.admit(permits)
            }
        })
    }

    /// Why the quota at `index` cannot hold the debt of a request.
    pub(super) fn overflow_reason(&self, index: usize) -> Reason {
        self.plan.prepared()[index].rules.overflow_reason()
    }

    /// `denied` as the refusal of the quota at `index`.
    pub(super) fn blame(&self, denied: Denied, index: usize) -> Denied {
        if self.is_plan { denied.in_quota(index) } else { denied }
    }

    /// The time that `permits` take to earn, unless that depends on more than their number.
    pub(super) fn earning_time(&self, permits: u64) -> Option<Duration> {
        let seconds = permits as f64 / self.quota().rate();
        (self.plan.quotas().len() == 1 && self.quota().policy != Policy::FixedWindow)
            .then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// How much longer a request waits for being `permits` larger, if that is known.
    pub(super) fn upfront_time(&self, permits: u64) -> Option<Duration> {
        match self.earning_time(permits) {
            _ if permits == 0 => Some(Duration::ZERO),
            Some(_) if self.quota().policy != Policy::PayFirst => Some(Duration::ZERO),
            time => time,
        }
    }

    fn check_each(
        &self,
        check: impl Fn(&Quota, &Rules) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        self.plan.prepared().iter().enumerate().try_for_each(|(index, prepared)| {
            check(&prepared.quota, &prepared.rules).map_err(|denied| self.blame(denied, index))
        })
    }
}

impl Units {
    /// For whole permits in whole microseconds, every amount that a script adds up is whole.
    fn of(quota: &Quota) -> Self {
        let (period, permits) = (micros(quota.period), quota.earned_permits());
        let (cost, per_microsecond) = if quota.policy == Policy::FixedWindow {
            (1.0, permits / period)
        } else {
            (period, permits)
        };
        let horizon = match queue_permits(quota) {
            Some(queue) => (queue * cost).min(per_microsecond * micros(CENTURY)),
            None => per_microsecond * micros(CENTURY),
        };
        Self { cost, per_microsecond, burst: quota.burst() * cost, horizon }
    }
}

fn counted(plan: &Plan) -> impl Iterator<Item = usize> {
    (0..plan.prepared().len()).filter(|&index| plan.prepared()[index].rules.keeps_count())
}

fn within_century(quota: &Quota, rules: &Rules, permits: u64) -> Result<(), Denied> {
    if rules.keeps_count() && permits as f64 > century_permits(quota) {
        return Err(Denied::new(Reason::BeyondHorizon, None));
    }
    Ok(())
}

fn century_permits(quota: &Quota) -> f64 {
    quota.rate() * CENTURY.as_secs_f64()
}

/// A leaky bucket's queue, and the permit in service.
fn queue_permits(quota: &Quota) -> Option<f64> {
    let Policy::Leaky { queue } = quota.policy else { return None };
    Some(f64::from(queue) + 1.0)
}

fn micros(span: Duration) -> f64 {
    span.as_nanos() as f64 / 1000.0
}
