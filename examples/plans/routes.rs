//! The two routes, and the limit in front of each.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request_with_state;
use axum::routing::{get, post};
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Clock, PlanLimiter};

use crate::config::{Customer, LiveConfig};

/// `GET /data`, under the plan of the customer whose API key it bears.
pub fn data(config: Arc<LiveConfig>, limiter: Arc<PlanLimiter<String, impl Clock>>) -> Router {
    // By name, so that a new API key is no new budget, and no secret is saved with the usage.
    let limit = RateLimitLayer::keyed(limiter, |request| {
        let customer: &Arc<Customer> = request.extensions.get().expect("`authenticate` runs first");
        (customer.name.clone(), customer.plan.clone())
    });
    Router::new()
        .route("/data", get(|| async { "data\n" }))
        .route_layer(limit)
        .route_layer(map_request_with_state(config, authenticate))
}

/// `POST /login/NAME`, which gives the API key for the password. Only failures count.
pub fn login(config: Arc<LiveConfig>, clock: impl Clock) -> Router {
    let (address, plans) = (ClientAddress::new(), Arc::clone(&config));
    let limit = RateLimitLayer::keyed(PlanLimiter::with_clock(clock), move |request| {
        (address.of(request), plans.get().failed_logins.clone())
    })
    .with_refund(|response| response.status.is_success());
    Router::new().route("/login/{name}", post(log_in)).route_layer(limit).with_state(config)
}

async fn authenticate(
    State(config): State<Arc<LiveConfig>>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let api_key = request.headers().get("x-api-key").and_then(|value| value.to_str().ok());
    let customer = api_key.and_then(|key| config.get().customers_by_api_key.get(key).cloned());
    request.extensions_mut().insert(customer.ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(request)
}

async fn log_in(
    State(config): State<Arc<LiveConfig>>,
    Path(name): Path<String>,
    password: String,
) -> Result<String, StatusCode> {
    (config.get().customers_by_api_key.iter())
        .find(|(_, customer)| customer.name == name && customer.password == password)
        .map(|(api_key, _)| format!("{api_key}\n"))
        .ok_or(StatusCode::UNAUTHORIZED)
}
