//! A higher priority goes first.

use futures_util::future::join_all;
use tickbucket::{KeyedLimiter, Plan, PlanLimiter, Reason, WaitOptions};
use tokio::time::{Instant, sleep};

use super::*;

fn priority(priority: i8) -> WaitOptions {
    WaitOptions::new().with_priority(priority)
}

#[tokio::test(start_paused = true)]
async fn higher_priorities_go_first_and_equal_ones_in_order_on_every_limiter() {
    let (text, clock) = ("10/s burst 1", TokioClock::new);
    let (lone, plan) = (limiter(text), text.parse::<Plan>().unwrap());
    let keyed = KeyedLimiter::with_clock(text.parse().unwrap(), clock()).unwrap();
    let plans = PlanLimiter::with_clock(clock());
    // The first finds a permit stored.
    let options = [0, 0, i8::MIN, 5, 0, i8::MAX, 5].map(priority);
    let waits = tokio::join!(
        join_all(options.map(|options| lone.acquire_async_with(1, options))),
        join_all(options.map(|options| keyed.acquire_async_with(&7, 1, options))),
        join_all(options.map(|options| plans.acquire_async_with(&7, &plan, 1, options))),
    );
    let expected = [0, 400, 600, 200, 500, 100, 300].map(|millis| Ok(ms(millis)));
    assert_eq!(<[_; 3]>::from(waits), [expected; 3]);
}

#[tokio::test(start_paused = true)]
async fn an_urgent_task_beside_a_hundred_others_waits_at_most_two_intervals() {
    let limiter = limiter("100/s burst 1");
    for _ in 0..100 {
        let limiter = Arc::clone(&limiter);
        tokio::spawn(async move { while limiter.acquire_async(1).await.is_ok() {} });
    }
    for think_millis in 1..60 {
        sleep(ms(think_millis)).await;
        let start = Instant::now();
        limiter.acquire_async_with(1, priority(1)).await.unwrap();
        assert!(start.elapsed() <= ms(20), "{:?}", start.elapsed());
    }
    assert!(limiter.acquire_async(1).await.unwrap() >= ms(990));
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_the_wait_counts_only_those_that_go_ahead() {
    let limiter = limiter("10/s burst 1 initial 0");
    let _crowd = join_all([(); 5].map(|()| timed_wait(&limiter, 1))).await;
    let within = |level| limiter.acquire_async_with(1, priority(level).with_max_wait(ms(150)));
    assert_eq!(within(0).await.unwrap_err().retry_after(), Some(ms(600)));
    assert_eq!(within(1).await, Ok(ms(100)));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_passed_is_refused_by_its_limit_and_takes_nothing() {
    let (limiter, start) = (limiter("10/s burst 1 initial 0"), Instant::now());
    let passed = async {
        let answer = limiter.acquire_async_with(1, priority(0).with_max_wait(ms(250))).await;
        (answer.unwrap_err().reason(), start.elapsed())
    };
    let urgent = join_all([(); 5].map(|()| limiter.acquire_async_with(1, priority(1))));
    let ((reason, refused_after), waits) = tokio::join!(passed, urgent);
    assert!(reason == Reason::NotYet && refused_after <= ms(250), "{refused_after:?}");
    assert_eq!(waits, [100, 200, 300, 400, 500].map(|millis| Ok(ms(millis))));
}
