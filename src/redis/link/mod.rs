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
mod node;
mod slots;
mod watch;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::io::tcp::TcpSettings;
use redis::{Cmd, ConnectionInfo, IntoConnectionInfo, RedisError, RedisResult, Value};
use tokio::time::Instant;

use crate::error::SetupError;
use cluster::Cluster;
use node::Node;
pub(super) use node::REST;

/// See [`Deadline::background_span`].
const MIN_BACKGROUND_TIME: Duration = Duration::from_secs(2);

pub(super) enum Link {
    Single(Node),
    Cluster(Arc<Cluster>),
}

/// A command, and how it may be sent.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub(super) command: &'a Cmd,
    /// Whether the command does no harm if it runs twice. Only such a command is sent again when a
    /// connection is lost before the reply, since the server may have run the first sending.
    pub(super) may_repeat: bool,
    pub(super) deadline: Deadline,
}

/// The time that a call gives the server.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    pub(super) started: Instant,
    pub(super) span: Duration,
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

impl Deadline {
    pub(super) fn from_now(span: Duration) -> Self {
        Self { started: Instant::now(), span }
    }

    fn end(self) -> Instant {
        self.started + self.span
    }

    fn unanswered(self) -> RedisError {
        self.missed("no answer")
    }

    fn missed(self, what: &str) -> RedisError {
        io::Error::new(io::ErrorKind::TimedOut, format!("{what} within {:?}", self.span)).into()
    }

    /// The time between attempts to connect, and the time that a node gets to answer a survey. It
    /// is the deadline, but at least 2 s: a deadline that suits one round trip is too short for these.
    fn background_span(self) -> Duration {
        self.span.max(MIN_BACKGROUND_TIME)
    }
}

fn failure(cause: impl Into<String>) -> RedisError {
    io::Error::other(cause.into()).into()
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
