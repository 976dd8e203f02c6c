//! The limiter's verbs on the manual clock, with the cases that other limiters get wrong.

mod bare_buckets;
#[cfg(feature = "keyed")]
mod billing;
mod charges;
mod clocks;
#[cfg(all(feature = "calendar", feature = "keyed"))]
mod counts;
mod fixed_windows;
mod handles;
#[cfg(feature = "keyed")]
mod key_map;
#[cfg(feature = "keyed")]
mod key_verbs;
#[cfg(feature = "keyed")]
mod keyed;
mod large_batches;
mod pauses_and_debts;
#[cfg(feature = "keyed")]
mod plan_changes;
mod plan_text;
#[cfg(feature = "keyed")]
mod plans;
mod policies;
mod quota_changes;
mod quota_text;
mod quotas;
mod released_text;
mod reservations;
#[cfg(all(feature = "calendar", feature = "keyed"))]
mod rows;
mod throttle;
mod throttle_shares;
mod try_acquire_all;
mod warm_up;

use std::fmt::Debug;
use std::time::Duration;

use tickbucket::{Denied, ManualClock, Quota, RateLimiter, Reason};

type Limiter = RateLimiter<ManualClock>;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn limiter(text: &str) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (RateLimiter::with_clock(quota(text), clock.clone()), clock)
}

/// How many of `tries` single tries pass.
fn passes(limiter: &Limiter, tries: usize) -> usize {
    (0..tries).filter(|_| limiter.try_acquire().is_ok()).count()
}

fn delay(limiter: &Limiter, permits: u64) -> Duration {
    limiter.reserve(permits).unwrap().delay()
}

#[track_caller]
fn refusal<T: Debug>(answer: Result<T, Denied>) -> (Reason, Option<Duration>) {
    let denied = answer.unwrap_err();
    (denied.reason(), denied.retry_after())
}

/// The permits that a caller gets in `span`, taking `request` at a time and sleeping as told.
fn greedy(limiter: &Limiter, clock: &ManualClock, request: u64, span: Duration) -> u64 {
    let (end, mut granted) = (clock.elapsed() + span, 0);
    while limiter.acquire_within(request, end - clock.elapsed()).is_ok() {
        granted += request;
    }
    granted
}

#[track_caller]
fn assert_close(actual: Duration, expected: Duration, tolerance: Duration) {
    assert!(actual.abs_diff(expected) <= tolerance, "{actual:?} is not {expected:?}");
}

#[test]
fn the_usual_traits_hold_whatever_the_features() {
    use std::panic::{RefUnwindSafe, UnwindSafe};
    use tickbucket::{LocalLimiter, QuotaError, Reservation, Throttled};

    fn holds<T: Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    holds::<(RateLimiter, Limiter, LocalLimiter<'_>, Reservation, Throttled<Vec<u8>>)>();
    holds::<(Quota, QuotaError, Denied, Reason)>();
    #[cfg(feature = "keyed")]
    holds::<tickbucket::KeyedLimiter<String>>();
    assert!(std::panic::catch_unwind(|| limiter("1/s").0.try_acquire()).is_ok());
}
