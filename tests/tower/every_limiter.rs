//! One body of tests on all five limiters, through the trait and through both layers. Time is paused.

#[path = "../redis/mock_time.rs"]
mod mock_time;
#[path = "../redis/server.rs"]
mod server;

use std::sync::Arc;
use std::sync::mpsc::channel;

use futures_util::future::{join, join_all};
use mock_time::MockTime;
use server::Server;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tickbucket::tower::WaitLayer;
use tickbucket::{Denied, Global, Limiter, Reason, Receipt, TokioClock, WaitOptions};
use tokio::time::{Instant, sleep};

use super::*;

const QUOTA: &str = "10/10s";
const SECOND: Duration = Duration::from_secs(1);
const PATIENT: WaitOptions = WaitOptions::new();
const AT_ONCE: WaitOptions = WaitOptions::new().with_max_wait(Duration::ZERO);

/// The refusal's reason, the whole seconds waited, and what is left.
fn gist(receipt: &Receipt) -> (Option<Reason>, u64, u64) {
    assert_eq!((receipt.quotas(), receipt.balances().len()), (&[quota(QUOTA)][..], 1));
    let reason = receipt.result().err().map(|denied| denied.reason());
    (reason, receipt.waited().as_secs(), receipt.balances()[0].remaining())
}

async fn bills<K>(limiter: &impl Limiter<K>, key: &K) {
    let estimate = limiter.spend_async(key, 6, AT_ONCE).await;
    assert_eq!((gist(&estimate), estimate.cost()), ((None, 0, 4), 6));
    limiter.settle_async(key, estimate, 2).await.unwrap();

    let estimate = limiter.spend_async(key, 1, AT_ONCE).await;
    assert_eq!(gist(&estimate), (None, 0, 7));
    limiter.settle_async(key, estimate, 4).await.unwrap();

    let unused = limiter.spend_async(key, 3, AT_ONCE).await.with_cost(9);
    assert_eq!(gist(&unused), (None, 0, 1));
    limiter.cancel_async(key, unused).await.unwrap();

    // A refusal paid nothing, and so gets nothing back and owes nothing.
    for true_cost in [0, 9] {
        let refused = limiter.spend_async(key, 5, AT_ONCE).await;
        assert_eq!(gist(&refused), (Some(Reason::NotYet), 0, 4));
        assert_eq!(refused.result().unwrap_err().retry_after(), Some(SECOND));
        limiter.settle_async(key, refused, true_cost).await.unwrap();
    }
    let too_large = limiter.spend_async(key, 11, PATIENT).await;
    assert_eq!(too_large.result().unwrap_err().reason(), Reason::ExceedsBurst);
    assert_eq!(gist(&limiter.spend_async(key, 4, AT_ONCE).await), (None, 0, 0));
}

async fn waits<K>(limiter: &impl Limiter<K>, key: &K) {
    assert_eq!(gist(&limiter.spend_async(key, 10, PATIENT).await), (None, 0, 0));
    let hopeless = limiter.spend_async(key, 3, PATIENT.with_max_wait(SECOND * 2)).await;
    assert_eq!(gist(&hopeless), (Some(Reason::NotYet), 0, 0));

    let (start, waited) = (Instant::now(), limiter.spend_async(key, 3, PATIENT).await);
    assert_eq!((gist(&waited), start.elapsed().as_secs()), ((None, 3, 0), 3));
    limiter.cancel_async(key, waited).await.unwrap();
    assert_eq!(gist(&limiter.spend_async(key, 1, AT_ONCE).await), (None, 0, 2));

    limiter.pause_for_async(key, SECOND * 30).await.unwrap();
    assert_eq!(gist(&limiter.spend_async(key, 1, PATIENT).await), (None, 30, 0));
}

async fn bans<K>(limiter: &impl Limiter<K>, key: &K) {
    assert_eq!(gist(&limiter.spend_async(key, 4, AT_ONCE).await), (None, 0, 6));
    limiter.pause_for_async(key, Duration::MAX).await.unwrap();
    assert_eq!(gist(&limiter.spend_async(key, 1, AT_ONCE).await), (Some(Reason::NotYet), 0, 0));
    let lift = async {
        sleep(SECOND * 60).await;
        limiter.resume_async(key).await.unwrap();
    };
    let (held, ()) = join(limiter.spend_async(key, 1, PATIENT), lift).await;
    assert_eq!(gist(&held), (None, 60, 0));
}

async fn rehearses<K: Sync>(limiter: &impl Limiter<K>, key: &K) {
    let (start, mut waits) = (Instant::now(), Vec::new());
    for cost in [10, 2, 2, 2] {
        let receipt =
            limiter.rehearse_async(key, cost, WaitOptions::new().with_max_wait(SECOND * 5)).await;
        waits.push(receipt.result().ok().map(|()| receipt.waited().as_secs()));
    }
    assert_eq!((waits, start.elapsed()), (vec![Some(0), Some(2), Some(4), None], Duration::ZERO));
}

async fn guards(layer: RateLimitLayer) {
    let (sender, waits) = channel();
    let layer = layer.with_cost(|_| 4).with_max_wait(SECOND * 3);
    let layer = layer.with_observer(move |it| sender.send(it.waited().as_secs()).unwrap());
    let service = layer.clone().layer(handler());
    for expected in [
        r#"200 |  | "default";r=6;t=1;a=6;w=1"#,
        r#"200 |  | "default";r=2;t=1;a=2;w=1"#,
        r#"200 |  | "default";r=0;t=1;a=0;w=1"#,
        r#"429 | 4 | "default";r=0;t=4;a=0;w=4"#,
    ] {
        let found = summary(&send(&service, to("/")).await);
        assert_eq!(found, format!(r#"{expected} | "default";q=10;w=10"#));
    }
    assert_eq!(Vec::from_iter(waits.try_iter()), [0, 0, 2, 0]);

    sleep(SECOND * 4).await;
    let free = layer.with_refund(|_| true).with_max_wait(Duration::ZERO).layer(handler());
    for _ in 0..3 {
        assert_eq!(send(&free, to("/")).await.status(), 200);
        sleep(Duration::from_millis(1)).await;
    }
}

async fn paces(layer: WaitLayer<u64>) {
    let start = Instant::now();
    let inner = service_fn(move |_| async move { Ok::<_, Infallible>(start.elapsed().as_secs()) });
    let service = layer.with_cost(|cost| *cost).layer(inner);
    let sent = join_all([10, 2, 11, 1].map(|cost| service.clone().oneshot(cost))).await;
    let reason = |error: tower::BoxError| error.downcast::<Denied>().unwrap().reason();
    let found = Vec::from_iter(sent.into_iter().map(|outcome| outcome.map_err(reason)));
    assert_eq!(found, [Ok(0), Ok(2), Err(Reason::ExceedsBurst), Ok(3)]);
}

async fn check<K: Clone + Send + Sync + 'static, L: Limiter<K>>(new: impl Fn() -> L, key: K) {
    bills(&new(), &key).await;
    waits(&Arc::new(new()), &key).await;
    bans(&new(), &key).await;
    rehearses(&new(), &key).await;
    let same_key = key.clone();
    guards(RateLimitLayer::keyed(new(), move |_| same_key.clone())).await;
    paces(WaitLayer::keyed(new(), move |_| key.clone())).await;
}

#[tokio::test(start_paused = true)]
async fn a_rate_limiter() {
    check(|| RateLimiter::with_clock(quota(QUOTA), TokioClock::new()), Global).await;
}

#[tokio::test(start_paused = true)]
async fn a_keyed_limiter() {
    check(|| KeyedLimiter::with_clock(quota(QUOTA), TokioClock::new()).unwrap(), 7).await;
}

#[tokio::test(start_paused = true)]
async fn a_plan_limiter() {
    check(|| PlanLimiter::with_clock(TokioClock::new()), (7, plan(QUOTA))).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_redis_limiter() {
    let server = Server::start();
    check(|| MockTime::new(&server).limiter(QUOTA), 7).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_redis_plan_limiter() {
    let server = Server::start();
    check(|| MockTime::new(&server).plan_limiter(), (7, plan(QUOTA))).await;
}

#[tokio::test]
async fn a_receipt_from_a_window_that_is_over_gives_nothing_to_a_longer_one() {
    async fn check<K>(
        limiter: &impl Limiter<K>,
        key: &K,
        clock: &ManualClock,
        lengthen: impl Fn(),
    ) {
        let receipt = limiter.spend_async(key, 3, WaitOptions::new()).await;
        clock.advance(SECOND * 60);
        limiter.spend_async(key, 7, WaitOptions::new()).await.result().unwrap();
        lengthen();
        limiter.cancel_async(key, receipt).await.unwrap();
        assert_eq!(limiter.spend_async(key, 0, WaitOptions::new()).await.balances()[0].used(), 7);
    }
    let [minute, day] = ["10/min fixed", "1000/day fixed"].map(|text| text.parse().unwrap());
    let clock = ManualClock::new();
    let single = RateLimiter::with_clock(minute, clock.clone());
    check(&single, &Global, &clock, || single.set_quota(day).unwrap()).await;
    let keyed = KeyedLimiter::with_clock(minute, clock.clone()).unwrap();
    check(&keyed, &1, &clock, || keyed.set_quota(day).unwrap()).await;
}
