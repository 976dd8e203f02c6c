//! A quota as text, in the form that `parse` reads back.

use std::fmt;
use std::time::Duration;

use super::parse::TIME_UNITS;
use super::{Burst, DEFAULT_COLD_FACTOR, Policy, Quota};

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Span::of(self.period) {
            _ if self.is_unlimited() => f.write_str("unlimited")?,
            Span { count: 1, unit } => write!(f, "{}/{unit}", self.permits.0)?,
            period => write!(f, "{}/{period}", self.permits.0)?,
        }
        match self.policy {
            Policy::PayFirst => {}
            Policy::PayLater => f.write_str(" smooth")?,
            Policy::Leaky { queue } => write!(f, " leaky queue {queue}")?,
            Policy::WarmUp { period, cold_factor } => {
                write!(f, " warmup {}", Span::of(period))?;
                if cold_factor.0 != DEFAULT_COLD_FACTOR {
                    write!(f, " cold {}", cold_factor.0)?;
                }
            }
        }
        match self.burst {
            Burst::Permits(permits) if self.policy.stores_permits() => {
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
        if let Some(slack) = self.slack {
            write!(f, " slack {}", Span::of(slack))?;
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
        let exact = TIME_UNITS
            .iter()
            .rev()
            .find(|(unit_nanos, _)| nanos > 0 && nanos.is_multiple_of(*unit_nanos));
        exact.map_or(Self { count: 0, unit: "s" }, |(unit_nanos, names)| Self {
            count: nanos / unit_nanos,
            unit: names[0],
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.count, self.unit)
    }
}
