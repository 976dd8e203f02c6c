//! Strangers take no place from a customer.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::Request;
use tower::ServiceExt;

use super::*;
use crate::config::LiveConfig;
use crate::login;

#[tokio::test]
async fn an_unknown_api_key_leaves_nothing_in_the_limiter() {
    let machine = Machine::new("unknown");
    let api = machine.start().await;
    for stranger in 0..20 {
        assert_eq!(api.data(&format!("key-{stranger}")).await.status(), 401);
    }
    assert_eq!(api.log_in("guess").await.status(), 401);
    api.server.save().unwrap();
    assert_eq!(fs::read_to_string(machine.folder.join("usage.toml")).unwrap(), "usage = []\n");
}

#[tokio::test]
async fn a_customer_logs_in_while_strangers_hold_every_address() {
    let machine = Machine::new("addresses");
    let config = Arc::new(LiveConfig::load(&machine.folder.join("plans.toml")).unwrap());
    let app = login::routes(config, machine.clock.clone(), 10);
    let log_in = async |host: u8, name: &str, password: &'static str| {
        let peer = ConnectInfo(SocketAddr::from(([192, 0, 2, host], 4000)));
        let request = Request::post(format!("/login/{name}")).extension(peer);
        app.clone().oneshot(request.body(Body::from(password)).unwrap()).await.unwrap().status()
    };
    for _ in 0..5 {
        assert_eq!(log_in(0, "hobby", "guess").await, 401);
    }
    // Nine more addresses get a place. The rest share five guesses at the shop, and five at names
    // that are nobody's.
    let mut guesses = 0;
    for host in 1..100 {
        let name = if host % 2 == 0 { "shop".into() } else { format!("nobody-{host}") };
        guesses += usize::from(log_in(host, &name, "guess").await == 401);
    }
    assert_eq!(guesses, 9 + 5 + 5);
    assert_eq!(log_in(200, "hobby", "hobby-password").await, 200);
    assert_eq!(log_in(0, "hobby", "guess").await, 429);
}
