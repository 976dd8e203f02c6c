//! The routes that need an API key.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::middleware::map_request_with_state;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use serde_json::{Value, json};
use tickbucket::{Clock, Plan};

use crate::config::{Customer, LiveConfig};
use crate::ledger::Ledger;

/// `GET /data` costs one permit. `GET /broken` stands for any request that fails, and so is refunded.
/// `GET /usage` is free, so a customer who has run out can still see when there will be more.
pub fn routes(config: Arc<LiveConfig>, ledger: Ledger<impl Clock>) -> Router {
    let limit = ledger.layer(name_and_plan).with_refund(|reply| reply.status.is_server_error());
    Router::new()
        .route("/data", get(|| async { "data\n" }))
        .route("/broken", get(|| async { StatusCode::INTERNAL_SERVER_ERROR }))
        // A layer covers the routes above it, and the last layer runs first.
        .route_layer(limit)
        .route("/usage", get(usage))
        .route_layer(map_request_with_state(config, authenticate))
        .with_state(ledger)
}

/// Turns strangers away before they reach the limiter, so that only customers hold places in it.
async fn authenticate(
    State(config): State<Arc<LiveConfig>>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let api_key = request.headers().get("x-api-key").and_then(|value| value.to_str().ok());
    let customer = api_key.and_then(|key| config.get().customers_by_api_key.get(key).cloned());
    request.extensions_mut().insert(customer.ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(request)
}

/// By name, so that a new API key is no new budget, and no secret is saved with the usage.
fn name_and_plan(request: &Parts) -> (String, Plan) {
    let customer: &Arc<Customer> = request.extensions.get().expect("`authenticate` runs first");
    (customer.name.clone(), customer.plan.clone())
}

/// A JSON list, with an entry for each of the customer's quotas that has a limit. Only a fixed window,
/// such as the month, has an end.
async fn usage(
    State(ledger): State<Ledger<impl Clock>>,
    Extension(customer): Extension<Arc<Customer>>,
) -> Result<impl IntoResponse, StatusCode> {
    let balances = ledger.balances(&customer).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let seconds = |wait: Duration| wait.as_secs_f64().ceil() as u64;
    let page: Value = (customer.plan.quotas().iter().zip(balances))
        .filter(|(quota, _)| quota.rate().is_finite())
        .map(|(quota, balance)| {
            json!({
                "quota": quota.to_string(),
                "used": balance.used(),
                "remaining": balance.remaining(),
                "full_after_seconds": seconds(balance.full_after()),
                "window_ends_after_seconds": balance.window_ends_after().map(seconds),
            })
        })
        .collect();
    Ok(([(CONTENT_TYPE, "application/json")], format!("{page:#}\n")))
}
