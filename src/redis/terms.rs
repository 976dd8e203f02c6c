//! Quotas as the scripts take them, and what can be said of a request without the server.

use std::time::Duration;

use crate::arithmetic::Rules;
use crate::error::{Denied, Reason};
use crate::plan::Plan;
use crate::quota::{CENTURY, Meter, Period, Policy, Quota, QuotaError};

/// Lua's numbers have 53 bits. With this many spent on the burst, a call rounds by less than a
/// millionth of a permit.
const MAX_LONE_BURST: f64 = (1_u64 << 32) as f64;
/// A byte for the policy and the flags, and five doubles.
const PACKED_QUOTA_BYTES: usize = 41;
const COUNTS_CALLS_FLAG: u8 = 4;
const CALENDAR_FLAG: u8 = 8;
#[cfg(feature = "calendar")]
const MONTHS_FLAG: u8 = 16;

/// What a call is decided by: a plan's quotas, or the *lone* quota of a [`RedisLimiter`](super::RedisLimiter).
#[derive(Clone)]
pub(super) struct Terms {
    /// A lone quota is kept as a plan of one.
    pub(super) plan: Plan,
    pub(super) is_plan: bool,
    /// The quotas that keep a count, as the plan script reads them.
    pub(super) packed: Vec<u8>,
    /// The first five arguments of `decide.lua`, if that script can decide.
    pub(super) decide_arguments: Option<[String; 5]>,
}

/// A quota in the scripts' units. Under `10/s` a permit costs 1,000,000 units, and 10 are earned each
/// microsecond. Under a fixed window a permit costs one unit.
#[derive(Clone, Copy)]
pub(super) struct ScriptUnits {
    pub(super) cost: f64,
    pub(super) per_microsecond: f64,
    pub(super) burst: f64,
    /// The largest deficit that a request may leave.
    pub(super) horizon: f64,
}

impl Terms {
    pub(super) fn lone(quota: Quota) -> Result<Self, QuotaError> {
        quota.check_alone()?;
        let mut terms = Self::new(Plan::new([quota])?, false);
        let span_permits = queue_permits(&quota).unwrap_or(quota.burst());
        let most = MAX_LONE_BURST.min(century_permits(&quota).floor());
        if terms.keeps_count() && span_permits > most {
            let range = format!("at most {most} permits on Redis (2^32, or a century's worth)");
            return Err(QuotaError::out_of_range("burst or queue", span_permits, range));
        }
        if quota.policy != Policy::FixedWindow {
            let units @ ScriptUnits { cost, per_microsecond, horizon, .. } =
                ScriptUnits::of(&quota);
            let upfront = if quota.policy == Policy::PayFirst { cost } else { 0.0 };
            let arguments = [cost, per_microsecond, units.capacity(), upfront, horizon];
            terms.decide_arguments = Some(arguments.map(|number| number.to_string()));
        }
        Ok(terms)
    }

    pub(super) fn of(plan: &Plan) -> Self {
        Self::new(plan.clone(), true)
    }

    fn new(plan: Plan, is_plan: bool) -> Self {
        let mut packed = Vec::with_capacity(plan.quotas().len() * PACKED_QUOTA_BYTES);
        for prepared in counted(&plan).map(|index| &plan.prepared()[index]) {
            pack(&prepared.quota, prepared.meter, &mut packed);
        }
        Self { plan, is_plan, packed, decide_arguments: None }
    }

    /// The lone quota, or a plan's first.
    pub(super) fn quota(&self) -> Quota {
        self.plan.quotas()[0]
    }

    /// The smallest burst among the quotas, which is the most that a key can have available.
    pub(super) fn least_burst(&self) -> u64 {
        self.plan.quotas().iter().map(Quota::burst).fold(f64::INFINITY, f64::min) as u64
    }

    /// Whether the server has anything to count. It has not if each quota is unlimited or has a rate of zero.
    pub(super) fn keeps_count(&self) -> bool {
        !self.packed.is_empty()
    }

    /// The indexes of the quotas that the server is told of: all but the unlimited and the zero rates.
    pub(super) fn counted(&self) -> impl Iterator<Item = usize> {
        counted(&self.plan)
    }

    /// Refuses a request that no amount of waiting would allow.
    pub(super) fn admit(&self, cost: u64) -> Result<(), Denied> {
        self.check_each(|quota, rules| {
            rules.admit(quota.permits_for(cost))?;
            within_century(quota, rules, quota.permits_for(cost))
        })
    }

    /// Refuses a charge whose debt could never be held.
    pub(super) fn admit_charge(&self, permits: u64) -> Result<(), Denied> {
        self.check_each(|quota, rules| match rules.keeps_count() {
            _ if quota.counts_calls => Ok(()),
            true => within_century(quota, rules, permits),
            false => rules.admit(permits),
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

    /// The time that a lone quota takes to earn `permits`. `None` for a fixed window.
    pub(super) fn earning_time(&self, permits: u64) -> Option<Duration> {
        let seconds = permits as f64 / self.quota().rate();
        (self.quota().policy != Policy::FixedWindow)
            .then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// Whether permits that were reserved for one request may be shared among several. They may not
    /// if a quota counts calls, or pays later and so would have spaced the requests out.
    pub(super) fn may_split_reservations(&self) -> bool {
        self.plan.quotas().iter().all(|quota| {
            !quota.counts_calls && matches!(quota.policy, Policy::PayFirst | Policy::FixedWindow)
        })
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

impl ScriptUnits {
    /// For whole permits in whole microseconds, every amount that a script adds up is whole.
    pub(super) fn of(quota: &Quota) -> Self {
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

    /// The deficit up to which a request passes: the burst, plus an allowance for rounding.
    pub(super) fn capacity(&self) -> f64 {
        self.burst + self.rounding_allowance()
    }

    /// Sums of a cost that has a fraction are rounded. Under `at most 25/h burst 4` a permit costs
    /// 3,600,003,600.002 units, and three such permits seem to leave just under one. The allowance
    /// covers that. It is under a millionth of a permit, and is not earned again, so it cannot add up.
    pub(super) fn rounding_allowance(&self) -> f64 {
        match self.cost.fract() {
            0.0 => 0.0,
            _ => (self.burst / (1_u64 << 40) as f64).min(self.cost / (1_u64 << 20) as f64),
        }
    }
}

/// Appends a quota's terms, as `bucket_of` in `buckets.lua` reads them.
fn pack(quota: &Quota, meter: Meter, packed: &mut Vec<u8>) {
    let ScriptUnits { cost, per_microsecond, burst, mut horizon } = ScriptUnits::of(quota);
    let mut flags = match quota.policy {
        Policy::PayFirst => 0,
        Policy::FixedWindow => 2,
        _ => 1,
    };
    if meter.counts_calls {
        flags += COUNTS_CALLS_FLAG;
    }
    if quota.calendar().is_some() {
        // The script works a window's horizon out for itself, which frees this field.
        (flags, horizon) = (flags + CALENDAR_FLAG, calendar_fingerprint(quota));
    }
    let (period, period_flag) = match meter.period {
        Period::Span(span) => (span, 0),
        #[cfg(feature = "calendar")]
        Period::Months(_) => (quota.period, MONTHS_FLAG),
    };
    packed.push(flags + period_flag);
    for number in [micros(period), cost, per_microsecond, burst, horizon] {
        packed.extend(number.to_le_bytes());
    }
}

/// A number that tells calendars apart, and is the same in every process: the top 52 bits of the
/// FNV-1a hash of the quota's text after its allowance, such as `day fixed in Europe/Berlin`.
fn calendar_fingerprint(quota: &Quota) -> f64 {
    let text = quota.to_string();
    let calendar = text.split_once('/').map_or(&*text, |(_, calendar)| calendar);
    let hash = calendar.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    (hash >> 12) as f64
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
