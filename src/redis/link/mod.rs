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
//! - `node` gets the server's connection from a `keeper`, and decides when to replace it.
//! - `connection` sends the command, and finds out if the connection is closed or has gone silent.

mod cluster;
mod connection;
mod deadline;
mod keeper;
mod node;
mod slots;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use redis::ConnectionAddr::{Tcp, TcpTls};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::io::tcp::{TcpSettings, socket2::TcpKeepalive};
use redis::{AsyncConnectionConfig, Client, Cmd, ConnectionInfo};
use redis::{IntoConnectionInfo, RedisError, RedisResult, Value};

use crate::error::SetupError;
use cluster::Cluster;
pub(super) use deadline::Deadline;
use deadline::failure;
pub(super) use keeper::REST;
use node::Node;
use slots::Address;

/// Load balancers forget idle connections, and say so only when the next command is on its way.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) enum Link {
    Single(Node),
    Cluster(Cluster),
}

impl Link {
    pub(super) fn single(url: &str) -> Result<Self, SetupError> {
        let info = read_url(url)?;
        Ok(Self::connector(move || connect_to(info.clone())))
    }

    /// Every node is reached with the login and TLS settings of the first URL.
    pub(super) fn cluster(urls: &[impl AsRef<str>]) -> Result<Self, SetupError> {
        let infos = urls.iter().map(|url| read_url(url.as_ref())).collect::<Result<Vec<_>, _>>()?;
        let logins = infos.iter().map(ConnectionInfo::redis_settings);
        let logins = BTreeSet::from_iter(logins.map(|login| (login.username(), login.password())));
        if logins.len() > 1 {
            return Err(SetupError::new("the cluster's URLs differ in their login".into()));
        }
        let seeds = Vec::from_iter(infos.iter().map(|info| info.addr().to_string()));
        Self::cluster_connector(&seeds, move |node_host, node_port| {
            let mut addr = infos[0].addr().clone();
            if let Tcp(host, port) | TcpTls { host, port, .. } = &mut addr {
                (*host, *port) = (node_host, node_port);
            }
            connect_to(infos[0].clone().set_addr(addr))
        })
    }

    /// The user's connection cannot be replaced, so "connecting again" gives the same one.
    pub(super) fn given(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::connector(move || std::future::ready(Ok(connection.clone())))
    }

    pub(super) fn connector<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self::Single(Node::new(connect))
    }

    pub(super) fn cluster_connector<C, F>(
        seeds: &[impl AsRef<str>],
        connect: impl Fn(String, u16) -> F + Send + Sync + 'static,
    ) -> Result<Self, SetupError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        let seeds = seeds.iter().map(|seed| Address::read(seed.as_ref().trim()));
        let is_host =
            |seed: &Address| !seed.host.is_empty() && !seed.host.contains(['/', '@', ',']);
        let seeds = seeds.map(|seed| seed.filter(is_host)).collect::<Option<Vec<_>>>();
        let seeds = seeds.filter(|seeds| !seeds.is_empty()).ok_or_else(|| {
            SetupError::new("a cluster needs one or more nodes, each with a plain host:port".into())
        })?;
        let connect = Arc::new(connect);
        Ok(Self::Cluster(Cluster::new(seeds, move |Address { host, port }| {
            let connect = Arc::clone(&connect);
            Node::new(move || connect(host.to_string(), port))
        })))
    }

    /// The reply of the server that holds the key called `name`. A command that may have run is never
    /// sent again.
    pub(super) async fn send(
        &self,
        name: &str,
        command: &Cmd,
        deadline: Deadline,
    ) -> RedisResult<Value> {
        match self {
            Self::Single(node) => node.send(command, false, deadline).await.map_err(explain),
            // Boxed, so that calls to a single server do not pay for the size of this future.
            Self::Cluster(cluster) => Box::pin(cluster.send(name, command, deadline)).await,
        }
    }
}

/// A cluster's node redirects a call for another node's key, and only a cluster's link can follow.
fn explain(error: RedisError) -> RedisError {
    let advice = "the server is a node of a cluster, so make the limiter with `cluster`";
    if error.redirect_node().is_some() { failure(format!("{advice}: {error}")) } else { error }
}

async fn connect_to(info: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    // The calls' deadlines take the place of the `redis` crate's time-outs.
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

fn read_url(url: &str) -> Result<ConnectionInfo, SetupError> {
    // The message leaves the URL out, since it may hold a password.
    let advice = "cannot use the Redis URL, which should look like redis://host:6379";
    let info = url.trim().into_connection_info();
    let info = info.map_err(|error| SetupError::new(format!("{advice}: {error}")))?;
    // Nagle's algorithm would hold a call back until the one before it is acknowledged.
    let tcp = TcpSettings::default().set_nodelay(true);
    Ok(info.set_tcp_settings(tcp.set_keepalive(TcpKeepalive::new().with_time(KEEPALIVE))))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_connection_made_from_a_url_sends_at_once_and_is_kept_alive() {
        let info = super::read_url("redis://127.0.0.1").unwrap();
        assert!(info.tcp_settings().nodelay() && info.tcp_settings().keepalive().is_some());
    }
}
