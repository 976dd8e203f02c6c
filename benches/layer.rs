//! The layer beside tower_governor's: requests a second, with no network.
//!
//! `cargo bench --features tower --bench layer`

mod support;

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::{Router, routing::get};
use http::{Request, Response};
use support::{Subject, median, paired, ratio, run};
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Plan, PlanLimiter, Quota};
use tower::{Layer, Service, service_fn};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};

const CLIENTS: u32 = 10_000;
/// With one permit a minute, this grants every request of a run.
const GRANTING_BURST: u32 = 10_000_000;
const REFUSING_BURST: u32 = 1;

fn handle(_: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    ready(Ok(Response::new(Body::empty())))
}

fn router() -> Router {
    Router::new().route("/", get(|| ready(())))
}

/// Makes a request, and says whether it was granted.
fn send<S: Service<Request<Body>, Response = Response<Body>>>(
    service: &mut S,
    client: u32,
) -> bool {
    let mut request = Request::new(Body::empty());
    let peer = SocketAddr::from((Ipv4Addr::from(client), 1234));
    request.extensions_mut().insert(ConnectInfo(peer));
    let context = &mut Context::from_waker(Waker::noop());
    assert!(service.poll_ready(context).is_ready());
    let Poll::Ready(Ok(response)) = pin!(service.call(black_box(request))).poll(context) else {
        panic!("nothing here waits or fails");
    };
    black_box(response).status().is_success()
}

fn random_clients<S>(service: S, burst: u32) -> Subject
where
    S: Service<Request<Body>, Response = Response<Body>> + Clone + Sync + 'static,
{
    some_clients(service, burst, CLIENTS)
}

/// Each thread sends from clients drawn at random, all of which are known to the limiter.
fn some_clients<S>(mut service: S, burst: u32, clients: u32) -> Subject
where
    S: Service<Request<Body>, Response = Response<Body>> + Clone + Sync + 'static,
{
    assert!((0..clients).all(|client| send(&mut service, client)));
    let mut seed = 0;
    Box::new(move |load| {
        seed += load.threads as u64;
        let run = run(load, |thread| {
            let mut random = fastrand::Rng::with_seed(seed + thread as u64);
            let mut service = service.clone();
            move || send(&mut service, random.u32(..clients))
        });
        assert!(
            burst == REFUSING_BURST || run.grants == run.calls(),
            "refused where it should grant"
        );
        run
    })
}

fn main() {
    let ours = |burst| RateLimitLayer::new(Quota::per_minute(1).with_burst(burst)).unwrap();
    let ours_with_plan = || {
        let plan: Plan = format!("1/min burst {GRANTING_BURST}; 1G/day fixed").parse().unwrap();
        let address = ClientAddress::new();
        RateLimitLayer::keyed(PlanLimiter::new(), move |request| {
            (address.of(request), plan.clone())
        })
    };
    let config = |burst| {
        let mut config = GovernorConfigBuilder::default();
        config.period(Duration::from_secs(60)).burst_size(burst);
        config
    };
    // Ours says where the client stands by default, so its like is tower_governor with `use_headers`.
    let rival = |burst| GovernorLayer::new(config(burst).use_headers().finish().unwrap());
    let silent_rival = |burst| GovernorLayer::new(config(burst).finish().unwrap());

    let (handler, grant, refuse) = (service_fn(handle), GRANTING_BURST, REFUSING_BURST);
    let cases = [
        (
            "granted",
            random_clients(ours(grant).layer(handler), grant),
            random_clients(rival(grant).layer(handler), grant),
        ),
        (
            "refused",
            random_clients(ours(refuse).layer(handler), refuse),
            random_clients(rival(refuse).layer(handler), refuse),
        ),
        (
            "granted, in an axum router",
            random_clients(router().layer(ours(grant)), grant),
            random_clients(router().layer(rival(grant)), grant),
        ),
        (
            "granted, a plan of two against one quota",
            random_clients(ours_with_plan().layer(handler), grant),
            random_clients(rival(grant).layer(handler), grant),
        ),
        (
            "granted, both with no headers",
            random_clients(ours(grant).with_headers(|_, _| {}).layer(handler), grant),
            random_clients(silent_rival(grant).layer(handler), grant),
        ),
        (
            "one client floods",
            some_clients(ours(refuse).layer(handler), refuse, 1),
            some_clients(rival(refuse).layer(handler), refuse, 1),
        ),
    ];

    let (mut criterion, mut table) = (support::criterion(), String::new());
    for (name, mut ours, mut rival) in cases {
        let mut group = criterion.benchmark_group(name);
        for threads in support::thread_counts() {
            let pairs = paired(&mut group, "tickbucket", threads, &mut ours, &mut rival);
            if !pairs.is_empty() {
                let millions = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e6;
                table +=
                    &format!("| {name} | {threads} | {millions:.1} | {:.2} |\n", ratio(&pairs));
            }
        }
    }
    println!(
        "\n| Request | Threads | M requests/s | × tower_governor |\n|---|--:|--:|--:|\n{table}"
    );
}
