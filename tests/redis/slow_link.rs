//! A server that is well, at the end of a slow link.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use tickbucket::redis::Fallback;
use tokio::time::sleep;

use super::proxy::Proxy;
use super::*;

const DEADLINE: Duration = Duration::from_millis(1500);

#[tokio::test]
#[ignore = "needs redis-server"]
async fn callers_behind_a_slow_batch_are_charged_once_and_other_keys_go_on() {
    let server = Server::start();
    let (link, url) = Proxy::to(&server).await;
    let limiter = RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_batch(4, HOUR);
    let limiter = limiter.with_deadline(DEADLINE).with_fallback(Fallback::Allow).unwrap();
    time_until_granted(&limiter, "first").await;
    let before = (limiter.failures(), link.connections.load(Relaxed));

    // Several trips fit in the deadline in the first case, and only one in the second.
    for (key, delay_millis) in [("near", 270), ("far", 900)] {
        link.delay_millis.store(delay_millis, Relaxed);
        let other = async {
            sleep(DEADLINE + Duration::from_millis(50)).await;
            limiter.try_acquire(format!("beside {key}")).await
        };
        let (grants, other) =
            tokio::join!(join_all((0..20).map(|_| limiter.try_acquire(key))), other);
        assert!(grants.iter().chain([&other]).all(|grant| !grant.unwrap().is_fallback()), "{key}");
        assert_eq!(limiter.available(key).await, Ok(80), "{key}");
    }
    assert_eq!((limiter.failures(), link.connections.load(Relaxed)), before);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_first_call_that_runs_out_of_time_keeps_its_connection() {
    let server = Server::start();
    let (link, url) = Proxy::to(&server).await;
    link.delay_millis.store(900, Relaxed);
    let limiter =
        RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_deadline(DEADLINE);
    time_until_granted(&limiter, "k").await;
    assert!(limiter.failures() > 0 && link.connections.load(Relaxed) == 1);
}
