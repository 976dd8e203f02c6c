//! From a value's records to the counts of an [`Account`], and back.
//!
//! A count points to a quota, and a record holds only a rate and a burst, or an allowance. So a record is read with the
//! caller's quota where that fits, and with one that is made up for it otherwise.

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "calendar")]
use super::value::{AVERAGE_MONTH, MONTHS};
use super::value::{COUNTS_CALLS, FOREVER_MICROS, SLOT_STEP, WINDOW};
use super::value::{Record, Value, micros, timestamp};
use crate::account::{Account, Count, Now, Tally};
use crate::arithmetic::Window;
use crate::bucket::PreparedQuota;
use crate::plan::{CountId, MAX_QUOTAS, Plan, Serials};
use crate::quota::{Calendar, Meter, Period, Quota};
use crate::units::Timestamp;

const SLOT_BITS: u8 = WINDOW - SLOT_STEP;

impl Value {
    /// The key as a caller under `plan` finds it at `now`.
    pub(super) fn account(&self, plan: &Plan, now: Timestamp) -> Account {
        let mut account = self.stored_account(plan);
        if plan.is_lone() {
            account.take_over(plan, Now::at(now));
        }
        account
    }

    /// Whether [`Self::account`] is the result of a takeover that is not yet written.
    pub(super) fn awaits_takeover(&self, plan: &Plan) -> bool {
        let ((id, quota), name) = (plan.first_term(), |it: &Record| (it.kind, it.period));
        let first = self.records.first().filter(|_| plan.is_lone() && quota.rules.keeps_count());
        first.is_some_and(|first| {
            let is_foreign = name(first) != name(&Record::empty(id, &quota.quota));
            is_foreign
                && first.kind & COUNTS_CALLS == 0
                && self.records.iter().all(|it| name(it) == name(first))
        })
    }

    /// The pause, and the counts that can matter under `plan`.
    pub(super) fn stored_account(&self, plan: &Plan) -> Account {
        let resume_at = match self.pause_end {
            0.0 => None,
            FOREVER_MICROS => Some(Timestamp::from_nanos(u64::MAX)),
            end => Some(timestamp(end)),
        };
        let counts = self.records.iter().filter_map(|record| record.count(plan)).collect();
        Account { counts, resume_at, ..Account::default() }
    }

    /// This value with `account` in place of its [`Self::stored_account`]. New counts get the `serial`.
    pub(super) fn with_account(&self, plan: &Plan, account: &Account, serial: u32) -> Self {
        let record = |count: &Count| {
            let new = Record::of(count);
            let mut olds = self.records.iter().filter(|old| old.serial == count.serial);
            let is_shifted = count.quota.rules.window.is_some_and(|it| it.origin_nanos > 0);
            match olds.clone().find(|old| is_shifted && old.time == new.time) {
                Some(old) => Record { kind: new.kind, used: new.used, ..*old },
                None => Record { serial: olds.next().map_or(serial, |old| old.serial), ..new },
            }
        };
        let apart = self.records.iter().copied().filter(|record| record.count(plan).is_none());
        let records = account.counts.iter().map(record).chain(apart).collect();
        Self { pause_end: account.resume_at.map_or(0.0, micros), mark: self.mark, records }
    }

    /// The serial of each count that `plan` pays into.
    pub(super) fn serials(&self, plan: &Plan) -> Serials {
        let mut serials = [0; MAX_QUOTAS];
        for (serial, (id, prepared)) in serials.iter_mut().zip(plan.terms()) {
            let own = Record::empty(id, &prepared.quota);
            let is_own = |it: &&Record| {
                (it.kind, it.period, it.calendar) == (own.kind, own.period, own.calendar)
            };
            *serial = self.records.iter().find(is_own).map_or(0, |record| record.serial);
        }
        serials
    }
}

impl Record {
    /// The record of the count `id` under `quota`, with nothing used.
    pub(super) fn empty(id: CountId, quota: &Quota) -> Self {
        let (months, length) = match id.meter.period {
            Period::Span(span) => (0, span),
            #[cfg(feature = "calendar")]
            Period::Months(count) => (MONTHS, AVERAGE_MONTH * count),
        };
        let flags =
            u8::from(id.meter.counts_calls) * COUNTS_CALLS + u8::from(id.is_window) * WINDOW;
        let period = exact_micros(length);
        let share = if id.is_window { 1.0 } else { period.ceil() / exact_micros(quota.period) };
        Self {
            kind: flags + months + id.slot * SLOT_STEP,
            period,
            serial: 1,
            used: 0.0,
            time: 0.0,
            rate: if id.is_window { quota.permits.0 } else { rounded_up(quota.permits.0 * share) },
            burst: if id.is_window { 0.0 } else { rounded_up(quota.burst() * period.ceil()) },
            calendar: quota.calendar().map_or(0, Calendar::fingerprint),
            next_seconds: 0,
        }
    }

    /// The units in a permit.
    pub(super) fn unit(&self) -> f64 {
        if self.is_window() { 1.0 } else { self.period.ceil() }
    }

    /// Whether the two differ at most in their slots and their calendars.
    pub(super) fn is_alike(&self, other: &Self) -> bool {
        (self.kind | SLOT_BITS, self.period) == (other.kind | SLOT_BITS, other.period)
    }

    /// This calendar's record, whose next window lasts `next`. As in the script, a long debt gets the average.
    pub(super) fn with_next_window(self, next: Duration) -> Self {
        let is_kept = self.calendar > 0 && self.used <= 2.0 * self.rate;
        Self { next_seconds: if is_kept { next.as_secs() as u32 } else { 0 }, ..self }
    }

    fn of(Count { id, quota, tally, .. }: &Count) -> Self {
        let (empty, permit_units) = (Self::empty(*id, &quota.quota), quota.rules.permit_units());
        let used =
            (u128::from(tally.amount) * empty.unit() as u128 / u128::from(permit_units)) as f64;
        let next_end = |window: Window| Tally::empty_window(&window, tally.at).at;
        let next = tally.at.until(quota.rules.window.map_or(tally.at, next_end));
        Self { used, time: micros(tally.at), ..empty }.with_next_window(next)
    }

    /// `None` if `plan` has no alike quota, and is no lone quota that could take the count over.
    fn count(&self, plan: &Plan) -> Option<Count> {
        let terms = plan.terms().map(|(id, quota)| (Self::empty(id, &quota.quota), quota));
        let alike = terms.filter(|(empty, _)| self.is_alike(empty));
        let closest = alike.max_by_key(|(it, _)| {
            (it.calendar == self.calendar, it.rate == self.rate, it.burst == self.burst)
        });
        let length = Duration::from_nanos((self.period * 1e3).round() as u64);
        let period = match closest {
            Some((_, quota)) => quota.meter.period,
            None if !plan.is_lone() => return None,
            #[cfg(feature = "calendar")]
            None if self.kind & MONTHS > 0 => {
                Period::Months(length.div_duration_f64(AVERAGE_MONTH).round() as u32)
            }
            None => Period::Span(length),
        };
        let meter = Meter { period, counts_calls: self.kind & COUNTS_CALLS > 0 };

        let quota = match closest.filter(|(it, _)| it.calendar == self.calendar) {
            Some((it, quota)) if (it.rate, it.burst) == (self.rate, self.burst) => {
                Arc::clone(quota)
            }
            Some((_, own)) if self.is_window() => Arc::new(self.window_quota(own.quota)?),
            _ if self.is_window() => Arc::new(self.foreign_window_quota(length)?),
            same => Arc::new(self.steady_quota(same.filter(|(it, _)| it.rate == self.rate))?),
        };
        // The fraction of a unit, which a change of period leaves, may be microseconds under a slow quota.
        let permit_units = quota.rules.permit_units();
        let whole = (self.used as u128).saturating_mul(permit_units.into());
        let scaled = whole.saturating_add((self.used.fract() * permit_units as f64) as u128);
        let amount = u64::try_from(scaled / self.unit() as u128).unwrap_or(u64::MAX);
        let at = match quota.rules.window {
            // This process may place the window's end a little apart from the one that wrote it.
            Some(window) if window.origin_nanos == 0 => {
                Tally::empty_window(&window, timestamp(self.time - self.period / 2.0)).at
            }
            _ => timestamp(self.time),
        };
        let id = CountId {
            meter,
            is_window: self.is_window(),
            slot: (self.kind & SLOT_BITS) / SLOT_STEP,
        };
        Some(Count { id, quota, tally: Tally { at, amount }, fraction: 0, serial: self.serial })
    }

    /// It pays later, since only that policy can have any burst. It has the very rate of a caller's quota that
    /// has the `same_rate`, so that neither looks higher.
    fn steady_quota(
        &self,
        same_rate: Option<(Self, &Arc<PreparedQuota>)>,
    ) -> Option<PreparedQuota> {
        let per_second = (self.rate / self.unit() * 1e6).clamp(1e-8, 1e12);
        let quota = Quota::smooth(same_rate.map_or(per_second, |(_, it)| it.quota.rate())).ok()?;
        let (permits, window) = (self.burst / self.unit(), self.burst / self.rate / 1e6);
        let stored = match permits.fract() {
            0.0 => quota.try_with_burst(permits as u64),
            _ => quota.with_burst_window(Duration::try_from_secs_f64(window).ok()?),
        };
        stored.unwrap_or(quota).prepare_for_plan().ok()
    }

    fn window_quota(&self, boundaries: Quota) -> Option<PreparedQuota> {
        boundaries.with_allowance((self.rate as u64).max(1)).prepare_for_plan().ok()
    }

    /// A calendar that the caller does not know is read as even windows, shifted to end where this one does.
    fn foreign_window_quota(&self, period: Duration) -> Option<PreparedQuota> {
        let length = if self.next_seconds > 0 {
            Duration::from_secs(self.next_seconds.into())
        } else {
            period
        };
        let mut quota = self.window_quota(Quota::fixed_window(0, length).ok()?)?;
        if self.calendar > 0 {
            let length_nanos = length.as_nanos() as u64;
            quota.rules = quota
                .rules
                .with_origin(length_nanos - timestamp(self.time).as_nanos() % length_nanos);
        }
        Some(quota)
    }
}

/// A number that is whole but for the rounding of floats is made whole. Any other is raised in its 40th bit,
/// which outweighs the script's rounding. So at `0.3/s` the third permit is there after exactly 10 s.
pub(super) fn rounded_up(number: f64) -> f64 {
    let is_whole = (number - number.round()).abs() <= number * 4.0 * f64::EPSILON;
    if is_whole { number.round() } else { number * (1.0 + 4096.0 * f64::EPSILON) }
}

fn exact_micros(span: Duration) -> f64 {
    span.as_micros() as f64 + f64::from(span.subsec_nanos() % 1000) / 1e3
}
