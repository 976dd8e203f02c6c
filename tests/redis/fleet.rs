//! Waiters on several instances: the mark that makes them take turns, and what each hears of the others.

use std::cell::Cell;

use futures_util::future::{join, join_all};
use tickbucket::WaitOptions;
use tokio::time::{Instant, sleep, timeout};

use super::mock_link::MockLink;
use super::mock_time::MockTime;
use super::*;

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn instances_share_the_rate_even_if_one_is_always_the_first_to_ask() {
    let server = Server::start();
    for (text, seconds, patience) in
        [("40/s", 5, HOUR), ("40/s", 5, millis(300)), ("2000/s burst 10", 1, HOUR)]
    {
        let time = MockTime::new(&server);
        let fleet = [0, 1, 1].map(|delay| MockLink::new(&time, millis(delay)).limiter(text));
        fleet[0].try_acquire_n("k", quota(text).burst() as u64).await.unwrap();
        let (trips, granted) = (server.round_trips(), [const { Cell::new(0) }; 3]);
        let keep_calling = async |caller: usize| loop {
            if timeout(patience, fleet[caller % 3].acquire_async("k", 1)).await.is_ok() {
                granted[caller % 3].update(|count| count + 1);
            }
        };
        _ = timeout(SECOND * seconds, join_all((0..60).map(keep_calling))).await;

        let (granted, scripts) = (granted.map(Cell::into_inner), server.round_trips() - trips);
        let (total, earned) =
            (granted.iter().sum::<u64>(), quota(text).rate() as u64 * u64::from(seconds));
        let report = format!("{text}, {patience:?}: {granted:?} for {scripts} scripts");
        assert!((earned * 95 / 100..=earned).contains(&total), "{report}");
        assert!(granted.iter().all(|share| share * 6 >= total) && scripts <= total * 3, "{report}");
        sleep(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_large_request_is_not_starved_by_small_waits_or_tries_elsewhere() {
    let server = Server::start();
    // The second takes longer to earn than a mark lasts, so its looks must renew the mark.
    for (text, most_millis) in [("10/s", 2200), ("1/s burst 10", 23_000)] {
        for max_wait in [Duration::ZERO, HOUR] {
            let time = MockTime::new(&server);
            let (ours, theirs) = (time.limiter(text), time.limiter(text));
            theirs.try_acquire_n("k", 10).await.unwrap();
            let keep_calling = async {
                loop {
                    _ = theirs.acquire_async_within("k", 1, max_wait).await;
                    sleep(millis(10)).await;
                }
            };
            let large = timeout(millis(most_millis), ours.acquire_async("k", 10));
            tokio::select! {
                granted = large => assert!(matches!(granted, Ok(Ok(_))), "{text}, {max_wait:?}"),
                () = keep_calling => {}
            }
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_mark_of_a_waiter_that_has_gone_lapses_and_none_is_made_for_a_later_window() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let (ours, theirs) = (time.limiter("1/s burst 100"), time.limiter("1/s burst 100"));
    theirs.try_acquire_n("k", 100).await.unwrap();
    let take_half = async {
        sleep(SECOND * 99).await;
        theirs.try_acquire_n("k", 50).await.unwrap();
    };
    assert!(join(timeout(SECOND * 101, ours.acquire_async("k", 100)), take_half).await.0.is_err());
    assert_eq!(passes(&theirs, "k", 1).await, 0);
    sleep(SECOND * 3).await;
    assert_eq!(passes(&theirs, "k", 99).await, 54);

    let (time, plan) = (MockTime::new(&server), plan("10/s; 12/day fixed"));
    let (ours, theirs) = (time.plan_limiter(), time.plan_limiter());
    ours.try_acquire_n("k", &plan, 2).await.unwrap();
    let take_the_rest = async {
        for _ in 0..10 {
            sleep(millis(150)).await;
            theirs.try_acquire("k", &plan).await.unwrap();
        }
    };
    assert!(
        join(timeout(SECOND * 2, ours.acquire_async("k", &plan, 10)), take_the_rest)
            .await
            .0
            .is_err()
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_mark_holds_back_no_caller_under_other_rates() {
    let server = Server::start();
    let (time, slow, fast) = (MockTime::new(&server), plan("5/h"), plan("2000/s burst 5"));
    let (marker, other) = (time.plan_limiter(), time.plan_limiter());
    marker.try_acquire_n("k", &slow, 5).await.unwrap();
    let large = async {
        let mut wait = std::pin::pin!(marker.acquire_async("k", &slow, 5));
        assert!(tokio::time::timeout(SECOND * 10, &mut wait).await.is_err());
        // It is past its time now, and marks the key.
        other.charge("k", &slow, 5).await.unwrap();
        wait.await
    };
    let small = async {
        sleep(HOUR + SECOND * 10).await;
        assert_eq!(stored(&server)[4], 1, "the key has no hold");
        other.acquire_async_within("k", &fast, 1, SECOND).await
    };
    let (large, small) = join(large, small).await;
    assert_eq!((large.is_ok(), small.map(|grant| grant.waited())), (true, Ok(Duration::ZERO)));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_waiter_that_other_instances_delay_is_refused_within_its_limit() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let (ours, theirs) = (time.limiter("1/s"), time.limiter("1/s"));
    ours.try_acquire("k").await.unwrap();
    let charge = async {
        sleep(millis(500)).await;
        theirs.charge("k", 5).await.unwrap();
    };
    let (end, ()) = join(timed(ours.acquire_async_within("k", 1, SECOND * 2)), charge).await;
    assert_eq!(end, (1000, Some(Reason::NotYet)));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_tenant_whose_trips_are_refused_keeps_its_turns() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let (fleet, granted) =
        ([(); 2].map(|()| time.limiter("20/s burst 1")), [const { Cell::new(0_u32) }; 3]);
    let keep_calling = async |caller: usize| loop {
        let options = WaitOptions::new().with_tenant(caller as u64 % 3);
        fleet[caller % 3 / 2].acquire_async_with("k", 1, options).await.unwrap();
        granted[caller % 3].update(|count| count + 1);
    };
    _ = timeout(SECOND * 10, join_all((0..12).map(keep_calling))).await;
    assert!(
        granted[0].get() > 25 && granted[0].get().abs_diff(granted[1].get()) <= 2,
        "{granted:?}"
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_waiter_hears_of_a_reset_at_once_or_within_three_seconds_from_another_instance() {
    let server = Server::start();
    for (resetter, expected_millis) in [(0, 1000), (1, 3000)] {
        let time = MockTime::new(&server);
        let (fleet, start) = ([(); 2].map(|()| time.limiter("5/day fixed")), Instant::now());
        fleet[0].try_acquire_n("k", 5).await.unwrap();
        let reset = async {
            sleep(SECOND).await;
            fleet[resetter].reset("k").await.unwrap();
        };
        join(fleet[0].acquire_async("k", 1), reset).await.0.unwrap();
        assert_eq!(start.elapsed().as_millis(), expected_millis);
        assert_eq!(passes(&fleet[0], "k", 9).await, 4);
    }
}
