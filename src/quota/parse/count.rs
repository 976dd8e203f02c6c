//! Numbers of permits, such as `100`, `40k tokens` and `1.5MiB`, and the rates that start with one.

use super::reader::{Reader, Unit, float, is_space};
use super::time::WrittenPeriod;
use crate::quota::{QuotaError, SECOND};

impl Reader<'_> {
    /// A count and its period. In `16 kBps` they share a word, where only a capital `B` before a small
    /// `ps` says bytes: `kbps` and `KBPS` could be bits.
    pub(super) fn rate(&mut self) -> Result<(f64, WrittenPeriod), QuotaError> {
        let mut ahead = *self;
        if let Some(digits) = ahead.number()?
            && let Some(word) = ahead.word().strip_suffix("ps").filter(|word| word.ends_with('B'))
            && let Some((bytes, unit)) = multiplied(float(&digits)?, word)?
        {
            (self.rest, self.unit) = (ahead.rest, unit);
            return Ok((bytes, WrittenPeriod::SECOND));
        }
        Ok((self.count("a rate such as \"100/s\", or \"unlimited\"")?, self.period()?))
    }

    /// A number of permits, with an optional multiple (`k`, `MB`, `MiB`) and noun.
    pub(super) fn count(&mut self, expected: &str) -> Result<f64, QuotaError> {
        let digits = self.number()?.ok_or_else(|| self.expected(expected))?;
        let mut count = float(&digits)?;
        self.check_lone_letter()?;
        let mut ahead = *self;
        if let Some((product, unit)) = multiplied(count, ahead.word())? {
            (count, self.rest, self.unit) = (product, ahead.rest, self.unit.or(unit));
        }
        let mut ahead = *self;
        let noun = ahead.word().to_lowercase();
        let unit = match noun.strip_suffix('s').unwrap_or(&noun) {
            "r" | "req" | "request" | "call" | "op" | "msg" => Some(Unit::Calls),
            "token" => Some(Unit::Tokens),
            "byte" => Some(Unit::Bytes),
            "permit" => None,
            _ => return Ok(count),
        };
        (self.rest, self.unit) = (ahead.rest, self.unit.or(unit));
        Ok(count)
    }

    /// Refuses a letter after a number if people mean different things by it.
    fn check_lone_letter(&self) -> Result<(), QuotaError> {
        let mut ahead = *self;
        let letter = ahead.word();
        let mut is_per_second =
            || ahead.period().is_ok_and(|period| period.length <= SECOND) && ahead.unit.is_none();
        let advice = match letter {
            "B" if self.unit == Some(Unit::Bytes) || is_per_second() => return Ok(()),
            "T" if !self.rest.starts_with(is_space) => return Ok(()),
            "b" | "B" => "bytes, bits or billions: write \"bytes\", or \"G\" for billions",
            "t" | "T" => "tokens or trillions: write \"tokens\", or \"T\" right after the number",
            "m" => "thousandths or millions: write a fraction such as 0.5, or \"M\" for millions",
            _ => return Ok(()),
        };
        Err(QuotaError::new(format_args!("{letter:?} could mean {advice}")))
    }

    pub(super) fn whole_count(&mut self, setting: &str, most: u64) -> Result<u64, QuotaError> {
        let count = self.count(&format!("a number after {setting:?}"))?;
        if count.fract() != 0.0 || !(0.0..=most as f64).contains(&count) {
            let range = format!("a whole number from 0 to {most}");
            return Err(QuotaError::out_of_range(setting, count, range));
        }
        Ok(count as u64)
    }

    pub(super) fn small_count(&mut self, setting: &str) -> Result<u32, QuotaError> {
        Ok(self.whole_count(setting, u32::MAX.into())? as u32)
    }
}

/// `count` times what `word` stands for, and the unit that it names, if it is a word such as `k` or `MiB`.
fn multiplied(count: f64, word: &str) -> Result<Option<(f64, Option<Unit>)>, QuotaError> {
    let lower = word.to_lowercase();
    let power = ["k", "m", "g", "t"].iter().position(|prefix| lower.starts_with(prefix));
    let (product, suffix) = match power.map(|index| (index as i32 + 1, &lower[1..])) {
        None => (count, lower.as_str()),
        Some((power, rest)) if rest.starts_with('i') => (count * 1024_f64.powi(power), &rest[1..]),
        // Through text, since 1.1 * 1e6 is not the float nearest to 1,100,000. Infinity stays as it is.
        Some((power, rest)) => (format!("{count}e{}", 3 * power).parse().unwrap_or(count), rest),
    };
    match suffix {
        "" if power.is_some() => Ok(Some((product, None))),
        "b" | "byte" | "bytes" if !word.ends_with('b') => Ok(Some((product, Some(Unit::Bytes)))),
        "b" | "bit" | "bits" | "bps" => Err(QuotaError::new(format!(
            "{word:?} could mean bits, and a permit is a byte: write bytes, as in \"MB/s\" or \"MiB/s\""
        ))),
        _ => Ok(None),
    }
}
