//! Waits on users' clocks that misbehave: they wake early, stop, step back or cannot sleep.

use std::sync::Mutex;

use futures_executor::block_on;
use tickbucket::{Clock, ManualClock, Reason, Timestamp};

use super::*;

type Sleep = Pin<Box<dyn Future<Output = ()> + Send>>;

fn empty_limiter<C: Clock>(clock: C) -> RateLimiter<C> {
    RateLimiter::with_clock("1/s burst 5 initial 0".parse().unwrap(), clock)
}

/// Each of its sleeps ends after 100 ms, whatever the deadline. It may have stopped.
#[derive(Clone, Debug)]
struct Restless {
    time: TokioClock,
    stopped_at: Option<Timestamp>,
}

impl Clock for Restless {
    fn now(&self) -> Timestamp {
        self.stopped_at.unwrap_or(self.time.now())
    }

    fn sleep_until_async(&self, _: Timestamp) -> Option<Sleep> {
        Some(Box::pin(tokio::time::sleep(ms(100))))
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_outlasts_sleeps_that_end_early_but_fails_on_a_clock_that_has_stopped() {
    let stopped = Some(Timestamp::default());
    for (stopped_at, expected) in [(None, Ok(ms(5000))), (stopped, Err(Reason::CannotWait))] {
        let limiter = empty_limiter(Restless { time: TokioClock::new(), stopped_at });
        let answer = tokio::time::timeout(ms(60_000), limiter.acquire_async(5)).await.unwrap();
        assert_eq!(answer.map_err(|denied| denied.reason()), expected);
    }
}

/// A manual clock that is half a second behind at one of its readings.
#[derive(Clone, Debug)]
struct Stumbling {
    time: ManualClock,
    readings: Arc<AtomicUsize>,
    behind_at: usize,
}

impl Clock for Stumbling {
    const SLEEP_MOVES_TIME: bool = true;

    fn now(&self) -> Timestamp {
        let is_behind = self.readings.fetch_add(1, Relaxed) == self.behind_at;
        Timestamp::from(self.time.elapsed().saturating_sub(ms(if is_behind { 500 } else { 0 })))
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        self.time.sleep_until(deadline)
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        self.time.sleep_until_async(deadline)
    }
}

/// At one of these readings the waiter is told that it is due, and is then refused its permit.
#[test]
fn a_step_back_at_any_reading_of_the_clock_fails_no_wait() {
    for blocks in [false, true] {
        for behind_at in 0.. {
            let (time, readings) = (ManualClock::new(), Arc::<AtomicUsize>::default());
            let clock = Stumbling { time, readings, behind_at };
            let limiter = empty_limiter(clock.clone());
            let answer =
                if blocks { limiter.acquire() } else { block_on(limiter.acquire_async(1)) };
            assert_eq!(answer.err(), None, "{behind_at}");
            assert!((ms(1000)..=ms(1500)).contains(&clock.time.elapsed()), "{behind_at}");
            if clock.readings.load(Relaxed) <= behind_at {
                break;
            }
        }
    }
}

/// A manual clock that passes for one that runs by itself, and keeps its longest sleep.
#[derive(Clone, Debug, Default)]
struct Watched(ManualClock, Arc<Mutex<Duration>>);

impl Clock for Watched {
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        let length = Duration::from_nanos(deadline.as_nanos()).saturating_sub(self.0.elapsed());
        let mut longest = self.1.lock().unwrap();
        *longest = length.max(*longest);
        self.0.sleep_until(deadline)
    }

    fn sleep_until_async(&self, _: Timestamp) -> Option<Sleep> {
        Some(Box::pin(std::future::pending()))
    }
}

#[test]
fn a_threads_short_wait_passes_the_line_unless_it_must_count_in_a_queue_or_would_move_the_clock() {
    let quota = "1000/s burst 100 initial 0".parse().unwrap();
    let limiter = RateLimiter::with_clock(quota, Watched::default());
    let _large = unpolled(limiter.acquire_async(100));
    assert_eq!(limiter.acquire_within(5, ms(50)), Ok(ms(5)));

    let limiter = RateLimiter::with_clock(quota, ManualClock::new());
    let _large = unpolled(limiter.acquire_async(100));
    assert_eq!(limiter.acquire_within(5, ms(50)).unwrap_err().reason(), Reason::NotYet);

    let leaky =
        RateLimiter::with_clock("1000/s leaky queue 1".parse().unwrap(), Watched::default());
    leaky.try_acquire().unwrap();
    let _queued = unpolled(leaky.acquire_async(1));
    assert_eq!(leaky.acquire().unwrap_err().reason(), Reason::QueueFull);
}

#[test]
fn a_thread_sleeps_in_short_slices_so_that_it_can_follow_a_change() {
    let clock = Watched::default();
    assert_eq!(empty_limiter(clock.clone()).acquire(), Ok(ms(1000)));
    assert_eq!(*clock.1.lock().unwrap(), ms(10));
}

#[derive(Clone, Debug)]
struct Sleepless;

impl Clock for Sleepless {
    fn now(&self) -> Timestamp {
        Timestamp::default()
    }
}

#[test]
fn a_caller_that_cannot_wait_is_told_the_wait_unless_it_has_no_end() {
    let limiter = empty_limiter(Sleepless);
    let denied = block_on(limiter.acquire_async(3)).unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::CannotWait, Some(ms(3000))));
    for (pause, told) in [(ms(2000), Some(ms(2000))), (Duration::MAX, None)] {
        limiter.pause_for(pause).unwrap();
        let denied = limiter.acquire().unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::CannotWait, told));
    }
}

/// Its sleeps return at once, and it never moves.
#[derive(Clone, Debug)]
struct Stopped;

impl Clock for Stopped {
    fn now(&self) -> Timestamp {
        Timestamp::default()
    }

    fn sleep_until(&self, _: Timestamp) -> bool {
        true
    }
}

#[test]
fn a_threads_short_wait_fails_on_a_clock_that_has_stopped() {
    let limiter = RateLimiter::with_clock("1000/s initial 0".parse().unwrap(), Stopped);
    assert_eq!(limiter.acquire().unwrap_err().reason(), Reason::CannotWait);
}

#[test]
fn a_wait_with_no_limit_cannot_be_made_at_the_clocks_last_moment() {
    let clock = ManualClock::new();
    let limiter = empty_limiter(clock.clone());
    clock.set(Duration::from_nanos(u64::MAX));
    limiter.try_acquire_n(5).unwrap();
    assert_eq!(block_on(limiter.acquire_async(1)).unwrap_err().reason(), Reason::CannotWait);
}

/// Tokio's clock, with a count of the sleeps that were begun.
#[derive(Clone, Debug)]
struct Counted(TokioClock, Arc<AtomicUsize>);

impl Clock for Counted {
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        self.1.fetch_add(1, Relaxed);
        self.0.sleep_until_async(deadline)
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_waiter_sets_one_timer_and_no_alarm() {
    let clock = Counted(TokioClock::new(), Arc::default());
    assert_eq!(empty_limiter(clock.clone()).acquire_async(1).await, Ok(ms(1000)));
    assert_eq!(clock.1.load(Relaxed), 1);
}

#[test]
fn a_wait_with_no_end_names_no_time_when_its_runtime_is_dropped() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (handle, limiter) = (runtime.handle().clone(), limiter("1/s"));
    limiter.pause_for(Duration::MAX).unwrap();
    let _inside = handle.enter();
    let wait = unpolled(limiter.acquire_async(1));
    drop(runtime);
    let denied = block_on(wait).unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::CannotWait, None));
}
