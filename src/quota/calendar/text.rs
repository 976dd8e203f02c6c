//! A calendar's anchor and zone, from the text after `from` and `in`, and back.

use std::fmt;

use jiff::civil::DateTime;

use super::{Calendar, FIRST_YEAR, LAST_YEAR, UNIX_EPOCH, Zone};
use crate::quota::{QuotaError, Step};

impl Calendar {
    /// The calendar for `step`, an `anchor` such as `2027-01-31` or `2027-01-31T09:30`, and the name
    /// of a zone. `None` where a plain fixed window has the same boundaries, as for days in UTC.
    pub(in crate::quota) fn read(
        step: Step,
        anchor: Option<&str>,
        zone_name: Option<&str>,
    ) -> Result<Option<Self>, QuotaError> {
        let anchor = anchor.map_or(Ok(UNIX_EPOCH), read_anchor)?;
        let zone = zone_name.map_or(Ok(Zone::UTC), Zone::named)?;
        let is_plain = matches!(step, Step::Days(_)) && anchor == UNIX_EPOCH && zone == Zone::UTC;
        Ok(Self::new(step, anchor, zone).filter(|_| !is_plain))
    }

    /// Writes ` from 2027-01-31T09:30 in Europe/Berlin`, leaving out the parts that are the default.
    pub(in crate::quota) fn write_settings(self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let anchor = self.anchor_date().and_then(|date| self.at_anchor_time(date));
        if let Some(anchor) = anchor.filter(|anchor| *anchor != UNIX_EPOCH) {
            let format = match (anchor.hour(), anchor.minute(), anchor.second()) {
                (0, 0, 0) => "%F",
                (_, _, 0) => "%FT%H:%M",
                _ => "%FT%T",
            };
            write!(f, " from {}", anchor.strftime(format))?;
        }
        if self.zone() != Zone::UTC {
            write!(f, " in {}", self.zone().name())?;
        }
        Ok(())
    }
}

fn read_anchor(text: &str) -> Result<DateTime, QuotaError> {
    // jiff's own `FromStr` would accept an offset such as `+01:00`, and ignore it.
    let format = match text.matches(':').count() {
        0 => "%Y-%m-%d",
        1 => "%Y-%m-%dT%H:%M",
        _ => "%Y-%m-%dT%H:%M:%S",
    };
    let anchor = DateTime::strptime(format, text).map_err(|cause| {
        QuotaError::new(format_args!(
            "{text:?} is not a date such as 2027-01-31 or 2027-01-31T09:30, with any zone after \"in\" ({cause})"
        ))
    })?;
    if !(FIRST_YEAR..=LAST_YEAR).contains(&anchor.year()) {
        let range = format!("from {FIRST_YEAR} to {LAST_YEAR}");
        return Err(QuotaError::out_of_range("year", anchor.year(), range));
    }
    Ok(anchor)
}
