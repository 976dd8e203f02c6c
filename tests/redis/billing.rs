//! Balances, receipts, and quotas that count calls.

use futures_util::future::join;
use tickbucket::Balance;
use tickbucket::redis::Fallback;
use tokio::time::{advance, sleep, timeout};

use super::mock_time::MockTime;
use super::*;

/// Remaining, debt, and the milliseconds until the next permit and until full.
fn numbers(balances: &[Balance]) -> Vec<(u64, u64, u128, u128)> {
    let of = |it: &Balance| {
        (it.remaining(), it.debt(), it.next_after().as_millis(), it.full_after().as_millis())
    };
    balances.iter().map(of).collect()
}

async fn remaining(limiter: &RedisPlanLimiter, plan: &Plan) -> Vec<u64> {
    limiter.balances("k", plan).await.unwrap().iter().map(Balance::remaining).collect()
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_spend_and_a_look_each_give_every_balance_in_one_trip() {
    let server = Server::start();
    let (limiter, plan) =
        (MockTime::new(&server).plan_limiter(), plan("10/s; unlimited; 20/min fixed"));
    let unlimited = (u64::MAX, 0, 0, 0);
    let receipt = limiter.spend("k", &plan, 4).await;
    assert_eq!((receipt.result(), receipt.is_fallback()), (Ok(()), false));
    assert_eq!(numbers(receipt.balances()), [(6, 0, 100, 400), unlimited, (16, 0, 60_000, 60_000)]);
    assert_eq!(limiter.balances("k", &plan).await.unwrap(), receipt.balances());
    assert_eq!(server.round_trips(), 2);

    limiter.settle("k", receipt, 23).await.unwrap();
    let in_debt = [(0, 13, 1400, 2300), unlimited, (0, 3, 60_000, 120_000)];
    // Refused by the server, from memory, and for good; and free.
    for (permits, is_granted) in [(1, false), (1, false), (11, false), (0, true)] {
        let receipt = limiter.spend("k", &plan, permits).await;
        assert_eq!(
            (receipt.result().is_ok(), numbers(receipt.balances())),
            (is_granted, in_debt.into())
        );
        limiter.cancel("k", receipt).await.unwrap();
    }
    let closed = limiter.balances("k", &self::plan("0/s; 10/s")).await.unwrap();
    assert_eq!(numbers(&closed), [(0, 0, 0, 0), in_debt[0]]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_receipt_gives_nothing_to_a_later_window() {
    let server = Server::start();
    let (limiter, plan) =
        (MockTime::new(&server).plan_limiter(), plan("3/day fixed; 1/day burst 9"));
    advance(HOUR * 24 - SECOND).await;
    let (early, late) = (limiter.spend("k", &plan, 2).await, limiter.spend("k", &plan, 1).await);
    advance(SECOND).await;
    let today = limiter.spend("k", &plan, 3).await;
    limiter.settle("k", early, 1).await.unwrap();
    limiter.cancel("k", late).await.unwrap();
    assert_eq!(remaining(&limiter, &plan).await, [0, 5]);
    limiter.cancel("k", today).await.unwrap();
    assert_eq!(remaining(&limiter, &plan).await, [3, 8]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn receipts_give_nothing_to_the_later_window_that_a_waiter_has_reserved_in() {
    let server = Server::start();
    // A refund is taken at its word, so the waiter's 4 leave tomorrow with 1, plus the refund.
    for text in ["5/day fixed", "5/day fixed; 9/s"] {
        for (refunded, left_tomorrow) in [(0, 1), (1, 2), (3, 4)] {
            let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan(text));
            let (first, second) =
                (limiter.spend("k", &plan, 2).await, limiter.spend("k", &plan, 3).await);
            let give_back = async {
                sleep(SECOND).await;
                limiter.refund("k", &plan, refunded).await.unwrap();
                limiter.cancel("k", first).await.unwrap();
                limiter.settle("k", second, 0).await.unwrap();
            };
            let (grant, ()) = join(limiter.acquire_async("k", &plan, 4), give_back).await;
            assert_eq!(grant.unwrap().waited().as_secs_f64().round(), 86_400.0);
            assert_eq!(remaining(&limiter, &plan).await[0], left_tomorrow, "{text}, {refunded}");
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn permits_given_back_behind_a_reservation_show_in_the_balances_when_it_is_due() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("100/day fixed; 10/s"));
    let receipt = limiter.spend("k", &plan, 10).await;
    let give_back = async {
        sleep(SECOND / 10).await;
        limiter.settle("k", receipt, 2).await.unwrap();
        let held = limiter.balances("k", &plan).await.unwrap();
        assert_eq!(numbers(&held), [(93, 0, 86_399_900, 86_399_900), (0, 0, 400, 600)]);
    };
    join(limiter.acquire_async("k", &plan, 5), give_back).await.0.unwrap();
    assert_eq!(remaining(&limiter, &plan).await, [93, 8]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_reservation_for_tomorrow_is_a_debt_of_its_own_size_on_a_quick_quota() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("7/s; 10/day fixed"));
    limiter.try_acquire_n("k", &plan, 6).await.unwrap();
    assert!(timeout(SECOND, limiter.acquire_async("k", &plan, 5)).await.is_err());
    let balances = limiter.balances("k", &plan).await.unwrap();
    assert!(balances.iter().map(|it| (it.remaining(), it.debt())).eq([(0, 5); 2]), "{balances:?}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_quota_that_counts_calls_is_charged_one_and_only_a_cancel_gives_it_back() {
    let server = Server::start();
    let (limiter, plan) =
        (MockTime::new(&server).plan_limiter(), plan("3/min counts calls; 1000/min"));
    let (first, second) =
        (limiter.spend("k", &plan, 100).await, limiter.spend("k", &plan, 200).await);
    limiter.charge("k", &plan, 50).await.unwrap();
    limiter.refund("k", &plan, 10).await.unwrap();
    limiter.settle("k", first, 0).await.unwrap();
    assert_eq!(remaining(&limiter, &plan).await, [1, 760]);
    limiter.cancel("k", second).await.unwrap();
    assert_eq!(remaining(&limiter, &plan).await, [2, 960]);
    assert_eq!(remaining(&limiter, &self::plan("9/min counts calls; 50/min")).await, [8, 10]);

    let mut waits = Vec::new();
    for _ in 0..3 {
        waits.push(limiter.acquire_async("k", &plan, 5).await.unwrap().waited().as_secs());
    }
    assert_eq!(waits, [0, 0, 20]);
}

#[test]
fn a_lone_quota_or_a_fallback_cannot_count_calls() {
    let new = |text| RedisLimiter::new("redis://127.0.0.1", "test", quota(text));
    let counting = quota("5/s counts calls");
    assert!(new("5/s counts calls").unwrap_err().to_string().contains("only in a plan"));
    assert!(new("5/s").unwrap().set_quota(counting).is_err());
    assert!(new("5/s").unwrap().with_fallback(Fallback::Local(counting)).is_err());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_fallback_gives_no_balances_and_each_receipt_goes_back_to_whoever_granted_it() {
    let mut server = Server::start();
    let limiter = plan_limiter(&server).with_fallback(Fallback::Local(quota("5/day"))).unwrap();
    let plan = plan("100/day");
    let from_server = limiter.spend("k", &plan, 5).await;
    server.stop();
    let (granted, refused) =
        (limiter.spend("k", &plan, 5).await, limiter.spend("k", &plan, 1).await);
    assert!(granted.result().is_ok() && refused.result().unwrap_err().is_fallback());
    assert!([&granted, &refused].iter().all(|it| it.is_fallback() && it.balances().is_empty()));
    assert_eq!(limiter.balances("k", &plan).await.unwrap_err().reason(), Reason::Unavailable);
    assert_eq!(limiter.cancel("k", from_server).await.unwrap_err().reason(), Reason::Unavailable);
    assert_eq!(limiter.available("k", &plan).await, Ok(0));

    server.restart();
    plan_limiter(&server).charge("k", &plan, 50).await.unwrap();
    limiter.cancel("k", granted).await.unwrap();
    assert_eq!(plan_limiter(&server).available("k", &plan).await, Ok(50));
    server.stop();
    assert_eq!(limiter.available("k", &plan).await, Ok(5));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_whole_burst_of_an_at_most_quota_is_there_while_time_stands_still() {
    let server = Server::start();
    for (burst, period) in [(4, "h"), (7, "min"), (10, "day"), (25, "s"), (300, "h")] {
        let (time, text) =
            (MockTime::new(&server), format!("at most {}/{period} burst {burst}", burst + 21));
        let (lone, plans) = (time.limiter(&text), time.plan_limiter());
        for left in (0..burst).rev() {
            assert_eq!(lone.try_acquire("lone").await.unwrap().remaining(), Some(left), "{text}");
            assert_eq!(lone.available("lone").await, Ok(left), "{text}");
            assert_eq!(
                plans.try_acquire("k", &plan(&text)).await.unwrap().remaining(),
                Some(left),
                "{text}"
            );
        }
        assert!(
            lone.try_acquire("lone").await.is_err()
                && plans.try_acquire("k", &plan(&text)).await.is_err()
        );
    }
}
