//! Where a calendar's windows end, worked out from the quota's text without the library.

use jiff::civil::{Date, DateTime, date};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

/// Windows of one day or one month.
#[derive(Clone, Debug)]
pub struct Calendar {
    is_monthly: bool,
    from: DateTime,
    zone: TimeZone,
}

impl Calendar {
    /// `None` if the quota's windows are plain multiples of its period.
    pub fn of(text: &str) -> Option<Self> {
        let after = |word| text.split(' ').skip_while(|it| *it != word).nth(1);
        let (is_monthly, from, zone) = (text.contains("/month"), after("from"), after("in"));
        (is_monthly || from.is_some() || zone.is_some()).then(|| Self {
            is_monthly,
            from: from.map_or(date(2000, 1, 1).into(), |from| from.parse().unwrap()),
            zone: zone.map_or(TimeZone::UTC, |zone| TimeZone::get(zone).unwrap()),
        })
    }

    pub fn window_end_ms(&self, ms: u64) -> u64 {
        let today = self.zone.to_datetime(Timestamp::from_millisecond(ms as i64).unwrap()).date();
        let next = if self.is_monthly { today + 1.month() } else { today + 1.day() };
        [today, next].into_iter().map(|day| self.start_ms(day)).find(|start| *start > ms).unwrap()
    }

    /// When a window begins on that day, or in that day's month.
    fn start_ms(&self, mut day: Date) -> u64 {
        if self.is_monthly {
            day = date(day.year(), day.month(), self.from.day().min(day.days_in_month()));
        }
        self.zone.to_timestamp(day.to_datetime(self.from.time())).unwrap().as_millisecond() as u64
    }
}
