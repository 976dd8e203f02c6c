//! The layer on the manual clock, and through real servers on loopback.

mod axum_and_tonic;
mod client_address;
mod every_limiter;
mod faults;
mod observer;
mod own_headers;
mod own_limiter;
mod plan_waiting;
mod plans;
mod refunds;
mod setup;
mod standard_headers;
mod wait_layer;
mod waiting;

use std::convert::Infallible;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::ConnectInfo;
use http::{Request, Response};
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{KeyedLimiter, ManualClock, Plan, PlanLimiter, Quota, RateLimiter};
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceExt, service_fn};

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

/// One key under one plan.
fn planned(text: &str) -> (RateLimitLayer, ManualClock) {
    let (clock, plan) = (ManualClock::new(), plan(text));
    let limiter = PlanLimiter::with_clock(clock.clone());
    (RateLimitLayer::keyed(limiter, move |_| ((), plan.clone())), clock)
}

fn global(text: &str) -> (RateLimitLayer, ManualClock) {
    let clock = ManualClock::new();
    (RateLimitLayer::global(RateLimiter::with_clock(quota(text), clock.clone())), clock)
}

fn per_client(text: &str, address: ClientAddress) -> RateLimitLayer {
    RateLimitLayer::per_client(
        KeyedLimiter::with_clock(quota(text), ManualClock::new()).unwrap(),
        address,
    )
}

fn handler() -> BoxCloneService<Request<()>, Response<String>, Infallible> {
    BoxCloneService::new(service_fn(|_| async { Ok(Response::new("handled".into())) }))
}

fn request(peer: &str, headers: &[(&str, &[u8])]) -> Request<()> {
    let peer = SocketAddr::new(peer.parse().unwrap(), 1234);
    let start = Request::builder().extension(ConnectInfo(peer));
    headers
        .iter()
        .fold(start, |request, (name, value)| request.header(*name, *value))
        .body(())
        .unwrap()
}

fn to(uri: &str) -> Request<()> {
    Request::get(uri).body(()).unwrap()
}

async fn send<S: Service<Request<()>, Error: Debug> + Clone>(
    service: &S,
    request: Request<()>,
) -> S::Response {
    service.clone().oneshot(request).await.unwrap()
}

/// The status, `Retry-After`, `RateLimit` and `RateLimit-Policy`.
fn summary<B>(response: &Response<B>) -> String {
    let field = |name| {
        let lines = response.headers().get_all(name).iter().map(|value| value.to_str().unwrap());
        lines.collect::<Vec<_>>().join(", ")
    };
    let status = response.status().as_u16();
    format!(
        "{status} | {} | {} | {}",
        field("retry-after"),
        field("ratelimit"),
        field("ratelimit-policy")
    )
}
