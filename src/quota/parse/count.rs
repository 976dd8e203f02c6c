//! Numbers of permits, such as `100`, `40k tokens` and `1.5MiB`.

use super::reader::{Reader, float};
use crate::quota::QuotaError;

/// Words that may follow a count without changing it, in the singular.
const NOUNS: [&str; 9] = ["r", "req", "request", "permit", "token", "call", "op", "msg", "byte"];

impl Reader<'_> {
    /// A number of permits, with an optional multiple (`k`, `MB`, `MiB`) and noun.
    pub(super) fn count(&mut self, expected: &str) -> Result<f64, QuotaError> {
        let digits = self.number()?.ok_or_else(|| self.expected(expected))?;
        let mut count = float(&digits)?;
        let before_multiple = self.rest;
        match multiple(self.word())? {
            Some(multiple) => count = multiplied(count, multiple)?,
            None => self.rest = before_multiple,
        }
        let before_noun = self.rest;
        let noun = self.word().to_lowercase();
        if !NOUNS.contains(&noun.strip_suffix('s').unwrap_or(&noun)) {
            self.rest = before_noun;
        }
        Ok(count)
    }

    /// The bytes of a rate such as `16 kBps`, if one is next. Only a capital `B` before a small `ps`
    /// says bytes: `kbps` and `KBPS` could be bits.
    pub(super) fn bytes_per_second(&mut self) -> Result<Option<f64>, QuotaError> {
        let mut ahead = *self;
        let Some(digits) = ahead.number()? else { return Ok(None) };
        let unit = ahead.word().strip_suffix("ps").filter(|unit| unit.ends_with('B'));
        let Some(multiple) = multiple(unit.unwrap_or_default())? else { return Ok(None) };
        *self = ahead;
        multiplied(float(&digits)?, multiple).map(Some)
    }

    pub(super) fn whole_count(&mut self, setting: &str, most: u64) -> Result<u64, QuotaError> {
        let count = self.count(&format!("a number after {setting:?}"))?;
        if count.fract() != 0.0 || !(0.0..=most as f64).contains(&count) {
            return Err(QuotaError::out_of_range(
                setting,
                count,
                format_args!("a whole number from 0 to {most}"),
            ));
        }
        Ok(count as u64)
    }

    pub(super) fn small_count(&mut self, setting: &str) -> Result<u32, QuotaError> {
        Ok(self.whole_count(setting, u32::MAX.into())? as u32)
    }
}

fn multiplied(count: f64, (base, power): (u32, i32)) -> Result<f64, QuotaError> {
    match base {
        // Through text, since 1.1 * 1e6 is not the float nearest to 1,100,000.
        1000 => float(&format!("{count}e{}", 3 * power)),
        _ => Ok(count * f64::from(base).powi(power)),
    }
}

/// The base and power that a word such as `k`, `MB` or `MiB` stands for, if it is such a word.
fn multiple(word: &str) -> Result<Option<(u32, i32)>, QuotaError> {
    let lower = word.to_lowercase();
    let power = (1..)
        .zip("kmgt".chars())
        .find(|(_, prefix)| lower.starts_with(*prefix))
        .map_or(0, |(power, _)| power);
    let unit = &lower[usize::from(power > 0)..];
    let (base, unit) = match unit.strip_prefix('i') {
        Some(unit) if power > 0 => (1024, unit),
        _ => (1000, unit),
    };
    // `Mb` means bits. `mb` and `MB` both mean bytes, since text in one case may have lost its capitals.
    let small_b_after_capital = word.ends_with('b') && word != lower;
    match unit {
        "" if power > 0 => Ok(Some((base, power))),
        "b" | "byte" | "bytes" if !small_b_after_capital => Ok(Some((base, power))),
        "b" | "bit" | "bits" | "bps" => Err(QuotaError::new(format!(
            "{word:?} could mean bits, and a permit is a byte: write bytes, as in \"MB/s\" or \"MiB/s\""
        ))),
        _ => Ok(None),
    }
}
