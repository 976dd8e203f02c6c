//! Each way of setting a layer up: its functions, its clones, a delay, and an outgoing layer.

use std::sync::Arc;

use futures_util::future::join_all;
use tickbucket::{Denied, Reason, TokioClock};
use tokio::time::Instant;
use tower::limit::ConcurrencyLimit;

use super::*;

#[tokio::test]
async fn the_key_the_cost_the_exemption_and_the_refusal_come_from_the_request() {
    let limiter = Arc::new(KeyedLimiter::with_clock(quota("10/h"), ManualClock::new()).unwrap());
    let layer =
        RateLimitLayer::keyed(Arc::clone(&limiter), |request| request.uri.path().to_owned())
            .with_cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap()))
            .with_exemption(|request| request.uri.path() == "/health")
            .with_refusal(|request, denied| {
                Response::new(format!("{} {:?}", request.uri.path(), denied.reason()))
            });
    let service = layer.layer(handler());
    for (uri, body, retry_after) in [
        ("/a?6", "handled", None),
        ("/a?6", "/a NotYet", Some("720")),
        ("/b?11", "/b ExceedsBurst", None),
        ("/b?10", "handled", None),
        ("/b?0", "handled", None),
        ("/health?99", "handled", None),
    ] {
        let response = send(&service, Request::get(uri).body(()).unwrap()).await;
        let found = response.headers().get("retry-after").map(|value| value.to_str().unwrap());
        assert_eq!((response.body().as_str(), found), (body, retry_after), "{uri}");
        assert_eq!(response.headers().is_empty(), uri.starts_with("/health"));
    }
    assert_eq!((limiter.available("/a"), limiter.len()), (4, 2));
}

#[tokio::test]
async fn clones_of_the_layer_and_its_services_share_one_budget() {
    let layer = global("5/h").0;
    let services = [(); 100].map(|()| layer.clone().layer(handler()));
    let responses = join_all(services.iter().map(|service| send(service, Request::new(())))).await;
    assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 5);
}

#[tokio::test]
async fn readiness_takes_no_permit_and_goes_with_the_call() {
    // This inner service panics if it is called on a clone that was not polled.
    let mut service = global("2/h").0.layer(ConcurrencyLimit::new(handler(), 1));
    for status in [200, 200, 429, 429] {
        service.clone().ready().await.unwrap();
        assert_eq!(
            service.ready().await.unwrap().call(Request::new(())).await.unwrap().status(),
            status
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_can_delay_a_little_before_it_refuses() {
    let layer =
        RateLimitLayer::global(RateLimiter::with_clock(quota("10/s burst 1"), TokioClock::new()));
    let (service, start) =
        (layer.with_max_wait(Duration::from_millis(250)).layer(handler()), Instant::now());
    let timed = |()| async {
        (send(&service, Request::new(())).await.status().as_u16(), start.elapsed().as_millis())
    };
    assert_eq!(join_all([(); 4].map(timed)).await, [(200, 0), (200, 100), (200, 200), (429, 0)]);
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_layer_waits_by_key_and_fails_only_for_good() {
    let hosts = Arc::new(KeyedLimiter::with_clock(quota("1/min"), TokioClock::new()).unwrap());
    let layer = RateLimitLayer::keyed(Arc::clone(&hosts), |request| request.uri.clone()).outgoing();
    let start = Instant::now();
    let client = layer
        .layer(service_fn(move |_| async move { Ok::<_, Infallible>(start.elapsed().as_secs()) }));
    let sent =
        ["/a", "/a", "/b", "/a"].map(|uri| send(&client, Request::get(uri).body(()).unwrap()));
    assert_eq!(join_all(sent).await, [0, 60, 0, 120]);

    hosts.set_rate(0.0).unwrap();
    let error = client.oneshot(Request::new(())).await.unwrap_err();
    assert_eq!(error.downcast::<Denied>().unwrap().reason(), Reason::ZeroRate);
}
