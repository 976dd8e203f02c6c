//! Giving permits back according to the response.

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::*;

/// After a millisecond, answers with the status in the path, or fails.
fn logins(layer: RateLimitLayer) -> BoxCloneService<Request<()>, Response<()>, http::Error> {
    let inner = service_fn(|request: Request<()>| async move {
        sleep(Duration::from_millis(1)).await;
        Response::builder().status(&request.uri().path()[1..]).body(())
    });
    BoxCloneService::new(layer.with_refund(|response| response.status != 401).layer(inner))
}

#[tokio::test(start_paused = true)]
async fn only_failures_count_and_the_headers_say_so() {
    let keyed = KeyedLimiter::with_clock(quota("4/h"), ManualClock::new()).unwrap();
    for layer in [global("4/h").0, RateLimitLayer::keyed(keyed, |_| ()), planned("4/h; 9/day").0] {
        let service = logins(layer.with_cost(|_| 2));
        // A refusal's status would earn a refund too, but it has paid nothing.
        for (uri, status, left) in [
            ("/200", 200, 4),
            ("/401", 401, 2),
            ("/200", 200, 2),
            ("/200", 200, 2),
            ("/401", 401, 0),
            ("/200", 429, 0),
            ("/200", 429, 0),
        ] {
            let response = send(&service, to(uri)).await;
            assert_eq!(response.status(), status);
            assert!(summary(&response).contains(&format!(";r={left};")), "{}", summary(&response));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn guesses_in_flight_count() {
    let service = logins(global("3/h").0);
    let responses = join_all([(); 20].map(|()| send(&service, to("/401")))).await;
    assert_eq!(responses.iter().filter(|response| response.status() == 401).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_fails_or_is_dropped_stays_charged() {
    let service = logins(global("2/h").0);
    assert!(service.clone().oneshot(to("/error")).await.is_err());
    assert!(send(&service, to("/200")).now_or_never().is_none());
    assert_eq!(send(&service, to("/200")).await.status(), 429);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_refunds_only_what_it_charged() {
    let limiter = std::sync::Arc::new(RateLimiter::with_clock(quota("1/h"), ManualClock::new()));
    let service = logins(RateLimitLayer::global(limiter.clone()).with_dry_run(true));
    for (uri, left) in [("/200", 1), ("/401", 0), ("/200", 0)] {
        assert_eq!(summary(&send(&service, to(uri)).await), format!("{} |  |  | ", &uri[1..]));
        assert_eq!(limiter.available(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_fails_after_midnight_gives_the_new_day_nothing() {
    let (keyed_clock, text) = (ManualClock::new(), "3/day fixed");
    let keyed = KeyedLimiter::with_clock(quota(text), keyed_clock.clone()).unwrap();
    let keyed = (RateLimitLayer::keyed(keyed, |_| ()), keyed_clock);
    for (layer, clock) in [global(text), keyed, planned(text)] {
        let service = logins(layer);
        let mut slow = Box::pin(join_all([(); 3].map(|()| send(&service, to("/500")))));
        assert!(slow.as_mut().now_or_never().is_none());
        clock.set(Duration::from_secs(86_401));
        let mut today = Box::pin(join_all([(); 3].map(|()| send(&service, to("/401")))));
        assert!(today.as_mut().now_or_never().is_none());
        assert!(slow.await.iter().all(|response| response.status() == 500));
        assert!(today.await.iter().all(|response| response.status() == 401));
        assert_eq!(send(&service, to("/401")).await.status(), 429);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_gives_the_call_back_too() {
    let service = logins(planned("2/h counts calls; 100/h").0.with_cost(|_| 10));
    for (uri, calls, cost) in [("/200", 2, 100), ("/401", 1, 90), ("/200", 1, 90)] {
        let found = summary(&send(&service, to(uri)).await);
        assert!(found.contains(&format!("-1\";r={calls};")), "{found}");
        assert!(found.contains(&format!("-2\";r={cost};")), "{found}");
    }
}

#[tokio::test]
async fn a_grpc_call_is_refunded_as_the_http_status_that_means_the_same() {
    let inner = service_fn(|request: Request<()>| async move {
        Response::builder().header("grpc-status", &request.uri().path()[1..]).body(())
    });
    // Only the server's own failures are free, as in the manual's recipe for billing.
    let (billed, free) = (["0", "3", "5", "7", "16"], ["2", "4", "13", "14", "15", "99", "x"]);
    for (statuses, left) in [(&billed[..], ";r=0;"), (&free[..], ";r=1;")] {
        for status in statuses {
            let layer = global("1/h").0.with_refund(|response| response.status.is_server_error());
            let found = summary(&send(&layer.layer(inner), to(&format!("/{status}"))).await);
            assert!(found.starts_with("200") && found.contains(left), "{status}: {found}");
        }
    }
}
