//! Random quotas from the whole range, each with its twin for the exact model.

use std::time::Duration;

use num_traits::ToPrimitive;
use tickbucket::Quota;

use super::exact::{Exact, Limit, Policy, exact};

/// A source of choices: a seeded generator, or a fuzzer's bytes.
pub trait Choices {
    /// A number below `end`.
    fn below(&mut self, end: u64) -> u64;

    /// A number up to `most`, of which every order of magnitude is equally likely.
    fn up_to(&mut self, most: u64) -> u64 {
        let bits = self.below(u64::from(most.max(1).ilog2()) + 2).min(63);
        self.below(1 << bits).min(most)
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == odds - 1
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub quota: Quota,
    pub limit: Limit,
    pub initial: Exact,
    pub queue: Option<u32>,
    pub slack_nanos: f64,
    /// The longest that `docs/design.md` allows the limiter's unit of time to be.
    pub unit_nanos: f64,
}

pub fn float(value: &Exact) -> f64 {
    value.to_f64().unwrap()
}

impl Settings {
    /// `None` if the choices are outside a quota's stated limits.
    pub fn choose(choices: &mut impl Choices, warm_up: bool) -> Option<Self> {
        // Decimal rates from 1e-8 to 1e12, most of which no float holds exactly.
        let (digits, power) = (1 + choices.up_to(999_999), choices.below(21) as i32 - 8);
        let power = power - digits.ilog10() as i32;
        let per_second: f64 = format!("{digits}e{power}").parse().unwrap();
        let interval = exact(10).pow(9 - power) / exact(digits);

        let (mut queue, mut slack_nanos, mut initial) = (None, 0, None);
        let (quota, limit) = if warm_up {
            let period_nanos = choices.up_to((float(&interval) * 5e8).min(3e18) as u64);
            let tenths =
                if choices.one_in(4) { 31 + choices.up_to(9969) } else { 10 + choices.below(21) };
            let quota = Quota::warming_up(per_second, Duration::from_nanos(period_nanos)).ok()?;
            let policy = Policy::WarmUp {
                period: exact(period_nanos),
                cold_factor: exact(tenths) / exact(10),
            };
            (
                quota.with_cold_factor(tenths as f64 / 10.0).ok()?,
                Limit { policy, interval, burst: exact(0) },
            )
        } else if choices.one_in(6) {
            queue = Some(choices.up_to(u32::MAX.into()) as u32);
            (
                Quota::leaky(per_second, queue?).ok()?,
                Limit { policy: Policy::PayLater, interval, burst: exact(0) },
            )
        } else {
            let (quota, policy, least) = match choices.one_in(3) {
                true => (Quota::smooth(per_second).ok()?, Policy::PayLater, 0),
                false => (Quota::from_rate(per_second).ok()?, Policy::PayFirst, 1),
            };
            let (mut quota, burst) = if choices.one_in(3) {
                let window_nanos = choices.up_to(3_000_000_000_000_000_000);
                let burst = (exact(window_nanos) / &interval).max(exact(least));
                (quota.with_burst_window(Duration::from_nanos(window_nanos)).ok()?, burst)
            } else {
                let burst = choices.up_to(1 << 52).max(least);
                (quota.try_with_burst(burst).ok()?, exact(burst))
            };
            if choices.one_in(2) {
                slack_nanos = choices.up_to((float(&interval) * 1e5).min(1e18) as u64);
                quota = quota.with_slack(Duration::from_nanos(slack_nanos));
            }
            if choices.one_in(4) {
                initial = Some(choices.up_to(u32::MAX.into()));
                quota = quota.with_initial(initial? as u32);
            }
            (quota, Limit { policy, interval, burst })
        };

        let starts_full = limit.policy != Policy::PayLater;
        let initial =
            initial.map_or_else(|| if starts_full { limit.capacity() } else { exact(0) }, exact);
        let span_permits =
            float(&limit.burst).max(queue.map_or(1.0, |queue| f64::from(queue) + 1.0));
        let bucket_unit =
            (float(&limit.interval) * span_permits / 2_f64.powi(49)).min(float(&limit.interval));
        let warm_up_unit = if warm_up { float(&limit.refill_time()) / 2_f64.powi(29) } else { 0.0 };
        let unit_nanos = bucket_unit.max(warm_up_unit).max(float(&limit.interval).min(1.0));
        Some(Self { quota, limit, initial, queue, slack_nanos: slack_nanos as f64, unit_nanos })
    }
}
