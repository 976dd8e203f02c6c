//! Middleware for axum, tonic and anything else that is built on tower and `http`. Needs the
//! `tower` feature, or for tonic the `tonic` feature.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tickbucket::tower::RateLimitLayer;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new("40/min burst 7".parse()?)?);
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! // Without the peers' addresses, all clients would share one budget.
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(())
//! # }
//! ```

mod address;
mod backend;
mod headers;
mod layer;
mod service;

pub use address::ClientAddress;
pub use backend::{Backend, Global};
pub use layer::{Outgoing, RateLimitLayer};
pub use service::RateLimit;

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;
