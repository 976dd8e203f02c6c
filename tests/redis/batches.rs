//! Permits that an instance takes from the server ahead of their use.

use std::time::Instant;

use futures_util::future::join_all;

use super::mock_time::MockTime;
use super::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_make_few_trips_and_no_extra_grant() {
    let server = Server::start();
    let fleet = [(); 2].map(|()| limiter(&server, "1/h burst 10000").with_batch(100, HOUR));
    // Many tasks on each, all of which find the batch empty together.
    let tasks = (0..50).map(|task| passes(&fleet[task % 2], "k", 1000));
    assert_eq!(join_all(tasks).await.iter().sum::<usize>(), 10_000);
    assert!(server.round_trips() <= 102, "{}", server.round_trips());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_saturated_key_makes_a_trip_for_each_batch_earned_and_a_batch_lapses() {
    let (server, start) = (Server::start(), Instant::now());
    let saturated = limiter(&server, "5000/s burst 200").with_batch(100, HOUR);
    let granted = passes(&saturated, "k", 200_000).await;
    let earned = 200.0 + 5000.0 * start.elapsed().as_secs_f64();
    assert!(granted as f64 <= earned && server.round_trips() as f64 <= earned / 100.0 + 3.0);

    let brief = limiter(&server, "1/h burst 10").with_batch(100, Duration::from_millis(1));
    brief.try_acquire("brief").await.unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert!((1..=4).contains(&passes(&brief, "brief", 20).await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_crowd_larger_than_the_batch_does_not_queue_for_a_trip_each() {
    // Each trip in turn would run into the deadline, and so into the fallback.
    for (text, cost, granted) in
        [("1/h burst 10000", 1, 1000), ("1/h burst 5000", 10, 500), ("1e6/s burst 20", 10, 2)]
    {
        let server = Server::start();
        let limiter = limiter(&server, text).with_batch(10, HOUR);
        let answers = join_all(
            (0..1000).map(|_| tokio::task::unconstrained(limiter.try_acquire_n("k", cost))),
        )
        .await;
        let passed = answers.iter().flatten().count();
        assert!(
            (granted..=granted + 2).contains(&passed) && server.round_trips() <= 3,
            "{text}: {passed} in {}",
            server.round_trips()
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_batch_is_counted_spent_by_a_charge_and_dropped_by_a_reset() {
    let server = Server::start();
    let limiter = MockTime::new(&server).limiter("100/h").with_batch(10, HOUR);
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
