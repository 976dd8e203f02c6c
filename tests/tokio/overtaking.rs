//! Waiters that synchronous callers have passed, and what happens to them next.

use std::sync::Arc;

use tickbucket::{Quota, Throttled};
use tokio::io::{AsyncReadExt, repeat};
use tokio::time::sleep;

use crate::{Limiter, limiter, ms, timed_wait};

#[tokio::test(start_paused = true)]
async fn an_overtaken_waiter_still_follows_a_change() {
    // By the change it has one permit and a sixtieth of the next.
    for (text, expected_ms) in
        [("unlimited", 3_601_000), ("1/s burst 60", 3_659_984), ("1/h burst 60", 215_941_000)]
    {
        let limiter = limiter("60/h burst 60 initial 0");
        let wait = timed_wait(&limiter, 60).await;
        sleep(ms(3_540_000)).await;
        limiter.try_acquire_n(59).unwrap();
        sleep(ms(61_000)).await;
        limiter.set_quota(text.parse::<Quota>().unwrap()).unwrap();
        assert_eq!(wait.await, expected_ms, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn tries_and_changes_together_cannot_starve_a_waiter_under_any_policy() {
    for (text, permits, expected_ms) in [
        ("10/s initial 0", 10, 1900),
        ("10/s fixed", 10, 2000),
        ("10/s smooth", 1, 1000),
        ("10/s warmup 0s", 1, 1000),
    ] {
        for changes_every in [1, 10] {
            let limiter = limiter(text);
            _ = limiter.try_acquire_n(10);
            let wait = timed_wait(&limiter, permits).await;
            for step in 1..100 {
                sleep(ms(50)).await;
                _ = limiter.try_acquire();
                if step % changes_every == 0 {
                    limiter.set_rate(10.0).unwrap();
                }
            }
            assert!((expected_ms..=expected_ms + 100).contains(&wait.await), "{text}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_a_reservation_follows_a_pause_and_a_refund() {
    type Event = fn(&Limiter);
    let cases: [(u64, Event, u128); 3] = [
        (4000, |limiter| limiter.pause_for(ms(60_000)).unwrap(), 72_999),
        (20_000, |limiter| limiter.refund(30_000), 7000),
        // A reservation behind the waiter's claim keeps that from being lifted.
        (4000, |limiter| _ = (limiter.reserve(10), limiter.pause_for(ms(60_000))), 72_999),
    ];
    for (reserved, event, expected_ms) in cases {
        let limiter = limiter("40000/min initial 0");
        let wait = timed_wait(&limiter, 4000).await;
        sleep(ms(1000)).await;
        let _held = limiter.reserve(reserved).unwrap();
        sleep(ms(6000)).await;
        event(&limiter);
        assert_eq!(wait.await, expected_ms);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_waits_out_a_charge_even_past_a_leaky_queue() {
    for (text, expected_ms) in [("10/s burst 1", 3100), ("10/s leaky queue 2", 3100)] {
        let limiter = limiter(text);
        limiter.try_acquire().unwrap();
        let wait = timed_wait(&limiter, 1).await;
        limiter.charge(30).unwrap();
        assert_eq!(wait.await, expected_ms, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_async_reader_does_not_pass_a_waiter() {
    let limiter = limiter("10/s initial 0");
    let wait = timed_wait(&limiter, 10).await;
    sleep(ms(900)).await;
    assert_eq!(Throttled::new(repeat(0), Arc::clone(&limiter)).read(&mut [0; 9]).await.unwrap(), 9);
    assert_eq!(wait.await, 1000);
}

#[tokio::test(start_paused = true)]
async fn with_a_slack_a_waiter_is_never_early_and_no_handle_makes_its_request_too_large() {
    let limiter = limiter("1000/s burst 1600 initial 800 slack 10s");
    let wait = timed_wait(&limiter, 1600).await;
    let mut local = limiter.local_owned();
    // These open a lease and spend from it, and are charged only when the waiter looks.
    assert!((0..100).all(|_| local.try_acquire().is_ok()));
    assert!((900..=1000).contains(&wait.await));
    assert_eq!(limiter.available(), 0);
}

#[cfg(feature = "keyed")]
mod by_key {
    use tickbucket::{KeyedLimiter, Reason, TokioClock};

    use super::*;
    use crate::start;

    type Keyed = Arc<KeyedLimiter<u64, TokioClock>>;

    fn keyed(text: &str) -> Keyed {
        Arc::new(
            KeyedLimiter::with_clock(text.parse().unwrap(), TokioClock::new())
                .unwrap()
                .with_max_keys(1),
        )
    }

    async fn wait(limiter: &Keyed, permits: u64) -> impl Future<Output = u128> + use<> {
        let limiter = Arc::clone(limiter);
        limiter.try_acquire_n(&0, permits).unwrap();
        let task = start(async move { limiter.acquire_async(&0, permits).await }).await;
        async { task.await.unwrap().unwrap().as_millis() }
    }

    #[tokio::test(start_paused = true)]
    async fn tries_and_changes_together_cannot_starve_a_waiter() {
        let limiter = keyed("10/s");
        let wait = wait(&limiter, 10).await;
        for _ in 0..100 {
            sleep(ms(50)).await;
            _ = limiter.try_acquire(&0);
            limiter.set_rate(10.0).unwrap();
        }
        assert!((1900..=2000).contains(&wait.await));
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_with_a_waiter_keeps_its_place_at_the_cap() {
        let limiter = keyed("1/s");
        let wait = wait(&limiter, 1).await;
        tokio::time::advance(ms(1000)).await;
        assert_eq!(limiter.try_acquire(&1).unwrap_err().reason(), Reason::TooManyKeys);
        assert_eq!(wait.await, 1000);
        sleep(ms(1000)).await;
        assert_eq!(limiter.try_acquire(&1), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_follows_its_keys_pause_charge_and_reset() {
        type Event = fn(&Keyed);
        let cases: [(Event, u128); 3] = [
            (|limiter| limiter.pause_for(&0, ms(5000)).unwrap(), 5500),
            (|limiter| limiter.charge(&0, 2).unwrap(), 3000),
            (|limiter| _ = (limiter.pause_for(&0, ms(5000)), limiter.reset(&0)), 500),
        ];
        for (event, expected_ms) in cases {
            let limiter = keyed("1/s");
            let wait = wait(&limiter, 1).await;
            sleep(ms(500)).await;
            event(&limiter);
            assert_eq!((wait.await, limiter.available(&0)), (expected_ms, 0));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_overtaken_waiter_counts_in_full_in_the_fixed_window_that_releases_it() {
    let limiter = limiter("10/s initial 2");
    let waiter = timed_wait(&limiter, 3).await;
    limiter.try_acquire().unwrap();
    sleep(ms(150)).await;
    limiter.set_quota("10/s fixed".parse().unwrap()).unwrap();
    assert_eq!((waiter.await, limiter.available()), (1000, 7));
}

#[tokio::test(start_paused = true)]
async fn a_later_waiter_that_would_leave_a_debt_does_not_pass_one_that_is_due() {
    let limiter = limiter("4/s smooth burst 8");
    limiter.charge(1).unwrap();
    let first = crate::unpolled(limiter.acquire_async(5));
    limiter.refund(9);
    let _second = crate::unpolled(limiter.acquire_async(21));
    assert_eq!(first.await, Ok(ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_for_a_warm_up_is_not_beyond_the_horizon() {
    let limiter = limiter("80/s warmup 1s");
    limiter.pause_for(ms(1600)).unwrap();
    let _reserved = [5, 27].map(|permits| limiter.reserve(permits).unwrap());
    let waits = [2, 5, 26, 2].map(|permits| limiter.acquire_async(permits));
    assert!(futures_util::future::join_all(waits).await.iter().all(Result::is_ok));
}
