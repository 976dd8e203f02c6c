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
//! // Give this to `axum::serve`. Without the peers' addresses, every request would get a 500.
//! let service = app.into_make_service_with_connect_info::<SocketAddr>();
//! # Ok::<(), tickbucket::QuotaError>(())
//! ```

// This module uses only the crate's public API, except to make a `SetupError`.
//
// `layer` is the builder, and `service` is what it makes. For each request, `settings` goes through `gate`
// to the limiter. A request that needs a wait, a trip or a refund gets a `bill`. From the limiter's receipt,
// `headers` and `refusal` make the response. `wait` is the other layer, which has only a gate.
mod address;
mod bill;
mod decision;
mod future;
mod gate;
mod grpc;
mod headers;
mod layer;
mod policy;
mod refusal;
mod service;
mod settings;
mod structured;
mod wait;

pub use address::ClientAddress;
pub use decision::Decision;
pub use future::ResponseFuture;
pub use layer::{Outgoing, RateLimitLayer};
pub use service::RateLimit;
pub use wait::{Wait, WaitLayer};
