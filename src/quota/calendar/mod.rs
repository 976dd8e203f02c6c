//! Where the windows of a calendar quota begin: every so many days or months, on a zone's wall clock.

mod text;
mod zone;

use std::num::NonZeroU64;
use std::time::Duration;

use jiff::civil::{Date, DateTime, date};
use jiff::{SignedDuration, Timestamp};

use super::Step;
use zone::Zone;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const SECONDS_PER_DAY: i64 = 86_400;
/// The anchor of a quota that has no `from`. Plain fixed windows count from the same date.
const UNIX_EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
const FIRST_YEAR: i16 = 1900;
const LAST_YEAR: i16 = 2399;
/// The number of the first window whose date is in 1970 or later. Unix time zero can lie up to two
/// windows before that one: daily windows from 23:00 in New York begin at 04:00 UTC on the next date.
const FIRST_WINDOW_OF_1970: i64 = 2;

/// The boundaries of a calendar quota's windows.
///
/// A calendar has three parts. The *step* is a window's length in days or months. The *anchor* is the
/// local date and time at which one window begins, as written after `from`. The *zone* turns local
/// times into Unix time. With a step of one month and the anchor 2027-01-31, windows begin on
/// 31 December, 31 January, 28 February, 31 March, and so on in both directions.
///
/// The parts are packed into 63 bits. So a calendar fits where a plain window keeps its period, and
/// any number of billing dates take no memory beyond their quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Calendar(NonZeroU64);

/// A run of bits in a packed [`Calendar`].
#[derive(Clone, Copy)]
struct BitRange {
    shift: u32,
    width: u32,
}

/// Never zero, and at most the 36,525 days of a century.
const STEP_COUNT: BitRange = BitRange { shift: 0, width: 16 };
const STEP_IS_MONTHS: BitRange = STEP_COUNT.followed_by(1);
const ANCHOR_SECOND_OF_DAY: BitRange = STEP_IS_MONTHS.followed_by(17);
const ANCHOR_DAY: BitRange = ANCHOR_SECOND_OF_DAY.followed_by(5);
const ANCHOR_MONTH: BitRange = ANCHOR_DAY.followed_by(4);
/// Counts from `FIRST_YEAR`.
const ANCHOR_YEAR: BitRange = ANCHOR_MONTH.followed_by(9);
const ZONE: BitRange = ANCHOR_YEAR.followed_by(Zone::INDEX_BITS);
const _: () = assert!(ZONE.shift + ZONE.width < u64::BITS);
const _: () = assert!(LAST_YEAR - FIRST_YEAR < 1 << ANCHOR_YEAR.width);

impl BitRange {
    const fn followed_by(self, width: u32) -> Self {
        Self { shift: self.shift + self.width, width }
    }
}

impl Calendar {
    /// `None` for a step of zero. The step must be at most a century, and the anchor's year in range.
    fn new(step: Step, anchor: DateTime, zone: Zone) -> Option<Self> {
        let (Step::Days(count) | Step::Months(count)) = step;
        let second_of_day = anchor.time().duration_since(UNIX_EPOCH.time()).as_secs();
        let parts = [
            (STEP_COUNT, count.into()),
            (STEP_IS_MONTHS, matches!(step, Step::Months(_)).into()),
            (ANCHOR_SECOND_OF_DAY, second_of_day as u64),
            (ANCHOR_DAY, anchor.day() as u64),
            (ANCHOR_MONTH, anchor.month() as u64),
            (ANCHOR_YEAR, (anchor.year() - FIRST_YEAR) as u64),
            (ZONE, zone.index.into()),
        ];
        Self::from_bits(parts.iter().map(|(range, value)| value << range.shift).sum())
    }

    /// The calendar as a number below 2⁶³, which means the same only within this process.
    pub(crate) fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The inverse of [`Self::to_bits`]. Any other number gives `None`, or a calendar whose
    /// boundaries mean nothing but whose methods still return.
    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self).filter(|calendar| calendar.get(STEP_COUNT) > 0)
    }

    /// The number of the window that holds `unix_nanos`. Each window's number is one more than that
    /// of the window before. A date that the zone skipped has a number too, which no time maps to.
    pub(crate) fn window_at(self, unix_nanos: u64) -> u64 {
        let seconds = (unix_nanos / NANOS_PER_SECOND) as i64;
        // Boundaries stay within a few days of where windows of the average length would put them,
        // so the loops take only a few turns. Searching the starts makes this their exact inverse.
        let average_seconds = self.average_length().as_secs();
        let mut window = seconds as u64 / average_seconds + FIRST_WINDOW_OF_1970 as u64;
        while self.start_seconds(window + 1) <= seconds {
            window += 1;
        }
        while window > 0 && self.start_seconds(window) > seconds {
            window -= 1;
        }
        window
    }

    /// A number above zero that tells calendars apart, and is the same in every process: the FNV-1a hash of
    /// the step, the anchor and the zone's name. It is stored on Redis, so it must not change.
    #[cfg(feature = "redis")]
    pub(crate) fn fingerprint(self) -> u32 {
        let without_zone = self.0.get() & ((1 << ZONE.shift) - 1);
        let bytes = without_zone.to_le_bytes().into_iter().chain(self.zone().name().bytes());
        let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        bytes.fold(0x811c_9dc5, mix).max(1)
    }

    /// The Unix time at which `window` begins: 0 if that is before 1970. It goes on past the last timestamp.
    pub(crate) fn wide_start_nanos(self, window: u64) -> u128 {
        self.start_seconds(window).max(0) as u128 * u128::from(NANOS_PER_SECOND)
    }

    pub(crate) fn average_length(self) -> Duration {
        self.step().average_length()
    }

    pub(super) fn step(self) -> Step {
        let count = self.get(STEP_COUNT) as u16;
        if self.get(STEP_IS_MONTHS) == 1 { Step::Months(count) } else { Step::Days(count) }
    }

    /// The Unix time at which `window` begins; `i64::MAX` past the year 9999, where jiff's dates end.
    fn start_seconds(self, window: u64) -> i64 {
        let local = self.start_date(window).and_then(|date| self.at_anchor_time(date));
        local.and_then(|local| self.zone().instant_of(local)).map_or(i64::MAX, Timestamp::as_second)
    }

    fn start_date(self, window: u64) -> Option<Date> {
        let (epoch, anchor) = (UNIX_EPOCH.date(), self.anchor_date()?);
        let windows = i64::from(i32::try_from(window).ok()?) - FIRST_WINDOW_OF_1970;
        // The days or months from the start of 1970 to the window, given those to the anchor.
        let since_epoch = |to_anchor: i64, count: u16| {
            to_anchor.rem_euclid(count.into()) + windows * i64::from(count)
        };
        match self.step() {
            Step::Days(count) => {
                let to_anchor = anchor.duration_since(epoch).as_secs() / SECONDS_PER_DAY;
                let seconds = since_epoch(to_anchor, count) * SECONDS_PER_DAY;
                epoch.checked_add(SignedDuration::from_secs(seconds)).ok()
            }
            Step::Months(count) => {
                let to_anchor =
                    i64::from(anchor.year() - epoch.year()) * 12 + i64::from(anchor.month() - 1);
                // Adding a `jiff::Span` gives the same date, in far more instructions.
                let months = since_epoch(to_anchor, count);
                let year = i16::try_from(i64::from(epoch.year()) + months.div_euclid(12)).ok()?;
                let month = months.rem_euclid(12) as i8 + 1;
                let last_day = Date::new(year, month, 1).ok()?.days_in_month();
                Date::new(year, month, anchor.day().min(last_day)).ok()
            }
        }
    }

    fn anchor_date(self) -> Option<Date> {
        let year = FIRST_YEAR + self.get(ANCHOR_YEAR) as i16;
        Date::new(year, self.get(ANCHOR_MONTH) as i8, self.get(ANCHOR_DAY) as i8).ok()
    }

    fn at_anchor_time(self, date: Date) -> Option<DateTime> {
        let since_midnight = SignedDuration::from_secs(self.get(ANCHOR_SECOND_OF_DAY) as i64);
        Some(date.to_datetime(UNIX_EPOCH.time().checked_add(since_midnight).ok()?))
    }

    fn zone(self) -> Zone {
        Zone { index: self.get(ZONE) as u16 }
    }

    fn get(self, range: BitRange) -> u64 {
        (self.0.get() >> range.shift) & ((1 << range.width) - 1)
    }
}
