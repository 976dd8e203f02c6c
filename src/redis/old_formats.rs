//! The formats `tb1` to `tb3`, which releases 0.1.x wrote. `tests/stored` has a value for each rule here.
//!
//! They hold *buckets*, all as of one time. The first few are those of the key's plan. The rest are
//! *remembered* from its earlier plans, and were charged for the same use as the plan's alike buckets.

use std::collections::BTreeMap;
use std::time::Duration;

use super::counts::rounded_up;
use super::value::{COUNTS_CALLS, FOREVER_MICROS, MONTHS, SLOT_STEP, WINDOW};
use super::value::{Reader, Record, Value, micros, timestamp};
use crate::account::Tally;
use crate::plan::{MAX_QUOTAS, Plan};
use crate::quota::CENTURY;

/// Four doubles in their longest text, and some room.
const MAX_TEXT_BYTES: usize = 200;
/// A byte of flags and five doubles, and later in the value one double for the use.
const TERMS_BYTES: usize = 41;
const BUCKET_BYTES: usize = TERMS_BYTES + 8;

#[derive(Clone, Copy)]
struct Bucket {
    record: Record,
    /// A window's start, and the end of the window after it.
    start: f64,
    next_end: f64,
}

/// `stored` as a value of today, or `None` if it is damaged. `plan` is the caller's, and lends its calendars.
pub(super) fn convert(stored: &[u8], plan: &Plan, now: f64, serial: u32) -> Option<Value> {
    let (mut buckets, planned, pause_end) = match stored.split_at_checked(4)? {
        (b"tb1 ", text) if text.len() <= MAX_TEXT_BYTES => (vec![read_text(text)?], 1, 0.0),
        (b"tb2 ", bytes) if bytes.len() > BUCKET_BYTES => read_binary(Reader(bytes), false)?,
        (b"tb3 ", bytes) => read_binary(Reader(bytes), true)?,
        _ => return None,
    };
    buckets.iter_mut().for_each(|bucket| bucket.name_calendar(plan));

    // The plan's buckets take a slot each, in the order of a plan's quotas. A remembered one joins every slot.
    let remembered = buckets.split_off(planned.min(buckets.len()).min(MAX_QUOTAS));
    buckets.sort_by(|Bucket { record: a, .. }, Bucket { record: b, .. }| {
        a.rate.total_cmp(&b.rate).then(a.burst.total_cmp(&b.burst))
    });
    let mut alike = BTreeMap::<_, Vec<Vec<Bucket>>>::new();
    let id = |bucket: &Bucket| (bucket.record.kind, bucket.record.period.to_bits());
    for bucket in buckets {
        alike.entry(id(&bucket)).or_default().push(vec![bucket]);
    }
    for bucket in remembered {
        let slots = alike.entry(id(&bucket)).or_insert_with(|| vec![Vec::new()]);
        slots.iter_mut().for_each(|slot| bucket.join(slot));
    }

    let mut records = Vec::new();
    for (slot, mut buckets) in alike.into_values().flat_map(|slots| (0..).zip(slots)) {
        // A window's number includes the use of those that end later.
        buckets.sort_by(|a, b| b.record.time.total_cmp(&a.record.time));
        let mut later = 0.0_f64;
        for mut bucket in buckets {
            let used = bucket.record.used;
            (bucket.record.used, later) = ((used - later).max(0.0), later.max(used));
            let kind = bucket.record.kind + slot * SLOT_STEP;
            records.push(Record { kind, serial, ..bucket.in_the_present(now) });
        }
    }
    let value = Value { pause_end, records, ..Value::default() };
    (0.0..FOREVER_MICROS).contains(&pause_end).then_some(value)
}

/// `AT DEFICIT COST RATE`. It is a steady bucket, whose period is its cost unless `at most` has stretched that.
fn read_text(text: &[u8]) -> Option<Bucket> {
    let numbers = str::from_utf8(text).ok()?.split(' ').map(|number| number.parse().ok());
    let [at, used, cost, rate]: [f64; 4] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    let plain = (cost / 1000.001).round() * 1e3;
    let is_stretched =
        cost.fract() > 0.0 && (plain * 1.000_001 + 0.002 - cost).abs() <= cost * 1e-15;
    let mut bucket =
        Bucket::new(0, [if is_stretched { plain } else { cost }, cost, rate, 0.0], used, at)?;
    // It has no burst, so none of its use is known to be owed.
    bucket.record.burst = bucket.record.used;
    Some(bucket)
}

/// The buckets, how many of them are the plan's, and the end of the pause.
fn read_binary(mut bytes: Reader<'_>, is_third: bool) -> Option<(Vec<Bucket>, usize, f64)> {
    let (at, planned) = (bytes.f64()?, bytes.u8()?);
    let (pause_end, count) = match is_third {
        true => (bytes.f64()?, bytes.u8()?.into()),
        false => (0.0, bytes.0.len() / BUCKET_BYTES),
    };
    let mut uses = Reader(bytes.0.get(count * TERMS_BYTES..)?);
    let mut calendars = Reader(bytes.0.get(count * BUCKET_BYTES..)?);
    let mut read_bucket = || {
        let (flags, terms, fingerprint) = (bytes.u8()?, bytes.f64s()?, bytes.f64()?);
        let mut bucket = Bucket::new(flags, terms, uses.f64()?, at)?;
        if flags & 8 > 0 {
            let starts: [f64; 8] = calendars.f64s()?;
            let is_near = |start: &f64| (start - at).abs() <= 9.0 * bucket.record.period;
            (bucket.record.is_window() && starts.is_sorted() && starts.iter().all(is_near))
                .then_some(())?;
            [bucket.start, bucket.record.time, bucket.next_end, ..] = starts;
            bucket.record.calendar = (fingerprint as u64 as u32).max(1);
        }
        Some(bucket)
    };
    let buckets = (0..count).map(|_| read_bucket()).collect::<Option<_>>()?;
    calendars.0.is_empty().then_some((buckets, planned.into(), pause_end))
}

impl Bucket {
    /// `flags` is 2 for a window, plus 4 for calls and 16 for months. A permit is `cost` of the old units, in
    /// which the `rate` for a microsecond, the `burst` and `used` are given. `None` if a number is out of range.
    fn new(flags: u8, [period, cost, rate, burst]: [f64; 4], used: f64, at: f64) -> Option<Self> {
        let flag = |old: u8, new: u8| if flags & old > 0 { new } else { 0 };
        let kind = flag(2, WINDOW) + flag(4, COUNTS_CALLS) + flag(16, MONTHS);
        let mut record = Record {
            kind,
            period,
            serial: 1,
            used,
            time: at,
            rate,
            burst,
            calendar: 0,
            next_seconds: 0,
        };
        let (scale, start) = (record.unit() / cost, (at / period).floor() * period);
        // A cost with a fraction left each sum a hair off.
        let (permits, whole) = (used / cost, (used / cost).round());
        let is_whole = (permits - whole).abs() <= (permits * 1e-12).min(1e-6);
        record.used = if is_whole { whole * record.unit() } else { used * scale };
        (record.rate, record.burst) = (rounded_up(rate * scale), rounded_up(burst * scale));
        if record.is_window() {
            (record.rate, record.burst, record.time) = (burst, 0.0, start + period);
        }

        let is_sound = flags < 32
            && flags & 3 < 3
            && (1.0..FOREVER_MICROS).contains(&at)
            && (0.001..=micros(CENTURY)).contains(&period)
            && (1e-15..1e7).contains(&(rate / cost))
            && (0.0..FOREVER_MICROS / 2.0).contains(&(used / rate))
            && (0.0..FOREVER_MICROS).contains(&(burst / cost))
            && cost > 0.0
            && (!record.is_window() || cost == 1.0 && (burst / period / rate - 1.0).abs() < 1e-9);
        is_sound.then_some(Self { record, start, next_end: record.time })
    }

    /// Gives a calendar's window the calendar of the quota in `plan` that has the same window, if there is one.
    fn name_calendar(&mut self, plan: &Plan) {
        for (id, quota) in plan.terms().filter(|_| self.record.calendar > 0).collect::<Vec<_>>() {
            let own = Record::empty(id, &quota.quota);
            let Some(window) = quota.rules.window.filter(|_| own.is_alike(&self.record)) else {
                continue;
            };
            let end_at = |time| micros(Tally::empty_window(&window, timestamp(time)).at);
            if [end_at(self.start), end_at(self.record.time)] == [self.record.time, self.next_end] {
                self.record.calendar = own.calendar;
            }
        }
    }

    /// Adds a remembered bucket to a slot. Buckets of one count keep the largest use, and never the sum.
    fn join(self, slot: &mut Vec<Self>) {
        let Some(same) = slot.iter_mut().find(|it| it.record.time == self.record.time) else {
            return slot.push(self);
        };
        // As after a payment, a steady count has the earlier plan's rate only while it is above the burst.
        let (new, old) = (self.record, &mut same.record);
        if new.rate > old.rate && (new.is_window() || new.used > old.used.max(old.burst)) {
            (old.rate, old.burst) = (new.rate, new.burst);
        }
        old.used = old.used.max(new.used);
    }

    /// A waiter's reservation may have moved a window's bucket to a later window. What was used before that
    /// one is lost, so the windows until then count as spent. A steady count may be dated ahead as it is.
    fn in_the_present(self, now: f64) -> Record {
        let Self { mut record, start, mut next_end, .. } = self;
        if record.is_window() && now < start {
            let windows = ((start - now) / record.period).ceil();
            (record.used, next_end) = (record.used + windows * record.rate, record.time);
            record.time = start - (windows - 1.0) * record.period;
        }
        record.with_next_window(Duration::from_micros((next_end - record.time) as u64))
    }
}
