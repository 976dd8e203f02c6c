//! Refusals that are not the client's fault: a missing peer, the cap on keys, and an outage.

use std::sync::mpsc::channel;

use axum::{Router, routing::get};
use tickbucket::{Denied, Reason};
use tokio::net::TcpListener;

use super::*;

const CURE: &str = "into_make_service_with_connect_info";

/// Each way in which a layer comes to need the peer's address.
fn layers_by_address() -> [RateLimitLayer; 4] {
    let (address, plan) = (ClientAddress::new(), plan("2/h"));
    let behind_a_proxy = ClientAddress::new().with_proxies("x-forwarded-for", ["0.0.0.0/0"]);
    [
        RateLimitLayer::new(quota("2/h")).unwrap(),
        per_client("2/h", behind_a_proxy.unwrap()),
        per_client("2/h", ClientAddress::new()).with_max_wait(Duration::from_secs(1)),
        RateLimitLayer::keyed(PlanLimiter::new(), move |it| (address.of(it), plan.clone())),
    ]
}

fn grpc(uri: &str) -> Request<()> {
    Request::post(uri).header("content-type", "application/grpc").body(()).unwrap()
}

#[tokio::test]
async fn axum_without_connect_info_answers_500_with_the_cause_and_the_cure() {
    for layer in layers_by_address() {
        let app = Router::new().route("/", get(|| async {})).layer(layer);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let sent = client.get(&url).header("x-forwarded-for", "192.0.2.1").send();
        let response = sent.await.unwrap();
        assert_eq!(response.status(), 500);
        assert!(!response.headers().contains_key("ratelimit"));
        let body = response.text().await.unwrap();
        assert!(body.contains("no peer address") && body.contains(CURE), "{body}");
    }
}

#[test]
fn a_missing_peer_writes_nothing_to_standard_error() {
    let test = "faults::axum_without_connect_info_answers_500_with_the_cause_and_the_cure";
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let run = command.args(["--exact", test, "--nocapture"]).output().unwrap();
    assert!(String::from_utf8_lossy(&run.stdout).contains("1 passed"), "{run:?}");
    assert_eq!(String::from_utf8_lossy(&run.stderr), "");
}

#[tokio::test]
async fn a_missing_peer_is_explained_whatever_the_protocol_the_body_or_the_refusal() {
    let layer = per_client("2/h", ClientAddress::new());
    let response = send(&layer.layer(handler()), grpc("/")).await;
    assert_eq!(response.headers()["grpc-status"], "13");
    assert!(response.headers()["grpc-message"].to_str().unwrap().contains(CURE));

    let of_bytes = service_fn(|_| async { Ok::<_, Infallible>(Response::new(Vec::<u8>::new())) });
    let response = send(&layer.layer(of_bytes), to("/")).await;
    assert_eq!(response.status(), 500);
    assert!(response.headers()["ratelimit-error"].to_str().unwrap().contains(CURE));

    let error = layer.clone().outgoing().layer(handler()).oneshot(to("/")).await.unwrap_err();
    assert_eq!(error.downcast::<Denied>().unwrap().reason(), Reason::NoPeerAddress);

    let own = layer
        .with_refusal(|_, _| Response::builder().status(429).body("slow down".to_owned()).unwrap());
    let response = send(&own.layer(handler()), to("/")).await;
    assert!(response.status() == 500 && response.body().contains(CURE));
}

#[tokio::test]
async fn a_request_that_needs_no_peer_passes_without_one() {
    let by_address = || per_client("2/h", ClientAddress::new());
    let (sender, reasons) = channel();
    let dry_run = by_address().with_dry_run(true).with_observer(move |decision| {
        assert_eq!((decision.quotas(), decision.balances()), (&[quota("2/h")][..], &[][..]));
        sender.send(decision.denied().map(|denied| denied.reason())).unwrap();
    });
    for layer in [by_address().with_exemption(|_| true), dry_run, global("2/h").0] {
        // A miss outside the layer is not held against the next request.
        assert!(ClientAddress::new().of(&to("/").into_parts().0).is_unspecified());
        assert_eq!(send(&layer.layer(handler()), to("/")).await.status(), 200);
    }
    assert_eq!(Vec::from_iter(reasons.try_iter()), [Some(Reason::NoPeerAddress)]);
}

#[tokio::test]
async fn each_client_of_a_named_unix_proxy_has_a_budget() {
    let address = ClientAddress::new().with_proxies("x-forwarded-for", ["unix"]).unwrap();
    let service = per_client("1/h", address).layer(handler());
    for (client, status) in [("192.0.2.1", 200), ("192.0.2.2", 200), ("192.0.2.1", 429)] {
        let request = Request::builder().header("x-forwarded-for", client).body(()).unwrap();
        assert_eq!(send(&service, request).await.status(), status);
    }
}

/// Layers that have a place for one key, which `/a` has taken.
async fn at_the_cap(text: &str) -> Vec<RateLimitLayer> {
    let keyed = KeyedLimiter::with_clock(quota(text), ManualClock::new()).unwrap();
    let (plans, plan) = (PlanLimiter::with_clock(ManualClock::new()), plan(text));
    let mut layers = Vec::new();
    for layer in [
        RateLimitLayer::keyed(keyed.with_max_keys(1), |it| it.uri.clone()),
        RateLimitLayer::keyed(plans.with_max_keys(1), move |it| (it.uri.clone(), plan.clone())),
    ] {
        assert_eq!(send(&layer.layer(handler()), to("/a")).await.status(), 200);
        layers.extend([layer.clone(), layer.with_max_wait(Duration::from_millis(1))]);
    }
    layers
}

#[tokio::test]
async fn a_new_key_at_the_cap_gets_a_503_with_no_numbers_and_no_long_wait() {
    for (text, expected, pushback) in
        [("5/week fixed", "503 |  |  | ", None), ("1/2s", "503 | 2 |  | ", Some("2000"))]
    {
        for layer in at_the_cap(text).await {
            let service = layer.layer(handler());
            assert_eq!(summary(&send(&service, to("/b")).await), expected);
            let response = send(&service, grpc("/b")).await;
            let field = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
            assert_eq!(field("grpc-status"), Some("14"));
            assert_eq!(field("grpc-retry-pushback-ms"), pushback);

            let own = layer.with_headers(|decision, _| assert_eq!(decision.balances(), []));
            assert_eq!(summary(&send(&own.layer(handler()), to("/b")).await), expected);
        }
    }
}
