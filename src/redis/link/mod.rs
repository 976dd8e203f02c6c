//! The way to the server that holds a key.
//!
//! Reconnecting and routing are done here, because the `redis` crate (as of 1.8) does not treat a
//! time-out as a failed connection, and a silent server gives no other sign:
//!
//! - Its `ConnectionManager` keeps a connection that has gone silent or leads to a demoted master,
//!   and cannot ask a Sentinel where to go next.
//! - Its cluster client keeps to a silent master after the replica is promoted. It holds up every
//!   key while it waits for one stalled node, and it sends any command again, a refund included.

mod background;
mod cluster;
mod connection;
mod node;
mod slots;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::io::tcp::TcpSettings;
use redis::{Cmd, ConnectionInfo, IntoConnectionInfo, RedisError, RedisResult, Value};
use tokio::time::{Instant, timeout_at};

use crate::error::SetupError;
use cluster::Cluster;
use connection::Connection;
use node::Node;
pub(super) use node::REST;

/// Work in the background gets this long, even if calls have a shorter deadline.
const MIN_BACKGROUND_TIME: Duration = Duration::from_secs(2);

pub(super) enum Link {
    Single(Node),
    Cluster(Arc<Cluster>),
    /// The user's connection, which mends itself, and may stand for many servers.
    Given(Box<dyn Connection>),
}

/// A command, and how it may be sent.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub(super) command: &'a Cmd,
    /// Whether it does no harm to run twice, as it may if it is sent again after a lost connection.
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
        Self::Given(Box::new(connection))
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
            Self::Single(node) => node.send(message, false).await,
            // Boxed, so that calls to a single server do not pay for the size of these futures.
            Self::Cluster(cluster) => Box::pin(cluster.send(name, message)).await,
            Self::Given(connection) => Box::pin(send_on(connection.as_ref(), message)).await,
        }
    }
}

async fn send_on(connection: &dyn Connection, message: Message<'_>) -> RedisResult<Value> {
    let send = || message.deadline.bound(connection.send(message.command, false));
    match send().await {
        // A `ConnectionManager` learns of a lost connection from the call that it fails.
        Err(error) if error.is_connection_dropped() && message.may_repeat => send().await,
        reply => reply,
    }
}

impl Deadline {
    pub(super) fn from_now(span: Duration) -> Self {
        Self { started: Instant::now(), span }
    }

    async fn bound<T>(self, reply: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
        let reply = timeout_at(self.started + self.span, reply).await;
        reply.unwrap_or_else(|_| Err(self.missed("no answer")))
    }

    fn missed(self, what: &str) -> RedisError {
        io::Error::new(io::ErrorKind::TimedOut, format!("{what} within {:?}", self.span)).into()
    }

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
