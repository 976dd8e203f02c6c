//! When a waiter keeps its place in a line, and when it steps out of one.

use std::pin::pin;

use futures_util::{FutureExt, poll};
use tickbucket::{ManualClock, Reason, WaitOptions, acquire_all_async};
use tokio::time::sleep;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_polled_early_does_not_pass_another_tenant() {
    let limiter = limiter("10/s initial 0");
    let heavy = WaitOptions::new().with_tenant(1).with_weight(100);
    let mut first = pin!(limiter.acquire_async_with(5, heavy));
    let mut second = pin!(limiter.acquire_async(1));
    assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
    sleep(ms(200)).await;
    assert!(poll!(&mut second).is_pending());
    assert_eq!(tokio::join!(first, second), (Ok(ms(500)), Ok(ms(600))));
}

#[tokio::test]
async fn the_second_waiter_moves_the_manual_clock_no_further_than_the_first_is_due() {
    let limiter = RateLimiter::with_clock("1/s initial 0".parse().unwrap(), ManualClock::new());
    let first = unpolled(limiter.acquire_async(1));
    let mut second = unpolled(limiter.acquire_async(1));
    assert!(poll!(&mut second).is_pending());
    assert_eq!(first.await, Ok(ms(1000)));
}

#[tokio::test(start_paused = true)]
async fn a_plain_waiter_does_not_pass_a_caller_that_waits_for_its_turn_in_another_line() {
    let (scarce, busy) = (limiter("1/s"), limiter("10/s burst 1 initial 0"));
    let _ahead = timed_wait(&busy, 1).await;
    let mut both = pin!(acquire_all_async([(&scarce, 1), (&busy, 1)]));
    assert!(poll!(&mut both).is_pending());
    assert!(scarce.acquire_async(1).now_or_never().is_none());
    assert_eq!(both.await, Ok(ms(200)));
}

#[tokio::test(start_paused = true)]
async fn a_full_leaky_queue_refuses_a_caller_that_would_wait_longer_elsewhere() {
    let (slow, leaky) = (limiter("1/h initial 0"), limiter("10/s leaky queue 2"));
    leaky.try_acquire().unwrap();
    let _waiters = [(); 2].map(|()| unpolled(leaky.acquire_async(1)));
    let answer = acquire_all_async([(&slow, 1), (&leaky, 1)]).now_or_never();
    assert_eq!(answer.unwrap().unwrap_err().reason(), Reason::QueueFull);
}

#[tokio::test(start_paused = true)]
async fn tries_that_empty_each_limiter_in_turn_cannot_send_a_caller_to_and_fro_for_ever() {
    let limiters = [(); 2].map(|()| limiter("10/s smooth burst 0"));
    let [a, b] = limiters.clone();
    a.try_acquire_n(10).unwrap();
    let caller = start(async move { acquire_all_async([(&a, 1), (&b, 1)]).await }).await;
    // Each try comes 100 ms before the caller is due, and leaves a debt of a second.
    for turn in 1..10 {
        sleep(ms(900)).await;
        let _refused_by_a_claim = limiters[turn % 2].try_acquire_n(10);
    }
    assert!(caller.await.unwrap().unwrap() < ms(5000));
}

#[tokio::test(start_paused = true)]
async fn a_caller_stays_out_of_a_shared_line_however_often_it_is_polled() {
    let (shared, slow) = (limiter("10/s burst 1"), limiter("1/h initial 0"));
    let mut caller = pin!(acquire_all_async([(&shared, 1), (&slow, 1)]));
    for _ in 0..40 {
        assert!(poll!(&mut caller).is_pending());
    }
    assert_eq!(timed_wait(&shared, 1).await.await, 0);
}
