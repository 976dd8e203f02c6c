//! The tower layer on the Redis limiters, beside the same layer on the local ones.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, join3};
use http::request::Parts;
use http::{Request, Response};
use tickbucket::redis::Fallback;
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Limiter, PlanLimiter, TokioClock};
use tokio::time::{Instant, advance, sleep};
use tower::{Layer, ServiceExt, service_fn};

use super::mock_time::MockTime;
use super::*;

type Log = Arc<Mutex<Vec<String>>>;

/// A request's path is `/KEY/STATUS`, and the service answers with that status.
async fn get(layer: &RateLimitLayer, path: &str) -> Response<()> {
    let service = layer.layer(service_fn(|request: Request<()>| {
        let (_, status) = request.uri().path().rsplit_once('/').unwrap();
        ready(Ok::<_, Infallible>(Response::builder().status(status).body(()).unwrap()))
    }));
    service.oneshot(Request::get(path).body(()).unwrap()).await.unwrap()
}

fn key_of(request: &Parts) -> String {
    request.uri.path().split('/').nth(1).unwrap().into()
}

fn on_plans(limiter: impl Limiter<(String, Plan)>) -> RateLimitLayer {
    let (free, paid) = (plan("2/s; 3/min fixed"), plan("unlimited; 100/min"));
    RateLimitLayer::keyed(limiter, move |request| {
        let key = key_of(request);
        let plan = if key == "paid" { paid.clone() } else { free.clone() };
        (key, plan)
    })
}

fn observed(layer: RateLimitLayer) -> (RateLimitLayer, Log) {
    let log = Log::default();
    let shared = Arc::clone(&log);
    let layer = layer.with_observer(move |decision| {
        let (key, waited_millis) =
            (decision.key::<String>().unwrap(), decision.waited().as_millis());
        shared.lock().unwrap().push(match decision.denied() {
            Some(denied) => {
                format!("{key}: over {}", decision.quotas()[denied.quota_index().unwrap()])
            }
            None if decision.is_fallback() => format!("{key}: fallback"),
            None => format!("{key}: {waited_millis} ms"),
        });
    });
    (layer, log)
}

/// Sends each (milliseconds, path) through a local layer and one on Redis, which must give the same
/// responses and show the same decisions. It returns those.
async fn on_both(
    set_up: impl Fn(RateLimitLayer) -> RateLimitLayer,
    requests: &[(u64, &str)],
) -> (Vec<Response<()>>, Vec<String>) {
    let run = async |layer| {
        let ((layer, log), start, mut responses) =
            (observed(set_up(layer)), Instant::now(), vec![]);
        for &(at, path) in requests {
            advance(Duration::from_millis(at).saturating_sub(start.elapsed())).await;
            responses.push(get(&layer, path).await);
        }
        (responses, log.lock().unwrap().clone())
    };
    let server = Server::start();
    let local = run(on_plans(PlanLimiter::with_clock(TokioClock::new()))).await;
    let remote = run(on_plans(MockTime::new(&server).plan_limiter())).await;
    assert_eq!(format!("{remote:#?}"), format!("{local:#?}"));
    remote
}

fn statuses(responses: &[Response<()>]) -> Vec<u16> {
    responses.iter().map(|response| response.status().as_u16()).collect()
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_plan_has_the_same_headers_and_decisions_as_it_has_locally() {
    let requests = [0, 0, 0, 100, 2000, 2000, 2100].map(|at| (at, "/free/200"));
    let (responses, log) =
        on_both(|layer| layer, &[&requests[..], &[(2100, "/paid/200")]].concat()).await;
    assert_eq!(statuses(&responses), [200, 200, 429, 429, 200, 429, 429, 200]);
    assert_eq!([&log[2], &log[5]], ["free: over 2/s", "free: over 3/min fixed"]);
    let headers = responses[5].headers();
    assert_eq!(headers["retry-after"], "58");
    assert_eq!(headers["ratelimit-policy"], r#""default-1";q=2;w=1, "default-2";q=3;w=60"#);
    assert_eq!(
        headers["ratelimit"],
        r#""default-1";r=1;t=1;a=1;w=1, "default-2";r=0;t=58;a=0;w=58"#
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_plan_delays_and_rehearses_as_it_does_locally() {
    let (requests, max_wait) = ([(0, "/k/200"); 4], Duration::from_secs(5));
    let decisions = ["k: 0 ms", "k: 0 ms", "k: 500 ms", "k: over 3/min fixed"];
    let (responses, log) = on_both(|layer| layer.with_max_wait(max_wait), &requests).await;
    assert_eq!(statuses(&responses), [200, 200, 200, 429]);
    assert_eq!(log, decisions);

    let (responses, log) =
        on_both(|layer| layer.with_max_wait(max_wait).with_dry_run(true), &requests).await;
    assert!(responses.iter().all(|it| it.status() == 200 && it.headers().is_empty()));
    assert_eq!(log, decisions);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_response_that_earns_a_refund_costs_nothing_on_either_limiter() {
    let (server, plan) = (Server::start(), plan("2/day; 9/week"));
    // A refund that had to load its script first could be overtaken by the next request.
    plan_limiter(&server).available("any", &plan).await.unwrap();
    for (key, layer) in [
        ("lone", RateLimitLayer::keyed(limiter(&server, "2/day"), key_of)),
        (
            "plan",
            RateLimitLayer::keyed(plan_limiter(&server), move |it| (key_of(it), plan.clone())),
        ),
    ] {
        let (layer, mut responses) = (layer.with_refund(|response| response.status == 200), vec![]);
        for status in [200, 200, 200, 401, 200, 200, 401, 200, 200] {
            responses.push(get(&layer, &format!("/{key}/{status}")).await);
        }
        assert_eq!(statuses(&responses), [200, 200, 200, 401, 200, 200, 401, 429, 429], "{key}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_the_server_a_plan_says_503_or_shows_its_fallback() {
    let mut server = Server::start();
    server.stop();
    let response = get(&on_plans(plan_limiter(&server)), "/k/200").await;
    assert!(response.status() == 503 && !response.headers().contains_key("ratelimit"));

    let limiter = plan_limiter(&server).with_fallback(Fallback::Allow).unwrap();
    let (layer, log) = observed(on_plans(limiter));
    assert_eq!(get(&layer, "/k/200").await.status(), 200);
    assert_eq!(*log.lock().unwrap(), ["k: fallback"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_fallbacks_refusal_says_so_and_gives_no_numbers() {
    let mut server = Server::start();
    server.stop();
    let limiter = plan_limiter(&server).with_fallback(Fallback::Local(quota("5/day"))).unwrap();
    let (plan, log) = (plan("100/s; 100k/day fixed"), Arc::new(Mutex::new(Vec::new())));
    let shared = Arc::clone(&log);
    let layer = RateLimitLayer::keyed(limiter, move |it| (key_of(it), plan.clone())).with_observer(
        move |it| shared.lock().unwrap().push((it.is_fallback(), it.balances().len())),
    );
    for status in [200, 200, 200, 200, 200, 429] {
        let response = get(&layer, "/k/200").await;
        assert_eq!(response.status(), status);
        assert!(!response.headers().contains_key("ratelimit"));
        assert_eq!(response.headers().contains_key("retry-after"), status == 429);
    }
    assert_eq!(*log.lock().unwrap(), [(true, 0); 6]);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refund_after_midnight_gives_nothing_to_the_new_day() {
    let (server, text) = (Server::start(), "3/day fixed");
    for is_plan in [false, true] {
        let time = MockTime::new(&server);
        let layer = match is_plan {
            true => RateLimitLayer::keyed(time.plan_limiter(), move |it| (key_of(it), plan(text))),
            false => RateLimitLayer::keyed(time.limiter(text), key_of),
        };
        let layer = layer.with_refund(|response| response.status == 500);
        let slow_failure = layer.layer(service_fn(async |_: Request<()>| {
            sleep(SECOND * 10).await;
            Ok::<_, Infallible>(Response::builder().status(500).body(()).unwrap())
        }));
        let fail = || slow_failure.clone().oneshot(Request::get("/k").body(()).unwrap());
        let try_four = async |after| {
            sleep(after).await;
            statuses(&join_all([(); 4].map(|()| get(&layer, "/k/200"))).await)
        };
        advance(HOUR * 24 - SECOND).await;
        let (failed, before, after) =
            join3(join_all([fail(), fail(), fail()]), try_four(SECOND * 2), try_four(SECOND * 20))
                .await;
        assert!(failed.iter().all(|response| response.as_ref().unwrap().status() == 500));
        assert_eq!([before, after], [[200, 200, 200, 429], [429; 4]], "on a plan: {is_plan}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_crowd_that_waits_on_a_plan_costs_a_few_scripts_each() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("10/s; 1000/day fixed"));
    let layer = RateLimitLayer::keyed(limiter, move |it| (key_of(it), plan.clone()));
    let (layer, start) = (layer.with_max_wait(HOUR), Instant::now());
    let responses = join_all([(); 300].map(|()| get(&layer, "/k/200"))).await;
    assert_eq!((statuses(&responses), start.elapsed()), (vec![200; 300], SECOND * 29));
    assert!((300..=600).contains(&server.round_trips()), "{}", server.round_trips());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_gateways_share_a_limit_and_say_503_without_the_server() {
    let mut server = Server::start();
    let handler = service_fn(|_| async { Ok::<_, ()>(http::Response::new(())) });
    let peer = std::net::SocketAddr::from(([192, 0, 2, 1], 80));
    let from_peer = || Request::builder().extension(peer).body(()).unwrap();
    let gateways = [(); 3].map(|()| {
        RateLimitLayer::per_client(limiter(&server, "2/day"), ClientAddress::new()).layer(handler)
    });
    for (gateway, status, standing) in
        [(0, 200, ";r=1;t=43"), (1, 200, ";r=0;t=43"), (0, 429, ";r=0;t=43")]
    {
        let response = gateways[gateway].clone().oneshot(from_peer()).await.unwrap();
        assert!(
            response.status() == status
                && response.headers()["ratelimit"].to_str().unwrap().contains(standing),
            "{response:?}"
        );
    }
    let global = RateLimitLayer::global(limiter(&server, "2/day")).layer(handler);
    assert_eq!(global.oneshot(http::Request::new(())).await.unwrap().status(), 200);
    assert!(server.query::<bool>(&["EXISTS", "tickbucket:test:global"]));
    server.stop();
    let response = gateways[2].clone().oneshot(from_peer()).await.unwrap();
    assert!(response.status() == 503 && response.headers()["retry-after"] == "1");
}
