//! Stands in for `calendar/` when that feature is off, so that no other code needs a `cfg` for it.

use core::fmt;
use core::time::Duration;

use super::{QuotaError, Step};

/// There is no value of this type, so an `Option<Calendar>` is always `None` and takes no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calendar {}

impl Calendar {
    pub(super) fn read(
        _: Step,
        _: Option<&str>,
        _: Option<&str>,
    ) -> Result<Option<Self>, QuotaError> {
        Err(QuotaError::new(
            "months, years, \"from\" and \"in\" need tickbucket's \"calendar\" feature",
        ))
    }

    pub(crate) fn from_bits(_bits: u64) -> Option<Self> {
        None
    }

    pub(crate) fn to_bits(self) -> u64 {
        match self {}
    }

    pub(crate) fn window_at(self, _unix_nanos: u64) -> u64 {
        match self {}
    }

    #[cfg(feature = "redis")]
    pub(crate) fn fingerprint(self) -> u32 {
        match self {}
    }

    pub(crate) fn wide_start_nanos(self, _window: u64) -> u128 {
        match self {}
    }

    pub(crate) fn average_length(self) -> Duration {
        match self {}
    }

    pub(super) fn step(self) -> Step {
        match self {}
    }

    pub(super) fn write_settings(self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {}
    }
}
