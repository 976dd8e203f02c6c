//! `pause_for`, which holds a key for every instance.

use futures_util::future::{join, join_all};
use tickbucket::redis::Fallback;
use tokio::time::{Instant, advance, sleep, timeout};

use super::mock_time::MockTime;
use super::*;

fn stored(server: &Server) -> Vec<u8> {
    server.query(&["GET", "tickbucket:test:k"])
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn eight_callers_that_pass_on_one_retry_after_hold_the_key_for_that_long() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let fleet = [(); 8].map(|()| time.limiter("10/s"));
    for limiter in &fleet {
        limiter.pause_for("k", SECOND * 10).await.unwrap();
    }
    fleet[0].pause_for("k", SECOND).await.unwrap();
    fleet[0].refund("k", 1000).await.unwrap();
    let denied = time.limiter("10/s").try_acquire("k").await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, Some(SECOND * 10)));
    advance(SECOND * 10).await;
    assert_eq!(passes(&fleet[1], "k", 10).await, 1);
    assert!(stored(&server).starts_with(b"tb1 "), "the format of a pause ends with it");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_pause_holds_under_any_plan_and_a_window_keeps_what_was_left() {
    let server = Server::start();
    let (limiter, daily) = (MockTime::new(&server).plan_limiter(), plan("10/day fixed"));
    limiter.try_acquire_n("k", &daily, 3).await.unwrap();
    for key in ["k", "new"] {
        limiter.pause_for(key, HOUR).await.unwrap();
        for text in ["10/day fixed", "unlimited; 100/s", "60/min counts calls"] {
            let denied = limiter.try_acquire(key, &plan(text)).await.unwrap_err();
            assert_eq!(denied.retry_after(), Some(HOUR), "{key}: {text}");
            let balances = limiter.balances(key, &plan(text)).await.unwrap();
            assert!(balances.iter().all(|it| (it.remaining(), it.next_after()) == (0, HOUR)));
        }
    }
    advance(HOUR).await;
    assert_eq!(limiter.available("k", &daily).await, Ok(7));
    // The pause leaves its mark on the plan that the key came with last, and on no other.
    assert_eq!(limiter.available("new", &plan("60/min counts calls")).await, Ok(1));
    assert_eq!(limiter.available("new", &plan("100/min")).await, Ok(100));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_pause_of_zero_or_over_a_century_changes_nothing_and_a_reset_ends_any_other() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("100/h").with_batch(10, HOUR);
    limiter.pause_for("k", Duration::ZERO).await.unwrap();
    let denied = limiter.pause_for("k", Duration::MAX).await.unwrap_err();
    assert_eq!((denied.reason(), limiter.available("k").await), (Reason::BeyondHorizon, Ok(100)));
    limiter.try_acquire("k").await.unwrap();
    limiter.pause_for("k", HOUR * 24 * 36_525).await.unwrap();
    assert_eq!(passes(&limiter, "k", 5).await, 0, "the batch is dropped too");
    limiter.reset("k").await.unwrap();
    assert_eq!(passes(&limiter, "k", 200).await, 100);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn another_instances_pause_reaches_those_behind_the_first_waiter_even_if_it_gives_up() {
    let server = Server::start();
    for (first_patience, first_end) in [(HOUR, 1000), (SECOND / 2, 500)] {
        let time = MockTime::new(&server);
        let (ours, theirs) = (time.limiter("1/s"), time.limiter("1/s"));
        ours.try_acquire("k").await.unwrap();
        let start = Instant::now();
        let wait = async |patience| {
            _ = timeout(patience, ours.acquire_async("k", 1)).await;
            start.elapsed().as_millis()
        };
        let pause = async {
            sleep(SECOND / 10).await;
            theirs.pause_for("k", SECOND * 10).await.unwrap();
        };
        let (ends, ()) = join(join_all([first_patience, HOUR, HOUR].map(wait)), pause).await;
        assert_eq!(ends, [first_end, 10_100, 11_100]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_the_server_a_pause_fails_and_holds_the_local_fallback() {
    let mut server = Server::start();
    server.stop();
    let limiter = limiter(&server, "9/s").with_fallback(Fallback::Local(quota("9/s"))).unwrap();
    assert_eq!(limiter.pause_for("k", HOUR).await.unwrap_err().reason(), Reason::Unavailable);
    let denied = limiter.try_acquire("k").await.unwrap_err();
    assert!(denied.is_fallback() && denied.retry_after() > Some(HOUR - PATIENT));
}

/// The manual's recipe for a ban.
async fn allow(requests: &RedisLimiter, strikes: &RedisLimiter, client: &str) -> bool {
    let Err(denied) = requests.try_acquire(client).await else { return true };
    let is_over = |denied: tickbucket::Denied| denied.reason() == Reason::NotYet;
    if is_over(denied) && strikes.try_acquire(client).await.is_err_and(is_over) {
        _ = requests.pause_for(client, Duration::from_secs(15 * 60)).await;
        _ = strikes.reset(client).await;
    }
    false
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_client_that_keeps_being_refused_is_banned_for_a_time() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let requests = time.limiter("10/s");
    let strikes = RedisLimiter::from_connection(time, "strikes", quota("20/min")).unwrap();
    for _ in 0..31 {
        allow(&requests, &strikes, "k").await;
    }
    advance(SECOND * 899).await;
    assert!(!allow(&requests, &strikes, "k").await);
    advance(SECOND).await;
    assert!(allow(&requests, &strikes, "k").await);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_wait_that_this_instances_pause_makes_too_long_is_refused_at_once() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/s");
    limiter.try_acquire("k").await.unwrap();
    let mut first = Box::pin(limiter.acquire_async("k", 1));
    assert!(futures_util::poll!(&mut first).is_pending());
    limiter.pause_for("k", HOUR).await.unwrap();
    let denied = limiter.acquire_async_within("k", 1, HOUR / 2).await.unwrap_err();
    assert_eq!(denied.retry_after(), Some(HOUR));
}
