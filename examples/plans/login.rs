//! The one route that is open to strangers.
//!
//! Failed logins are counted in a limiter of their own, which stays in this process even when usage
//! is on Redis. So however many addresses strangers come from, they fill neither the customers'
//! limiter nor the Redis server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use tickbucket::tower::{ClientAddress, RateLimitLayer};
use tickbucket::{Clock, PlanLimiter};

use crate::config::LiveConfig;

/// What a failed login counts against.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Budget {
    Address(IpAddr),
    /// `None` stands for every name that is no customer's.
    Account(Option<String>),
}

/// `POST /login/NAME`, which gives the API key for the password. Only failures count.
///
/// The limiter's own cap would refuse every new address once strangers had filled it, a customer's
/// too. So past `max_addresses`, a new address uses the budget of the account that it asks for.
/// Memory and guesses stay bounded, and only guesses at that very account can hold its owner up.
pub fn routes(config: Arc<LiveConfig>, clock: impl Clock, max_addresses: usize) -> Router {
    let limiter = Arc::new(PlanLimiter::with_clock(clock).with_max_keys(usize::MAX));
    let (client, live_config) = (ClientAddress::new(), Arc::clone(&config));
    let limit = RateLimitLayer::keyed(Arc::clone(&limiter), move |request| {
        let (config, address) = (live_config.get(), Budget::Address(client.of(request)));
        let plan = config.failed_logins.clone();
        let has_failed = || {
            limiter.balances(&address, &plan).iter().any(|balance| !balance.full_after().is_zero())
        };
        if limiter.len() < max_addresses || has_failed() {
            return (address, plan);
        }
        let asked_for = request.uri.path().trim_start_matches("/login/");
        let mut names = config.customers_by_api_key.values().map(|customer| &customer.name);
        (Budget::Account(names.find(|name| *name == asked_for).cloned()), plan)
    })
    .with_refund(|response| response.status.is_success());
    Router::new().route("/login/{name}", post(log_in)).route_layer(limit).with_state(config)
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
