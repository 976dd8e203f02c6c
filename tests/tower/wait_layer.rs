//! The layer for requests of any type.

use std::sync::Arc;

use axum::{Router, routing::get};
use futures_util::future::join_all;
use tickbucket::tower::WaitLayer;
use tickbucket::{Denied, Reason, TokioClock};
use tokio::net::TcpListener;
use tokio::time::Instant;
use tower::limit::ConcurrencyLimit;

use super::*;

/// The second at which each word, costing its length, is served, or why it is not.
async fn outcomes(
    layer: WaitLayer<&'static str>,
    words: &[&'static str],
) -> Vec<Result<u64, Reason>> {
    let start = Instant::now();
    let inner = service_fn(move |_| async move { Ok::<_, Infallible>(start.elapsed().as_secs()) });
    // This panics if it is called without being ready.
    let inner = ConcurrencyLimit::new(inner, 1);
    let service = layer.with_cost(|word| word.len() as u64).layer(inner);
    let sent = join_all(words.iter().map(|word| service.clone().oneshot(*word))).await;
    let reason = |error: tower::BoxError| error.downcast::<Denied>().unwrap().reason();
    sent.into_iter().map(|outcome| outcome.map_err(reason)).collect()
}

#[tokio::test(start_paused = true)]
async fn any_request_waits_for_its_cost_and_fails_with_the_refusal() {
    let limiter = RateLimiter::with_clock(quota("1/s burst 3"), TokioClock::new());
    let layer = WaitLayer::global(limiter).with_max_wait(Duration::from_secs(4));
    assert_eq!(
        outcomes(layer, &["abc", "ab", "abcd", "abc", "a", ""]).await,
        [Ok(0), Ok(2), Err(Reason::ExceedsBurst), Err(Reason::NotYet), Ok(3), Ok(0)]
    );
}

#[tokio::test(start_paused = true)]
async fn each_key_waits_under_its_own_plan() {
    let (slow, quick) = (plan("1/s; 2/h"), plan("1/s"));
    let layer = WaitLayer::keyed(PlanLimiter::with_clock(TokioClock::new()), move |word: &&str| {
        (word.to_string(), if *word == "s" { slow.clone() } else { quick.clone() })
    });
    assert_eq!(
        outcomes(layer, &["s", "s", "s", "q", "q", "q"]).await,
        [0, 1, 1800, 0, 1, 2].map(Ok)
    );
}

#[tokio::test]
async fn reqwests_client_keeps_within_a_servers_limit() {
    // One clock for both sides, which only the client's waits move.
    let (server_limit, clock) = global("2/min");
    let app = Router::new().route("/", get(|| async {})).layer(server_limit);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());

    let hosts = Arc::new(KeyedLimiter::with_clock(quota("2/min"), clock.clone()).unwrap());
    let layer =
        WaitLayer::keyed(Arc::clone(&hosts), |request: &reqwest::Request| request.url().origin());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let polite = layer.layer(client.clone());
    for _ in 0..6 {
        let response = polite.clone().oneshot(client.get(&url).build().unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
    }
    assert_eq!(clock.elapsed(), Duration::from_secs(120));
    assert_eq!(client.get(&url).send().await.unwrap().status(), 429);
}
