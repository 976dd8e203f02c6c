//! What the contract says of one quota: its burst, its rate and its windows.

use tickbucket::Quota;

#[cfg(feature = "calendar")]
use super::calendar::Calendar;

/// Stands for the period of a monthly quota, which has no one length.
pub const MONTH_MS: u64 = 31 * 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    TokenBucket,
    /// The leaky bucket too.
    PayLater,
    WarmUp,
    Fixed,
    Unlimited,
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub text: &'static str,
    pub quota: Quota,
    pub policy: Policy,
    pub burst: f64,
    pub per_ms: f64,
    pub period_ms: u64,
    pub slack_ms: u64,
    pub counts_calls: bool,
    #[cfg(feature = "calendar")]
    calendar: Option<Calendar>,
}

impl Limit {
    pub fn new(text: &'static str) -> Self {
        let quota: Quota = text.parse().unwrap();
        let words = [
            ("fixed", Policy::Fixed),
            ("smooth", Policy::PayLater),
            ("leaky", Policy::PayLater),
            ("warmup", Policy::WarmUp),
            ("unlimited", Policy::Unlimited),
        ];
        let policy = words.into_iter().find(|(word, _)| text.contains(word));
        let slack = text.split_once("slack ").map(|(_, slack)| slack.trim_end_matches("ms"));
        let period_ms = quota.period().map_or(0, |period| period.as_millis() as u64);
        Self {
            text,
            quota,
            policy: policy.map_or(Policy::TokenBucket, |(_, policy)| policy),
            burst: quota.burst(),
            per_ms: quota.rate() / 1000.0,
            period_ms: if text.contains("/month") { MONTH_MS } else { period_ms },
            slack_ms: slack.map_or(0, |slack| slack.parse().unwrap()),
            counts_calls: text.contains("counts calls"),
            #[cfg(feature = "calendar")]
            calendar: Calendar::of(text),
        }
    }

    /// Whether a request may be larger than what is stored.
    pub fn pays_later(&self) -> bool {
        matches!(self.policy, Policy::PayLater | Policy::WarmUp)
    }

    /// Whichever of the two this quota counts.
    pub fn count(&self, cost: u64, calls: u64) -> u64 {
        if self.counts_calls { calls } else { cost }
    }

    /// Whether use carries over between the two when a key changes its plan.
    pub fn shares_use_with(&self, other: &Self) -> bool {
        (self.period_ms, self.counts_calls) == (other.period_ms, other.counts_calls)
    }

    /// When the fixed window that holds `ms` ends.
    pub fn window_end_ms(&self, ms: u64) -> u64 {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = &self.calendar {
            return calendar.window_end_ms(ms);
        }
        (ms / self.period_ms + 1) * self.period_ms
    }
}
