//! Watching a layer, and running it dry.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use futures_util::future::join_all;
use tickbucket::tower::Decision;
use tickbucket::{Global, Reason, TokioClock};
use tokio::time::Instant;

use super::*;

fn observed<T: Send + 'static>(
    layer: RateLimitLayer,
    note: impl Fn(&Decision<'_>) -> T + Send + Sync + 'static,
) -> (RateLimitLayer, Receiver<T>) {
    let (sender, notes) = channel();
    (layer.with_observer(move |decision| sender.send(note(decision)).unwrap()), notes)
}

#[tokio::test]
async fn the_observer_sees_each_decision_with_its_key_policy_and_reason() {
    // A layer that may wait decides by another path.
    for max_wait in [Duration::ZERO, Duration::from_millis(1)] {
        let plan = plan("3/s; 2/h burst 3");
        let layer =
            RateLimitLayer::keyed(PlanLimiter::with_clock(ManualClock::new()), move |request| {
                (request.uri.path().to_owned(), plan.clone())
            })
            .with_cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap()))
            .with_exemption(|request| request.uri.path() == "/health")
            .with_max_wait(max_wait);
        let (layer, notes) = observed(layer.with_name("api").unwrap(), |decision| {
            let cause = decision.denied().map(|denied| {
                (denied.reason(), decision.quotas()[denied.quota_index().unwrap()].to_string())
            });
            assert!(!decision.is_dry_run() && !decision.is_fallback());
            let (key, uri) = (decision.key::<String>().unwrap(), &decision.request().uri);
            format!("{} {key} {uri} {} {cause:?}", decision.policy(), decision.permits())
        });
        for uri in ["/a?3", "/a", "/health", "/b?4", "/b"] {
            send(&layer.layer(handler()), to(uri)).await;
        }
        assert_eq!(
            Vec::from_iter(notes.try_iter()),
            [
                "api /a /a?3 3 None",
                r#"api /a /a 1 Some((NotYet, "2/h burst 3"))"#,
                r#"api /b /b?4 4 Some((ExceedsBurst, "3/s"))"#,
                "api /b /b 1 None",
            ]
        );
    }
}

#[tokio::test]
async fn the_key_has_the_type_that_the_layer_gives_it() {
    for (layer, expected) in [
        (global("1/s").0, (true, None)),
        (per_client("1/s", ClientAddress::new()), (false, Some(IpAddr::from([192, 0, 2, 1])))),
    ] {
        let (layer, notes) = observed(layer, |decision| {
            assert!(!format!("{decision:?}").contains("192.0.2.1"));
            (decision.key::<Global>().is_some(), decision.key::<IpAddr>().copied())
        });
        send(&layer.layer(handler()), request("192.0.2.1", &[])).await;
        assert_eq!(notes.try_recv(), Ok(expected));
    }
}

#[tokio::test]
async fn the_observer_may_call_the_limiter() {
    let limiter = Arc::new(KeyedLimiter::with_clock(quota("5/h"), ManualClock::new()).unwrap());
    let layer = RateLimitLayer::keyed(Arc::clone(&limiter), |_| 7);
    let (layer, notes) = observed(layer, move |_| limiter.available(&7));
    send(&layer.layer(handler()), to("/")).await;
    assert_eq!(notes.try_recv(), Ok(4));
}

#[tokio::test]
async fn a_dry_run_passes_everything_and_reports_what_would_have_been_refused() {
    for (layer, clock) in [global("2/s"), planned("2/s; 9/h")] {
        let (layer, notes) = observed(layer.with_dry_run(true), |decision| {
            assert!(decision.is_dry_run());
            decision.denied().map(|denied| denied.reason())
        });
        for at_ms in [0, 0, 0, 0, 500, 500] {
            clock.set(Duration::from_millis(at_ms));
            let response = send(&layer.layer(handler()), to("/")).await;
            assert_eq!((&*summary(&response), &**response.body()), ("200 |  |  | ", "handled"));
        }
        let not_yet = Some(Reason::NotYet);
        assert_eq!(Vec::from_iter(notes.try_iter()), [None, None, not_yet, not_yet, None, not_yet]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_delays_nobody_and_reports_the_waits_of_a_real_one() {
    for (is_dry_run, elapsed_ms) in [(false, 200), (true, 0)] {
        let limiter = RateLimiter::with_clock(quota("10/s burst 1"), TokioClock::new());
        let layer = RateLimitLayer::global(limiter).with_max_wait(Duration::from_millis(250));
        let (layer, notes) = observed(layer.with_dry_run(is_dry_run), |decision| {
            decision.denied().is_none().then(|| decision.waited().as_millis())
        });
        let (service, start) = (layer.layer(handler()), Instant::now());
        join_all([(); 4].map(|()| send(&service, to("/")))).await;
        assert_eq!(start.elapsed().as_millis(), elapsed_ms);
        let mut waits_ms = Vec::from_iter(notes.try_iter());
        waits_ms.sort_unstable();
        assert_eq!(waits_ms, [None, Some(0), Some(100), Some(200)]);
    }
}

#[tokio::test]
async fn an_outgoing_layer_can_be_watched_and_run_dry() {
    let (layer, notes) = observed(global("0/s").0, |decision| decision.denied().unwrap().reason());
    assert!(layer.clone().outgoing().layer(handler()).oneshot(to("/")).await.is_err());
    assert!(layer.with_dry_run(true).outgoing().layer(handler()).oneshot(to("/")).await.is_ok());
    assert_eq!(Vec::from_iter(notes.try_iter()), [Reason::ZeroRate; 2]);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn the_observer_learns_that_redis_is_silent() {
    use tickbucket::redis::{Fallback, RedisLimiter};

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", silent.local_addr().unwrap());
    for (fallback, status, expected) in [
        (Fallback::Allow, 200, (true, None)),
        (Fallback::Refuse, 503, (false, Some(Reason::Unavailable))),
    ] {
        let limiter = RedisLimiter::new(&url, "api", quota("1/s")).unwrap();
        let limiter = limiter.with_deadline(Duration::from_millis(20)).with_fallback(fallback);
        let (layer, notes) = observed(RateLimitLayer::global(limiter.unwrap()), |decision| {
            (decision.is_fallback(), decision.denied().map(|denied| denied.reason()))
        });
        assert_eq!(send(&layer.layer(handler()), to("/")).await.status(), status);
        assert_eq!(notes.try_recv(), Ok(expected));
    }
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn no_balance_is_invented_while_redis_is_silent() {
    use tickbucket::redis::{Fallback, RedisPlanLimiter};

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", silent.local_addr().unwrap());
    let layer = |fallback| {
        let limiter = RedisPlanLimiter::new(&url, "api").unwrap();
        let limiter = limiter.with_deadline(Duration::from_millis(20)).with_fallback(fallback);
        let plan = plan("100/s; 100k/day fixed");
        RateLimitLayer::keyed(limiter.unwrap(), move |_| (7, plan.clone()))
    };
    let (local, notes) = observed(layer(Fallback::Local(quota("1/h"))), |decision| {
        let by_fallback = decision.denied().map(|denied| denied.is_fallback());
        (decision.is_fallback(), by_fallback, decision.balances().len())
    });
    for (status, by_fallback) in [(200, None), (429, Some(true))] {
        let response = send(&local.layer(handler()), to("/")).await;
        assert_eq!(
            (response.status().as_u16(), response.headers().get("ratelimit")),
            (status, None)
        );
        assert_eq!(notes.try_recv(), Ok((true, by_fallback, 0)));
    }

    let grpc = Request::post("/").header("content-type", "application/grpc").body(()).unwrap();
    let response = send(&layer(Fallback::Refuse).layer(handler()), grpc).await;
    assert_eq!(response.headers()["grpc-status"], "14");
    assert_eq!(response.headers()["grpc-message"], "the limit's server is unavailable");
}
