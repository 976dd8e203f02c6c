//! Async waiting and throttled async I/O, on paused time.

mod io;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use tickbucket::{RateLimiter, TokioClock};

type Limiter = Arc<RateLimiter<TokioClock>>;

fn limiter(quota: &str) -> Limiter {
    Arc::new(RateLimiter::with_clock(quota.parse().unwrap(), TokioClock::new()))
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
