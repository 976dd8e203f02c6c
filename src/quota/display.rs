//! A quota as text, in the form that `parse` reads back.

use core::fmt;
use core::time::Duration;

use super::policy::DEFAULT_COLD_FACTOR;
use super::{Burst, Calendar, Policy, Quota, Step};

/// Nanoseconds in each unit, from the smallest, and its names. `Display` writes the first name.
pub(super) const TIME_UNITS: [(u128, &[&str]); 8] = [
    (1, &["ns", "nsec", "nanos", "nanosecond", "nanoseconds"]),
    (1_000, &["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"]),
    (1_000_000, &["ms", "msec", "millis", "millisecond", "milliseconds"]),
    (1_000_000_000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000_000_000, &["min", "m", "mins", "minute", "minutes"]),
    (3_600_000_000_000, &["h", "hr", "hrs", "hour", "hours"]),
    (86_400_000_000_000, &["day", "d", "days"]),
    (604_800_000_000_000, &["week", "w", "wk", "weeks"]),
];

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, period) =
            self.as_at_most().map_or(("", self.period), |(_, period)| ("at most ", period));
        let period = match self.calendar.map(Calendar::step) {
            Some(Step::Months(n)) if n % 12 == 0 => Span { count: (n / 12).into(), unit: "year" },
            Some(Step::Months(n)) => Span { count: n.into(), unit: "month" },
            _ => Span::of(period),
        };
        let permits = self.permits();
        match period {
            _ if self.is_unlimited() => f.write_str("unlimited")?,
            Span { count: 1, unit } => write!(f, "{start}{permits}/{unit}")?,
            period => write!(f, "{start}{permits}/{period}")?,
        }
        match self.policy {
            Policy::PayFirst => {}
            Policy::FixedWindow => f.write_str(" fixed")?,
            Policy::PayLater => f.write_str(" smooth")?,
            Policy::Leaky { queue } => write!(f, " leaky queue {queue}")?,
            Policy::WarmUp { period, cold_factor } => {
                write!(f, " warmup {}", Span::of(period))?;
                if cold_factor.0 != DEFAULT_COLD_FACTOR {
                    write!(f, " cold {}", cold_factor.0)?;
                }
            }
        }
        if let Some(calendar) = self.calendar {
            calendar.write_settings(f)?;
        }
        match self.burst {
            Burst::Permits(permits) if self.policy.has_burst_setting() => {
                write!(f, " burst {permits}")?
            }
            Burst::Window(window) if window != self.period => {
                write!(f, " window {}", Span::of(window))?
            }
            _ => {}
        }
        if let Some(permits) = self.initial {
            write!(f, " initial {permits}")?;
        }
        if let Some(slack) = self.slack.get() {
            write!(f, " slack {}", Span::of(slack))?;
        }
        if self.counts_calls {
            f.write_str(" counts calls")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}

/// A duration in the largest unit that holds it exactly.
struct Span {
    count: u128,
    unit: &'static str,
}

impl Span {
    fn of(duration: Duration) -> Self {
        let nanos = duration.as_nanos();
        match TIME_UNITS.iter().rfind(|(unit, _)| nanos > 0 && nanos.is_multiple_of(*unit)) {
            Some((unit_nanos, names)) => Self { count: nanos / unit_nanos, unit: names[0] },
            None => Self { count: 0, unit: "s" },
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.count, self.unit)
    }
}
