//! Calendar windows: their boundaries, their text, and the verbs of each limiter on them.

mod boundaries;
#[cfg(all(feature = "async", feature = "keyed"))]
mod changes;
#[cfg(all(feature = "async", feature = "keyed"))]
mod clocks;
#[cfg(all(feature = "async", feature = "keyed"))]
mod each_limiter;
#[cfg(feature = "keyed")]
mod histories;
#[cfg(feature = "keyed")]
mod keys;
mod text;
mod verbs;

use std::time::Duration;

use tickbucket::{Denied, ManualClock, Quota, RateLimiter};

const HOUR: Duration = Duration::from_secs(3_600);
const DAY: Duration = Duration::from_secs(86_400);
/// 1 January 2027, at midnight UTC.
const NEW_YEAR: Duration = Duration::from_secs(1_798_761_600);

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn clock_at(unix_time: Duration) -> ManualClock {
    let clock = ManualClock::new();
    clock.set(unix_time);
    clock
}

fn limiter_at(text: &str, unix_time: Duration) -> (RateLimiter<ManualClock>, ManualClock) {
    let clock = clock_at(unix_time);
    (RateLimiter::with_clock(quota(text), clock.clone()), clock)
}

#[track_caller]
fn retry_after(answer: Result<(), Denied>) -> Duration {
    answer.unwrap_err().retry_after().unwrap()
}
