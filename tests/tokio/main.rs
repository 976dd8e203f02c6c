//! Waiting and throttled async I/O. Tasks run on paused time.

mod acquire_all_async;
#[cfg(feature = "keyed")]
mod blocked_threads;
mod buffered;
#[cfg(feature = "keyed")]
mod changes;
#[cfg(feature = "keyed")]
mod claims;
#[cfg(feature = "keyed")]
mod crowds;
mod dropped_and_unpolled;
#[cfg(feature = "keyed")]
mod every_limiter;
mod executors;
mod io;
mod io_shares;
mod keeping_places;
mod overtaking;
mod own_clocks;
#[cfg(feature = "keyed")]
mod plans;
#[cfg(feature = "keyed")]
mod priority;
mod random_crowds;
#[cfg(feature = "keyed")]
mod stepped_threads;
#[cfg(feature = "keyed")]
mod tenants;
mod verbs_while_waiting;
mod waiting;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Waker};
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

/// Polls `future` once, and keeps it without ever polling it again.
fn unpolled<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A count of the polls of many futures.
#[derive(Clone, Default)]
struct Polls(Arc<AtomicUsize>);

impl Polls {
    fn of<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (polls, mut future) = (Arc::clone(&self.0), Box::pin(future));
        std::future::poll_fn(move |context| {
            polls.fetch_add(1, Relaxed);
            future.as_mut().poll(context)
        })
    }

    fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}
