//! Takes the place of `timer.rs` under JavaScript, which has timers and no threads.

use std::time::Duration;

/// JavaScript's timers drop a fraction of a millisecond, and a shorter one would end at once.
const SHORTEST: Duration = Duration::from_millis(1);
/// They overflow after 24 days.
const LONGEST: Duration = Duration::from_secs(20 * 86_400);

pub(super) fn is_available() -> bool {
    true
}

pub(crate) async fn delay(length: Duration) -> bool {
    futures_timer::Delay::new(length.clamp(SHORTEST, LONGEST)).await;
    true
}
