//! Serves `GET /` under a limit for each client: a quota, or a plan such as
//! `"10/s; 1000/day fixed"`.
//!
//! `cargo run --release --features tower --example gateway -- 127.0.0.1:3000 "40/min burst 7"`
//!
//! Under `1000/day fixed`, each new address holds a place in the limiter until midnight. `docs/keyed.md`
//! says how to size the cap for that, and `examples/plans` keeps strangers apart from customers.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::{env, io};

use axum::{Router, routing::get};
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Plan, PlanLimiter};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> ExitCode {
    run()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [address, plan] = &arguments[..] else {
        return Err(
            "usage: gateway ADDRESS QUOTA, as in: gateway 127.0.0.1:3000 \"40/min burst 7\"\n\
            QUOTA may be a plan of several, as in \"10/s; 1000/day fixed\""
                .into(),
        );
    };
    let plan: Plan = plan.parse()?;
    let listener = TcpListener::bind(address.trim())
        .await
        .map_err(|error| format!("cannot listen on {address}: {error}"))?;
    println!("http://{}/ allows each client {plan}", listener.local_addr()?);
    Ok(serve(listener, plan).await?)
}

async fn serve(listener: TcpListener, plan: Plan) -> io::Result<()> {
    let client = ClientAddress::new();
    let layer = RateLimitLayer::keyed(PlanLimiter::new(), move |request| {
        (client.of(request), plan.clone())
    });
    let app = Router::new().route("/", get(|| async { "hello\n" })).layer(layer);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}

#[tokio::test]
async fn it_enforces_a_quota_or_a_plan() {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for (text, policy) in [
        ("40/day burst 2", r#""default";q=40;w=86400"#),
        ("9/h; 2/day", r#""default-1";q=9;w=3600, "default-2";q=2;w=86400"#),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(serve(listener, text.parse().unwrap()));
        for status in [200, 200, 429] {
            let response = client.get(&url).send().await.unwrap();
            assert_eq!(response.status(), status);
            assert_eq!(response.headers()["ratelimit-policy"], policy);
        }
    }
}
