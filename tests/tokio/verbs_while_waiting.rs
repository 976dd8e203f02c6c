//! Waiters, while other verbs act on the same limiter: pauses, resets, reservations and tries.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use tickbucket::{Quota, Throttled, acquire_all_async};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use crate::{limiter, ms, timed_wait};

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_an_unpolled_caller_of_several_follows_a_change() {
    let limiter = limiter("1/h initial 0");
    let first = timed_wait(&limiter, 1).await;
    let mut unpolled = pin!(acquire_all_async([(&limiter, 1)]));
    assert!(poll!(&mut unpolled).is_pending());
    let last = timed_wait(&limiter, 1).await;
    limiter.set_quota(Quota::per_second(10)).unwrap();
    assert_eq!(first.await, 100);
    let waited_ms = last.await;
    assert!(waited_ms <= 330, "{waited_ms}");
}

#[tokio::test(start_paused = true)]
async fn waiters_that_an_unpolled_caller_of_several_held_up_keep_to_the_burst() {
    let (shared, own) = (limiter("10/s burst 100"), limiter("1/9s initial 0"));
    let mut unpolled = pin!(acquire_all_async([(&shared, 100), (&own, 1)]));
    assert!(poll!(&mut unpolled).is_pending());
    let mut waits = Vec::new();
    for _ in 0..200 {
        waits.push(timed_wait(&shared, 1).await);
    }
    let times = join_all(waits).await;
    let in_first_second = times.iter().filter(|millis| **millis < times[0] + 1000).count();
    assert!(in_first_second <= 110, "{in_first_second}");
}

#[tokio::test(start_paused = true)]
async fn a_polled_waiter_counts_in_the_window_that_releases_it() {
    let (shared, own) = (limiter("10/s fixed"), limiter("1/s initial 0"));
    let mut all = Box::pin(acquire_all_async([(&shared, 10), (&own, 1)]));
    sleep(ms(500)).await;
    assert!(poll!(&mut all).is_pending());
    let waits = [timed_wait(&shared, 10).await, timed_wait(&shared, 10).await];
    sleep(ms(501)).await;
    drop(all);
    assert_eq!(join_all(waits).await, [501, 1500]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_does_not_delay_one_that_comes_later() {
    let limiter = limiter("1/s burst 100 initial 0");
    let mut unpolled = pin!(limiter.acquire_async(1));
    assert!((&mut unpolled).now_or_never().is_none());
    assert!(limiter.acquire_async(100).now_or_never().is_none());
    let (mut small, arrival) = (pin!(limiter.acquire_async(1)), Instant::now());
    assert!(poll!(&mut small).is_pending());
    let _large = timed_wait(&limiter, 100).await;
    small.await.unwrap();
    assert_eq!(arrival.elapsed(), ms(1002));
}

#[tokio::test(start_paused = true)]
async fn reservations_that_keep_a_leaky_queue_full_cannot_starve_a_waiter() {
    let limiter = limiter("10/s leaky queue 4");
    limiter.try_acquire().unwrap();
    let wait = timed_wait(&limiter, 2).await;
    for _ in 0..2000 {
        while limiter.reserve(1).is_ok() {}
        sleep(ms(30)).await;
    }
    assert_eq!(wait.await, 500);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_write_does_not_let_the_next_one_through_a_pause() {
    let limiter = limiter("100/s initial 0");
    let mut writer = Throttled::new(Vec::new(), Arc::clone(&limiter));
    assert!(writer.write(&[0; 10]).now_or_never().is_none());
    sleep(ms(200)).await;
    limiter.pause_for(ms(60_000)).unwrap();
    let paused_at = Instant::now();
    writer.write_all(&[0; 10]).await.unwrap();
    assert_eq!(paused_at.elapsed(), ms(60_090));
}

#[cfg(feature = "keyed")]
#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_gives_nothing_back_across_its_keys_pause_or_reset() {
    use tickbucket::{KeyedLimiter, TokioClock};

    for is_reset in [false, true] {
        let limiter =
            KeyedLimiter::<u64, _>::with_clock(Quota::per_second(10), TokioClock::new()).unwrap();
        limiter.try_acquire_n(&0, 10).unwrap();
        let mut unpolled = Box::pin(limiter.acquire_async(&0, 10));
        assert!(poll!(&mut unpolled).is_pending());
        sleep(ms(1000)).await;
        if is_reset {
            limiter.reset(&0);
            limiter.try_acquire_n(&0, 10).unwrap();
        } else {
            limiter.pause_for(&0, ms(100)).unwrap();
        }
        drop(unpolled);
        sleep(ms(100)).await;
        assert_eq!(limiter.available(&0), 1, "{is_reset}");
    }
}

#[cfg(feature = "keyed")]
#[tokio::test(start_paused = true)]
async fn an_overtaken_waiter_is_charged_to_its_keys_bucket_after_a_reset() {
    use tickbucket::{KeyedLimiter, TokioClock};

    let limiter =
        KeyedLimiter::<u64, _>::with_clock(Quota::per_second(10), TokioClock::new()).unwrap();
    limiter.try_acquire_n(&0, 10).unwrap();
    let mut wait = pin!(limiter.acquire_async(&0, 10));
    for millis in [1000, 500] {
        assert!(poll!(&mut wait).is_pending());
        limiter.charge(&0, 10).unwrap();
        sleep(ms(millis)).await;
    }
    limiter.reset(&0);
    assert_eq!((wait.await, limiter.available(&0)), (Ok(ms(1500)), 0));
}

#[tokio::test(start_paused = true)]
async fn tries_cannot_starve_a_waiter_behind_a_caller_of_several() {
    let limiter = limiter("10/s initial 0");
    let shared = Arc::clone(&limiter);
    let _all = crate::start(async move { acquire_all_async([(&shared, 10)]).await }).await;
    let wait = timed_wait(&limiter, 1).await;
    for _ in 0..200 {
        sleep(ms(50)).await;
        _ = limiter.try_acquire();
    }
    let waited_ms = wait.await;
    assert!(waited_ms < 4000, "{waited_ms}");
}

#[tokio::test(start_paused = true)]
async fn one_users_empty_bucket_does_not_hold_up_a_shared_limit_that_has_plenty() {
    let (shared, own) = (limiter("1000/day"), limiter("1/min initial 0"));
    let both = Arc::clone(&shared);
    let _all = crate::start(async move { acquire_all_async([(&both, 1), (&own, 1)]).await }).await;
    assert_eq!(timed_wait(&shared, 1).await.await, 0);
}

#[tokio::test(start_paused = true)]
async fn stalled_writers_store_up_no_burst() {
    use tokio::io::AsyncReadExt;
    let limiter = limiter("1000/s burst 100 initial 0");
    let mut pipes = Vec::new();
    for _ in 0..50 {
        let (near, far) = tokio::io::duplex(100);
        let mut writer = Throttled::new(near, Arc::clone(&limiter));
        writer.get_mut().write_all(&[0; 100]).await.unwrap();
        limiter.try_acquire_n(limiter.available()).unwrap();
        assert!(tokio::time::timeout(ms(150), writer.write(&[0; 100])).await.is_err());
        pipes.push((writer, far));
    }
    sleep(ms(60_000)).await;
    let start = Instant::now();
    for (mut writer, mut far) in pipes {
        far.read_exact(&mut [0; 100]).await.unwrap();
        assert_eq!(writer.write(&[0; 100]).await.unwrap(), 100);
    }
    assert_eq!(start.elapsed(), ms(4900));
}
