//! Any text is read or refused, and what is read round-trips and makes a limiter that works.

#![no_main]

use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use tickbucket::{ManualClock, Plan, Quota, RateLimiter};

fuzz_target!(|text: &str| {
    if let Ok(plan) = text.parse::<Plan>() {
        assert_eq!(plan.to_string().parse(), Ok(plan));
    }
    let Ok(quota) = text.parse::<Quota>() else { return };
    assert_eq!(quota.to_string().parse(), Ok(quota));
    assert_eq!(format!(" \t{text}\r\n").parse(), Ok(quota));
    let counting = quota.counting_calls();
    assert_eq!(counting.to_string().parse(), Ok(counting));
    assert_eq!(counting.period(), quota.period());
    if counting == quota {
        // Only a plan takes such a quota.
        return;
    }

    // The text also picks a date from 1970 to 2106, so that calendars meet many boundaries.
    let seconds = text.bytes().fold(0_u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(byte));
    let clock = ManualClock::new();
    clock.set(Duration::from_secs(seconds.into()));
    let limiter = RateLimiter::with_clock(quota, clock.clone());
    for permits in [1, quota.burst() as u64, 1 << 20, u64::MAX] {
        assert!(limiter.available() as f64 <= quota.burst() * (1.0 + 1e-9));
        if let Some(wait) =
            limiter.try_acquire_n(permits).err().and_then(|denied| denied.retry_after())
            && wait < Duration::from_secs(1 << 32)
        {
            clock.advance(wait);
            assert_eq!(limiter.try_acquire_n(permits), Ok(()));
        }
    }
});
