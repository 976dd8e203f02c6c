//! Requests that wait under a plan, on the same queue as any other waiter.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tickbucket::TokioClock;
use tokio::time::{Instant, sleep};

use super::*;

const FOR_EVER: Duration = Duration::MAX;

/// Keys that differ, and whose hashes do not.
#[derive(Clone, PartialEq, Eq)]
struct Path(String);

impl Hash for Path {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

type Handler = BoxCloneService<Request<()>, Response<String>, Infallible>;

/// The path is the key, and the query the cost.
fn waiting(text: &str, max_wait: Duration) -> (Handler, Arc<PlanLimiter<Path, TokioClock>>) {
    let (limiter, plan) = (Arc::new(PlanLimiter::with_clock(TokioClock::new())), plan(text));
    let layer = RateLimitLayer::keyed(Arc::clone(&limiter), move |request| {
        (Path(request.uri.path().into()), plan.clone())
    })
    .with_cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap()));
    (BoxCloneService::new(layer.with_max_wait(max_wait).layer(handler())), limiter)
}

async fn millis_to_serve(service: &Handler, uri: &str) -> u128 {
    let start = Instant::now();
    assert_eq!(send(service, to(uri)).await.status(), 200);
    start.elapsed().as_millis()
}

#[tokio::test(start_paused = true)]
async fn dropping_a_request_that_was_passed_long_ago_mints_nothing() {
    let (service, _) = waiting("10/s", FOR_EVER);
    assert_eq!(millis_to_serve(&service, "/?10").await, 0);
    let mut kept = Box::pin(send(&service, to("/?10")));
    assert!(kept.as_mut().now_or_never().is_none());
    assert_eq!(millis_to_serve(&service, "/?1").await, 1002);
    sleep(Duration::from_millis(58_900)).await;
    assert_eq!(millis_to_serve(&service, "/?10").await, 0);
    drop(kept);
    assert_eq!(millis_to_serve(&service, "/?10").await, 1000);
}

#[tokio::test(start_paused = true)]
async fn keys_with_equal_hashes_have_a_queue_each() {
    let (service, _) = waiting("1/s", FOR_EVER);
    let uris = ["/a", "/a", "/a", "/b", "/b"];
    let waits = join_all(uris.map(|uri| millis_to_serve(&service, uri))).await;
    assert_eq!(waits, [0, 1000, 2000, 0, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_queued_is_served_though_it_is_polled_late() {
    let (service, _) = waiting("1/s", Duration::from_millis(3500));
    let (start, spawn) = (Instant::now(), || tokio::spawn(service.clone().oneshot(to("/"))));
    let _five = [(); 5].map(|()| spawn());
    sleep(Duration::from_millis(1010)).await;
    let mut late = Box::pin(send(&service, to("/")));
    assert!(late.as_mut().now_or_never().is_none());
    sleep(Duration::from_secs(1)).await;
    let _behind = spawn();
    sleep(Duration::from_millis(100)).await;
    assert_eq!((late.await.status().as_u16(), start.elapsed().as_millis()), (200, 4000));
}

#[tokio::test(start_paused = true)]
async fn direct_tries_do_not_starve_a_waiting_request() {
    let (service, limiter) = waiting("10/s", FOR_EVER);
    assert_eq!(millis_to_serve(&service, "/?10").await, 0);
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_millis(50)).await;
            let _ = limiter.try_acquire(&Path("/".into()), &plan("10/s"));
        }
    });
    assert!((200..=400).contains(&millis_to_serve(&service, "/?2").await));
}

#[tokio::test(start_paused = true)]
async fn a_rate_above_the_timers_is_kept_with_a_burst_of_one() {
    let (service, _) = waiting("5000/s burst 1", FOR_EVER);
    let start = Instant::now();
    let requests = (0..1000).map(|_| tokio::spawn(service.clone().oneshot(to("/"))));
    assert!(join_all(requests).await.into_iter().all(|it| it.unwrap().unwrap().status() == 200));
    assert!((199..=202).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_windows_that_are_spoken_for_is_refused_and_so_in_a_dry_run() {
    let (text, max_wait) = ("5/s fixed", Duration::from_secs(2));
    for (is_dry_run, is_planned) in [(false, false), (false, true), (true, false), (true, true)] {
        let (clock, plan) = (TokioClock::new(), plan(text));
        let layer = match is_planned {
            true => {
                RateLimitLayer::keyed(PlanLimiter::with_clock(clock), move |_| ((), plan.clone()))
            }
            false => RateLimitLayer::global(RateLimiter::with_clock(quota(text), clock)),
        };
        let (sender, refused) = std::sync::mpsc::channel();
        let start = Instant::now();
        let layer = layer
            .with_cost(|request| request.uri.query().unwrap().parse().unwrap())
            .with_observer(move |decision| {
                if decision.denied().is_some() {
                    sender.send((decision.permits(), start.elapsed())).unwrap();
                }
            });
        let service = layer.with_max_wait(max_wait).with_dry_run(is_dry_run).layer(handler());
        let sent = ["/?5", "/?2", "/?5", "/?3", "/?4"].map(|uri| send(&service, to(uri)));
        join_all(sent).await;
        // The two windows have too little for the last request, which is plain at once. They would have
        // enough for the one before it, but for the 3 that the first window cannot give to a request of 5.
        // A dry run under a plan is a plain charge, which knows nothing of those 3.
        let expected: &[_] = match (is_dry_run, is_planned) {
            (false, _) => &[(4, Duration::ZERO), (3, max_wait)],
            (true, false) => &[(3, Duration::ZERO), (4, Duration::ZERO)],
            (true, true) => &[(4, Duration::ZERO)],
        };
        assert_eq!(Vec::from_iter(refused.try_iter()), expected, "on a plan: {is_planned}");
    }
}
