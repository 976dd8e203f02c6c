//! `acquire_all_async`.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use tickbucket::{ManualClock, Quota, RateLimiter, Reason, WaitOptions};
use tickbucket::{acquire_all_async, acquire_all_async_with};
use tokio::time::{Instant, sleep};

use crate::{Limiter, limiter, ms, start, timed_wait, unpolled};

/// Starts a caller, which ends with the milliseconds that it took and how often it was polled.
async fn caller(costs: [(&Limiter, u64); 2]) -> impl Future<Output = (u128, u32)> + use<> {
    let ([(a, a_cost), (b, b_cost)], arrival) =
        (costs.map(|(limiter, cost)| (Arc::clone(limiter), cost)), Instant::now());
    let task = start(async move {
        let (mut wait, mut polls) = (pin!(acquire_all_async([(&a, a_cost), (&b, b_cost)])), 0);
        let waited = poll_fn(|context| {
            polls += 1;
            wait.as_mut().poll(context)
        });
        assert_eq!(waited.await, Ok(arrival.elapsed()));
        (arrival.elapsed().as_millis(), polls)
    });
    task.await.map(Result::unwrap)
}

#[tokio::test(start_paused = true)]
async fn it_holds_nothing_while_it_waits_and_takes_all_at_one_moment() {
    let (requests, tokens) = (limiter("1/day burst 5"), limiter("100/s initial 0"));
    let wait = caller([(&requests, 1), (&tokens, 100)]).await;
    sleep(ms(990)).await;
    assert_eq!((requests.available(), tokens.available()), (5, 99));
    assert_eq!((wait.await.0, requests.available(), tokens.available()), (1000, 4, 0));

    assert!(acquire_all_async([(&requests, 1), (&tokens, 1)]).now_or_never().is_none());
    let too_large = acquire_all_async([(&requests, 3), (&tokens, 1), (&requests, 3)]).await;
    assert_eq!((too_large.unwrap_err().reason(), requests.available()), (Reason::ExceedsBurst, 4));
    assert_eq!(timed_wait(&tokens, 1).await.await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_one_limiter_stores_up_no_burst_from_the_other() {
    let (requests, tokens) = (limiter("100/s"), limiter("at most 40000/min burst 4000"));
    requests.pause_for(ms(60_000)).unwrap();
    let mut callers = Vec::new();
    for _ in 0..40 {
        callers.push(caller([(&tokens, 4000), (&requests, 1)]).await);
    }
    let times: Vec<_> = join_all(callers).await.into_iter().map(|(millis, _)| millis).collect();
    assert!(times[0] == 60_000 && times.is_sorted() && times[39] < 321_000, "{times:?}");
    assert!(times.windows(11).all(|eleven| eleven[10] - eleven[0] >= 60_000));
}

#[tokio::test(start_paused = true)]
async fn callers_are_served_in_order_at_few_polls_each_whichever_limiter_is_short() {
    for crowd in [100, 2000] {
        let (requests, tokens) = (limiter("10/s burst 1"), limiter("2000/s burst 400"));
        let (mut random, mut callers) = (fastrand::Rng::with_seed(crowd), Vec::new());
        for _ in 0..crowd {
            callers.push(caller([(&requests, 1), (&tokens, random.u64(1..=400))]).await);
        }
        let (times, polls): (Vec<_>, Vec<_>) = join_all(callers).await.into_iter().unzip();
        assert!(times.is_sorted() && times[times.len() - 1] < 130 * u128::from(crowd));
        let polls = u64::from(polls.iter().sum::<u32>());
        assert!(polls < 12 * crowd, "{polls} polls for {crowd}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_users_empty_bucket_does_not_hold_up_a_shared_limit() {
    let (global, slow, quick) =
        (limiter("10/s burst 1"), limiter("1/h initial 0"), limiter("10/s"));
    let held_up = caller([(&global, 1), (&slow, 1)]).await;
    assert_eq!(caller([(&global, 1), (&quick, 1)]).await.await.0, 0);
    assert_eq!(timed_wait(&global, 1).await.await, 100);
    assert_eq!(held_up.await.0, 3_600_000);
}

#[tokio::test(start_paused = true)]
async fn busy_waiters_on_both_limiters_cannot_starve_it() {
    let (a, b) = (limiter("10/s burst 1"), limiter("7/s smooth burst 0"));
    for limiter in [&a, &a, &b, &b].map(Arc::clone) {
        start(async move { while limiter.acquire_async(1).await.is_ok() {} }).await;
    }
    for _ in 0..20 {
        assert!(caller([(&a, 1), (&b, 1)]).await.await.0 < 1000);
    }
}

#[tokio::test(start_paused = true)]
async fn it_follows_a_change_and_a_refund_and_fails_at_a_rate_of_zero() {
    let (requests, tokens) = (limiter("10/s"), limiter("1/h burst 9 initial 0"));
    let (first, second) = (
        caller([(&requests, 1), (&tokens, 2)]).await,
        caller([(&requests, 1), (&tokens, 5)]).await,
    );
    tokens.refund(2);
    assert_eq!(first.await.0, 0);
    tokens.set_rate(10.0).unwrap();
    assert_eq!(second.await.0, 500);
    let mut third = pin!(acquire_all_async([(&requests, 1), (&tokens, 5)]));
    assert!(poll!(&mut third).is_pending());
    tokens.set_rate(0.0).unwrap();
    assert_eq!(third.await.unwrap_err().reason(), Reason::ZeroRate);
}

#[tokio::test(start_paused = true)]
async fn one_that_is_not_polled_is_passed_and_served_later() {
    let (a, b) = (limiter("10/s burst 1 initial 0"), limiter("10/s burst 1 initial 0"));
    let mut unpolled = pin!(acquire_all_async([(&a, 1), (&b, 1)]));
    assert!(poll!(&mut unpolled).is_pending());
    assert_eq!(caller([(&b, 1), (&a, 1)]).await.await.0, 102);
    // The grant at 102 ms was dated back to when its permit was there.
    assert_eq!(unpolled.await, Ok(ms(200)));
}

#[tokio::test]
async fn it_moves_manual_clocks_and_stops_at_their_end() {
    let (clock, quota) = (ManualClock::new(), Quota::per_hour(1).with_initial(0));
    let (a, b) = (
        RateLimiter::with_clock(quota, clock.clone()),
        RateLimiter::with_clock(quota, clock.clone()),
    );
    let waits = join_all([(); 3].map(|()| acquire_all_async([(&a, 1), (&b, 1)]))).await;
    assert_eq!(waits, [1, 2, 3].map(|hours| Ok(ms(3_600_000) * hours)));
    clock.set(std::time::Duration::MAX);
    a.try_acquire().unwrap();
    assert!(
        acquire_all_async([(&a, 1), (&b, 1)]).await.is_err() && a.acquire_async(1).await.is_err()
    );
}

#[tokio::test(start_paused = true)]
async fn mixed_with_plain_waiters_it_keeps_each_fixed_window_to_its_allowance() {
    let (window, wide, origin) =
        (limiter("5/s fixed"), limiter("1000/s"), tokio::time::Instant::now());
    let (all, plain) = (true, false);
    let mut tasks = Vec::new();
    for (is_all, permits) in [
        (all, 3),
        (all, 4),
        (all, 5),
        (plain, 2),
        (all, 4),
        (all, 3),
        (all, 3),
        (plain, 1),
        (all, 2),
        (all, 3),
    ] {
        let (window, wide) = (Arc::clone(&window), Arc::clone(&wide));
        tasks.push(tokio::spawn(async move {
            match is_all {
                true => acquire_all_async([(&window, permits), (&wide, permits)]).await.unwrap(),
                false => window.acquire_async(permits).await.unwrap(),
            };
            (origin.elapsed().as_secs() as usize, permits)
        }));
        tokio::time::sleep(ms(1)).await;
    }
    let mut released = [0; 8];
    for task in tasks {
        let (second, permits) = task.await.unwrap();
        released[second] += permits;
    }
    assert_eq!(released, [3, 4, 5, 2, 4, 3, 4, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_lets_no_plain_waiter_pass_the_callers_ahead_of_it() {
    let (shared, other) = (limiter("1000/s burst 10 initial 0"), limiter("unlimited"));
    let mut callers = Vec::new();
    for _ in 0..100 {
        let (shared, other) = (Arc::clone(&shared), Arc::clone(&other));
        let both = async move { acquire_all_async([(&shared, 1), (&other, 1)]).await };
        callers.push(start(both).await);
    }
    let plain = timed_wait(&shared, 1).await;
    shared.pause_for(ms(50)).unwrap();
    assert!(plain.await >= 150);
    assert!(callers.iter().all(|caller| caller.is_finished()));
}

#[tokio::test(start_paused = true)]
async fn callers_that_are_each_first_in_one_line_follow_a_refund_at_once() {
    let (tokens, calls) = (limiter("50/s smooth"), limiter("8/s burst 2"));
    let begin = |permits, priority, tenant| {
        let (tokens, calls) = (Arc::clone(&tokens), Arc::clone(&calls));
        let options = WaitOptions::new().with_priority(priority).with_tenant(tenant);
        start(async move {
            let wait = acquire_all_async_with([(&calls, 1), (&tokens, permits)], options);
            wait.await.unwrap().as_millis()
        })
    };
    tokens.try_acquire_n(15).unwrap();
    let (large, urgent) = (begin(4, 0, 0).await, begin(5, 1, 1).await);
    assert_eq!(urgent.await.unwrap(), 300);
    let small = begin(2, 0, 1).await;
    tokens.refund(2);
    assert_eq!((small.await.unwrap(), large.await.unwrap()), (60, 422));
}

#[tokio::test(start_paused = true)]
async fn an_unpolled_caller_that_one_limiter_wakes_is_passed_on_all_of_them() {
    let (tokens, calls) = (limiter("20/s burst 5"), limiter("8/s burst 2"));
    tokens.try_acquire().and(calls.try_acquire()).unwrap();
    let _unpolled = unpolled(acquire_all_async([(&calls, 1), (&tokens, 5)]));
    let behind = timed_wait(&calls, 1).await;
    tokens.set_rate(2000.0).unwrap();
    assert_eq!(behind.await, 2);
}
