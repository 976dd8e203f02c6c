//! Waiting under other executors, although the `tokio` feature is on as well.

use std::cell::Cell;
use std::time::Instant;

use futures_util::future::{join, join_all};
use futures_util::{FutureExt, TryStreamExt, poll, stream};
use tickbucket::{
    Clock, Quota, RateLimiter, Reason, ThrottledStream, Timestamp, TokioClock, acquire_all_async,
};

use crate::ms;

async fn wait_in_every_way() {
    let (start, quota) = (Instant::now(), Quota::per_second(200).with_burst(1).with_initial(0));
    let limiter = std::sync::Arc::new(RateLimiter::new(quota));
    let mut unpolled = std::pin::pin!(limiter.acquire_async(1));
    let _may_be_due_already = poll!(&mut unpolled);
    assert!(join_all([(); 3].map(|()| limiter.acquire_async(1))).await.iter().all(Result::is_ok));
    acquire_all_async([(&limiter, 1)]).await.unwrap();
    let items = ThrottledStream::new(stream::iter([1, 2]), limiter.clone());
    assert_eq!(items.try_collect::<Vec<_>>().await, Ok(vec![1, 2]));
    // Seven permits, less what the counter and the OS clock may differ by.
    assert!(start.elapsed() >= ms(34));
}

#[test]
fn every_wait_works_under_smol_and_under_the_futures_executor() {
    smol::block_on(wait_in_every_way());
    futures_executor::block_on(wait_in_every_way());
}

#[test]
fn a_loop_of_grants_lets_other_futures_run_but_a_poll_with_no_executor_is_answered() {
    let (limiter, has_run) = (RateLimiter::new(Quota::unlimited()), Cell::new(false));
    let grants = async {
        for _ in 0..600 {
            limiter.acquire_async(1).await.unwrap();
        }
        assert!(has_run.get());
    };
    futures_executor::block_on(join(grants, async { has_run.set(true) }));
    assert!((0..2000).all(|_| limiter.acquire_async(1).now_or_never().is_some()));
}

#[tokio::test]
async fn another_executor_inside_a_tokio_task_gets_every_stored_permit() {
    let grants = async {
        let limiter = RateLimiter::new(Quota::per_hour(5000));
        (0..5000).all(|_| futures_executor::block_on(limiter.acquire_async(1)).is_ok())
    };
    assert!(tokio::spawn(grants).await.unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn another_executor_can_sleep_after_it_has_spent_the_tokio_budget() {
    let quota = Quota::per_second(100_000).with_burst(5000);
    let limiter = RateLimiter::with_clock(quota, TokioClock::new());
    assert!((0..2000).all(|_| futures_executor::block_on(limiter.acquire_async(1)).is_ok()));
    assert!(!tokio::task::coop::has_budget_remaining());
    limiter.charge(10_000).unwrap();
    assert!(futures_executor::block_on(limiter.acquire_async(1)).is_ok());
}

#[test]
fn a_wait_whose_runtime_is_dropped_fails() {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build().unwrap();
    let (handle, limiter) = (runtime.handle().clone(), RateLimiter::new(Quota::per_hour(1)));
    limiter.try_acquire().unwrap();
    let (answer, ()) = handle.block_on(join(limiter.acquire_async(1), async {
        std::thread::spawn(move || drop(runtime));
    }));
    assert_eq!(answer.unwrap_err().reason(), Reason::CannotWait);
}

/// Ticks every 10 ms, and sleeps for what seems to be left.
#[derive(Clone, Debug)]
struct CoarseClock(TokioClock);

impl Clock for CoarseClock {
    fn now(&self) -> Timestamp {
        Timestamp::from_nanos(self.0.now().as_nanos() / 10_000_000 * 10_000_000)
    }

    fn sleep_until_async(
        &self,
        deadline: Timestamp,
    ) -> Option<std::pin::Pin<Box<dyn Future<Output = ()> + Send>>> {
        let left_nanos = deadline.as_nanos().saturating_sub(self.now().as_nanos());
        Some(Box::pin(tokio::time::sleep(std::time::Duration::from_nanos(left_nanos))))
    }
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends_on_a_clock_that_is_coarser_than_its_sleeps() {
    let (start, clock) = (tokio::time::Instant::now(), CoarseClock(TokioClock::new()));
    let limiter = RateLimiter::with_clock("30/s burst 2 initial 0".parse().unwrap(), clock);
    for _ in 0..90 {
        limiter.acquire_async(1).await.unwrap();
    }
    assert!((ms(3000)..=ms(3020)).contains(&start.elapsed()), "{:?}", start.elapsed());
}
