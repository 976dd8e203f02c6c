//! The line of waiters: order, time limits, callers that give up, and what a crowd costs the server.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::{join, join_all};
use futures_util::poll;
use tickbucket::Denied;
use tickbucket::redis::{Fallback, Grant};
use tokio::time::{Instant, advance, sleep, timeout};

use super::mock_time::MockTime;
use super::*;

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// When a wait ended, in milliseconds from the first poll, and its refusal's reason if it had one.
async fn timed(wait: impl Future<Output = Result<Grant, Denied>>) -> (u128, Option<Reason>) {
    let start = Instant::now();
    let reason = wait.await.err().map(|denied| denied.reason());
    (start.elapsed().as_millis(), reason)
}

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
        assert!(granted.get() as f64 >= rate * 9.0, "{text}, up to {most_permits}: {granted:?}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_crowd_is_served_in_order_for_a_few_scripts_each() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("10/s; 1000/day fixed"));
    let before = server.round_trips();
    let ends = join_all((0..300).map(|_| timed(limiter.acquire_async("k", &plan, 1)))).await;
    let expected: Vec<_> = (0..300_u128).map(|n| (n.saturating_sub(9) * 100, None)).collect();
    assert_eq!(ends, expected);
    assert!(server.round_trips() - before <= 310, "{}", server.round_trips() - before);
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
async fn a_wait_that_the_line_makes_too_long_is_refused_at_once() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("5/s fixed");
    let waits = [(5, HOUR), (2, HOUR), (5, HOUR), (3, SECOND * 2), (3, SECOND * 3)];
    let ends =
        join_all(waits.map(|(n, most)| timed(limiter.acquire_async_within("k", n, most)))).await;
    assert_eq!(
        ends,
        [(0, None), (1000, None), (2000, None), (0, Some(Reason::NotYet)), (3000, None)]
    );

    let leaky = MockTime::new(&server).limiter("1/s leaky queue 2");
    let ends = join_all([(); 4].map(|()| timed(leaky.acquire_async("k", 1)))).await;
    assert_eq!(ends, [(0, None), (1000, None), (2000, None), (0, Some(Reason::QueueFull))]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_try_does_not_pass_the_line_between_two_reservations() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("5/s fixed");
    limiter.try_acquire_n("k", 5).await.unwrap();
    let (mut first, mut second) =
        (pin!(limiter.acquire_async("k", 2)), pin!(limiter.acquire_async("k", 5)));
    assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
    // One poll moves the time, and gives the line's task no turn in which to reserve for the second.
    assert!(poll!(pin!(advance(SECOND))).is_pending());
    let denied = limiter.try_acquire_n("k", 2).await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, Some(SECOND * 2)));
    assert_eq!(second.await.unwrap().waited(), SECOND * 2);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_short_wait_does_not_pass_a_line_that_has_long_heard_nothing_from_the_server() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("20/day fixed");
    limiter.try_acquire_n("k", 20).await.unwrap();
    let (mut first, mut second) =
        (pin!(limiter.acquire_async("k", 10)), pin!(limiter.acquire_async("k", 17)));
    assert!(poll!(&mut first).is_pending());
    // The reset wipes the first one's reservation from the server, which then knows of no waiter.
    limiter.reset("k").await.unwrap();
    limiter.charge("k", 5).await.unwrap();
    assert!(poll!(&mut second).is_pending());
    sleep(HOUR).await;
    let refused = timed(limiter.acquire_async_within("k", 3, HOUR)).await;
    assert_eq!(refused, (0, Some(Reason::NotYet)));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn instances_take_turns_and_a_waiter_they_delay_is_refused_within_its_limit() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let fleet = [(); 2].map(|()| time.limiter("1/s"));
    fleet[0].try_acquire("k").await.unwrap();
    let waits = [(0, HOUR), (0, HOUR), (0, millis(3500)), (1, HOUR), (1, HOUR)];
    let ends =
        join_all(waits.map(|(at, most)| timed(fleet[at].acquire_async_within("k", 1, most)))).await;
    assert_eq!(
        ends,
        [(1000, None), (3000, None), (3000, Some(Reason::NotYet)), (2000, None), (4000, None)]
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn waiters_that_are_not_polled_hold_up_nobody() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/s");
    limiter.try_acquire("k").await.unwrap();
    let (mut first, mut second) =
        (pin!(limiter.acquire_async("k", 1)), pin!(limiter.acquire_async("k", 1)));
    assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
    assert_eq!(timed(limiter.acquire_async("k", 1)).await, (3000, None));
    assert_eq!(second.await.unwrap().waited(), SECOND * 2);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_line_follows_a_reset_at_once_or_within_three_seconds_from_another_instance() {
    let server = Server::start();
    for (resetter, expected_millis) in [(0, 0), (1, 2000)] {
        let time = MockTime::new(&server);
        let fleet = [(); 2].map(|()| time.limiter("1/day"));
        fleet[0].try_acquire("k").await.unwrap();
        assert!(timeout(SECOND, fleet[0].acquire_async("k", 1)).await.is_err());
        fleet[resetter].reset("k").await.unwrap();
        assert_eq!(timed(fleet[0].acquire_async("k", 1)).await, (expected_millis, None));
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_reservation_that_a_reset_has_wiped_is_not_left_to_another_waiter() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("8/s fixed");
    limiter.try_acquire_n("k", 8).await.unwrap();
    let mut first = Box::pin(limiter.acquire_async("k", 1));
    assert!(poll!(&mut first).is_pending());
    limiter.reset("k").await.unwrap();
    drop(first);
    limiter.try_acquire_n("k", 8).await.unwrap();
    assert_eq!(timed(limiter.acquire_async("k", 1)).await, (1000, None));
    assert_eq!(limiter.available("k").await, Ok(7));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_reservation_that_fell_due_with_nobody_waiting_is_not_kept() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("1/s");
    limiter.try_acquire("k").await.unwrap();
    assert!(timeout(millis(100), limiter.acquire_async("k", 1)).await.is_err());
    advance(millis(1400)).await;
    assert_eq!(timed(limiter.acquire_async("k", 1)).await, (500, None));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn when_the_server_fails_the_whole_line_goes_to_the_fallback_and_is_counted() {
    let mut server = Server::start();
    let limiter = limiter(&server, "1/2s").with_fallback(Fallback::Allow).unwrap();
    limiter.try_acquire("k").await.unwrap();
    let stop_once_the_first_has_reserved = async {
        let (onlooker, plan) = (plan_limiter(&server), plan("1/2s"));
        while onlooker.balances("k", &plan).await.unwrap()[0].debt() == 0 {
            sleep(millis(5)).await;
        }
        server.stop();
    };
    let waits = join_all([(); 20].map(|()| limiter.acquire_async("k", 1)));
    let (grants, ()) = join(waits, stop_once_the_first_has_reserved).await;
    let fallbacks = grants.iter().filter(|grant| grant.unwrap().is_fallback()).count();
    assert_eq!((fallbacks, limiter.failures()), (19, 19));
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
    assert_eq!(later.try_acquire_n("later", 3).await.unwrap().waited(), Duration::ZERO);
    let denied = later.acquire_async_within("later", 1, HOUR * 2).await.unwrap_err();
    assert!(denied.reason() == Reason::NotYet && denied.retry_after() > Some(HOUR * 3 - PATIENT));

    let leaky = limiter(&server, "1/h leaky queue 2");
    leaky.try_acquire_n("leaky", 3).await.unwrap();
    let denied = leaky.acquire_async("leaky", 1).await.unwrap_err();
    assert!(denied.reason() == Reason::QueueFull && denied.retry_after() <= Some(HOUR));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn verbs_count_what_waiting_callers_have_reserved() {
    let server = Server::start();
    for (text, behind, after_charge) in [("10/10s", 11, 21), ("10/10s fixed", 20, 30)] {
        let limiter = MockTime::new(&server).limiter(text);
        limiter.try_acquire_n("k", 10).await.unwrap();
        assert!(timeout(Duration::ZERO, limiter.acquire_async("k", 10)).await.is_err());
        assert_eq!(limiter.available("k").await, Ok(0));
        assert_eq!(retry_after(&limiter, 1).await, SECOND * behind);
        limiter.charge("k", 10).await.unwrap();
        assert_eq!(retry_after(&limiter, 1).await, SECOND * after_charge);
        limiter.refund("k", 23).await.unwrap();
        assert_eq!(limiter.available("k").await, Ok(3));
    }

    // No window releases more than its allowance, so the 3 does not go beside the first 6.
    let limiter = MockTime::new(&server).limiter("10/s fixed");
    let grants = join_all([6, 6, 3, 2].map(|permits| limiter.acquire_async("k", permits))).await;
    let waits: Vec<_> = grants.iter().map(|grant| grant.unwrap().waited().as_secs()).collect();
    assert_eq!(waits, [0, 1, 1, 2]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_lone_quotas_refund_pays_off_a_reservation_and_then_opens_the_present() {
    let server = Server::start();
    for text in ["5/day", "5/day fixed"] {
        let limiter = MockTime::new(&server).limiter(text);
        limiter.try_acquire_n("k", 5).await.unwrap();
        assert!(timeout(SECOND, limiter.acquire_async("k", 2)).await.is_err());
        for (refunded, available) in [(1, 0), (3, 2)] {
            limiter.refund("k", refunded).await.unwrap();
            assert_eq!(limiter.available("k").await, Ok(available), "{text}");
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refund_behind_a_reservation_does_not_refill_an_earlier_plan() {
    let server = Server::start();
    for (large, small) in [("100/min", "1/min burst 5"), ("100/min fixed", "5/min fixed")] {
        let (limiter, large, small) =
            (MockTime::new(&server).plan_limiter(), plan(large), plan(small));
        limiter.try_acquire_n("k", &large, 100).await.unwrap();
        // By the time this is due the large plan is full again, so the key forgets that plan.
        assert!(timeout(SECOND / 10, limiter.acquire_async("k", &small, 1)).await.is_err());
        limiter.refund("k", &small, 2).await.unwrap();
        assert_eq!(limiter.available("k", &large).await, Ok(0), "{large}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refund_after_a_change_of_quota_does_not_write_off_a_reservation() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("20/min burst 100");
    limiter.try_acquire_n("k", 100).await.unwrap();
    // Under the smaller burst the key owes 88 permits, so a waiter's 5 are due in 7.75 s.
    limiter.set_quota(quota("12/s")).unwrap();
    assert!(timeout(Duration::ZERO, limiter.acquire_async("k", 5)).await.is_err());
    limiter.set_quota(quota("20/min burst 100")).unwrap();
    limiter.refund("k", 4).await.unwrap();
    assert_eq!(limiter.available("k").await, Ok(0));
    assert_eq!(retry_after(&limiter, 1).await, millis(7750));
}
