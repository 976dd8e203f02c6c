//! A quota from text. `docs/quotas.md` has the grammar.

use std::str::FromStr;
use std::time::Duration;

use super::display::TIME_UNITS;
use super::limits::check_span;
use super::{CENTURY, Policy, Quota, QuotaError};

const MAX_TEXT_BYTES: usize = 256;

/// The words that may follow a rate.
const SETTINGS: [&str; 14] = [
    "burst",
    "window",
    "initial",
    "slack",
    "smooth",
    "fixed",
    "fixed-window",
    "fixed_window",
    "leaky",
    "queue",
    "warmup",
    "warm-up",
    "warm_up",
    "cold",
];

/// Words that may follow a count without changing it, in the singular.
const NOUNS: [&str; 9] = ["r", "req", "request", "permit", "token", "call", "op", "msg", "byte"];

impl FromStr for Quota {
    type Err = QuotaError;

    /// Reads text such as `100/s`, `2.5/s burst 5`, `90 per minute`, `10/5m`, `150MB/s`,
    /// `5/s smooth`, `5/s warmup 2s cold 4`, `5/s leaky queue 10`, `1000/day fixed`,
    /// `at most 60/min burst 10` or `unlimited`, in any letter case and spacing, of up to 256 bytes.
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

/// Whether `text` goes on with the settings of a quota, rather than start one.
pub(crate) fn starts_with_setting(text: &str) -> bool {
    Reader { rest: text }.skip_word(&SETTINGS)
}

/// White space, or the byte-order mark that some editors put at the start of a file.
pub(crate) fn is_space(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

/// What followed the rate. Gathered first, so that its order does not matter.
#[derive(Default)]
struct Modifiers {
    smooth: Option<()>,
    fixed: Option<()>,
    leaky: Option<()>,
    queue: Option<u32>,
    warm_up: Option<Duration>,
    cold_factor: Option<f64>,
    burst: Option<u64>,
    window: Option<Duration>,
    initial: Option<u32>,
    slack: Option<Duration>,
}

impl Modifiers {
    fn apply(self, mut quota: Quota) -> Result<Quota, QuotaError> {
        let policy = match (self.smooth, self.queue, self.warm_up) {
            (_, None, _) if self.leaky.is_some() => {
                return Err(QuotaError::new("\"leaky\" needs a queue, as in \"leaky queue 10\""));
            }
            (None, None, None) if self.fixed.is_none() => Policy::PayFirst,
            _ if quota.is_unlimited() => {
                return Err(QuotaError::new("\"unlimited\" has no policy"));
            }
            (None, None, None) => Policy::FixedWindow,
            _ if self.fixed.is_some() => {
                return Err(QuotaError::new(
                    "choose one of \"fixed\", \"smooth\", \"leaky\" and \"warmup\"",
                ));
            }
            (Some(()), None, None) => Policy::PayLater,
            (None, Some(queue), None) => Policy::Leaky { queue },
            (None, None, Some(period)) => Policy::warm_up(period),
            _ => return Err(QuotaError::new("choose one of \"smooth\", \"leaky\" and \"warmup\"")),
        };
        if !policy.has_burst_setting()
            && (self.burst.is_some() || self.window.is_some() || self.initial.is_some())
        {
            return Err(policy.no_burst_error(", window or initial permits"));
        }
        quota = match (self.burst, self.window) {
            (Some(_), Some(_)) => {
                return Err(QuotaError::new("choose one of \"burst\" and \"window\""));
            }
            (Some(permits), None) => quota.try_with_burst(permits)?,
            (None, Some(window)) => quota.with_burst_window(window)?,
            (None, None) => quota,
        };
        quota = quota.with_policy(policy)?;
        if let Some(factor) = self.cold_factor {
            quota = quota.with_cold_factor(factor)?;
        }
        Ok(Quota { initial: self.initial, slack: self.slack, ..quota })
    }
}

struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn quota(&mut self) -> Result<Quota, QuotaError> {
        if self.skip_word(&["unlimited"]) {
            return self.settings()?.apply(Quota::unlimited());
        }
        if self.skip_word(&["at_most", "at-most", "atmost"]) || self.skip_words(["at", "most"]) {
            return self.at_most();
        }
        let (permits, period) = self.rate()?;
        let rated = Quota::limited(permits, period)?;
        self.settings()?.apply(rated)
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
        let quota = settings.apply(Quota::at_most(permits as u64, period, burst)?)?;
        match quota.policy {
            Policy::PayFirst => Ok(quota),
            _ => Err(QuotaError::new("\"at most\" is a token bucket, and takes no other policy")),
        }
    }

    fn rate(&mut self) -> Result<(f64, Duration), QuotaError> {
        let permits = self.count("a rate such as \"100/s\"")?;
        let period = if self.skip_word(&["rps", "qps", "tps"]) {
            Duration::from_secs(1)
        } else if self.skip_word(&["rpm", "qpm", "tpm"]) {
            Duration::from_secs(60)
        } else if self.skip_word(&["rph", "qph", "tph"]) {
            Duration::from_secs(3_600)
        } else if self.skip_word(&["rpd", "qpd", "tpd"]) {
            Duration::from_secs(86_400)
        } else if self.skip_slash() || self.skip_word(&["per", "every", "a", "an"]) {
            let count = self.number()?;
            self.time_from("period", count.as_deref().unwrap_or("1"))?
        } else {
            return Err(self.expected("a period such as \"/s\" or \"per minute\""));
        };
        Ok((permits, period))
    }

    fn settings(&mut self) -> Result<Modifiers, QuotaError> {
        fn once<T>(place: &mut Option<T>, name: &str, value: T) -> Result<(), QuotaError> {
            match place.replace(value) {
                Some(_) => Err(QuotaError::new(format!("{name:?} is given twice"))),
                None => Ok(()),
            }
        }

        let mut found = Modifiers::default();
        while !self.skip_separators().is_empty() {
            let mut ahead = Reader { rest: self.rest };
            ahead.skip_word(&["and"]);
            if ahead.rate().is_ok() {
                return Err(QuotaError::new(
                    "a second rate makes it a plan, which has \";\" between its quotas",
                ));
            }
            let unknown = self.expected(
                "burst, window, initial, slack, smooth, fixed, leaky, queue, warmup or cold",
            );
            let name = self.word().to_lowercase();
            match name.as_str() {
                "smooth" => once(&mut found.smooth, &name, ()),
                "fixed" | "fixed-window" | "fixed_window" => {
                    self.skip_word(&["window"]);
                    once(&mut found.fixed, "fixed", ())
                }
                "leaky" => once(&mut found.leaky, &name, ()),
                "queue" => once(&mut found.queue, &name, self.small_count(&name)?),
                "warmup" | "warm-up" | "warm_up" => {
                    once(&mut found.warm_up, &name, self.time(&name)?)
                }
                "cold" => once(&mut found.cold_factor, &name, self.count("a cold factor")?),
                "burst" => once(&mut found.burst, &name, self.whole_count(&name, u64::MAX)?),
                "window" => once(&mut found.window, &name, self.time(&name)?),
                "initial" => once(&mut found.initial, &name, self.small_count(&name)?),
                "slack" => once(&mut found.slack, &name, self.time(&name)?),
                _ => Err(unknown),
            }?;
        }
        Ok(found)
    }

    /// A number of permits, with an optional multiple (`k`, `MB`, `MiB`) and noun.
    fn count(&mut self, expected: &str) -> Result<f64, QuotaError> {
        let digits = self.number()?.ok_or_else(|| self.expected(expected))?;
        let mut count = float(&digits)?;
        let before_multiple = self.rest;
        match multiple(self.word())? {
            // Through text, since 1.1 * 1e6 is not the float nearest to 1,100,000.
            Some((1000, power)) => count = float(&format!("{count}e{}", 3 * power))?,
            Some((base, power)) => count *= f64::from(base).powi(power),
            None => self.rest = before_multiple,
        }
        let before_noun = self.rest;
        let noun = self.word().to_lowercase();
        if !NOUNS.contains(&noun.strip_suffix('s').unwrap_or(&noun)) {
            self.rest = before_noun;
        }
        Ok(count)
    }

    fn whole_count(&mut self, setting: &str, most: u64) -> Result<u64, QuotaError> {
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

    fn small_count(&mut self, setting: &str) -> Result<u32, QuotaError> {
        Ok(self.whole_count(setting, u32::MAX.into())? as u32)
    }

    fn time(&mut self, setting: &str) -> Result<Duration, QuotaError> {
        let count = self.number()?.ok_or_else(|| self.expected("a time such as \"2s\""))?;
        self.time_from(setting, &count)
    }

    /// A time whose first number has been read. Smaller units may follow, as in `1h30m`.
    fn time_from(&mut self, setting: &str, count: &str) -> Result<Duration, QuotaError> {
        let (mut total, mut unit_nanos) = self.time_in_unit(setting, count)?;
        // Not past a separator, after which a number may start a plan's next quota.
        while self.rest.trim_start().starts_with(|letter: char| letter.is_ascii_digit())
            && let Some(count) = self.number()?
        {
            let (part, smaller_nanos) = self.time_in_unit(setting, &count)?;
            if smaller_nanos >= unit_nanos {
                return Err(QuotaError::new(format_args!(
                    "the units of the {setting} must go from larger to smaller, as in \"1h30m\""
                )));
            }
            (total, unit_nanos) = (total + part, smaller_nanos);
        }
        check_span(setting, total).map(|()| total)
    }

    /// The time, and the nanoseconds in its unit.
    fn time_in_unit(&mut self, setting: &str, count: &str) -> Result<(Duration, u128), QuotaError> {
        let unknown = self.expected("a unit of time (ns, us, ms, s, min, h, day or week)");
        let unit = self.word().to_lowercase();
        if ["mo", "month", "months", "y", "yr", "year", "years"].contains(&unit.as_str()) {
            return Err(QuotaError::new(format!("{unit:?} has no fixed length: write it in days")));
        }
        let (unit_nanos, _) =
            TIME_UNITS.iter().find(|(_, names)| names.contains(&unit.as_str())).ok_or(unknown)?;
        // A float cannot hold every whole number of nanoseconds in a century.
        let nanos = match count.parse::<u128>() {
            Ok(whole) => whole.saturating_mul(*unit_nanos),
            Err(_) => (float(count)? * *unit_nanos as f64).round() as u128,
        };
        if count.starts_with('-') || nanos > CENTURY.as_nanos() {
            return Err(QuotaError::out_of_range(
                setting,
                format_args!("{count}{unit}"),
                "from 0 to 100 years",
            ));
        }
        Ok((Duration::from_nanos(nanos as u64), *unit_nanos))
    }

    /// The next number, without its underscores, if a number is next.
    fn number(&mut self) -> Result<Option<String>, QuotaError> {
        let bytes = self.skip_separators().as_bytes();
        let digit_at = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
        let mut end = 0;
        while let Some(byte) = bytes.get(end) {
            match byte {
                b'0'..=b'9' | b'.' | b'_' => {}
                b'+' | b'-' if end == 0 || bytes[end - 1].eq_ignore_ascii_case(&b'e') => {}
                b'e' | b'E' if end > 0 && (digit_at(end + 1) || digit_at(end + 2)) => {}
                b',' if digit_at(end + 1) => {
                    return Err(QuotaError::new(
                        "a comma in a number is ambiguous: write a decimal point (1.5) or an underscore (1_500)",
                    ));
                }
                _ => break,
            }
            end += 1;
        }
        let (digits, rest) = self.rest.split_at(end);
        self.rest = rest;
        Ok((end > 0).then(|| digits.replace('_', "")))
    }

    /// The next word, which is empty if something else is next.
    fn word(&mut self) -> &'a str {
        let text = self.skip_separators();
        let in_word = |&(at, letter): &(usize, char)| {
            letter.is_alphabetic()
                || (matches!(letter, '-' | '_') && text[at + 1..].starts_with(char::is_alphabetic))
        };
        let end =
            text.char_indices().find(|letter| !in_word(letter)).map_or(text.len(), |(at, _)| at);
        self.rest = &text[end..];
        &text[..end]
    }

    fn skip_word(&mut self, choices: &[&str]) -> bool {
        let before = self.rest;
        let found = choices.contains(&self.word().to_lowercase().as_str());
        if !found {
            self.rest = before;
        }
        found
    }

    fn skip_words(&mut self, [first, second]: [&str; 2]) -> bool {
        let mut ahead = Reader { rest: self.rest };
        let found = ahead.skip_word(&[first]) && ahead.skip_word(&[second]);
        if found {
            self.rest = ahead.rest;
        }
        found
    }

    fn skip_slash(&mut self) -> bool {
        self.skip_separators().strip_prefix('/').inspect(|rest| self.rest = rest).is_some()
    }

    /// Skips spaces and punctuation, but no comma that could be part of a number.
    fn skip_separators(&mut self) -> &'a str {
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| is_space(c) || ";:=".contains(c));
            match self.rest.strip_prefix(',') {
                Some(rest) if !rest.starts_with(|c: char| c.is_ascii_digit()) => self.rest = rest,
                _ => return self.rest,
            }
        }
    }

    fn expected(&self, what: &str) -> QuotaError {
        QuotaError::new(match self.rest.trim() {
            "" => format!("expected {what}, but the text ends"),
            found => format!("expected {what}, but found {found:?}"),
        })
    }
}

fn float(digits: &str) -> Result<f64, QuotaError> {
    digits.parse().map_err(|_| QuotaError::new(format!("{digits:?} is not a number")))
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
    // Text in a single case says nothing by its case. A small `b` after a capital says "bits".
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
