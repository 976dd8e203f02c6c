//! Takes the place of `runtime.rs` without the `async` feature, when nothing waits in a task.

use super::{Clock, Sleep};
use crate::units::Timestamp;

pub(super) fn sleep_until(_: &impl Clock, _: Timestamp) -> Option<Sleep> {
    None
}

pub(super) async fn yield_now() {}
