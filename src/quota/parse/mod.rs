//! A quota from text. `docs/quotas.md` has the grammar.

mod count;
mod reader;
mod settings;
mod time;

use std::str::FromStr;

use super::{Burst, Quota, QuotaError};
use reader::Reader;
pub(crate) use reader::{Unit, is_space};
pub(crate) use settings::starts_with_setting;
use time::WrittenPeriod;

const MAX_TEXT_BYTES: usize = 256;

impl FromStr for Quota {
    type Err = QuotaError;

    /// Reads text such as `100/s`, `2.5/s burst 5`, `90 per minute`, `10/5m`, `150MB/s`,
    /// `5/s smooth`, `5/s warmup 2s cold 4`, `5/s leaky queue 10`, `1000/day fixed`,
    /// `at most 60/min burst 10`, `60/min counts calls` or `unlimited`, of up to 256 bytes. The
    /// `calendar` feature adds months, years, dates and zones, as in
    /// `5000/month fixed from 2027-01-31 in America/New_York`.
    ///
    /// Text that people read in different ways, such as `1000/M` or `10kb/s`, is an error that says
    /// what to write. Apart from that, letter case and spacing do not matter.
    fn from_str(text: &str) -> Result<Self, QuotaError> {
        read_with_unit(text).map(|(quota, _)| quota)
    }
}

/// A quota, and what its text says that it counts.
pub(crate) fn read_with_unit(text: &str) -> Result<(Quota, Option<Unit>), QuotaError> {
    let text = text.trim_matches(is_space);
    if text.len() > MAX_TEXT_BYTES {
        let range = format!("at most {MAX_TEXT_BYTES} bytes");
        return Err(QuotaError::out_of_range("quota text length", text.len(), range));
    }
    let mut reader = Reader::new(text);
    match reader.quota() {
        Ok(quota) => Ok((quota, reader.unit)),
        Err(cause) => Err(QuotaError::new(format!("cannot read quota {text:?}: {cause}"))),
    }
}

impl Reader<'_> {
    fn quota(&mut self) -> Result<Quota, QuotaError> {
        if self.skip_word(&["unlimited"]) {
            return self.settings()?.apply(Quota::unlimited(), WrittenPeriod::SECOND);
        }
        let mut ahead = *self;
        if ahead.skip_word(&["at_most", "at-most", "atmost"])
            || (ahead.skip_word(&["at"]) && ahead.skip_word(&["most"]))
        {
            *self = ahead;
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
        let (None, Some(Burst::Permits(burst))) = (settings.policy, settings.burst) else {
            return Err(QuotaError::new(
                "\"at most\" needs a burst and no other policy, as in \"at most 60/min burst 10\"",
            ));
        };
        settings.apply(Quota::at_most(permits as u64, period.length, burst)?, period)
    }
}
