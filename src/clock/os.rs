//! The operating system's clocks and its sleep, which WebAssembly does not have.

#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub(super) use std::time::{Instant, SystemTime};
#[cfg(all(target_family = "wasm", target_os = "unknown"))]
pub(super) use web_time::{Instant, SystemTime};

use super::Clock;
use crate::units::Timestamp;

/// WebAssembly with no operating system has no way to put its thread to sleep.
const CAN_BLOCK: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

/// [`Clock::sleep_until`] for a clock that runs at about the speed of the OS clock.
pub(super) fn sleep_until(clock: &impl Clock, deadline: Timestamp) -> bool {
    while CAN_BLOCK
        && let left = clock.now().until(deadline)
        && !left.is_zero()
    {
        std::thread::sleep(left);
    }
    CAN_BLOCK
}
