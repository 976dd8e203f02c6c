//! The fixed window: a token bucket on a time that stands still, and then jumps by a whole burst.

use super::saturation::saturate;
use crate::quota::{Calendar, Policy, Quota};
use crate::units::Timestamp;

/// Turns nanoseconds into units. A permit is one unit, so each window adds `allowance` of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) boundaries: Boundaries,
    pub(crate) allowance: u64,
    /// The wall time at tick zero. Windows count from a wall time of zero.
    pub(crate) origin_nanos: u64,
}

impl Window {
    /// `None` unless `quota` is a fixed window.
    pub(crate) fn of(quota: &Quota) -> Option<Self> {
        (quota.policy == Policy::FixedWindow).then(|| Self {
            boundaries: Boundaries::of(quota),
            allowance: quota.permits.0 as u64,
            origin_nanos: 0,
        })
    }

    /// The number of the window that holds `time`, which counts from the origin.
    #[inline]
    pub(crate) fn number_at(&self, time: Timestamp) -> u64 {
        self.boundaries.window_at(time.as_nanos().wrapping_add(self.origin_nanos))
    }

    /// The inverse of [`Self::number_at`]: when that window begins, or else the last timestamp.
    #[cfg(feature = "keyed")]
    pub(crate) fn start_of(&self, number: u64) -> Timestamp {
        Timestamp::from_nanos(saturate(self.first_nanos_of(number.into())))
    }

    #[inline]
    pub(super) fn units_at(&self, nanos: u64) -> u128 {
        let windows = self.boundaries.window_at(nanos.wrapping_add(self.origin_nanos));
        u128::from(windows) * u128::from(self.allowance)
    }

    /// The inverse of [`Self::units_at`]: when `units` is first reached.
    #[cfg(feature = "keyed")]
    pub(super) fn first_nanos_at(&self, units: u128) -> u128 {
        self.first_nanos_of(units.div_ceil(self.allowance.into()))
    }

    #[cfg(feature = "keyed")]
    fn first_nanos_of(&self, number: u128) -> u128 {
        let timestamp = self.boundaries.start_nanos(number);
        // The origin is before zero if the counter has run for longer than timestamps have.
        timestamp.saturating_add_signed(-i128::from(self.origin_nanos as i64))
    }

    /// The time from `nanos` to the start of the window by which `units` more have been added.
    #[inline]
    pub(super) fn wait_nanos(&self, nanos: u64, units: u64) -> u64 {
        let windows = units.div_ceil(self.allowance);
        self.boundaries.nanos_until(nanos.wrapping_add(self.origin_nanos), windows)
    }

    /// The deficit that a request is added to. One that does not fit in the rest of a window gives
    /// that rest up: it is released in the next, which must not get more than its own allowance.
    pub(super) fn start_units(&self, deficit_units: u64, permits: u64) -> u64 {
        if deficit_units % self.allowance + permits > self.allowance {
            deficit_units.next_multiple_of(self.allowance)
        } else {
            deficit_units
        }
    }
}

/// Where windows begin: at each multiple of a period, or where a calendar says.
///
/// It holds the period in nanoseconds, or else a calendar's bits with the sign bit set. Dividing by
/// the period needs a test for zero anyway, and a test for "above zero" costs the same. So a plain
/// window pays nothing for calendars, in time or in size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Boundaries(pub(crate) u64);

const CALENDAR_MARK: u64 = 1 << 63;

impl Boundaries {
    fn of(quota: &Quota) -> Self {
        Self(match quota.calendar() {
            Some(calendar) => calendar.to_bits() | CALENDAR_MARK,
            None => quota.period.as_nanos() as u64,
        })
    }

    /// The average length of a window, which is never zero.
    #[inline]
    pub(crate) fn average_nanos(self) -> u64 {
        self.period_nanos().unwrap_or_else(|| {
            self.ask_calendar(|calendar| calendar.average_length().as_nanos() as u64)
        })
    }

    /// The number of the window that holds the timestamp.
    #[inline]
    fn window_at(self, timestamp_nanos: u64) -> u64 {
        match self.period_nanos() {
            Some(period_nanos) => timestamp_nanos / period_nanos,
            None => self.ask_calendar(move |calendar| calendar.window_at(timestamp_nanos)),
        }
    }

    /// The timestamp at which `window` begins, which may be past the last that a clock can give.
    #[cfg(feature = "keyed")]
    fn start_nanos(self, window: u128) -> u128 {
        match self.period_nanos() {
            Some(period_nanos) => window * u128::from(period_nanos),
            None => self.ask_calendar(|calendar| calendar.wide_start_nanos(saturate(window))),
        }
    }

    /// The time from the timestamp until `windows` more have begun.
    #[inline]
    fn nanos_until(self, timestamp_nanos: u64, windows: u64) -> u64 {
        match self.period_nanos() {
            Some(period_nanos) => {
                windows.saturating_mul(period_nanos).saturating_sub(timestamp_nanos % period_nanos)
            }
            None => self.ask_calendar(move |calendar| {
                let window = calendar.window_at(timestamp_nanos).saturating_add(windows);
                saturate(calendar.wide_start_nanos(window).saturating_sub(timestamp_nanos.into()))
            }),
        }
    }

    #[inline]
    pub(super) fn period_nanos(self) -> Option<u64> {
        // Without the feature this is always `Some`, and the calendar's branches are compiled out.
        match cfg!(feature = "calendar") {
            true => (self.0 as i64 > 0).then_some(self.0),
            false => Some(self.0),
        }
    }

    /// Out of line, to keep the calendar's code away from plain checks. Bits that hold neither a
    /// period nor a calendar, as an unused rules cell does, answer 1, which is safe to divide by.
    #[cold]
    #[inline(never)]
    fn ask_calendar<T: From<u64>>(self, question: impl FnOnce(Calendar) -> T) -> T {
        Calendar::from_bits(self.0 & !CALENDAR_MARK).map_or(1.into(), question)
    }
}
