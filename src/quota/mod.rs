//! What a limiter allows: a rate, a policy and their settings.

mod at_most;
#[cfg_attr(not(feature = "calendar"), path = "no_calendar.rs")]
mod calendar;
mod display;
mod error;
#[cfg(any(test, target_os = "none"))]
mod inline_text;
mod limits;
#[cfg(not(target_os = "none"))]
mod parse;
mod period;
mod policy;

use core::time::Duration;

pub(crate) use calendar::Calendar;
pub use error::QuotaError;
pub(crate) use limits::round_up;
#[cfg(not(target_os = "none"))]
pub(crate) use parse::{Unit, is_space, read_with_unit, starts_with_setting};
pub(crate) use period::{CENTURY, Meter, Period};
use period::{Step, check_span};
use policy::refill_permits;
pub(crate) use policy::{Burst, Policy, Real, Slack};

const SECOND: Duration = Duration::from_secs(1);
const NO_BURST: &str = "fixed windows, warm-ups and leaky quotas have no burst to set";
const NO_INITIAL: &str = "warm-ups and leaky quotas store no initial permits";

/// A rate, a policy and their settings.
///
/// The constructor chooses the policy:
///
/// | Policy | Constructors | A request is released |
/// |---|---|---|
/// | Token bucket | [`per_second`](Self::per_second) and its kin, [`new`](Self::new), [`from_rate`](Self::from_rate), [`at_most`](Self::at_most) | once its own permits are there |
/// | Pay-later | [`smooth`](Self::smooth) | once earlier requests are paid for |
/// | Warm-up | [`warming_up`](Self::warming_up) | as pay-later, but more slowly after idleness |
/// | Leaky bucket | [`leaky`](Self::leaky) | evenly spaced, from a bounded queue |
/// | Fixed window | [`fixed_window`](Self::fixed_window) | while this period's allowance lasts |
///
/// Rates run from 10⁻⁸ to 10¹² permits a second, and a rate of zero refuses everything.
/// Modifiers give the same quota in any order. A quota can also be read from text, and its
/// `Display` form reads back as an equal quota.
///
/// Fixed windows that follow the calendar have no constructor. With the `calendar` feature they are
/// read from text, such as `5000/month fixed` or `1000/day fixed in Europe/Berlin`.
///
/// ```
/// use tickbucket::Quota;
///
/// let quota = Quota::per_second(100).with_burst(20);
/// assert_eq!("100/s burst 20".parse(), Ok(quota));
/// assert_eq!(quota.to_string(), "100/s burst 20");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Quota {
    /// Permits in each `period`; infinite when unlimited.
    pub(crate) permits: Real,
    /// Under a calendar, the average length of a window.
    pub(crate) period: Duration,
    pub(crate) policy: Policy,
    pub(crate) burst: Burst,
    pub(crate) initial: Option<u32>,
    pub(crate) slack: Slack,
    /// Whether a plan charges it 1 for each request, whatever the request costs.
    pub(crate) counts_calls: bool,
    /// Whether this is an `at_most` quota that its period does not show to be one.
    is_marked_at_most: bool,
    /// Only a fixed window has one.
    calendar: Option<Calendar>,
}

impl Quota {
    /// A token bucket of `permits` a second, which starts with that many stored.
    pub const fn per_second(permits: u32) -> Self {
        Self::token_bucket(permits as f64, SECOND)
    }

    /// A token bucket of `permits` a minute, which starts with that many stored.
    ///
    /// The stored permits come on top of the rate, so a greedy caller gets almost twice `permits`
    /// in the first minute. [`at_most`](Self::at_most) caps every window instead.
    pub const fn per_minute(permits: u32) -> Self {
        Self::token_bucket(permits as f64, Duration::from_secs(60))
    }

    /// A token bucket of `permits` an hour, which starts with that many stored.
    pub const fn per_hour(permits: u32) -> Self {
        Self::token_bucket(permits as f64, Duration::from_secs(3_600))
    }

    /// A token bucket of `permits` a day, which starts with that many stored.
    pub const fn per_day(permits: u32) -> Self {
        Self::token_bucket(permits as f64, Duration::from_secs(86_400))
    }

    /// Grants everything at once.
    pub const fn unlimited() -> Self {
        Self::token_bucket(f64::INFINITY, SECOND)
    }

    /// A token bucket of `permits` each `period`, which starts with that many stored.
    ///
    /// # Errors
    /// The period is zero or over a century, or the rate or the burst is out of range.
    pub fn new(permits: u64, period: Duration) -> Result<Self, QuotaError> {
        Self::limited(permits as f64, period)?.checked()
    }

    /// A token bucket that stores one second of permits, and at least one.
    ///
    /// # Errors
    /// The rate is out of range.
    pub fn from_rate(per_second: f64) -> Result<Self, QuotaError> {
        Self::limited(per_second, SECOND)
    }

    /// An allowance of `permits`, all of which comes back at each multiple of `period`.
    ///
    /// Periods count from midnight UTC on 1 January 1970 on the real clocks, and from zero on other
    /// clocks and on timestamps.
    ///
    /// No window releases more than `permits`, but twice that can pass around a boundary: all of
    /// one window just before it, and all of the next just after.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickbucket::Quota;
    ///
    /// let daily = Quota::fixed_window(1000, Duration::from_secs(86_400))?;
    /// assert_eq!("1000/day fixed".parse(), Ok(daily));
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    ///
    /// # Errors
    /// The period is zero or over a century, the rate is out of range, or `permits` is over 2⁵².
    pub fn fixed_window(permits: u64, period: Duration) -> Result<Self, QuotaError> {
        Self::limited(permits as f64, period)?.with_policy(Policy::FixedWindow)
    }

    /// Guava's `RateLimiter.create(rate)`: a request of any size passes as soon as the earlier
    /// ones are paid for. It starts empty and stores one second of permits.
    ///
    /// # Errors
    /// The rate is out of range.
    pub fn smooth(per_second: f64) -> Result<Self, QuotaError> {
        Self::from_rate(per_second)?.with_policy(Policy::PayLater)
    }

    /// Guava's `RateLimiter.create(rate, warmup)`: it starts at a third of the rate, reaches the
    /// full rate after `period` of steady demand, and cools down over `period` of idleness.
    ///
    /// Idleness cools it faster than grants warm it, so callers that only try, and leave gaps,
    /// can keep it cold for good. It suits callers that wait.
    ///
    /// # Errors
    /// The rate is out of range, or it earns more than 2²⁹ permits in `period`.
    pub fn warming_up(per_second: f64, period: Duration) -> Result<Self, QuotaError> {
        Self::from_rate(per_second)?.with_policy(Policy::warm_up(period))
    }

    /// A leaky bucket: permits are evenly spaced, none is stored, and at most `queue` wait.
    ///
    /// # Errors
    /// The rate is out of range.
    pub fn leaky(per_second: f64, queue: u32) -> Result<Self, QuotaError> {
        Self::from_rate(per_second)?.with_policy(Policy::Leaky { queue })
    }

    /// Stores up to `permits`, also after a change of rate.
    ///
    /// A quota from [`at_most`](Self::at_most) keeps its cap: the new burst is cut to the cap, and
    /// comes out of the rate.
    ///
    /// A fixed window stores its allowance, which is cut to `permits`. A warm-up or a leaky quota stores
    /// nothing, so it is within any burst as it is. [`try_with_burst`](Self::try_with_burst) refuses all three.
    pub const fn with_burst(mut self, permits: u32) -> Self {
        if !self.policy.has_burst_setting() {
            let is_cut =
                matches!(self.policy, Policy::FixedWindow) && self.permits.0 > permits as f64;
            return if is_cut { self.with_allowance(permits as u64) } else { self };
        }
        let mut burst = permits as u64;
        if let Some((cap @ 1.., _)) = self.as_at_most() {
            burst = if burst < cap { burst } else { cap };
            self.permits = Real(refill_permits(cap, burst));
        }
        self.is_marked_at_most &= burst > 0;
        self.burst = Burst::Permits(burst);
        self
    }

    /// [`with_burst`](Self::with_burst) for bursts of up to 2⁵².
    ///
    /// # Errors
    /// The burst is out of range or above the cap of an `at_most` quota, or the policy has no burst.
    pub fn try_with_burst(self, permits: u64) -> Result<Self, QuotaError> {
        self.storing(Burst::Permits(permits))
    }

    /// Stores what the rate earns in `window`, so that the burst follows a change of rate.
    /// A token bucket stores at least one permit.
    ///
    /// # Errors
    /// The window is over a century, the burst is out of range, or the policy has no burst. Or this
    /// is an `at_most` quota, whose burst is a number of permits.
    pub fn with_burst_window(self, window: Duration) -> Result<Self, QuotaError> {
        check_span("burst window", window)?;
        self.storing(Burst::Window(window))
    }

    /// Sets how many times slower a cold limiter is than a warm one. The default is 3.
    ///
    /// # Errors
    /// The factor is not from 1 to 1,000, or this is no warm-up quota.
    pub fn with_cold_factor(self, factor: f64) -> Result<Self, QuotaError> {
        if !(1.0..=1000.0).contains(&factor) {
            return Err(QuotaError::out_of_range("cold factor", factor, "from 1 to 1000"));
        }
        let Policy::WarmUp { period, .. } = self.policy else {
            return Err(QuotaError::new("a cold factor needs a warm-up quota"));
        };
        self.with_policy(Policy::WarmUp { period, cold_factor: Real(factor) })
    }

    /// Starts a new limiter with `permits` stored, or left of its first fixed window. A number above
    /// the burst is cut to the burst: `per_second(10).with_initial(50)` starts with 10, and a
    /// warm-up or a leaky quota with none.
    pub const fn with_initial(mut self, permits: u32) -> Self {
        if self.policy.stores_permits() {
            self.initial = Some(permits);
        }
        self
    }

    /// Sets how late a permit may be, so that grants can skip the clock. No permit is ever early.
    ///
    /// The default is 100 µs on the real clocks, and zero, which is exact, on the test clocks.
    /// More than a century counts as a century.
    pub const fn with_slack(mut self, slack: Duration) -> Self {
        self.slack = Slack::of(slack);
        self
    }

    /// Makes a [`Plan`](crate::Plan) charge this quota 1 for each request, whatever its cost above 0.
    /// In text it is `60/min counts calls`.
    ///
    /// A `RateLimiter` does the same. The other limiters of one quota, and bare buckets, refuse it.
    pub const fn counting_calls(mut self) -> Self {
        self.counts_calls = true;
        self
    }

    /// The period as it was written: a minute for `40/min burst 7`. `None` for a calendar month or
    /// year, whose length varies, and for no limit.
    #[must_use]
    pub fn period(&self) -> Option<Duration> {
        match self.meter().period {
            Period::Span(span) if !self.is_unlimited() => Some(span),
            _ => None,
        }
    }

    /// The permits in each [`period`](Self::period), as they were written: 40 for `40/min burst 7`,
    /// and 60 for `at most 60/min burst 10`. It is infinite when unlimited.
    #[must_use]
    pub fn permits(&self) -> f64 {
        self.as_at_most().map_or(self.permits.0, |(cap, _)| cap as f64)
    }

    /// The refill rate in permits a second; infinite when unlimited. A calendar month counts as
    /// its average length, 30.436875 days.
    #[must_use]
    pub fn rate(&self) -> f64 {
        self.permits.0 / self.period.as_secs_f64()
    }

    /// The most permits that can be stored, which may be a fraction; infinite when unlimited.
    #[must_use]
    pub fn burst(&self) -> f64 {
        match self.burst {
            _ if self.is_unlimited() => f64::INFINITY,
            _ if self.policy == Policy::FixedWindow => self.permits.0,
            _ if self.is_closed() || !self.policy.has_burst_setting() => 0.0,
            Burst::Permits(permits) => permits as f64,
            Burst::Window(window) => {
                let earned = self.permits.0 * window.div_duration_f64(self.period);
                if self.policy == Policy::PayFirst { earned.max(1.0) } else { earned }
            }
        }
    }

    /// The same policy and settings at another rate. A fixed window and an `at_most` quota keep their
    /// period, and get the nearest whole allowance or cap that is not none.
    pub(crate) fn with_rate(self, per_second: f64) -> Result<Self, QuotaError> {
        let steady = Self::from_rate(per_second)?;
        let period = self.as_at_most().map_or(self.period, |(_, period)| period);
        let whole =
            ((per_second * period.as_secs_f64() + 0.5) as u64).max((per_second > 0.0).into());
        let rated = match (self.policy, self.burst) {
            (Policy::FixedWindow, _) => Self::fixed_window(whole, period)?,
            (_, Burst::Permits(burst)) if self.as_at_most().is_some() => {
                Self::at_most(whole, period, burst)?
            }
            _ => steady,
        };
        let Self { permits, period, is_marked_at_most, .. } = rated;
        Self { permits, period, is_marked_at_most, ..self }.checked()
    }

    /// What names this quota's use in stored data. Its period is the one before `at_most` stretched it, if
    /// that was a whole number of milliseconds.
    pub(crate) fn meter(&self) -> Meter {
        let known_by_period = self.as_at_most().filter(|_| !self.is_marked_at_most);
        let period = match self.calendar.map(Calendar::step) {
            #[cfg(feature = "calendar")]
            Some(Step::Months(count)) => Period::Months(count.into()),
            _ => Period::Span(known_by_period.map_or(self.period, |(_, period)| period)),
        };
        Meter { period, counts_calls: self.counts_calls }
    }

    /// The calendar of a fixed window whose windows do not simply begin at each multiple of the period.
    pub(crate) fn calendar(&self) -> Option<Calendar> {
        self.calendar
    }

    /// This fixed window with the same boundaries and another allowance. Nothing is checked, so
    /// `permits` must be an allowance that some fixed window of this period has.
    pub(crate) const fn with_allowance(self, permits: u64) -> Self {
        Self { permits: Real(permits as f64), initial: None, ..self }
    }

    /// Refuses a quota that means something only in a plan.
    pub(crate) fn check_alone(&self) -> Result<(), QuotaError> {
        match self.counts_calls {
            true => Err(QuotaError::new(format_args!(
                "the quota \"{self}\" counts calls, which has an effect only in a plan"
            ))),
            false => Ok(()),
        }
    }

    /// The permits to earn in a period. A fraction is rounded up: the float for 0.3 lies just below
    /// 0.3, and would earn less than 3 permits in 10 s.
    pub(crate) fn earned_permits(&self) -> f64 {
        let permits = self.permits.0;
        if permits as u128 as f64 == permits { permits } else { permits.next_up() }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.permits.0.is_infinite()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.permits.0 == 0.0
    }

    const fn token_bucket(permits: f64, period: Duration) -> Self {
        Self {
            permits: Real(permits),
            period,
            policy: Policy::PayFirst,
            burst: Burst::Window(period),
            initial: None,
            slack: Slack::UNSET,
            counts_calls: false,
            is_marked_at_most: false,
            calendar: None,
        }
    }

    fn with_policy(mut self, policy: Policy) -> Result<Self, QuotaError> {
        self.policy = policy;
        if !policy.stores_permits() {
            self.burst = Burst::Permits(0);
        }
        self.checked()
    }

    fn storing(self, burst: Burst) -> Result<Self, QuotaError> {
        let permits = match (self.as_at_most(), burst) {
            _ if !self.policy.has_burst_setting() => return Err(QuotaError::new(NO_BURST)),
            (None, _) => self.permits,
            (Some((cap, period)), Burst::Permits(burst)) => {
                Self::at_most(cap, period, burst)?.permits
            }
            (Some(_), Burst::Window(_)) => {
                return Err(QuotaError::new("\"at most\" needs a burst in permits, not a window"));
            }
        };
        Self { permits, burst, ..self }.checked()
    }
}
