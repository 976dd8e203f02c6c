//! Lengths of time, such as `2s` and `1h30m`, and the period of a rate, which may be in months.

use std::time::Duration;

use super::reader::{Reader, Unit, float};
use crate::quota::display::TIME_UNITS;
use crate::quota::period::{DAY, check_span};
use crate::quota::{CENTURY, QuotaError, Step};

const MONTHS_IN_CENTURY: f64 = 1200.0;

/// The months in each unit that has no fixed length, and its names.
const MONTH_UNITS: [(u16, &[&str]); 3] = [
    (1, &["month", "months", "mo", "mos", "mon", "mth", "mths"]),
    (3, &["quarter", "quarters"]),
    (12, &["year", "years", "y", "yr", "yrs"]),
];

/// Words that say a whole period, as in `500 rps` and `5000 monthly`, after the unit that they mean.
const PERIOD_WORDS: [(&str, &[&str]); 8] = [
    ("s", &["rps", "qps", "tps"]),
    ("min", &["rpm", "qpm", "tpm"]),
    ("h", &["rph", "qph", "tph", "hourly"]),
    ("day", &["rpd", "qpd", "tpd", "daily"]),
    ("week", &["weekly"]),
    ("month", &["monthly"]),
    ("quarter", &["quarterly"]),
    ("year", &["yearly", "annually"]),
];

/// The period of a rate, as it was written.
#[derive(Clone, Copy)]
pub(super) struct WrittenPeriod {
    /// For months, their average length.
    pub(super) length: Duration,
    /// `None` unless the period was written in whole days or larger units. `24h` has no step, since a day on
    /// the calendar may have 23 or 25 hours.
    pub(super) step: Option<Step>,
}

impl WrittenPeriod {
    pub(super) const SECOND: Self = Self { length: Duration::from_secs(1), step: None };
}

impl Reader<'_> {
    /// What follows the count of a rate: `/s`, `per 5 minutes`, `rpm` or `monthly`.
    pub(super) fn period(&mut self) -> Result<WrittenPeriod, QuotaError> {
        let missing = self.expected("a period such as \"/s\" or \"per minute\"");
        let has_per = self.skip_slash() || self.skip_word(&["per", "every", "a", "an"]);
        let mut ahead = *self;
        let word = ahead.word().to_lowercase();
        if let Some(time_unit) = look_up(&PERIOD_WORDS, &word) {
            let unit = match word.get(..2) {
                Some("rp" | "qp") => Some(Unit::Calls),
                Some("tp") => Some(Unit::Tokens),
                _ => None,
            };
            (self.rest, self.unit) = (ahead.rest, self.unit.or(unit));
            return Reader::new(time_unit).period_from("1");
        }
        if !has_per {
            return Err(missing);
        }
        let count = self.number()?;
        self.period_from(count.as_deref().unwrap_or("1"))
    }

    /// A period whose first number has been read.
    fn period_from(&mut self, count: &str) -> Result<WrittenPeriod, QuotaError> {
        let mut ahead = *self;
        let unit = ahead.word().to_lowercase();
        let Some(unit_months) = look_up(&MONTH_UNITS, &unit) else {
            let (length, unit_nanos) = self.time_from("period", count)?;
            let is_days =
                unit_nanos >= DAY.as_nanos() && length.as_nanos().is_multiple_of(DAY.as_nanos());
            let step = is_days.then(|| Step::Days((length.as_secs() / DAY.as_secs()) as u16));
            return Ok(WrittenPeriod { length, step });
        };
        *self = ahead;
        let months = float(count)? * f64::from(unit_months);
        if months.fract() != 0.0 || !(1.0..=MONTHS_IN_CENTURY).contains(&months) {
            let range = "a whole number of months, from 1 month to 100 years";
            return Err(QuotaError::out_of_range("period", format_args!("{count}{unit}"), range));
        }
        let step = Step::Months(months as u16);
        Ok(WrittenPeriod { length: step.average_length(), step: Some(step) })
    }

    pub(super) fn time(&mut self, setting: &str) -> Result<Duration, QuotaError> {
        let count = self.number()?.ok_or_else(|| self.expected("a time such as \"2s\""))?;
        Ok(self.time_from(setting, &count)?.0)
    }

    /// A time whose first number has been read. Smaller units may follow, as in `1h30m`.
    /// Also returns the nanoseconds in the smallest unit.
    fn time_from(&mut self, setting: &str, count: &str) -> Result<(Duration, u128), QuotaError> {
        let (mut total, mut unit_nanos) = self.time_in_unit(setting, count)?;
        // A number after a separator, or one that starts a rate, is a plan's next quota.
        while self.rest.trim_start().starts_with(|letter: char| letter.is_ascii_digit())
            && { *self }.rate().is_err()
            && let Some(count) = self.number()?
        {
            let (part, smaller_nanos) = self.time_in_unit(setting, &count)?;
            if smaller_nanos >= unit_nanos {
                return Err(QuotaError::new("units go from larger to smaller, as in \"1h30m\""));
            }
            (total, unit_nanos) = (total + part, smaller_nanos);
        }
        check_span(setting, total).map(|()| (total, unit_nanos))
    }

    /// The time, and the nanoseconds in its unit.
    fn time_in_unit(&mut self, setting: &str, count: &str) -> Result<(Duration, u128), QuotaError> {
        let unknown =
            self.expected("a unit of time (ns, us, ms, s, min, h, day, week, month or year)");
        let word = self.word();
        if word == "M" {
            return Err(QuotaError::new(
                "\"M\" could mean a minute, a month or a million: write \"min\" or \"month\"",
            ));
        }
        let unit = word.to_lowercase();
        if look_up(&MONTH_UNITS, &unit).is_some() {
            return Err(QuotaError::new(format!("{unit:?} has no fixed length: write it in days")));
        }
        let unit_nanos = look_up(&TIME_UNITS, &unit).ok_or(unknown)?;
        // A float cannot hold every whole number of nanoseconds in a century.
        let nanos = match count.parse::<u128>() {
            Ok(whole) => whole.saturating_mul(unit_nanos),
            Err(_) => (float(count)? * unit_nanos as f64).round() as u128,
        };
        if count.starts_with('-') || nanos > CENTURY.as_nanos() {
            let range = "from 0 to 100 years";
            return Err(QuotaError::out_of_range(setting, format_args!("{count}{unit}"), range));
        }
        Ok((Duration::from_nanos(nanos as u64), unit_nanos))
    }
}

/// What `name` stands for in a table of values and their names.
fn look_up<T: Copy>(table: &[(T, &[&str])], name: &str) -> Option<T> {
    table.iter().find(|(_, names)| names.contains(&name)).map(|(value, _)| *value)
}
