//! Waiting under other executors, although the `tokio` feature is on as well.

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use futures_util::{FutureExt, TryStreamExt, poll, stream};
use tickbucket::{
    Clock, DefaultClock, Quota, RateLimiter, Reason, ThrottledStream, Timestamp, TokioClock,
    acquire_all_async,
};
use tokio::runtime::{Builder, Handle};

use crate::ms;

/// How long a test waits for what should happen at once.
const PATIENCE: Duration = Duration::from_secs(60);

type Blocking = Box<dyn FnOnce() + Send>;

async fn wait_in_every_way() {
    let (start, quota) = (Instant::now(), Quota::per_second(200).with_burst(1).with_initial(0));
    let limiter = Arc::new(RateLimiter::new(quota));
    let mut unpolled = pin!(limiter.acquire_async(1));
    let _may_be_due_already = poll!(&mut unpolled);
    assert!(join_all([(); 3].map(|()| limiter.acquire_async(1))).await.iter().all(Result::is_ok));
    acquire_all_async([(&limiter, 1)]).await.unwrap();
    let items = ThrottledStream::new(stream::iter([1, 2]), limiter.clone());
    assert_eq!(items.try_collect::<Vec<_>>().await, Ok(vec![1, 2]));
    // Six permits, less what the counter and the OS clock may differ by.
    assert!(start.elapsed() >= ms(29));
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
    let runtime = Builder::new_multi_thread().enable_time().build().unwrap();
    let (handle, limiter) = (runtime.handle().clone(), RateLimiter::new(Quota::per_hour(1)));
    limiter.try_acquire().unwrap();
    let (answer, ()) = handle.block_on(join(limiter.acquire_async(1), async {
        thread::spawn(move || drop(runtime));
    }));
    assert_eq!(answer.unwrap_err().reason(), Reason::CannotWait);
}

/// Drops a runtime while `Handle::block_on` waits for an hour, on a thread that `start` provides.
fn shutdown_ends_a_blocked_wait<C: Clock>(clock: fn() -> C, start: fn(&Handle, Blocking)) {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
    let (handle, (sender, events)) = (runtime.handle().clone(), mpsc::channel());
    let wait = async move {
        let limiter = RateLimiter::with_clock(Quota::per_hour(1).with_initial(0), clock());
        let mut wait = pin!(limiter.acquire_async(1));
        assert!(poll!(&mut wait).is_pending());
        sender.send(None).unwrap();
        sender.send(wait.await.err().map(|denied| denied.reason())).unwrap();
    };
    start(runtime.handle(), Box::new(move || handle.block_on(wait)));
    assert_eq!(events.recv(), Ok(None));
    thread::spawn(move || drop(runtime));
    assert_eq!(events.recv_timeout(PATIENCE), Ok(Some(Reason::CannotWait)));
}

#[test]
fn a_wait_inside_spawn_blocking_fails_when_its_runtime_is_dropped() {
    let start = |handle: &Handle, wait: Blocking| drop(handle.spawn_blocking(wait));
    shutdown_ends_a_blocked_wait(DefaultClock::new, start);
    shutdown_ends_a_blocked_wait(TokioClock::new, start);
}

#[test]
fn a_wait_inside_block_in_place_fails_when_its_runtime_is_dropped() {
    let start = |handle: &Handle, wait: Blocking| {
        drop(handle.spawn(async { tokio::task::block_in_place(wait) }));
    };
    shutdown_ends_a_blocked_wait(DefaultClock::new, start);
    shutdown_ends_a_blocked_wait(TokioClock::new, start);
}

#[tokio::test(start_paused = true)]
async fn a_sleep_on_tokios_clock_can_be_polled_from_a_thread_with_no_runtime() {
    let mut sleep = TokioClock::new().sleep_until_async(ms(50).into()).unwrap();
    let mut is_ready_elsewhere = || {
        thread::scope(|scope| scope.spawn(|| (&mut sleep).now_or_never().is_some()).join().unwrap())
    };
    assert!(!is_ready_elsewhere());
    tokio::time::advance(ms(50)).await;
    assert!(is_ready_elsewhere());
}

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

#[test]
fn the_timer_outlasts_a_waker_that_uses_it_and_then_panics() {
    let sleep_for = |millis: u64| {
        let clock = DefaultClock::new();
        let deadline = Timestamp::from_nanos(clock.now().as_nanos() + millis * 1_000_000);
        clock.sleep_until_async(deadline).unwrap()
    };
    let (sender, events) = mpsc::channel();
    let from_waker = sender.clone();
    let waker = Waker::from(Arc::new(OnWake(move || {
        from_waker.send(sleep_for(3_600_000).now_or_never()).unwrap();
        panic!("a faulty executor");
    })));
    // On a busy machine a sleep may be over before its first poll.
    let _pending = std::iter::repeat_with(|| sleep_for(5)).find_map(|mut sleep| {
        sleep.as_mut().poll(&mut Context::from_waker(&waker)).is_pending().then_some(sleep)
    });
    assert_eq!(events.recv_timeout(PATIENCE), Ok(None));
    thread::spawn(move || sender.send(futures_executor::block_on(sleep_for(5).map(Some))));
    assert_eq!(events.recv_timeout(PATIENCE), Ok(Some(())));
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
        Some(Box::pin(tokio::time::sleep(Duration::from_nanos(left_nanos))))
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
