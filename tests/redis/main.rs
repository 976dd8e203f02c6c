//! The Redis limiter against real servers: `cargo test --all-features --test redis -- --ignored`.
//!
//! The server's clock cannot be set, so these use quotas too slow for its passing to matter, or
//! assert only what holds however slowly they run. The exceptions give the scripts a clock of the
//! test's own: those that use `mock_time`.

// What the tests are built from.
#[path = "../model/exact.rs"]
#[allow(dead_code, reason = "the script has no warm-up, refund or pause")]
mod exact;
mod mock_link;
mod mock_time;
mod proxy;
mod server;

mod batches;
mod billing;
#[cfg(feature = "calendar")]
mod calendars;
mod cluster;
mod exact_arithmetic;
mod fallback;
mod fault_schedule;
mod fleet;
mod key_names;
#[cfg(feature = "tower")]
mod layer;
mod live_changes;
mod mishaps;
mod outages;
mod own_connections;
mod pauses;
mod plan_changes;
mod random_runs;
mod reconnecting;
mod remembered_refusals;
mod restoring;
mod round_trips;
mod same_as_local;
mod slow_link;
mod stored_values;
mod waiting;

use std::time::Duration;

use server::Server;
use tickbucket::redis::{Grant, RedisLimiter, RedisPlanLimiter};
use tickbucket::{Denied, Plan, Quota, Reason};

/// Long enough that a busy machine does not look like a dead server.
const PATIENT: Duration = Duration::from_secs(20);
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// When a wait ended, in milliseconds from the first poll, and its refusal's reason if it had one.
async fn timed(wait: impl Future<Output = Result<Grant, Denied>>) -> (u128, Option<Reason>) {
    let start = tokio::time::Instant::now();
    let reason = wait.await.err().map(|denied| denied.reason());
    (start.elapsed().as_millis(), reason)
}

/// The value of the key `k`.
fn stored(server: &Server) -> Vec<u8> {
    server.query(&["GET", "tickbucket:test:k"])
}

fn store(server: &Server, value: &[u8]) {
    redis::cmd("SET").arg("tickbucket:test:k").arg(value).exec(&mut server.connection()).unwrap();
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn limiter(server: &Server, text: &str) -> RedisLimiter {
    RedisLimiter::new(&server.url(), "test", quota(text)).unwrap().with_deadline(PATIENT)
}

fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

fn plan_limiter(server: &Server) -> RedisPlanLimiter {
    RedisPlanLimiter::new(&server.url(), "test").unwrap().with_deadline(PATIENT)
}

/// Calls until the server grants a permit, and says how long that took.
async fn time_until_granted(limiter: &RedisLimiter, key: &str) -> Duration {
    let start = std::time::Instant::now();
    while !limiter.try_acquire(key).await.is_ok_and(|grant| !grant.is_fallback()) {
        assert!(start.elapsed() < PATIENT, "{:?}", limiter.last_failure());
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    start.elapsed()
}

async fn passes(limiter: &RedisLimiter, key: &str, tries: usize) -> usize {
    let mut passed = 0;
    for _ in 0..tries {
        match limiter.try_acquire(key).await {
            Ok(_) => passed += 1,
            Err(denied) => {
                assert_eq!(denied.reason(), Reason::NotYet, "{:?}", limiter.last_failure())
            }
        }
    }
    passed
}

async fn retry_after(limiter: &RedisLimiter, permits: u64) -> Duration {
    limiter.try_acquire_n("k", permits).await.unwrap_err().retry_after().unwrap()
}

#[tokio::test]
async fn what_needs_no_server_is_answered_without_one() {
    // Nothing listens at this socket, and nothing here connects to it.
    let url = concat!("unix://", env!("CARGO_TARGET_TMPDIR"), "/no-server.sock");
    let new = |text| RedisLimiter::new(url, "test", quota(text));
    for (text, cause) in [("5/s warmup 1s", "warm-up"), ("5/s initial 1", "start full")] {
        assert!(new(text).unwrap_err().to_string().contains(cause), "{text}");
    }
    let error =
        RedisLimiter::new("http://user:secret@host", "test", quota("1/s")).unwrap_err().to_string();
    assert!(error.contains("redis://") && !error.contains("secret"), "{error}");
    assert!(RedisLimiter::cluster(&[""; 0], "test", quota("1/s")).is_err());

    for (text, key, permits, expected) in [
        ("0/s", "k", 1, Err(Reason::ZeroRate)),
        ("5/s", "k", u64::MAX, Err(Reason::ExceedsBurst)),
        ("5/s", &"k".repeat(1025), 1, Err(Reason::KeyTooLong)),
        ("0/s", "k", 0, Ok(())),
    ] {
        let limiter = new(text).unwrap();
        let answer =
            limiter.acquire_async(key, permits).await.map(drop).map_err(|denied| denied.reason());
        assert_eq!((answer, limiter.failures()), (expected, 0), "{text}");
    }
}
