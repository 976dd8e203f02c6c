//! What answers while the server does not, and the memory that an instance holds.

use std::alloc::System;
use std::env;
use std::process::Command;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tickbucket::redis::Fallback;

use super::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Whether this process runs only the test `name`, so that no other test allocates. If not, runs it in one that does.
fn is_alone(name: &str) -> bool {
    const IS_ALONE: &str = "TICKBUCKET_TEST_IS_ALONE";
    if env::var(IS_ALONE).is_ok() {
        return true;
    }
    let mut this_test = Command::new(env::current_exe().unwrap());
    let output = this_test.args(["--ignored", name]).env(IS_ALONE, "1").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

fn heap_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_fallback_stands_in_for_what_moves_permits_and_for_no_look() {
    let mut server = Server::start();
    server.stop();
    for (fallback, expected) in [
        (Fallback::Refuse, [false; 3]),
        (Fallback::Allow, [true; 3]),
        (Fallback::Local(quota("5/h")), [true, false, true]),
    ] {
        let (limiter, plan) = (plan_limiter(&server).with_fallback(fallback).unwrap(), plan("9/s"));
        let passes = async |permits| {
            limiter.try_acquire_n("k", &plan, permits).await.is_ok_and(|it| it.is_fallback())
        };
        assert_eq!(limiter.charge("k", &plan, 7).await.is_ok(), expected[0]);
        assert_eq!(limiter.refund("k", &plan, 4).await.is_ok(), expected[0]);
        let before = [passes(2).await, passes(1).await];
        assert_eq!(limiter.available("k", &plan).await.unwrap_err().reason(), Reason::Unavailable);
        assert_eq!(limiter.reset("k").await.unwrap_err().reason(), Reason::Unavailable);
        assert_eq!([before[0], before[1], passes(5).await], expected);
        assert_eq!(limiter.failures(), 7);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn local_buckets_have_a_cap_and_outlast_a_short_recovery() {
    let mut server = Server::start();
    let limiter = limiter(&server, "100/h").with_max_fallback_keys(2);
    let limiter = limiter.with_fallback(Fallback::Local(quota("3/h"))).unwrap();
    for expected in [3, 0] {
        server.stop();
        assert_eq!([passes(&limiter, "a", 5).await, passes(&limiter, "b", 5).await], [expected; 2]);
        assert_eq!(limiter.try_acquire("c").await.unwrap_err().reason(), Reason::TooManyKeys);
        server.restart();
        time_until_granted(&limiter, "a").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_local_debt_outlasts_a_recovery_that_is_longer_than_its_last_charge_takes_to_repay() {
    let mut server = Server::start();
    let local = Fallback::Local(quota("100/s burst 1"));
    let limiter = limiter(&server, "1000/s").with_fallback(local).unwrap();
    server.stop();
    for permits in [720_000, 1] {
        limiter.charge("k", permits).await.unwrap();
    }
    server.restart();
    for _ in 0..3 {
        time_until_granted(&limiter, "k").await;
        tokio::time::sleep(Duration::from_millis(30)).await;
    }
    server.stop();
    let denied = limiter.try_acquire("k").await.unwrap_err();
    assert!(denied.is_fallback() && denied.retry_after() > Some(HOUR), "{denied:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn local_buckets_give_their_memory_back_after_an_outage() {
    if !is_alone("local_buckets_give_their_memory_back") {
        return;
    }
    let mut server = Server::start();
    let limiter = limiter(&server, "1000/s").with_fallback(Fallback::Local(quota("1/2s"))).unwrap();
    time_until_granted(&limiter, "k").await;
    let before = heap_bytes();
    server.stop();
    for key in 0..50_000 {
        assert!(limiter.try_acquire(key.to_string()).await.unwrap().is_fallback());
    }
    assert!(heap_bytes() > before + 500_000);
    server.restart();
    for _ in 0..200 {
        time_until_granted(&limiter, "k").await;
        if heap_bytes() < before + 100_000 {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("{} bytes are kept", heap_bytes() - before);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_says_so_and_goes_on_refusing_spent_keys() {
    let server = Server::start();
    limiter(&server, "1/h").try_acquire("spent").await.unwrap();
    let limiter = limiter(&server, "1/h").with_fallback(Fallback::Allow).unwrap();
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    assert!(limiter.try_acquire("new").await.unwrap().is_fallback());
    assert!(limiter.last_failure().unwrap().contains("maxmemory"));
    assert_eq!((passes(&limiter, "spent", 1).await, limiter.failures()), (0, 1));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn waits_that_are_given_up_leave_no_task_and_no_memory() {
    if !is_alone("waits_that_are_given_up_leave_no_task") {
        return;
    }
    let server = Server::start();
    let (time, runtime) = (mock_time::MockTime::new(&server), tokio::runtime::Handle::current());
    let (before, limiter) = (heap_bytes(), time.limiter("5000/day fixed"));
    for key in (0..2000).map(|key| key.to_string()) {
        limiter.try_acquire_n(&key, 4000).await.unwrap();
        assert!(tokio::time::timeout(millis(1), limiter.acquire_async(&key, 1001)).await.is_err());
    }
    assert!(heap_bytes() > before + 500_000);
    drop(limiter);
    tokio::time::sleep(millis(1)).await;
    assert_eq!(runtime.metrics().num_alive_tasks(), 0);
    assert!(heap_bytes() < before + 20_000, "{} bytes are kept", heap_bytes() - before);
}
