//! The verbs, against what only Redis has: other instances, memory, reservations and batches.

use futures_util::future::{join, join_all};
use tokio::time::{advance, timeout};

use super::paused::Paused;
use super::*;

async fn retry_after(limiter: &RedisLimiter, permits: u64) -> Duration {
    limiter.try_acquire_n("k", permits).await.unwrap_err().retry_after().unwrap()
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn another_instance_sees_a_deletion_a_reset_or_a_refund_within_three_seconds() {
    let server = Server::start();
    for (batch, change) in [0, 2].into_iter().flat_map(|batch| (0..3).map(move |n| (batch, n))) {
        let paused = Paused::new(&server);
        let (ours, theirs) =
            (paused.limiter("6/day").with_batch(batch, HOUR), paused.limiter("6/day"));
        assert_eq!(passes(&ours, "k", 9).await, 6);
        match change {
            0 => server.query::<()>(&["DEL", "tickbucket:test:k"]),
            1 => theirs.reset("k").await.unwrap(),
            _ => theirs.refund("k", 6).await.unwrap(),
        }
        assert_eq!(passes(&ours, "k", 9).await, 0, "the refusal is remembered");
        advance(SECOND * 3).await;
        assert_eq!(passes(&ours, "k", 9).await, 6, "batch {batch}, change {change}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_change_of_quota_holds_at_once_and_carries_permits_over() {
    let server = Server::start();
    for batch in [0, 3] {
        let limiter = Paused::new(&server).limiter("10/h").with_batch(batch, HOUR);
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
async fn verbs_count_what_waiting_callers_have_reserved() {
    let server = Server::start();
    for (text, behind, after_charge) in [("10/10s", 11, 21), ("10/10s fixed", 20, 30)] {
        let limiter = Paused::new(&server).limiter(text);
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
    let limiter = Paused::new(&server).limiter("10/s fixed");
    let grants = join_all([6, 6, 3, 2].map(|permits| limiter.acquire_async("k", permits))).await;
    let waits: Vec<_> = grants.iter().map(|grant| grant.unwrap().waited().as_secs()).collect();
    assert_eq!(waits, [0, 1, 1, 2]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_batch_is_counted_spent_by_a_charge_and_dropped_by_a_reset() {
    let server = Server::start();
    let limiter = Paused::new(&server).limiter("100/h").with_batch(10, HOUR);
    limiter.try_acquire("k").await.unwrap();
    assert_eq!(limiter.available("k").await, Ok(99));
    limiter.charge("k", 4).await.unwrap();
    assert_eq!(limiter.available("k").await, Ok(95));
    limiter.charge("k", 95).await.unwrap();
    assert_eq!(passes(&limiter, "k", 9).await, 0);
    limiter.refund("k", 50).await.unwrap();
    assert_eq!(passes(&limiter, "k", 1).await, 1);
    limiter.reset("k").await.unwrap();
    assert_eq!(passes(&limiter, "k", 200).await, 100);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_plan_is_one_trip_and_one_key_that_lives_until_all_of_it_is_full() {
    let server = Server::start();
    let (limiter, plan) = (plan_limiter(&server), plan("1/h burst 9; 3/day; 20GB/h"));
    assert_eq!(limiter.available("k", &plan).await, Ok(3));
    assert_eq!(server.query::<u64>(&["DBSIZE"]), 0);
    for remaining in [2, 1, 0] {
        assert_eq!(limiter.try_acquire("k", &plan).await.unwrap().remaining(), Some(remaining));
    }
    for _ in 0..1000 {
        assert_eq!(limiter.try_acquire("k", &plan).await.unwrap_err().quota_index(), Some(1));
    }
    assert_eq!((server.round_trips(), server.query::<u64>(&["DBSIZE"])), (5, 1));
    assert!((86_300..=86_400).contains(&server.query::<u64>(&["TTL", "tickbucket:test:k"])));

    // On the server's own clock, a day's window ends at midnight UTC.
    limiter.try_acquire("daily", &self::plan("5/day fixed")).await.unwrap();
    let [seconds, _]: [u64; 2] = server.query(&["TIME"]);
    let end = seconds + server.query::<u64>(&["TTL", "tickbucket:test:daily"]);
    assert!((end + 5) % 86_400 <= 10, "{end}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_try_that_follows_a_refund_still_under_way_is_not_refused_from_memory() {
    let server = Server::start();
    let limiter = limiter(&server, "1/day");
    limiter.available("k").await.unwrap();
    assert_eq!(passes(&limiter, "k", 2).await, 1);
    let answers = join(limiter.refund("k", 1), limiter.try_acquire("k")).await;
    assert!(matches!(answers, (Ok(()), Ok(_))), "{answers:?}");
}
