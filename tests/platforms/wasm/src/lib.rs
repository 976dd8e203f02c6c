//! The default clock on `wasm32-unknown-unknown`. Each export is a check, which `run.mjs` calls.
//! Each asserts only what holds however slowly it runs.

#[cfg(feature = "keyed")]
mod keyed;
#[cfg(feature = "async")]
mod waiting;

use std::io::{self, Write};
use std::time::Duration;

use tickbucket::{Clock, DefaultClock, Denied, ManualClock, Quota, RateLimiter, Reason, Throttled};
use wasm_bindgen::prelude::*;

const HOUR: Duration = Duration::from_secs(3600);

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = performance, js_name = now)]
    fn now_ms() -> f64;
    #[wasm_bindgen(js_namespace = Date, js_name = now)]
    fn unix_ms() -> f64;
    #[wasm_bindgen(js_namespace = console, js_name = error)]
    fn print_error(text: &str);
}

#[wasm_bindgen(start)]
fn _show_panics() {
    std::panic::set_hook(Box::new(|panic| print_error(&panic.to_string())));
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Asserts the contract's bound for all the time since `start_ms`.
#[track_caller]
fn assert_within_bound(granted: u64, quota: Quota, start_ms: f64) {
    let most = quota.burst() + quota.rate() * (now_ms() - start_ms) / 1000.0;
    assert!(granted as f64 <= most, "{granted} were granted, where {most} are allowed");
}

#[track_caller]
fn assert_cannot_wait(answer: Result<Duration, Denied>) {
    let denied = answer.unwrap_err();
    assert_eq!(denied.reason(), Reason::CannotWait);
    assert!(denied.retry_after().is_some_and(|wait| wait > HOUR / 2), "{denied:?}");
}

#[wasm_bindgen]
pub fn the_default_clock_tells_unix_time() {
    let clock = DefaultClock::new();
    let (before, now, after) = (unix_ms(), clock.now().as_nanos() as f64 / 1e6, unix_ms());
    assert!(!clock.uses_tsc());
    assert!(before - 1000.0 <= now && now <= after + 1000.0, "{now} is not {before}");
}

#[wasm_bindgen]
pub fn a_greedy_caller_stays_within_the_bound() {
    for quota in ["1000/s burst 10", "50000/s burst 500 slack 5ms"].map(quota) {
        let (start_ms, limiter, mut granted) = (now_ms(), RateLimiter::new(quota), 0);
        while now_ms() < start_ms + 200.0 || granted as f64 <= 2.0 * quota.burst() {
            granted += u64::from(limiter.try_acquire().is_ok());
            assert_within_bound(granted, quota, start_ms);
        }
    }
}

/// The burst is never reached, so no permit is lost while the process is not running.
#[wasm_bindgen]
pub fn permits_come_neither_faster_nor_slower_than_the_rate() {
    let before_new_ms = now_ms();
    let limiter = RateLimiter::new(quota("1000/s burst 1000000 initial 0"));
    let (after_new_ms, mut granted) = (now_ms(), 0);
    while now_ms() < after_new_ms + 300.0 {
        granted += u64::from(limiter.try_acquire().is_ok());
    }
    // One permit to round down, and a tenth of one for the slack.
    let least = now_ms() - after_new_ms - 1.1;
    let granted = (granted + limiter.try_acquire_up_to(1_000_000)) as f64;
    let most = now_ms() - before_new_ms;
    assert!(least <= granted && granted <= most, "{granted} is not from {least} to {most}");
}

#[wasm_bindgen]
pub fn a_blocking_wait_is_refused_and_takes_nothing() {
    let limiter = RateLimiter::new(quota("1/h burst 3"));
    assert_eq!(limiter.acquire(), Ok(Duration::ZERO));
    assert_cannot_wait(limiter.acquire_n(3));
    assert_cannot_wait(limiter.acquire_within(3, 2 * HOUR));
    assert_eq!(limiter.acquire_n(2), Ok(Duration::ZERO));
    assert_cannot_wait(limiter.acquire());
    assert!(limiter.reserve(1).unwrap().delay() <= HOUR);
}

#[wasm_bindgen]
pub fn a_blocking_write_that_has_to_wait_is_an_error() {
    let mut writer = Throttled::new(io::sink(), RateLimiter::new(quota("1/h burst 3")));
    assert!(writer.write_all(&[0; 100]).is_err());
}

#[wasm_bindgen]
pub fn the_manual_clock_still_sleeps() {
    let limiter = RateLimiter::with_clock(quota("1/h"), ManualClock::new());
    assert_eq!((limiter.acquire(), limiter.acquire()), (Ok(Duration::ZERO), Ok(HOUR)));
}
