//! Async waiting and throttled async I/O, on paused time.

mod executors;
mod io;
mod io_shares;
mod meetings;
mod mixed;
mod neglect;
mod overtaking;
mod several;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use tickbucket::{RateLimiter, TokioClock};

type Limiter = Arc<RateLimiter<TokioClock>>;

fn limiter(quota: &str) -> Limiter {
    Arc::new(RateLimiter::with_clock(quota.parse().unwrap(), TokioClock::new()))
}

/// Starts a task, and returns once it has been polled. It ends with its answer.
async fn start<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    let task = tokio::spawn(task);
    tokio::task::yield_now().await;
    task
}

/// Starts a wait for `permits`, which ends with the milliseconds that it took.
async fn timed_wait(limiter: &Limiter, permits: u64) -> impl Future<Output = u128> + use<> {
    let (limiter, arrival) = (Arc::clone(limiter), tokio::time::Instant::now());
    let task =
        start(async move { limiter.acquire_async(permits).await.map(|_| arrival.elapsed()) }).await;
    async { task.await.unwrap().unwrap().as_millis() }
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
