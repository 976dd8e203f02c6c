//! Token buckets that cap every window of their period.
//!
//! Such a quota is the plain token bucket that keeps the cap, whose period is a little stretched. Stored
//! data holds that period, so the stretch must never change. Text and stored data may have only the
//! stretched period, so whole milliseconds are known again by it. Any other period needs a mark.

use core::time::Duration;

use super::period::check_period;
use super::policy::refill_permits;
use super::{Burst, Policy, Quota, QuotaError};

const NANOS_PER_MILLI: u64 = 1_000_000;
/// From here up, a float does not hold every whole number.
const MAX_EXACT_CAP: u64 = 1 << f64::MANTISSA_DIGITS;

impl Quota {
    /// A token bucket that releases at most `permits`, its *cap*, in *any* window of `period`, and up
    /// to `burst` of them at once.
    ///
    /// The burst comes out of the rate, which is just under `permits - burst + 1` each period.
    ///
    /// A later change of the burst keeps the cap, and a limiter's `set_rate` moves it: at 2 a second,
    /// `at most 60/min` becomes `at most 120/min`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickbucket::Quota;
    ///
    /// let quota = Quota::at_most(60, Duration::from_secs(60), 10)?;
    /// assert!((quota.rate() * 60.0 - 51.0).abs() < 0.001);
    /// assert_eq!(quota.with_burst(30).to_string(), "at most 60/min burst 30");
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    ///
    /// # Errors
    /// The burst is not from 1 to `permits`, or the period or the rate is out of range. A cap of zero
    /// refuses everything, and takes any burst.
    pub fn at_most(permits: u64, period: Duration, burst: u64) -> Result<Self, QuotaError> {
        check_period(period)?;
        if permits == 0 && burst == 0 {
            return Self::new(0, period);
        }
        if permits > 0 && !(1..=permits).contains(&burst) {
            return Err(QuotaError::out_of_range(
                "burst",
                burst,
                format_args!("from 1 to the {permits} permits of a window"),
            ));
        }
        let stretched = Duration::from_nanos(stretched_nanos(period.as_nanos() as u64));
        let plain =
            Self::limited(refill_permits(permits, burst), stretched)?.try_with_burst(burst)?;
        let needs_mark = plain.as_at_most().is_none() && permits < MAX_EXACT_CAP;
        Ok(Self { is_marked_at_most: needs_mark, ..plain })
    }

    /// The cap and the period for which [`Self::at_most`] would make this quota, if there are any.
    pub(crate) const fn as_at_most(&self) -> Option<(u64, Duration)> {
        let (Policy::PayFirst, Burst::Permits(burst @ 1..)) = (self.policy, self.burst) else {
            return None;
        };
        let nanos = self.period.as_nanos() as u64;
        let written = nanos.saturating_sub(2) - nanos.saturating_sub(2) / 1_000_001;
        // A round period can look stretched by chance, as 2,000 s does.
        let looks_stretched = written > 0
            && written.is_multiple_of(NANOS_PER_MILLI)
            && stretched_nanos(written) == nanos
            && !nanos.is_multiple_of(NANOS_PER_MILLI);
        let refill = self.permits.0 as u64;
        let cap = if refill == 0 { 0 } else { refill.saturating_add(burst - 1) };
        let is_exact = refill as f64 == self.permits.0 && cap < MAX_EXACT_CAP;
        let is_at_most = is_exact && (looks_stretched || self.is_marked_at_most);
        if is_at_most { Some((cap, Duration::from_nanos(written))) } else { None }
    }
}

/// A period made a little longer, so that the last permit of the refill falls just outside the window.
const fn stretched_nanos(period_nanos: u64) -> u64 {
    period_nanos + period_nanos / 1_000_000 + 2
}
