//! A customer's bill and wait when a reply is lost, a caller gives up, a crowd comes or a runtime stands still.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::proxy::Proxy;
use super::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_spend_whose_reply_is_lost_is_refused_counted_and_charged_once() {
    let (server, plan) = (Server::start(), plan("5000/3650days fixed"));
    let (proxy, url) = Proxy::to(&server).await;
    let limiter = RedisPlanLimiter::new(&url, "test").unwrap().with_deadline(PATIENT);
    limiter.try_acquire("other", &plan).await.unwrap();
    // Relaxed: the flag publishes nothing.
    proxy.cuts_next_script.store(true, Relaxed);
    let receipt = limiter.spend("k", &plan, 800).await;
    assert_eq!(
        (receipt.result().unwrap_err().reason(), limiter.failures()),
        (Reason::Unavailable, 1)
    );
    assert_eq!(limiter.balances("k", &plan).await.unwrap()[0].used(), 800);
}

#[cfg(feature = "calendar")]
#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_dropped_wait_for_next_month_leaves_this_month_to_every_instance_and_plan() {
    let (server, monthly) = (Server::start(), plan("5000/month fixed"));
    let time = mock_time::MockTime::new(&server);
    let fleet = [(); 2].map(|()| time.plan_limiter());
    fleet[0].try_acquire_n("k", &monthly, 4000).await.unwrap();
    assert!(timeout(SECOND * 10, fleet[0].acquire_async("k", &monthly, 1001)).await.is_err());
    for limiter in &fleet {
        limiter.try_acquire("k", &plan("10/s")).await.unwrap();
        limiter.try_acquire_n("k", &monthly, 500).await.unwrap();
    }
    assert_eq!(fleet[0].available("k", &monthly).await, Ok(0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn ten_thousand_waits_at_once_on_the_servers_own_clock_are_all_served() {
    let server = Server::start();
    let limiter = Arc::new(limiter(&server, "5000/s burst 100"));
    let wait = |limiter: Arc<RedisLimiter>| async move { limiter.acquire_async("k", 1).await };
    let grants = join_all((0..10_000).map(|_| tokio::spawn(wait(Arc::clone(&limiter))))).await;
    assert!(grants.into_iter().all(|grant| grant.unwrap().is_ok()));
    assert!(server.round_trips() <= 30_000 && limiter.failures() == 0, "{}", server.round_trips());
}

#[test]
#[ignore = "needs redis-server"]
fn a_wait_with_a_limit_ends_behind_a_waiter_whose_runtime_has_gone_idle() {
    let server = Server::start();
    let limiter = Arc::new(limiter(&server, "2/s burst 1"));
    let [idle, busy] = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    idle.block_on(async {
        limiter.try_acquire("k").await.unwrap();
        let limiter = Arc::clone(&limiter);
        tokio::spawn(async move { limiter.acquire_async("k", 1).await });
        // The task is left asleep on this runtime's timer.
        tokio::time::sleep(millis(50)).await;
    });
    let wait = async { timeout(PATIENT, limiter.acquire_async_within("k", 1, SECOND * 2)).await };
    busy.block_on(wait).unwrap().unwrap();
}
