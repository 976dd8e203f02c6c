//! A quota from text. `docs/quotas.md` has the grammar.

mod count;
mod reader;
mod settings;
mod time;

use std::str::FromStr;

use super::{Policy, Quota, QuotaError};
use reader::Reader;
pub(crate) use reader::is_space;
pub(crate) use settings::starts_with_setting;
use time::WrittenPeriod;

const MAX_TEXT_BYTES: usize = 256;

impl FromStr for Quota {
    type Err = QuotaError;

    /// Reads text such as `100/s`, `2.5/s burst 5`, `90 per minute`, `10/5m`, `150MB/s`,
    /// `5/s smooth`, `5/s warmup 2s cold 4`, `5/s leaky queue 10`, `1000/day fixed`,
    /// `at most 60/min burst 10`, `60/min counts calls` or `unlimited`, in any letter case and
    /// spacing, of up to 256 bytes. The `calendar` feature adds months, years, dates and zones, as in
    /// `5000/month fixed from 2027-01-31 in America/New_York`.
    fn from_str(text: &str) -> Result<Self, QuotaError> {
        let text = text.trim_matches(is_space);
        if text.len() > MAX_TEXT_BYTES {
            let range = format!("at most {MAX_TEXT_BYTES} bytes");
            return Err(QuotaError::out_of_range("quota text length", text.len(), range));
        }
        let quota = Reader { rest: text }.quota();
        quota.map_err(|cause| QuotaError::new(format!("cannot read quota {text:?}: {cause}")))
    }
}

impl Reader<'_> {
    fn quota(&mut self) -> Result<Quota, QuotaError> {
        if self.skip_word(&["unlimited"]) {
            return self.settings()?.apply(Quota::unlimited(), WrittenPeriod::SECOND);
        }
        if self.skip_word(&["at_most", "at-most", "atmost"]) || self.skip_words(["at", "most"]) {
            return self.at_most();
        }
        let (permits, period) = self.rate()?;
        let rated = Quota::limited(permits, period.length)?;
        self.settings()?.apply(rated, period)
    }

    fn at_most(&mut self) -> Result<Quota, QuotaError> {
        let (permits, period) = self.rate()?;
        if permits as u64 as f64 != permits {
            return Err(QuotaError::out_of_range("\"at most\"", permits, "a whole number"));
        }
        let settings = self.settings()?;
        let burst = settings.burst.ok_or_else(|| {
            QuotaError::new("\"at most\" needs a burst, as in \"at most 60/min burst 10\"")
        })?;
        let quota =
            settings.apply(Quota::at_most(permits as u64, period.length, burst)?, period)?;
        match quota.policy {
            Policy::PayFirst => Ok(quota),
            _ => Err(QuotaError::new("\"at most\" is a token bucket, and takes no other policy")),
        }
    }

    fn rate(&mut self) -> Result<(f64, WrittenPeriod), QuotaError> {
        match self.bytes_per_second()? {
            Some(bytes) => Ok((bytes, WrittenPeriod::SECOND)),
            None => Ok((self.count("a rate such as \"100/s\"")?, self.period()?)),
        }
    }
}
