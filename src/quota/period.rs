//! A quota's period as it was written. On a calendar, a period has no fixed length.

use core::time::Duration;

use super::error::QuotaError;

/// The longest period, window, slack or pause.
pub(crate) const CENTURY: Duration = Duration::from_secs(36_525 * 86_400);
pub(super) const DAY: Duration = Duration::from_secs(86_400);
/// A twelfth of the Gregorian year of 365.2425 days.
const AVERAGE_MONTH: Duration = Duration::from_secs(2_629_746);

/// What a quota counts, and over what period. When a key changes plan, its use carries over only
/// between quotas of the same meter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Meter {
    pub(crate) period: Period,
    pub(crate) counts_calls: bool,
}

/// A quota's period as its author wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    /// A calendar day counts as 24 hours, and a calendar week as 7 of those.
    Span(Duration),
    /// A calendar year is 12 months.
    #[cfg(feature = "calendar")]
    Months(u32),
}

/// The length of a calendar's windows. A week is 7 days, and a year is 12 months.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Days(u16),
    Months(u16),
}

impl Step {
    pub(super) fn average_length(self) -> Duration {
        match self {
            Self::Days(count) => DAY * count.into(),
            Self::Months(count) => AVERAGE_MONTH * count.into(),
        }
    }
}

pub(super) fn check_period(period: Duration) -> Result<(), QuotaError> {
    if period.is_zero() || period > CENTURY {
        return Err(QuotaError::out_of_range("period", period, "from 1 ns to 100 years"));
    }
    Ok(())
}

pub(super) fn check_span(setting: &str, span: Duration) -> Result<(), QuotaError> {
    if span > CENTURY {
        return Err(QuotaError::out_of_range(setting, span, "at most 100 years"));
    }
    Ok(())
}
