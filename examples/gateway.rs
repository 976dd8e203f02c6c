//! Serves `GET /` under a limit for each client: a quota, or a plan such as
//! `"10/s; 1000/day fixed"`.
//!
//! `cargo run --release --features tower --example gateway -- 127.0.0.1:3000 "40/min burst 7"`

use std::env;
use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use axum::{Router, routing::get};
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Plan, PlanLimiter};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> ExitCode {
    serve()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [address, plan] = &arguments[..] else {
        return Err(
            "usage: gateway ADDRESS QUOTA, as in: gateway 127.0.0.1:3000 \"40/min burst 7\"\n\
            QUOTA may be a plan of several, as in \"10/s; 1000/day fixed\""
                .into(),
        );
    };
    let plan: Plan = plan.parse()?;
    let (client, each_plan) = (ClientAddress::new(), plan.clone());
    let layer = RateLimitLayer::keyed(PlanLimiter::new(), move |request| {
        (client.of(request), each_plan.clone())
    });
    let app = Router::new().route("/", get(|| async { "hello\n" })).layer(layer);

    let listener = TcpListener::bind(address.trim())
        .await
        .map_err(|error| format!("cannot listen on {address}: {error}"))?;
    println!("http://{}/ allows each client {plan}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
