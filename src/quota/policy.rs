//! The policies, and the types of their settings.

use core::hash::{Hash, Hasher};
use core::time::Duration;

use super::period::CENTURY;

pub(super) const DEFAULT_COLD_FACTOR: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Policy {
    PayFirst,
    PayLater,
    FixedWindow,
    Leaky { queue: u32 },
    WarmUp { period: Duration, cold_factor: Real },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Burst {
    Permits(u64),
    /// As many permits as the rate earns in this time.
    Window(Duration),
}

/// An `Option<Duration>` of at most a century, in half the room. The 8 bytes that this saves hold a
/// quota's calendar, so that the `calendar` feature makes no limiter or plan larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slack {
    nanos: u64,
}

impl Slack {
    /// Leaves the choice to the clock.
    pub(super) const UNSET: Self = Self { nanos: u64::MAX };

    /// More than a century counts as a century.
    pub(super) const fn of(slack: Duration) -> Self {
        let slack = if slack.as_secs() < CENTURY.as_secs() { slack } else { CENTURY };
        Self { nanos: slack.as_nanos() as u64 }
    }

    pub(crate) fn get(self) -> Option<Duration> {
        (self != Self::UNSET).then(|| Duration::from_nanos(self.nanos))
    }
}

/// A float that is neither NaN nor negative zero, so that equal values have equal bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Real(pub(crate) f64);

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// The permits that an `at_most` quota may earn in a period, so that with `burst` it keeps to `cap`.
pub(super) const fn refill_permits(cap: u64, burst: u64) -> f64 {
    if cap == 0 || burst == 0 { 0.0 } else { (cap - burst + 1) as f64 }
}

impl Policy {
    pub(super) const fn warm_up(period: Duration) -> Self {
        Self::WarmUp { period, cold_factor: Real(DEFAULT_COLD_FACTOR) }
    }

    pub(super) const fn has_burst_setting(&self) -> bool {
        matches!(self, Self::PayFirst | Self::PayLater)
    }

    pub(super) const fn stores_permits(&self) -> bool {
        !matches!(self, Self::Leaky { .. } | Self::WarmUp { .. })
    }
}
