//! What answers while the server does not.

use std::alloc::System;
use std::env;
use std::process::Command;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tickbucket::redis::Fallback;

use super::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn heap_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_fallback_stands_in_for_every_verb_but_reset() {
    let mut server = Server::start();
    server.stop();
    let unavailable = Reason::Unavailable;
    for (fallback, expected) in [
        (Fallback::Refuse, [Err(unavailable); 2]),
        (Fallback::Allow, [Ok(u64::MAX); 2]),
        (Fallback::Local(quota("5/h")), [Ok(2), Ok(5)]),
    ] {
        let (limiter, plan) = (plan_limiter(&server).with_fallback(fallback).unwrap(), plan("9/s"));
        let stands_in = fallback != Fallback::Refuse;
        let grant = limiter.try_acquire("k", &plan).await;
        assert_eq!(grant.is_ok_and(|grant| grant.is_fallback()), stands_in);
        assert_eq!(limiter.charge("k", &plan, 6).await.is_ok(), stands_in);
        assert_eq!(limiter.refund("k", &plan, 4).await.is_ok(), stands_in);
        let before = limiter.available("k", &plan).await;
        assert_eq!(limiter.reset("k").await.unwrap_err().reason(), unavailable);
        let counts = [before, limiter.available("k", &plan).await];
        assert_eq!(counts.map(|count| count.map_err(|denied| denied.reason())), expected);
        assert_eq!(limiter.failures(), 6);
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
    // In a process of its own, where no other test allocates.
    const IS_ALONE: &str = "TICKBUCKET_TEST_IS_ALONE";
    if env::var(IS_ALONE).is_err() {
        let mut this_test = Command::new(env::current_exe().unwrap());
        this_test.args(["--ignored", "local_buckets_give_their_memory_back"]).env(IS_ALONE, "1");
        let report = String::from_utf8(this_test.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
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
