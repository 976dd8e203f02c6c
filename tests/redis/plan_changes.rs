//! A key that comes with one plan or quota, and then another.

use tickbucket::redis::Fallback;
use tickbucket::{Limiter, WaitOptions};
use tokio::time::advance;

use super::mock_time::MockTime;
use super::*;

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_key_that_alternates_gets_no_more_than_the_larger_plan_and_no_less_than_the_smaller() {
    let server = Server::start();
    for (texts, step_millis, steps, expected) in [
        (["120/min", "100/min"], 100, 3000, 500..=720),
        (["20/s", "20/s burst 5"], 2, 1500, 60..=80),
        (["20/s", "5/s leaky queue 30"], 2, 1500, 15..=81),
    ] {
        let (time, plans, mut granted) = (MockTime::new(&server), texts.map(plan), 0);
        let (fleet, mut random) =
            ([(); 2].map(|()| time.plan_limiter()), fastrand::Rng::with_seed(1));
        for _ in 0..steps {
            let at = random.usize(..2);
            granted += u32::from(fleet[at].try_acquire("k", &plans[at]).await.is_ok());
            advance(Duration::from_millis(step_millis)).await;
        }
        assert!(expected.contains(&granted), "{texts:?}: {granted}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refund_under_another_plan_does_not_refill_a_spent_window() {
    let server = Server::start();
    let (limiter, small, large) =
        (MockTime::new(&server).plan_limiter(), plan("5/day fixed"), plan("100/day"));
    limiter.try_acquire_n("k", &small, 5).await.unwrap();
    limiter.try_acquire_n("k", &large, 5).await.unwrap();
    limiter.refund("k", &large, 5).await.unwrap();
    assert_eq!(limiter.available("k", &small).await, Ok(0));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_value_stays_small_whatever_plans_the_key_comes_with() {
    let server = Server::start();
    let limiter = MockTime::new(&server).plan_limiter();
    let bytes = |key: &str| server.query::<u64>(&["STRLEN", &format!("tickbucket:test:{key}")]);
    for n in 1..=200 {
        limiter
            .try_acquire("allowances", &plan(&format!("{}/day", 1000 + n * 37 % 200)))
            .await
            .unwrap();
        limiter.try_acquire("periods", &plan(&format!("1/{n}h"))).await.unwrap();
    }
    assert_eq!([bytes("allowances"), bytes("periods")], [5 + 61, 5 + 72 * 61]);
    // Those that are full soonest are the ones forgotten.
    assert_eq!(limiter.available("periods", &plan("1/128h")).await, Ok(1));
    assert_eq!(limiter.available("periods", &plan("1/129h")).await, Ok(0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_refuses_a_spent_key_that_comes_with_another_plan_or_quota() {
    let server = Server::start();
    plan_limiter(&server).try_acquire_n("k", &plan("10/s; 5/3650days fixed"), 5).await.unwrap();
    limiter(&server, "5/day").try_acquire_n("lone", 5).await.unwrap();
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);

    let plans = plan_limiter(&server).with_fallback(Fallback::Allow).unwrap();
    let denied = plans.try_acquire("k", &plan("20/s; 5/3650days fixed")).await.unwrap_err();
    assert_eq!((denied.reason(), plans.failures()), (Reason::NotYet, 0));
    let lone = limiter(&server, "4/day").with_fallback(Fallback::Allow).unwrap();
    assert_eq!((passes(&lone, "lone", 100).await, lone.failures()), (0, 0));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_change_of_quota_holds_at_once_and_carries_permits_over() {
    let server = Server::start();
    for batch in [0, 3] {
        let limiter = MockTime::new(&server).limiter("10/h").with_batch(batch, HOUR);
        let mut passed = vec![passes(&limiter, "k", 99).await];
        for text in ["20/h", "25/day fixed", "30/min", "32/h fixed"] {
            limiter.set_quota(quota(text)).unwrap();
            passed.push(passes(&limiter, "k", 99).await);
        }
        assert_eq!(passed, [10, 10, 5, 5, 2]);

        assert!(
            limiter.set_quota(quota("5/s warmup 1s")).is_err() && limiter.set_rate(-1.0).is_err()
        );
        assert_eq!(limiter.quota(), quota("32/h fixed"));
        limiter.set_quota(quota("1/h burst 32")).unwrap();
        limiter.set_rate(2.0).unwrap();
        assert_eq!(limiter.quota(), quota("2/s burst 32"));
        assert_eq!(retry_after(&limiter, 4).await, SECOND * 2);
        limiter.set_rate(0.0).unwrap();
        assert_eq!(limiter.try_acquire("k").await.unwrap_err().reason(), Reason::ZeroRate);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refusal_and_a_look_write_nothing() {
    let server = Server::start();
    let time = MockTime::new(&server);
    time.plan_limiter().try_acquire_n("k", &plan("100/min; 95/day fixed"), 90).await.unwrap();
    let before = stored(&server);
    for text in ["10/min", "50/day fixed; 9/s"] {
        advance(SECOND).await;
        time.plan_limiter().try_acquire("k", &plan(text)).await.unwrap_err();
        time.plan_limiter().balances("k", &plan(text)).await.unwrap();
    }
    assert_eq!(stored(&server), before);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refused_call_fixes_when_a_lone_quota_takes_over_so_its_wait_is_true() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("12/min fixed");
    assert_eq!(passes(&limiter, "k", 13).await, 12);
    limiter.set_quota(quota("12/min")).unwrap();
    for seconds in [5, 3, 1] {
        assert_eq!(limiter.available("k").await, Ok(0));
        assert_eq!(retry_after(&limiter, 1).await, SECOND * seconds);
        advance(SECOND * 2).await;
    }
    assert_eq!(passes(&limiter, "k", 2).await, 1);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_receipt_from_before_a_change_of_quota_is_settled_under_the_new_one() {
    let server = Server::start();
    for (old, true_cost, left) in [("5/s fixed", 0, 8), ("5/s fixed", 5, 6), ("5/s", 0, 11)] {
        let limiter = MockTime::new(&server).limiter(old);
        let receipt = limiter.spend_async(&"k", 3, WaitOptions::new()).await;
        limiter.set_quota(quota("12/day")).unwrap();
        limiter.try_acquire("k").await.unwrap();
        limiter.settle_async(&"k", receipt, true_cost).await.unwrap();
        advance(SECOND * 2).await;
        assert_eq!(limiter.available("k").await, Ok(left), "{old}, {true_cost}");
    }
}
