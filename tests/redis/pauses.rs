//! `pause_for`, which holds a key for every instance.

use futures_util::future::{join, join_all};
use tickbucket::redis::Fallback;
use tokio::time::{advance, sleep};

use super::mock_time::MockTime;
use super::*;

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
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_pause_holds_under_any_plan_and_a_window_keeps_what_was_left() {
    let server = Server::start();
    let (limiter, daily) = (MockTime::new(&server).plan_limiter(), plan("10/day fixed"));
    limiter.try_acquire_n("k", &daily, 3).await.unwrap();
    for key in ["k", "new"] {
        limiter.pause_for(key, HOUR).await.unwrap();
        for text in ["10/day fixed", "unlimited", "100/s", "60/min counts calls"] {
            let denied = limiter.try_acquire(key, &plan(text)).await.unwrap_err();
            assert_eq!(denied.retry_after(), Some(HOUR), "{key}: {text}");
            let balances = limiter.balances(key, &plan(text)).await.unwrap();
            assert!(balances.iter().all(|it| (it.remaining(), it.next_after()) == (0, HOUR)));
        }
    }
    advance(HOUR).await;
    assert_eq!(limiter.available("k", &daily).await, Ok(7));
    for (text, left) in [("60/min counts calls", 1), ("100/s", 1), ("100/h", 100)] {
        assert_eq!(limiter.available("new", &plan(text)).await, Ok(left), "{text}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_pause_of_zero_changes_nothing_and_a_reset_ends_any_other() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("100/h").with_batch(10, HOUR);
    limiter.pause_for("k", Duration::ZERO).await.unwrap();
    assert_eq!(server.round_trips(), 0);
    limiter.try_acquire("k").await.unwrap();
    limiter.pause_for("k", HOUR * 24 * 36_525).await.unwrap();
    assert_eq!(passes(&limiter, "k", 5).await, 0, "the batch is dropped too");
    limiter.reset("k").await.unwrap();
    assert_eq!(passes(&limiter, "k", 200).await, 100);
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
    assert_eq!(limiter.resume("k").await.unwrap_err().reason(), Reason::Unavailable);
    assert!(limiter.try_acquire("k").await.unwrap().is_fallback());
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

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_waiter_that_is_due_inside_any_instances_pause_is_held() {
    let server = Server::start();
    for pauser in 0..2 {
        let time = MockTime::new(&server);
        let fleet = [(); 2].map(|()| time.limiter("1/s"));
        fleet[0].try_acquire("k").await.unwrap();
        let pause = async {
            sleep(SECOND / 10).await;
            fleet[pauser].pause_for("k", SECOND * 10).await.unwrap();
        };
        let (ends, ()) =
            join(join_all([(); 2].map(|()| timed(fleet[0].acquire_async("k", 1)))), pause).await;
        assert_eq!(ends, [(10_100, None), (11_100, None)]);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_ban_holds_any_plan_until_it_is_lifted_and_the_key_keeps_what_it_used() {
    let server = Server::start();
    for (resumer, expected_millis) in [(0, 1000), (1, 3000)] {
        let (time, decade) = (MockTime::new(&server), plan("1000/3650days fixed"));
        let fleet = [(); 2].map(|()| time.plan_limiter());
        fleet[0].try_acquire_n("k", &decade, 400).await.unwrap();
        fleet[0].pause_for("k", Duration::MAX).await.unwrap();
        advance(HOUR * 24 * 365).await;
        let denied = fleet[0].try_acquire("k", &plan("unlimited")).await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, None));
        let resume = async {
            sleep(SECOND).await;
            fleet[resumer].resume("k").await.unwrap();
        };
        let (end, ()) = join(timed(fleet[0].acquire_async("k", &decade, 1)), resume).await;
        assert_eq!(
            (end, fleet[0].available("k", &decade).await),
            ((expected_millis, None), Ok(599))
        );
    }

    // Resuming a key that is not paused is no pause's end, and writes nothing.
    let limiter = MockTime::new(&server).limiter("10/s");
    limiter.resume("k").await.unwrap();
    assert_eq!((limiter.available("k").await, server.query::<u64>(&["DBSIZE"])), (Ok(10), 0));
}
