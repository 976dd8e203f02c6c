//! Balances, receipts, and quotas that count calls.

use tickbucket::Balance;
use tickbucket::redis::Fallback;
use tokio::time::advance;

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
    assert_eq!(limiter.available("k", &plan).await.unwrap_err().reason(), Reason::Unavailable);

    server.restart();
    plan_limiter(&server).charge("k", &plan, 50).await.unwrap();
    limiter.cancel("k", granted).await.unwrap();
    assert_eq!(plan_limiter(&server).available("k", &plan).await, Ok(50));
    server.stop();
    assert!(limiter.try_acquire_n("k", &plan, 5).await.unwrap().is_fallback());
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

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_receipt_gives_back_only_to_the_count_that_it_paid_into() {
    let server = Server::start();
    for (small, large) in [("1000/day", "100k/day"), ("1000/day fixed", "100k/day fixed")] {
        let (limiter, small, large) =
            (MockTime::new(&server).plan_limiter(), plan(small), plan(large));
        let used = async |key| limiter.balances(key, &small).await.unwrap()[0].used();
        let receipt = limiter.spend("upgraded", &small, 800).await;
        limiter.try_acquire_n("upgraded", &large, 201).await.unwrap();
        limiter.cancel("upgraded", receipt).await.unwrap();
        assert_eq!(used("upgraded").await, 201);

        let receipt = limiter.spend("one", &small, 800).await;
        limiter.try_acquire_n("other", &small, 1000).await.unwrap();
        limiter.cancel("other", receipt).await.unwrap();
        assert_eq!([used("one").await, used("other").await], [800, 1000]);

        let receipt = limiter.spend("reset", &small, 800).await;
        limiter.reset("reset").await.unwrap();
        limiter.try_acquire_n("reset", &small, 1000).await.unwrap();
        limiter.cancel("reset", receipt).await.unwrap();
        assert_eq!(used("reset").await, 1000);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_balance_tells_what_was_used_after_a_downgrade_and_in_a_pause() {
    let server = Server::start();
    let (limiter, small) = (MockTime::new(&server).plan_limiter(), plan("1000/day fixed"));
    limiter.try_acquire_n("moved", &plan("5000/day fixed"), 3000).await.unwrap();
    limiter.try_acquire_n("paused", &small, 400).await.unwrap();
    limiter.pause_for("paused", HOUR).await.unwrap();
    for (key, used) in [("moved", 3000), ("paused", 400), ("new", 0)] {
        let balance = limiter.balances(key, &small).await.unwrap()[0];
        assert_eq!((balance.used(), balance.window_ends_after()), (used, Some(HOUR * 24)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_fallback_does_not_settle_what_the_server_granted() {
    let mut server = Server::start();
    let (limiter, plan) =
        (plan_limiter(&server).with_fallback(Fallback::Allow).unwrap(), plan("1000/day"));
    let receipts = [limiter.spend("k", &plan, 100).await, limiter.spend("k", &plan, 100).await];
    server.stop();
    for (receipt, true_cost) in receipts.into_iter().zip([900, 10]) {
        assert_eq!(
            limiter.settle("k", receipt, true_cost).await.unwrap_err().reason(),
            Reason::Unavailable
        );
    }
}
