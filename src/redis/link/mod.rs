//! The way to the server that holds a key.
//!
//! Reconnecting and routing are done here, because the `redis` crate (as of 1.8) does not treat a
//! time-out as a failed connection, and a silent server gives no other sign:
//!
//! - Its `ConnectionManager` keeps a connection that has gone silent or leads to a demoted master,
//!   and cannot ask a Sentinel where to go next.
//! - Its cluster client keeps to a silent master after the replica is promoted. It holds up every
//!   key while it waits for one stalled node, and it sends any command again, a refund included.
//!
//! A call passes through these parts, in this order:
//!
//! - `cluster` picks the server that holds the key, with the help of `slots`. A link to a single
//!   server skips this part.
//! - `node` holds one server's connection, and decides when to replace it. `connect` makes the new
//!   connection, in a task from `background`.
//! - `watch` sends the command on a `connection`, and finds out if the connection has gone silent.

mod background;
mod cluster;
mod connect;
mod connection;
mod message;
mod node;
mod slots;
mod watch;

use std::sync::Arc;

use redis::aio::ConnectionLike;
use redis::io::tcp::TcpSettings;
use redis::{ConnectionInfo, IntoConnectionInfo, RedisError, RedisResult, Value};

use crate::error::SetupError;
use cluster::Cluster;
use message::failure;
pub(super) use message::{Deadline, Message};
use node::Node;
pub(super) use node::REST;

pub(super) enum Link {
    Single(Node),
    Cluster(Arc<Cluster>),
}

impl Link {
    pub(super) fn single(url: &str) -> Result<Self, SetupError> {
        Ok(Self::Single(Node::at(read_url(url)?)))
    }

    pub(super) fn cluster(urls: &[impl AsRef<str>]) -> Result<Self, SetupError> {
        let seeds = urls.iter().map(|url| read_url(url.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self::Cluster(Arc::new(Cluster::new(seeds)?)))
    }

    pub(super) fn given(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::Single(Node::given(connection))
    }

    pub(super) fn connector<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self::Single(Node::new(connect))
    }

    /// The reply of the server that holds the key called `name`.
    pub(super) async fn send(&self, name: &str, message: Message<'_>) -> RedisResult<Value> {
        match self {
            Self::Single(node) => node.send(message, false).await.map_err(explain_redirection),
            // Boxed, so that calls to a single server do not pay for the size of this future.
            Self::Cluster(cluster) => Box::pin(cluster.send(name, message)).await,
        }
    }
}

/// A cluster's node redirects a call for another node's key, and only a cluster's link can follow.
fn explain_redirection(error: RedisError) -> RedisError {
    match error.code() {
        Some("MOVED" | "ASK") => failure(format!(
            "the server is a node of a cluster, so make the limiter with `cluster`: {error}"
        )),
        _ => error,
    }
}

fn read_url(url: &str) -> Result<ConnectionInfo, SetupError> {
    // The message leaves the URL out, since it may hold a password.
    let info = url.trim().into_connection_info().map_err(|error| {
        SetupError::new(format!(
            "cannot use the Redis URL, which should look like redis://host:6379: {error}"
        ))
    })?;
    // Nagle's algorithm would hold a call back until the one before it is acknowledged.
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_connection_made_from_a_url_sends_at_once() {
        assert!(super::read_url("redis://127.0.0.1").unwrap().tcp_settings().nodelay());
    }
}
