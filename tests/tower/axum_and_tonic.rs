//! The layer in real servers, on loopback.

use axum::{Router, routing::get};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

async fn serve(layer: RateLimitLayer) -> SocketAddr {
    let app = Router::new().route("/", get(|| async { "handled" })).layer(layer);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    server
}

async fn fetch(server: SocketAddr, client: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(server).await.unwrap(), String::new());
    let request = format!(
        "GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\nX-Forwarded-For: {client}\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn a_hundred_connections_to_axum_share_the_burst() {
    let server = serve(per_client("5/s", ClientAddress::new())).await;
    let responses =
        join_all((0..100).map(|n| async move { fetch(server, &format!("6.6.6.{n}")).await })).await;
    let (handled, refused): (Vec<_>, Vec<_>) =
        responses.iter().partition(|text| text.ends_with("handled"));
    assert_eq!(handled.len(), 5);
    assert!(
        refused
            .iter()
            .all(|text| text.starts_with("HTTP/1.1 429") && text.contains("retry-after: 1\r\n"))
    );
}

#[tokio::test]
async fn axum_gives_the_peer_so_that_a_proxy_is_known() {
    let address = ClientAddress::new().with_proxies("x-forwarded-for", ["127.0.0.1"]).unwrap();
    let server = serve(per_client("1/h", address)).await;
    for (client, is_handled) in
        [("192.0.2.1", true), ("192.0.2.2", true), ("6.6.6.6, 192.0.2.1", false)]
    {
        assert_eq!(fetch(server, client).await.ends_with("handled"), is_handled, "{client}");
    }
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn tonic_gives_the_peer_and_its_client_sees_resource_exhausted() {
    use tonic::transport::{Endpoint, Server, server::TcpIncoming};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let limiter =
        std::sync::Arc::new(KeyedLimiter::with_clock(quota("2/s"), ManualClock::new()).unwrap());
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let server = incoming.local_addr().unwrap();
    // Once around the whole server, and once around one service.
    let service = global("9/s").0.layer(tonic_health::server::health_reporter().1);
    let mut builder =
        Server::builder().layer(RateLimitLayer::per_client(limiter.clone(), ClientAddress::new()));
    tokio::spawn(builder.add_service(service).serve_with_incoming(incoming));

    let channel = Endpoint::new(format!("http://{server}")).unwrap().connect().await.unwrap();
    let mut client = HealthClient::new(global("1/s").0.outgoing().layer(channel));
    for _ in 0..2 {
        client.check(HealthCheckRequest::default()).await.unwrap();
    }
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (tonic::Code::ResourceExhausted, "rate limited"));
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "500");
    assert_eq!(limiter.available(&server.ip()), 0);
}

/// The manual's recipe. To tonic's health service, an unknown name is a failure.
#[cfg(feature = "tonic")]
#[tokio::test]
async fn only_failed_grpc_calls_count() {
    use tonic::Code;
    use tonic::transport::{Endpoint, Server, server::TcpIncoming};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let layer = global("2/h").0.with_refund(|response| response.status.is_success());
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = Endpoint::new(format!("http://{}", incoming.local_addr().unwrap())).unwrap();
    let service = tonic_health::server::health_reporter().1;
    tokio::spawn(Server::builder().layer(layer).add_service(service).serve_with_incoming(incoming));

    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let mut codes = Vec::new();
    for service in ["", "", "", "wrong", "", "wrong", "wrong", ""] {
        let reply = client.check(HealthCheckRequest { service: service.into() }).await;
        codes.push(reply.map_or_else(|status| status.code(), |_| Code::Ok));
    }
    let (ok, failed, refused) = (Code::Ok, Code::NotFound, Code::ResourceExhausted);
    assert_eq!(codes, [ok, ok, ok, failed, ok, failed, refused, refused]);
}
