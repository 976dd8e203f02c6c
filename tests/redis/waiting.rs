//! The waiters of one instance: order, time limits, callers that give up, and what a crowd costs the server.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::{join, join_all};
use futures_util::poll;
use tickbucket::WaitOptions;
use tickbucket::redis::Fallback;
use tokio::time::{Instant, advance, sleep, timeout};

use super::mock_link::MockLink;
use super::mock_time::MockTime;
use super::*;

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn callers_that_give_up_leave_the_rate_to_the_rest() {
    let server = Server::start();
    for (callers, most_permits, text) in [
        (60, 1, "40/s"),
        (60, 3, "40/s"),
        (60, 1, "40/s; 9000/h counts calls"),
        (1, 1, "2/s burst 1"),
    ] {
        let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan(text));
        let (rate, burst) = (plan.quotas()[0].rate(), plan.quotas()[0].burst());
        limiter.try_acquire_n("k", &plan, burst as u64).await.unwrap();
        let (start, granted) = (Instant::now(), Cell::new(0));
        let call_until_the_end = async |caller: u64| {
            let permits = 1 + caller % most_permits;
            sleep(millis(caller * 5)).await;
            while start.elapsed() < SECOND * 10 {
                if let Ok(grant) =
                    timeout(millis(300), limiter.acquire_async("k", &plan, permits)).await
                {
                    assert!(!grant.unwrap().is_fallback());
                    granted.set(granted.get() + permits);
                    assert!(granted.get() as f64 <= rate * start.elapsed().as_secs_f64() + 1e-6);
                }
            }
        };
        join_all((0..callers).map(call_until_the_end)).await;
        assert!(granted.get() as f64 >= rate * 9.5, "{text}, up to {most_permits}: {granted:?}");
        // The last trips must end before the next case starts the server's time again.
        sleep(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_crowd_is_served_in_order_for_one_script_each() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("10/s; 1000/day fixed"));
    let ends = join_all((0..300).map(|_| timed(limiter.acquire_async("k", &plan, 1)))).await;
    let expected: Vec<_> = (0..300_u128).map(|n| (n.saturating_sub(9) * 100, None)).collect();
    assert_eq!(ends, expected);
    assert!(server.round_trips() <= 302, "{}", server.round_trips());
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn ten_thousand_waits_that_start_at_once_are_all_served_by_the_server() {
    let server = Server::start();
    let link = MockLink::new(&MockTime::new(&server), millis(1));
    let (limiter, start) = (std::sync::Arc::new(link.limiter("5000/s burst 100")), Instant::now());
    let wait =
        |limiter: std::sync::Arc<RedisLimiter>| async move { limiter.acquire_async("k", 1).await };
    let grants = join_all((0..10_000).map(|_| tokio::spawn(wait(limiter.clone())))).await;
    assert!(grants.into_iter().all(|grant| grant.unwrap().is_ok()));
    assert!((1980..2000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
    assert!(server.round_trips() <= 10_200 && limiter.failures() == 0, "{}", server.round_trips());
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_rate_above_one_permit_for_each_tick_of_the_timer_holds() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("5000/s burst 1");
    let ends = join_all((0..501).map(|_| timed(limiter.acquire_async("k", 1)))).await;
    assert!(
        ends.is_sorted_by_key(|end| end.0) && (100..=102).contains(&ends[500].0),
        "{:?}",
        ends[500]
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_higher_priority_goes_first_and_tenants_take_turns_by_weight() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/s");
    limiter.try_acquire("k").await.unwrap();
    let [light, heavy] = [(1, 1), (2, 2)]
        .map(|(tenant, weight)| WaitOptions::new().with_tenant(tenant).with_weight(weight));
    let waits = [light, light, heavy, heavy, heavy, heavy, light.with_priority(1)];
    let ends =
        join_all(waits.map(|options| timed(limiter.acquire_async_with("k", 1, options)))).await;
    assert_eq!(ends.iter().map(|end| end.0 / 1000).collect::<Vec<_>>(), [3, 6, 2, 4, 5, 7, 1]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_wait_that_the_line_makes_too_long_is_refused_at_once() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("5/s fixed");
    limiter.try_acquire_n("k", 5).await.unwrap();
    limiter.try_acquire("k").await.unwrap_err();
    let waits = [(5, HOUR), (5, HOUR), (3, SECOND * 2), (3, SECOND * 3)];
    let ends =
        join_all(waits.map(|(n, most)| timed(limiter.acquire_async_within("k", n, most)))).await;
    assert_eq!(ends, [(1000, None), (2000, None), (0, Some(Reason::NotYet)), (3000, None)]);

    let leaky = MockTime::new(&server).limiter("1/s leaky queue 2");
    let ends = join_all([(); 4].map(|()| timed(leaky.acquire_async("k", 1)))).await;
    assert_eq!(ends, [(0, None), (1000, None), (2000, None), (0, Some(Reason::QueueFull))]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn tries_do_not_starve_a_waiter_even_if_it_came_under_a_slower_quota() {
    let server = Server::start();
    for text in ["10/s", "10/h"] {
        let limiter = MockTime::new(&server).limiter(text);
        limiter.try_acquire_n("k", 10).await.unwrap();
        let keep_trying = async {
            for _ in 0..300 {
                sleep(millis(10)).await;
                limiter.set_quota(quota("10/s")).unwrap();
                _ = limiter.try_acquire("k").await;
            }
        };
        let ((end, reason), ()) = join(timed(limiter.acquire_async("k", 10)), keep_trying).await;
        assert!(end <= 2100 && reason.is_none(), "{text}: {end}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn waiters_that_are_not_polled_hold_up_nobody_and_take_nothing() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/s");
    assert_eq!(passes(&limiter, "k", 2).await, 1);
    let (mut first, mut second) =
        (pin!(limiter.acquire_async("k", 1)), pin!(limiter.acquire_async("k", 1)));
    assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
    let (end, reason) = timed(limiter.acquire_async("k", 1)).await;
    assert!((1000..1010).contains(&end) && reason.is_none(), "{end}");
    assert_eq!(second.await.unwrap().waited().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_dropped_wait_costs_nothing_however_far_it_has_come() {
    let server = Server::start();
    let (limiter, monthly) = (MockTime::new(&server).plan_limiter(), plan("5000/30days fixed"));
    limiter.try_acquire_n("k", &monthly, 4000).await.unwrap();
    assert!(timeout(SECOND, limiter.acquire_async("k", &monthly, 1001)).await.is_err());
    assert_eq!(limiter.available("k", &monthly).await, Ok(1000));
    limiter.try_acquire("k", &plan("10/s")).await.unwrap();
    limiter.try_acquire_n("k", &monthly, 1000).await.unwrap();

    // Before the server has seen the trip, and after it has granted.
    for patience in [5, 15] {
        let limiter = MockLink::new(&MockTime::new(&server), millis(10)).limiter("5/day fixed");
        limiter.try_acquire("k").await.unwrap();
        assert!(timeout(millis(patience), limiter.acquire_async("k", 3)).await.is_err());
        sleep(millis(50)).await;
        assert_eq!(limiter.available("k").await, Ok(4), "{patience}");
    }

    // After the grant has come, and before the waiter is polled again.
    let limiter = MockTime::new(&server).limiter("5/day fixed");
    let mut wait = Box::pin(limiter.acquire_async("k", 3));
    assert!(poll!(&mut wait).is_pending());
    sleep(SECOND).await;
    assert_eq!(limiter.available("k").await, Ok(2));
    drop(wait);
    sleep(millis(1)).await;
    assert_eq!(limiter.available("k").await, Ok(5));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn waiters_follow_a_change_of_quota_and_the_plan_of_the_latest_call() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/h");
    limiter.try_acquire("k").await.unwrap();
    let raise = async {
        sleep(millis(500)).await;
        limiter.set_quota(quota("1/s")).unwrap();
    };
    assert_eq!(join(timed(limiter.acquire_async("k", 1)), raise).await.0, (1000, None));

    let (limiter, quick, slow) =
        (MockTime::new(&server).plan_limiter(), plan("10/s burst 2"), plan("0.2/s"));
    let waits =
        [1, 1, 1, 1, 2].map(|n| limiter.spend_async_with("k", &quick, n, WaitOptions::new()));
    let slow_down = async {
        sleep(millis(50)).await;
        limiter.try_acquire("k", &slow).await.unwrap_err();
    };
    let (receipts, ()) = join(join_all(waits), slow_down).await;
    let waited: Vec<_> = receipts[..4].iter().map(|it| it.waited().as_millis()).collect();
    assert_eq!((&waited[..3], waited[3].div_ceil(100)), (&[0, 0, 200][..], 52));
    assert_eq!((receipts[3].quotas(), receipts[3].balances()[0].remaining()), (slow.quotas(), 0));
    assert_eq!(receipts[4].result().unwrap_err().reason(), Reason::ExceedsBurst);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refund_beside_a_waiter_gives_back_just_its_permits_and_wakes_the_waiter() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let (limiter, slower) = (time.limiter("100/min"), time.limiter("1/min burst 100"));
    limiter.try_acquire_n("k", 100).await.unwrap();
    let refund = async {
        sleep(millis(100)).await;
        slower.refund("k", 1).await.unwrap();
        assert_eq!(limiter.available("k").await, Ok(1));
        limiter.refund("k", 89).await.unwrap();
    };
    assert_eq!(join(timed(limiter.acquire_async("k", 90)), refund).await.0, (100, None));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn an_outage_sends_only_the_waiters_that_fall_due_in_it_to_the_fallback() {
    let server = Server::start();
    for fallback in [Fallback::Refuse, Fallback::Allow] {
        let link = MockLink::new(&MockTime::new(&server), Duration::ZERO);
        let (limiter, start) =
            (link.limiter("1/s").with_fallback(fallback).unwrap(), Instant::now());
        let wait = async |_| {
            let is_served = limiter.acquire_async("k", 1).await.is_ok_and(|it| !it.is_fallback());
            ((start.elapsed() + millis(3)).as_secs(), is_served)
        };
        let outage = async {
            sleep(millis(4900)).await;
            link.cut_for(millis(200)).await;
        };
        let (ends, ()) = join(join_all((0..200).map(wait)), outage).await;
        assert_eq!(ends, Vec::from_iter((0..200).map(|second| (second, second != 5))));
        assert_eq!(limiter.failures(), 1);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_look_that_fails_sends_nobody_to_the_fallback() {
    let server = Server::start();
    let link = MockLink::new(&MockTime::new(&server), Duration::ZERO);
    let limiter = link.limiter("1/min").with_fallback(Fallback::Allow).unwrap();
    assert_eq!(passes(&limiter, "k", 2).await, 1);
    let (grant, ()) = join(limiter.acquire_async("k", 1), link.cut_for(SECOND * 30)).await;
    let grant = grant.unwrap();
    assert_eq!((grant.waited().as_secs(), grant.is_fallback(), limiter.failures()), (60, false, 0));
    advance(SECOND).await;
    assert!(limiter.last_failure().is_some());
}

#[test]
#[ignore = "needs redis-server"]
fn a_waiter_on_a_runtime_that_stands_still_holds_up_no_other() {
    let server = Server::start();
    let limiter = limiter(&server, "5/s burst 1");
    let [idle, busy] = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let mut waits = Box::pin(join_all([(); 3].map(|()| limiter.acquire_async("k", 1))));
    idle.block_on(async { assert!(poll!(&mut waits).is_pending()) });
    busy.block_on(async {
        timeout(PATIENT, limiter.acquire_async("k", 1)).await.unwrap().unwrap()
    });
    assert!(idle.block_on(waits).iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiting_is_never_early_and_a_queue_is_bounded() {
    let (server, start) = (Server::start(), Instant::now());
    let paced = limiter(&server, "50/s burst 1");
    assert!(
        join_all([(); 11].map(|()| paced.acquire_async("k", 1))).await.iter().all(Result::is_ok)
    );
    assert!(start.elapsed() >= Duration::from_millis(199));

    let later = limiter(&server, "1/h smooth burst 0");
    assert_eq!(later.acquire_async("later", 3).await.unwrap().waited(), Duration::ZERO);
    let denied = later.acquire_async_within("later", 1, HOUR * 2).await.unwrap_err();
    assert!(denied.reason() == Reason::NotYet && denied.retry_after() > Some(HOUR * 3 - PATIENT));

    let leaky = limiter(&server, "1/h leaky queue 2");
    leaky.try_acquire_n("leaky", 3).await.unwrap();
    let denied = leaky.acquire_async("leaky", 1).await.unwrap_err();
    assert!(denied.reason() == Reason::QueueFull && denied.retry_after() <= Some(HOUR));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_wait_of_zero_passes_no_waiter_though_a_try_may() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("10/s");
    limiter.try_acquire_n("k", 9).await.unwrap();
    let small = async {
        sleep(millis(1)).await;
        assert!(limiter.acquire_async_within("k", 1, Duration::ZERO).await.is_err());
        limiter.try_acquire("k").await.unwrap();
    };
    assert_eq!(join(timed(limiter.acquire_async("k", 10)), small).await.0, (1000, None));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_grant_of_a_waiter_that_has_gone_serves_the_next_with_no_trip() {
    let server = Server::start();
    let limiter = MockLink::new(&MockTime::new(&server), millis(5)).limiter("1/day");
    let gives_up = timeout(millis(7), limiter.acquire_async("k", 1));
    let (first, second) = join(gives_up, timed(limiter.acquire_async("k", 1))).await;
    assert!(first.is_err() && second.0 <= 20 && second.1.is_none(), "{second:?}");
    sleep(SECOND).await;
    assert_eq!((server.round_trips(), limiter.available("k").await), (1, Ok(0)));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_burst_that_covers_the_trip_gets_the_whole_rate_over_a_slow_link() {
    let server = Server::start();
    let limiter = MockLink::new(&MockTime::new(&server), millis(5)).limiter("1000/s burst 12");
    let ends = join_all((0..512).map(|_| timed(limiter.acquire_async("k", 1)))).await;
    assert!(ends.iter().all(|end| end.1.is_none()));
    assert_eq!(ends[500].0 - ends[100].0, 400);
}
