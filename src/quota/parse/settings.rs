//! What may follow a rate, and which of those settings go together.

use std::time::Duration;

use super::reader::{Reader, is_space};
use super::time::WrittenPeriod;
use crate::quota::{Burst, Calendar, NO_INITIAL, Policy, Quota, QuotaError, Slack, Step};

const POLICY: &str = "a policy (fixed, smooth, leaky queue or warmup)";
const BURST: &str = "a burst or a window";

/// Whether `text` starts with a setting, such as `burst 5`, and so belongs to the quota before it.
pub(crate) fn starts_with_setting(text: &str) -> bool {
    // Only the name counts, so the setting is read from no text, and an error is no matter.
    let name = Reader::new(text).word().to_lowercase();
    Reader::new("").setting(&name, &mut QuotaSettings::default()) != Ok(false)
}

/// The settings that followed the rate. All are read before any is applied, so their order does not matter.
#[derive(Default)]
pub(super) struct QuotaSettings {
    pub(super) policy: Option<Policy>,
    /// The word `leaky`, which adds nothing to the `queue` that it needs.
    leaky: Option<()>,
    cold_factor: Option<f64>,
    pub(super) burst: Option<Burst>,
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
        let policy = self.policy.unwrap_or(Policy::PayFirst);
        if self.leaky.is_some() && !matches!(policy, Policy::Leaky { .. }) {
            return Err(QuotaError::new("\"leaky\" needs a queue, as in \"leaky queue 10\""));
        }
        if self.policy.is_some() && quota.is_unlimited() {
            return Err(QuotaError::new("\"unlimited\" has no policy"));
        }
        if self.initial.is_some() && !policy.stores_permits() {
            return Err(QuotaError::new(NO_INITIAL));
        }
        if let Some(burst) = self.burst {
            quota = Quota { policy, ..quota }.storing(burst)?;
        }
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
        let is_in_months = matches!(period.step, Some(Step::Months(_)));
        if !is_in_months && anchor.is_none() && zone_name.is_none() {
            return Ok(None);
        }
        match (self.policy == Some(Policy::FixedWindow), period.step) {
            (true, Some(step)) => Calendar::read(step, anchor, zone_name),
            (false, _) if is_in_months => Err(QuotaError::new(
                "a month or a year has no fixed length: write it in days, or as a window of the \"calendar\" feature, as in \"5000/month fixed\"",
            )),
            _ => Err(QuotaError::new(
                "\"from\" and \"in\" need a fixed window written in whole days, weeks, months or years, as in \"1000/day fixed in Europe/Berlin\"",
            )),
        }
    }
}

impl Reader<'_> {
    pub(super) fn settings(&mut self) -> Result<QuotaSettings, QuotaError> {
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
            if !self.setting(&name, &mut found)? {
                return Err(unknown);
            }
        }
        Ok(found)
    }

    /// Reads what follows the word `name` into `found`. `false` if no setting has that name.
    fn setting(&mut self, name: &str, found: &mut QuotaSettings) -> Result<bool, QuotaError> {
        let QuotaSettings { policy, burst, .. } = found;
        match name {
            "smooth" => once(policy, POLICY, Policy::PayLater),
            "fixed" | "fixed-window" | "fixed_window" => {
                self.skip_word(&["window"]);
                once(policy, POLICY, Policy::FixedWindow)
            }
            "queue" => once(policy, POLICY, Policy::Leaky { queue: self.small_count(name)? }),
            "warmup" | "warm-up" | "warm_up" => {
                once(policy, POLICY, Policy::warm_up(self.time(name)?))
            }
            "burst" => once(burst, BURST, Burst::Permits(self.whole_count(name, u64::MAX)?)),
            "window" => once(burst, BURST, Burst::Window(self.time(name)?)),
            "leaky" => once(&mut found.leaky, name, ()),
            "cold" => once(&mut found.cold_factor, name, self.count("a cold factor")?),
            "initial" => once(&mut found.initial, name, self.small_count(name)?),
            "slack" => once(&mut found.slack, name, self.time(name)?),
            "from" => once(&mut found.anchor, name, self.anchor()?),
            "in" => once(&mut found.zone_name, name, self.zone_name()?),
            "counts" | "count" | "counting" if !self.skip_word(&["calls", "requests"]) => {
                Err(self.expected(&format!("\"calls\" after {name:?}")))
            }
            "counts" | "count" | "counting" | "counts-calls" | "counts_calls" => {
                once(&mut found.counts_calls, "counts calls", ())
            }
            _ => return Ok(false),
        }
        .map(|()| true)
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
                && !Reader::new(next).skip_word(&["and"]);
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

fn once<T>(place: &mut Option<T>, setting: &str, value: T) -> Result<(), QuotaError> {
    match place.replace(value) {
        Some(_) => Err(QuotaError::new(format!("{setting} is given twice: choose one"))),
        None => Ok(()),
    }
}
