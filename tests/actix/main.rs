//! The recipe in `docs/recipes.md`. `tests/links.rs` checks that the two are the same.

use std::net::{IpAddr, Ipv6Addr};
use tickbucket::KeyedLimiter;

/// `Err` holds the value for `Retry-After`, or `None` if waiting will not help.
fn check(limiter: &KeyedLimiter<IpAddr>, peer: IpAddr) -> Result<(), Option<u64>> {
    // An IPv6 client can send from any address in its /64, so the whole /64 is one key.
    let client = match peer.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        ipv4 => ipv4,
    };
    // Rounded up, so that a client which waits as it is told does not come back too early.
    let whole_seconds = |wait: std::time::Duration| wait.as_secs_f64().ceil() as u64;
    limiter.try_acquire(&client).map_err(|denied| denied.retry_after().map(whole_seconds))
}

use actix_web::body::{BoxBody, MessageBody};
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::middleware::{Next, from_fn};
use actix_web::{App, Error, HttpResponse, HttpServer, web};

async fn limit(
    limiter: web::Data<KeyedLimiter<IpAddr>>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> Result<ServiceResponse<BoxBody>, Error> {
    let peer = request.peer_addr().map_or(Ipv6Addr::UNSPECIFIED.into(), |peer| peer.ip());
    let Err(retry_after) = check(&limiter, peer) else {
        return Ok(next.call(request).await?.map_into_boxed_body());
    };
    let mut refusal = HttpResponse::TooManyRequests();
    if let Some(seconds) = retry_after {
        refusal.insert_header(("retry-after", seconds));
    }
    Ok(request.into_response(refusal))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Made outside the closure, which runs once for each worker, so that the workers share one limiter.
    let limiter = web::Data::new(KeyedLimiter::<IpAddr>::new("40/min burst 7".parse()?)?);
    let app = move || {
        let hello = web::get().to(|| async { "hello" });
        App::new().app_data(limiter.clone()).wrap(from_fn(limit)).route("/", hello)
    };
    Ok(HttpServer::new(app).bind("127.0.0.1:3000")?.run().await?)
}

#[actix_web::test]
async fn a_client_over_its_limit_gets_a_429_and_others_do_not() {
    use actix_web::test::{TestRequest, call_service, init_service};

    let limiter = web::Data::new(KeyedLimiter::<IpAddr>::new("1/h".parse().unwrap()).unwrap());
    let hello = web::get().to(|| async { "hello" });
    let app = init_service(App::new().app_data(limiter).wrap(from_fn(limit)).route("/", hello)).await;
    for (peer, status) in [("192.0.2.1:1", 200), ("192.0.2.1:2", 429), ("192.0.2.2:1", 200)] {
        let request = TestRequest::get().peer_addr(peer.parse().unwrap()).to_request();
        let response = call_service(&app, request).await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers().contains_key("retry-after"), status == 429);
    }
}
