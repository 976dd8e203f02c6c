//! Refusals that an instance repeats without asking the server.

use futures_util::future::join;
use tokio::time::advance;

use super::mock_time::MockTime;
use super::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_remembered_refusal_knows_each_size_of_request_and_ends_on_time() {
    let server = Server::start();
    let hourly = limiter(&server, "1/h burst 5");
    hourly.try_acquire_n("k", 3).await.unwrap();
    for (permits, hours) in [(4, 2), (5, 3), (3, 1)] {
        let wait = hourly.try_acquire_n("k", permits).await.unwrap_err().retry_after().unwrap();
        assert!(wait <= HOUR * hours && wait > HOUR * hours - PATIENT, "{permits}: {wait:?}");
    }
    assert_eq!(server.round_trips(), 2);
    assert_eq!((passes(&hourly, "k", 10_000).await, server.round_trips()), (2, 4));

    let quick = limiter(&server, "20/s burst 1");
    for _ in 0..5 {
        if let Err(denied) = quick.try_acquire("quick").await {
            tokio::time::sleep(denied.retry_after().unwrap()).await;
            quick.try_acquire("quick").await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn another_instance_sees_a_deletion_a_reset_or_a_refund_within_three_seconds() {
    let server = Server::start();
    for (batch, change) in [0, 2].into_iter().flat_map(|batch| (0..3).map(move |n| (batch, n))) {
        let time = MockTime::new(&server);
        let (ours, theirs) = (time.limiter("6/day").with_batch(batch, HOUR), time.limiter("6/day"));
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
