//! The ranges that a quota's settings must keep to.

use core::time::Duration;

use super::period::{check_period, check_span};
use super::{Burst, Policy, Quota, QuotaError};

/// A `RateLimiter` keeps its time in 54 bits. This burst spans a quarter of them, at one unit a permit.
const MAX_BURST: u64 = 1 << 52;
/// A burst that takes longer to refill leaves too few digits to hold the rate to 1 ppm.
const MAX_REFILL_SECONDS: f64 = (1_u64 << 59) as f64;
/// A warm-up counts up to 1.5 times this many permits, in 30 bits of a `RateLimiter`'s word.
const MAX_WARM_UP_PERMITS: f64 = (1_u64 << 29) as f64;

impl Quota {
    /// A token bucket whose rate is in range. Its burst is left for [`Self::checked`], since a
    /// modifier may yet replace it.
    pub(super) fn limited(permits: f64, period: Duration) -> Result<Self, QuotaError> {
        check_period(period)?;
        let rate = permits / period.as_secs_f64();
        if permits != 0.0 && !(1e-8..=1e12).contains(&rate) {
            let range = "0, or from 1e-8 to 1e12 permits a second";
            return Err(QuotaError::out_of_range("rate", rate, range));
        }
        Ok(Self::token_bucket(permits.abs(), period))
    }

    /// Checks the limits that depend on more than one setting.
    pub(super) fn checked(self) -> Result<Self, QuotaError> {
        let refills = !self.is_closed() && !self.is_unlimited();
        let refillable = if refills { self.rate() * MAX_REFILL_SECONDS } else { f64::INFINITY };
        let most = MAX_BURST.min(refillable as u64);
        let burst = match self.burst {
            Burst::Permits(permits) => permits,
            Burst::Window(_) if refills => self.burst() as u64,
            Burst::Window(_) => 0,
        };
        if burst > most {
            return Err(QuotaError::out_of_range(
                "burst",
                burst,
                format_args!("at most {most} permits"),
            ));
        }
        if self.policy == Policy::FixedWindow && self.permits.0 != burst as f64 {
            return Err(QuotaError::out_of_range("allowance", self.permits.0, "a whole number"));
        }
        if let Policy::WarmUp { period, .. } = self.policy {
            check_span("warm-up period", period)?;
            if self.rate() * period.as_secs_f64() > MAX_WARM_UP_PERMITS {
                let (rate, most) = (self.rate(), MAX_WARM_UP_PERMITS / self.rate());
                return Err(QuotaError::out_of_range(
                    "warm-up period",
                    period,
                    format_args!("at most {most} s at {rate} permits a second (2^29 permits)"),
                ));
            }
        }
        Ok(self)
    }

    /// Refuses a quota under which a full bucket differs from a new bucket, such as `10/s initial 2`.
    /// A keyed limiter forgets a key that is full, and so cannot tell the two apart.
    pub(crate) fn check_forgettable(&self) -> Result<(), QuotaError> {
        let initial = match (self.policy, self.initial) {
            (Policy::WarmUp { .. }, _) => {
                return Err(QuotaError::new(format_args!(
                    "the quota \"{self}\" cannot be kept by key: a key has no room for a warm-up"
                )));
            }
            (_, Some(initial)) => f64::from(initial),
            (Policy::PayLater, None) => 0.0,
            _ => f64::INFINITY,
        };
        if initial < self.burst() && !self.is_unlimited() {
            let burst = round_up(self.burst());
            return Err(QuotaError::new(format_args!(
                "the quota \"{self}\" cannot be kept by key: keys start full, so it needs \"initial {burst}\" or more"
            )));
        }
        Ok(())
    }
}

/// Rounds up, to at most `u64::MAX`. It stands in for `f64::ceil`, which needs the standard library.
pub(crate) fn round_up(number: f64) -> u64 {
    (number as u64).saturating_add(u64::from((number as u64 as f64) < number))
}
