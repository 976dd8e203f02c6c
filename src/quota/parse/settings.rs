//! What may follow a rate, and which of those settings go together.

use std::time::Duration;

use super::reader::{Reader, is_space};
use super::time::WrittenPeriod;
use crate::quota::{Calendar, Policy, Quota, QuotaError, Slack};

/// The words that may follow a rate.
const SETTINGS: &[&str] = &[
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
    "from",
    "in",
    "counts",
    "count",
    "counting",
    "counts-calls",
    "counts_calls",
];

/// Whether `text` starts with a setting, such as `burst 5`, and so belongs to the quota before it.
pub(crate) fn starts_with_setting(text: &str) -> bool {
    Reader { rest: text }.skip_word(SETTINGS)
}

/// The settings that followed the rate. All are read before any is applied, so their order does not matter.
#[derive(Default)]
pub(super) struct QuotaSettings {
    smooth: Option<()>,
    fixed: Option<()>,
    leaky: Option<()>,
    queue: Option<u32>,
    warm_up: Option<Duration>,
    cold_factor: Option<f64>,
    pub(super) burst: Option<u64>,
    window: Option<Duration>,
    initial: Option<u32>,
    slack: Option<Duration>,
    counts_calls: Option<()>,
    anchor: Option<String>,
    zone_name: Option<String>,
}

impl QuotaSettings {
    /// Adds these settings to `quota`, which so far holds only a rate. `period` is that rate's period.
    pub(super) fn apply(
        self,
        mut quota: Quota,
        period: WrittenPeriod,
    ) -> Result<Quota, QuotaError> {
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
        Ok(Quota {
            initial: self.initial,
            slack: self.slack.map_or(Slack::UNSET, Slack::of),
            counts_calls: self.counts_calls.is_some(),
            calendar: self.calendar(period)?,
            ..quota
        })
    }

    fn calendar(&self, period: WrittenPeriod) -> Result<Option<Calendar>, QuotaError> {
        let (anchor, zone_name) = (self.anchor.as_deref(), self.zone_name.as_deref());
        if !period.is_in_months() && anchor.is_none() && zone_name.is_none() {
            return Ok(None);
        }
        match (self.fixed, period.step) {
            (Some(()), Some(step)) => Calendar::read(step, anchor, zone_name),
            (None, _) if period.is_in_months() => Err(QuotaError::new(
                "a month or a year has no fixed length: write it in days, or as a window of the \"calendar\" feature, as in \"5000/month fixed\"",
            )),
            (None, _) => Err(QuotaError::new(
                "\"from\" and \"in\" need a fixed window, as in \"1000/day fixed in Europe/Berlin\"",
            )),
            (Some(()), None) => Err(QuotaError::new(
                "\"from\" and \"in\" need a period written in whole days, weeks, months or years",
            )),
        }
    }
}

impl Reader<'_> {
    pub(super) fn settings(&mut self) -> Result<QuotaSettings, QuotaError> {
        fn once<T>(place: &mut Option<T>, name: &str, value: T) -> Result<(), QuotaError> {
            match place.replace(value) {
                Some(_) => Err(QuotaError::new(format!("{name:?} is given twice"))),
                None => Ok(()),
            }
        }

        let mut found = QuotaSettings::default();
        while !self.skip_separators().is_empty() {
            let mut ahead = *self;
            ahead.skip_word(&["and"]);
            if ahead.rate().is_ok() {
                return Err(QuotaError::new(
                    "a second rate makes it a plan, which has \";\" between its quotas",
                ));
            }
            let unknown = self.expected(
                "burst, window, initial, slack, smooth, fixed, leaky, queue, warmup, cold, from, in or counts calls",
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
                "from" => once(&mut found.anchor, &name, self.anchor()?),
                "in" => once(&mut found.zone_name, &name, self.zone_name()?),
                "counts" | "count" | "counting" if !self.skip_word(&["calls", "requests"]) => {
                    Err(self.expected(&format!("\"calls\" after {name:?}")))
                }
                "counts" | "count" | "counting" | "counts-calls" | "counts_calls" => {
                    once(&mut found.counts_calls, "counts calls", ())
                }
                _ => Err(unknown),
            }?;
        }
        Ok(found)
    }

    /// The date after `from`, and any time of day, joined by a `T` however they were written.
    fn anchor(&mut self) -> Result<String, QuotaError> {
        if !self.skip_separators().starts_with(|letter: char| letter.is_ascii_digit()) {
            return Err(self.expected("a date such as 2027-01-31 after \"from\""));
        }
        let date = self.token(|letter| letter.eq_ignore_ascii_case(&'t'));
        let mut ahead = *self;
        let has_t = ahead.skip_word(&["t", "at"]);
        let time = ahead.token(|_| false);
        // Without a `T`, only a colon tells a time from a plan's next quota, such as `10/s`.
        let looks_like_time =
            time.split_once(':').is_some_and(|(hour, _)| hour.parse::<u8>().is_ok());
        if !has_t && !looks_like_time {
            return Ok(date.into());
        }
        *self = ahead;
        Ok(format!("{date}T{time}"))
    }

    /// The name after `in`. Spaces may stand around its slashes and for its underscores, so
    /// `America / New York` is `America/New_York`.
    fn zone_name(&mut self) -> Result<String, QuotaError> {
        if self.skip_separators().is_empty() {
            return Err(self.expected("a time zone such as Europe/Berlin after \"in\""));
        }
        let mut name = self.token(|_| false).to_owned();
        loop {
            let next = self.rest.trim_start_matches(is_space);
            let is_next_word = name.contains('/')
                && next.starts_with(char::is_alphabetic)
                && !starts_with_setting(next)
                && !(Reader { rest: next }).skip_word(&["and"]);
            let joint = match next.chars().next() {
                Some('/') => "",
                Some(letter) if letter.is_alphabetic() && name.ends_with('/') => "",
                _ if is_next_word => "_",
                _ => return Ok(name),
            };
            name.extend([joint, self.token(|_| false)]);
        }
    }
}
