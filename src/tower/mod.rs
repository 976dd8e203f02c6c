//! Middleware for axum, tonic and anything else that is built on tower and `http`. Needs the
//! `tower` feature, or for tonic the `tonic` feature.
//!
//! [`RateLimitLayer`] guards an HTTP service. [`WaitLayer`] paces a service of any other kind, such
//! as reqwest's client.
//!
//! ```
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tickbucket::tower::RateLimitLayer;
//!
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new("40/min burst 7".parse()?)?);
//!
//! // Give this to `axum::serve`. Without the peers' addresses, all clients would share one budget.
//! let service = app.into_make_service_with_connect_info::<SocketAddr>();
//! # Ok::<(), tickbucket::QuotaError>(())
//! ```

// `layer` is the builder, and `service` is what it makes. For each request, `settings` works out the cost
// and asks the limiter. `any_limiter` hides the limiter's type, and `backend` has the code for each kind
// of limiter. A request that may have to wait, or be refunded, gets a *bill*, and `admission` does the
// waiting. The limiter's answer is a `verdict`, from which `headers` and `refusal` make the response.
mod address;
mod admission;
mod aliases;
mod any_limiter;
mod backend;
mod decision;
mod headers;
mod layer;
mod policy;
mod refusal;
mod service;
mod settings;
mod structured;
mod verdict;
mod wait;

pub use address::ClientAddress;
pub use backend::{Backend, Global};
pub use decision::Decision;
pub use layer::{Outgoing, RateLimitLayer};
pub use service::RateLimit;
pub use wait::{Wait, WaitLayer};
