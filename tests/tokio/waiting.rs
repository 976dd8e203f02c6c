use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tickbucket::{Denied, ManualClock, Quota, RateLimiter, Reason};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, timeout};

use crate::{Limiter, limiter, ms};

/// Starts a waiter, and returns once it is in the queue.
async fn waiter(
    limiter: &Limiter,
    permits: u64,
    max_wait: Duration,
) -> JoinHandle<Result<Duration, Denied>> {
    let limiter = Arc::clone(limiter);
    let task = tokio::spawn(async move { limiter.acquire_async_within(permits, max_wait).await });
    yield_now().await;
    task
}

async fn waiters(limiter: &Limiter, requests: &[u64]) -> impl Future<Output = Vec<u128>> + use<> {
    let mut tasks = Vec::new();
    for permits in requests {
        tasks.push(waiter(limiter, *permits, Duration::MAX).await);
    }
    join_all(tasks)
        .map(|waits| waits.into_iter().map(|wait| wait.unwrap().unwrap().as_millis()).collect())
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_whatever_their_size() {
    let waits = waiters(&limiter("10/s initial 0"), &[10, 1, 0, 5, 1]).await;
    assert_eq!(waits.await, [1000, 1100, 0, 1600, 1700]);
    assert_eq!(waiters(&limiter("1000/s initial 0"), &[1]).await.await, [1]);
}

#[tokio::test(start_paused = true)]
async fn every_policy_gives_the_waits_that_reserving_does() {
    for quota in ["10/s burst 3", "10/s smooth", "10/s leaky queue 20", "10/s warmup 1s"] {
        let (requests, reference) = ([1, 3, 2, 1, 3, 1], limiter(quota));
        let delays =
            requests.map(|permits| reference.reserve(permits).unwrap().delay().as_millis());
        let waits = waiters(&limiter(quota), &requests).await.await;
        assert!(
            waits.iter().zip(delays).all(|(wait, delay)| (delay..=delay + 1).contains(wait)),
            "{quota}: {waits:?}, {delays:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_gets_the_whole_rate_in_order_at_few_polls_each() {
    for crowd in [1_000, 100_000] {
        let (limiter, start) = (limiter("20000/s burst 1"), Instant::now());
        let served = Arc::new(Mutex::new(Vec::new()));
        let tasks = (0..crowd).map(|index| {
            let (limiter, served) = (Arc::clone(&limiter), Arc::clone(&served));
            tokio::spawn(async move {
                let (mut wait, mut polls) = (pin!(limiter.acquire_async(1)), 0);
                poll_fn(|context| {
                    polls += 1;
                    wait.as_mut().poll(context)
                })
                .await
                .unwrap();
                // A yield, the arrival, becoming first, and the timer.
                assert!(polls <= 4 && start.elapsed() >= Duration::from_micros(50) * index);
                served.lock().unwrap().push(index);
            })
        });
        for task in tasks.collect::<Vec<_>>() {
            task.await.unwrap();
        }
        assert!(served.lock().unwrap().iter().copied().eq(0..crowd));
        assert_eq!(start.elapsed(), Duration::from_micros(50) * crowd);
    }
}

#[tokio::test(start_paused = true)]
async fn futures_in_one_task_keep_their_order_past_its_budget() {
    let limiter = limiter("1000/s burst 600");
    let waits = join_all((0..1000).map(|_| limiter.acquire_async(1))).await;
    assert!(waits.into_iter().eq((0..1000_u64).map(|index| Ok(ms(index.saturating_sub(599))))));
}

#[tokio::test]
async fn a_loop_of_grants_or_refusals_lets_other_tasks_run() {
    for (quota, permits) in [("unlimited", 1), ("1/s burst 1000000", 1), ("0/s", 0), ("0/s", 1)] {
        let (limiter, ran) = (limiter(quota), Arc::new(AtomicBool::new(false)));
        let flag = Arc::clone(&ran);
        tokio::spawn(async move { flag.store(true, Relaxed) });
        for _ in 0..600 {
            let answer = limiter.acquire_async(permits).await;
            assert_eq!(answer.is_err(), (quota, permits) == ("0/s", 1));
        }
        assert!(ran.load(Relaxed), "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_future_dropped_while_it_yields_has_taken_nothing() {
    let limiter = limiter("1000/day");
    let granted =
        (0..1000).take_while(|_| limiter.acquire_async(1).now_or_never().is_some()).count();
    assert!(granted < 1000);
    assert_eq!(limiter.available(), 1000 - granted as u64);
}

#[tokio::test(start_paused = true)]
async fn dropped_waiters_cost_nothing_wherever_they_stand() {
    let limiter = limiter("10/s initial 0");
    let (head, middle) =
        (waiter(&limiter, 10, Duration::MAX).await, waiter(&limiter, 10, Duration::MAX).await);
    let last = waiters(&limiter, &[6]).await;
    sleep(ms(500)).await;
    middle.abort();
    head.abort();
    assert_eq!(last.await, [600]);
}

#[tokio::test(start_paused = true)]
async fn ten_times_the_rate_under_short_timeouts_still_gets_the_rate_and_no_more() {
    for patience_ms in [2, 5, 25, 200] {
        let limiter = limiter("100/s burst 1");
        let mut tasks = Vec::new();
        for _ in 0..5000 {
            let limiter = Arc::clone(&limiter);
            tasks.push(tokio::spawn(async move {
                timeout(ms(patience_ms), limiter.acquire_async(1))
                    .await
                    .ok()
                    .map(|_| Instant::now())
            }));
            sleep(ms(1)).await;
        }
        let mut grants: Vec<_> =
            join_all(tasks).await.into_iter().filter_map(Result::unwrap).collect();
        grants.sort();
        assert!(grants.len() >= 499, "{} with {patience_ms} ms", grants.len());
        assert!(grants.windows(2).all(|pair| pair[1] - pair[0] >= ms(10)));
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_follow_a_change_a_pause_and_a_refund_at_once() {
    type Change = fn(&Limiter);
    let changes: [(Change, [u128; 3]); 5] = [
        (|limiter| limiter.set_rate(10.0).unwrap(), [550, 650, 750]),
        (|limiter| limiter.set_rate(0.5).unwrap(), [1500, 3500, 5500]),
        (|limiter| limiter.set_quota(Quota::unlimited()).unwrap(), [500, 500, 500]),
        (|limiter| limiter.pause_for(ms(5000)).unwrap(), [5500, 6500, 7500]),
        (|limiter| limiter.refund(2), [500, 500, 1000]),
    ];
    for (change, expected) in changes {
        let limiter = limiter("1/s burst 4 initial 0");
        let waits = waiters(&limiter, &[1, 1, 1]).await;
        sleep(ms(500)).await;
        change(&limiter);
        assert_eq!(waits.await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn what_can_never_be_granted_is_refused_at_once_also_in_the_queue() {
    let (limiter, start) = (limiter("5/s initial 0"), Instant::now());
    let tasks =
        [waiter(&limiter, 5, Duration::MAX).await, waiter(&limiter, 1, Duration::MAX).await];
    assert_eq!(limiter.acquire_async(u64::MAX).await.unwrap_err().reason(), Reason::ExceedsBurst);
    limiter.set_rate(0.0).unwrap();
    for task in tasks {
        assert_eq!(task.await.unwrap().unwrap_err().reason(), Reason::ZeroRate);
    }
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_the_wait_counts_those_ahead() {
    let limiter = limiter("10/s initial 0");
    let _ahead = waiters(&limiter, &[10, 10]).await;
    let denied = limiter.acquire_async_within(1, ms(2099)).now_or_never().unwrap().unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, Some(ms(2100))));
    assert_eq!(limiter.acquire_async_within(1, ms(2100)).await, Ok(ms(2100)));
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_the_wait_holds_through_a_pause() {
    let (limiter, start) = (limiter("10/s initial 0"), Instant::now());
    let head = waiter(&limiter, 1, ms(1000)).await;
    let _patient = waiter(&limiter, 1, Duration::MAX).await;
    let last = waiter(&limiter, 1, ms(1000)).await;
    limiter.pause_for(ms(60_000)).unwrap();
    assert_eq!(
        (head.await.unwrap().unwrap_err().reason(), start.elapsed()),
        (Reason::NotYet, ms(0))
    );
    assert_eq!(last.await.unwrap().unwrap_err().retry_after(), Some(ms(60_100 - 1000)));
    assert_eq!(start.elapsed(), ms(1000));
}

#[tokio::test(start_paused = true)]
async fn waiters_count_against_a_leaky_queue() {
    let limiter = limiter("10/s leaky queue 2");
    let waits = waiters(&limiter, &[1, 1, 1]).await;
    assert_eq!(limiter.acquire_async(1).await.unwrap_err().reason(), Reason::QueueFull);
    assert_eq!(waits.await, [0, 100, 200]);
}

#[tokio::test(start_paused = true)]
async fn synchronous_callers_cannot_starve_a_waiter() {
    let limiter = limiter("10/s initial 0");
    let large = waiter(&limiter, 10, Duration::MAX).await;
    sleep(ms(50)).await;
    let mut passed = 0;
    while !large.is_finished() {
        passed += limiter.try_acquire_up_to(1);
        sleep(ms(100)).await;
    }
    assert_eq!((large.await.unwrap(), passed), (Ok(ms(1900)), 9));
}

#[tokio::test(start_paused = true)]
async fn an_overtaken_waiter_that_is_dropped_leaves_no_debt() {
    let limiter = limiter("10/s initial 0");
    let large = waiter(&limiter, 10, Duration::MAX).await;
    sleep(ms(900)).await;
    limiter.try_acquire_n(9).unwrap();
    sleep(ms(300)).await;
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(ms(700)));
    large.abort();
    assert!(large.await.is_err());
    assert_eq!(limiter.try_acquire_up_to(10), 3);
}

#[tokio::test]
async fn a_wait_moves_the_manual_clock() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::with_clock(Quota::per_hour(1), clock.clone());
    let waits = join_all([(); 3].map(|()| limiter.acquire_async_within(1, ms(7_200_000)))).await;
    assert_eq!(waits, [0, 3_600_000, 7_200_000].map(|millis| Ok(ms(millis))));
    assert_eq!(clock.elapsed(), ms(7_200_000));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn no_waiter_misses_a_change_made_on_another_thread() {
    for _ in 0..2000 {
        let limiter = limiter("1/day initial 0");
        let waiting = Arc::clone(&limiter);
        let task = tokio::spawn(async move { waiting.acquire_async(1).await });
        limiter.set_quota(Quota::unlimited()).unwrap();
        // Only a lost wake-up can take this long.
        assert!(timeout(ms(60_000), task).await.unwrap().unwrap().is_ok());
    }
}

#[cfg(feature = "keyed")]
#[tokio::test(start_paused = true)]
async fn each_key_has_a_fair_queue_that_follows_changes() {
    use tickbucket::{KeyedLimiter, TokioClock};

    let limiter = KeyedLimiter::<String, _>::with_clock(Quota::per_second(10), TokioClock::new());
    let limiter = Arc::new(limiter.unwrap().with_max_keys(2));
    let requests = [("a", 10), ("a", 10), ("b", 10), ("a", 1), ("b", 1), ("b", 5), ("c", 1)];
    let tasks = requests.map(|(key, permits)| {
        let limiter = Arc::clone(&limiter);
        tokio::spawn(async move {
            limiter.acquire_async(key, permits).await.map_err(|denied| denied.reason())
        })
    });
    sleep(ms(200)).await;
    limiter.refund("b", 5);
    sleep(ms(300)).await;
    limiter.set_rate(100.0).unwrap();
    let waits: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(waits[..6], [0, 500, 0, 500, 100, 200].map(|millis| Ok(ms(millis))));
    assert_eq!(waits[6], Err(Reason::TooManyKeys));
}

#[tokio::test(start_paused = true)]
async fn refunds_that_keep_waking_a_waiter_do_not_let_others_starve_it() {
    let limiter = limiter("10/s initial 0");
    let large = waiter(&limiter, 10, Duration::MAX).await;
    for _ in 0..30 {
        sleep(ms(100)).await;
        if limiter.try_acquire_n(2).is_ok() {
            limiter.refund(1);
        }
    }
    assert!(large.await.unwrap().unwrap() <= ms(2000));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_held_past_its_time_by_one_change_still_follows_the_next() {
    let limiter = limiter("1/s burst 1 initial 0");
    let wait = waiters(&limiter, &[1]).await;
    for per_second in [0.01, 0.02, 0.01] {
        limiter.set_rate(per_second).unwrap();
        sleep(ms(10_000)).await;
    }
    limiter.set_rate(10.0).unwrap();
    assert!((30_060..=30_061).contains(&wait.await[0]));
}
