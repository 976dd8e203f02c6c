//! The table of the time zones that this process has named.

use std::sync::OnceLock;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{TimeZone, TimeZoneDatabase};

use crate::quota::QuotaError;

/// Over three times the 600 or so names in the IANA database.
const MAX_ZONES: usize = 1 << Zone::INDEX_BITS;

/// Each zone has one slot, which is filled when the zone is first named and never emptied. So a
/// check reads the table without a lock, and equal indexes mean equal zones. Slot 0 stays empty,
/// and stands for UTC.
static ZONES: [OnceLock<TimeZone>; MAX_ZONES] = [const { OnceLock::new() }; MAX_ZONES];
static UTC: TimeZone = TimeZone::UTC;

/// A time zone, as its place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Zone {
    pub(super) index: u16,
}

impl Zone {
    pub(super) const INDEX_BITS: u32 = 11;
    pub(super) const UTC: Self = Self { index: 0 };

    /// The zone with this IANA name, in any letter case.
    pub(super) fn named(name: &str) -> Result<Self, QuotaError> {
        // UTC must work on a machine that has no database.
        if name.eq_ignore_ascii_case("UTC") {
            return Ok(Self::UTC);
        }
        Self::placed_in(&ZONES, &look_up(jiff::tz::db(), name)?)
    }

    /// The name as the database spells it.
    pub(super) fn name(self) -> &'static str {
        self.time_zone().iana_name().unwrap_or("UTC")
    }

    /// When this zone's clocks show `local`. A time that they show twice counts the first time. A
    /// time that they skip is moved on by the length of the gap: 02:30 becomes 03:30.
    pub(super) fn instant_of(self, local: DateTime) -> Option<Timestamp> {
        self.time_zone().to_timestamp(local).ok()
    }

    fn time_zone(self) -> &'static TimeZone {
        ZONES.get(usize::from(self.index)).and_then(OnceLock::get).unwrap_or(&UTC)
    }

    /// Finds the slot that holds `zone`, or else fills the first empty one. Threads that race for an
    /// empty slot all see the winner's zone in it, so no zone gets two slots.
    fn placed_in(table: &[OnceLock<TimeZone>], zone: &TimeZone) -> Result<Self, QuotaError> {
        let holds_zone = |index: &usize| {
            table[*index].get_or_init(|| zone.clone()).iana_name() == zone.iana_name()
        };
        let index = (1..table.len()).find(holds_zone).ok_or_else(|| {
            let most = table.len() - 1;
            QuotaError::new(format_args!("a process can name at most {most} time zones"))
        })?;
        Ok(Self { index: index as u16 })
    }
}

fn look_up(database: &TimeZoneDatabase, name: &str) -> Result<TimeZone, QuotaError> {
    match database.get(name) {
        Ok(zone) if !zone.is_unknown() => Ok(zone),
        _ if database.is_definitively_empty() => Err(QuotaError::new(format_args!(
            "this machine has no time zone database to look {name:?} up in: install tzdata, or set TZDIR to a copy"
        ))),
        _ => Err(QuotaError::new(format_args!(
            "unknown time zone {name:?}: write an IANA name such as \"Europe/Berlin\". An old name, such as \"Asia/Calcutta\", may need the package tzdata-legacy"
        ))),
    }
}

#[test]
fn a_machine_with_no_database_is_told_so() {
    let message = look_up(&TimeZoneDatabase::none(), "Europe/Berlin").unwrap_err().to_string();
    assert!(message.contains("no time zone database") && message.contains("tzdata"), "{message}");
}

#[test]
fn a_full_table_refuses_a_new_zone_and_still_finds_the_others() {
    let table = [const { OnceLock::new() }; 3];
    let place = |name| Zone::placed_in(&table, &look_up(jiff::tz::db(), name).unwrap());
    let (tokyo, lima) = (place("Asia/Tokyo").unwrap(), place("America/Lima").unwrap());
    assert!(place("Europe/Oslo").unwrap_err().to_string().contains("at most 2 time zones"));
    assert_eq!((place("america/lima"), place("ASIA/TOKYO")), (Ok(lima), Ok(tokyo)));
}
