//! What the contract says of one quota and of one plan, in whole numbers that never round.

use tickbucket::{Plan, Quota};

#[cfg(feature = "calendar")]
use super::calendar::Calendar;

/// Stands for the period of a monthly quota, which has no one length.
pub const MONTH_MS: u64 = 31 * 86_400_000;

/// A time, or a length of time, in nanoseconds.
pub type Nanos = i128;
pub const MS: Nanos = 1_000_000;
pub const NEVER: Nanos = 1 << 66;

/// An amount of permits, in parts so small that one permit a day is 10⁸ parts a nanosecond. The rate of
/// an `at most` quota is not whole, and its rounding must stay under a microsecond after a change to a daily quota.
pub type Parts = i128;
pub const PERMIT: Parts = 86_400_000 * MS * 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    TokenBucket,
    /// The leaky bucket too.
    PayLater,
    WarmUp,
    Fixed,
    Unlimited,
    ZeroRate,
}

/// Quotas with the same id share a key's count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CountId {
    pub period_ms: u64,
    pub counts_calls: bool,
    pub is_window: bool,
    /// The quota's rank among the quotas of its plan that are alike in the rest, slowest first.
    pub slot: usize,
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub text: &'static str,
    pub quota: Quota,
    pub policy: Policy,
    pub id: CountId,
    /// A window's is its allowance.
    pub burst: Parts,
    /// What a steady quota earns in a nanosecond, or a window's allowance.
    pub rate: Parts,
    pub slack: Nanos,
    #[cfg(feature = "calendar")]
    pub calendar: Option<Calendar>,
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
        let plain = if text.starts_with("0/") { Policy::ZeroRate } else { Policy::TokenBucket };
        let named = words.into_iter().find(|(word, _)| text.contains(word));
        let policy = named.map_or(plain, |(_, policy)| policy);
        let period_ms = match policy {
            Policy::Unlimited | Policy::ZeroRate => 0,
            _ if text.contains("/month") => MONTH_MS,
            _ => quota.period().unwrap().as_millis() as u64,
        };
        let (is_window, counts_calls) = (policy == Policy::Fixed, text.contains("counts calls"));
        let stores = !matches!(policy, Policy::Unlimited | Policy::ZeroRate | Policy::WarmUp);
        let burst = if stores { quota.burst() as Parts * PERMIT } else { 0 };
        let rate = match policy {
            Policy::Fixed | Policy::Unlimited => burst,
            _ => (quota.rate() * 86_400e8).round() as Parts,
        };
        let slack = text.split_once("slack ").map(|(_, slack)| slack.trim_end_matches("ms"));
        Self {
            text,
            quota,
            policy,
            id: CountId { period_ms, counts_calls, is_window, slot: 0 },
            burst,
            rate,
            slack: slack.map_or(0, |slack| slack.parse::<Nanos>().unwrap() * MS),
            #[cfg(feature = "calendar")]
            calendar: Calendar::of(text),
        }
    }

    /// `unlimited` and a rate of zero count nothing.
    pub fn counts(&self) -> bool {
        self.id.period_ms > 0
    }

    /// Whether a request may be larger than what is stored.
    pub fn pays_later(&self) -> bool {
        matches!(self.policy, Policy::PayLater | Policy::WarmUp)
    }

    /// Whichever of the two this quota counts.
    pub fn price(&self, permits: u64, calls: u64) -> Parts {
        Parts::from(if self.id.counts_calls { calls } else { permits }) * PERMIT
    }

    /// What must be stored for a request to pass.
    pub fn upfront(&self, permits: u64) -> Parts {
        if self.pays_later() { 0 } else { self.price(permits, 1) }
    }

    pub fn is_too_small_for(&self, permits: u64) -> bool {
        let queue = self.text.split_once("queue ").map(|(_, queue)| queue.parse::<u64>().unwrap());
        self.counts() && self.upfront(permits) > self.burst
            || queue.is_some_and(|queue| permits > queue + 1)
    }

    /// The words that place a window's boundaries.
    pub fn boundaries(&self) -> &str {
        let words = self.text.split_once("fixed").map_or("", |(_, words)| words);
        words.trim_end_matches(" counts calls")
    }

    /// Whether its windows may differ in length.
    pub fn has_calendar(&self) -> bool {
        self.id.period_ms == MONTH_MS || !self.boundaries().is_empty()
    }

    /// When the fixed window that holds `time` ends.
    pub fn window_end(&self, time: Nanos) -> Nanos {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = &self.calendar {
            return Nanos::from(calendar.window_end_ms((time / MS) as u64)) * MS;
        }
        let period = Nanos::from(self.id.period_ms) * MS;
        (time / period + 1) * period
    }
}

/// One of a script's plans. A limiter that takes no plans is given its first quota.
pub struct Terms {
    pub index: usize,
    pub plan: Plan,
    pub limits: Vec<Limit>,
}

impl Terms {
    pub fn new(index: usize, texts: &[&'static str]) -> Self {
        let mut limits: Vec<Limit> = texts.iter().copied().map(Limit::new).collect();
        let ranks: Vec<_> =
            limits.iter().zip(0..).map(|(it, place)| (it.id, (it.rate, it.burst, place))).collect();
        for (limit, (id, rank)) in limits.iter_mut().zip(&ranks) {
            limit.id.slot = ranks.iter().filter(|other| other.0 == *id && other.1 < *rank).count();
        }
        // What only a `RateLimiter` can have is never used as a plan.
        let plan = texts.join(";").parse().or_else(|_| "unlimited".parse()).unwrap();
        Self { index, plan, limits }
    }

    pub fn has(&self, policy: Policy) -> bool {
        self.limits.iter().any(|limit| limit.policy == policy)
    }

    pub fn is_too_small_for(&self, permits: u64) -> bool {
        self.limits.iter().any(|limit| limit.is_too_small_for(permits))
    }

    /// Whether no wait would help.
    pub fn never_grants(&self, permits: u64) -> bool {
        self.has(Policy::ZeroRate) || self.is_too_small_for(permits)
    }
}
