//! The measures of time: timestamps, a clock's ticks, and a quota's units.

mod scale;
mod timestamp;

pub use scale::TickLength;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
pub(crate) use scale::keep_as_a_branch;
pub(crate) use scale::{Moment, Scale, WaitInUnits};
pub use timestamp::Timestamp;
