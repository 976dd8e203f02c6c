//! What differs between operating systems.

use std::time::Duration;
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

/// The time to measure the CPU's counter against. `Instant` will not do on Linux, where a time
/// daemon may be running it up to a twelfth fast or slow for the moment.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(super) fn unadjusted_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicRaw);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time to measure the CPU's counter against.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(super) fn unadjusted_time() -> Duration {
    Duration::from_nanos(super::SystemClock::new().now().as_nanos())
}
