//! The measures of time: timestamps, a clock's ticks, and a quota's units.

mod scale;
mod timestamp;

pub use scale::TickLength;
pub(crate) use scale::{Moment, Scale, WaitInUnits, keep_as_a_branch};
pub use timestamp::Timestamp;
