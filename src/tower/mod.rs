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

mod address;
mod admission;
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

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
type FunctionOf<In, Out> = dyn Fn(&In) -> Out + Send + Sync;
