//! One server's connection: made when first needed, and made again after a failure.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{AsyncConnectionConfig, Client, ConnectionInfo, RedisError, RedisResult, Value};
use tokio::time::Instant;

use super::background::Background;
use super::connect::{Connector, connect};
use super::connection::Connection;
use super::message::{Deadline, Message};
use super::watch::WatchedConnection;
use crate::sync::lock;

/// After a failure, calls fail at once for this long, so that a flood does not meet a sick server.
pub(in crate::redis) const REST: Duration = Duration::from_millis(100);

/// The work of making one connection, which holds the connection once it is made.
type Connecting = Background<Arc<WatchedConnection>>;

pub(in crate::redis) struct Node {
    connector: Arc<Connector>,
    /// Whether the connection is the user's, and reconnects by itself when it breaks.
    mends_itself: bool,
    phase: Mutex<NodePhase>,
}

enum NodePhase {
    /// The next call connects.
    Closed,
    /// Calls fail with `cause`. The first call after `until` connects.
    Resting { until: Instant, cause: RedisError },
    /// Calls use this connection, or wait while it is being made.
    InUse(Arc<Connecting>),
}

impl Node {
    pub(super) fn new<C, F>(connector: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: Connection + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        let connector: Arc<Connector> = Arc::new(move || {
            let attempt = connector();
            Box::pin(async { Ok(Box::new(attempt.await?) as Box<dyn Connection>) })
        });
        Self { connector, mends_itself: false, phase: Mutex::new(NodePhase::Closed) }
    }

    pub(super) fn at(info: ConnectionInfo) -> Self {
        Self::new(move || {
            let client = Client::open(info.clone());
            // The calls' deadlines take the place of the `redis` crate's time-outs.
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            async move { client?.get_multiplexed_async_connection_with_config(&config).await }
        })
    }

    /// A node on the user's connection, which cannot be replaced. If that connection goes silent,
    /// "connecting" is waiting for it to answer a probe. Calls are not sent meanwhile, since the
    /// `redis` crate keeps a record of every command that has had no reply.
    pub(super) fn given(connection: impl Connection + Clone + 'static) -> Self {
        let first = Background::done(WatchedConnection::new(Box::new(connection.clone())));
        let node = Self::new(move || {
            let connection = connection.clone();
            async move {
                match connection.probe().await {
                    Err(error) if error.is_timeout() => Err(error),
                    _ => Ok(connection),
                }
            }
        });
        Self { mends_itself: true, phase: Mutex::new(NodePhase::InUse(first)), ..node }
    }

    /// Sends the message, and sends it once more if the connection turns out to have broken and a
    /// second sending is safe.
    pub(super) async fn send(&self, message: Message<'_>, is_asking: bool) -> RedisResult<Value> {
        let mut is_first_try = true;
        loop {
            let connecting = self.connecting(message.deadline)?;
            // A connection from before this call may have broken long ago, on a server that is well
            // now. One that breaks as soon as it is made shows a sick server.
            let may_be_stale = is_first_try && connecting.has_ended();
            let (error, may_resend) = match send_on(&connecting, message, is_asking).await {
                Ok(reply) => return Ok(reply),
                Err(failed) => failed,
            };
            if let Some((_, cause)) = lasting_failure(&connecting) {
                self.replace(&connecting, NodePhase::resting(cause));
                return Err(error);
            }
            if is_broken(&error) && !self.mends_itself {
                let next =
                    if may_be_stale { NodePhase::Closed } else { NodePhase::resting(&error) };
                self.replace(&connecting, next);
            }
            if !(may_be_stale && may_resend) {
                return Err(error);
            }
            is_first_try = false;
        }
    }

    /// The connection that a call is to use, or the failure that the node is resting from.
    fn connecting(&self, deadline: Deadline) -> RedisResult<Arc<Connecting>> {
        let mut phase = lock(&self.phase);
        match &*phase {
            NodePhase::InUse(connecting) => match lasting_failure(connecting) {
                None => return Ok(Arc::clone(connecting)),
                // No caller stayed to hear of this failure. The rest starts now, so that this call
                // reports it. A failure more than a deadline old says too little about the server.
                Some((found, cause)) if found.elapsed() < deadline.span => {
                    let cause = cause.clone();
                    *phase = NodePhase::resting(&cause);
                    return Err(cause);
                }
                Some(_) => {}
            },
            NodePhase::Resting { until, cause } if Instant::now() < *until => {
                return Err(cause.clone());
            }
            NodePhase::Resting { .. } | NodePhase::Closed => {}
        }
        let connection = connect(Arc::clone(&self.connector), deadline.background_span());
        let connecting = Background::spawn(async { connection.await.map(WatchedConnection::new) });
        *phase = NodePhase::InUse(Arc::clone(&connecting));
        Ok(connecting)
    }

    fn replace(&self, failed: &Arc<Connecting>, next: NodePhase) {
        let mut phase = lock(&self.phase);
        // A late failure of an old connection must not close its successor.
        if matches!(&*phase, NodePhase::InUse(current) if Arc::ptr_eq(current, failed)) {
            *phase = next;
        }
    }
}

impl NodePhase {
    fn resting(cause: &RedisError) -> Self {
        Self::Resting { until: Instant::now() + REST, cause: cause.clone() }
    }
}

/// The reply. Or else the error, and whether the message may be sent again on another connection.
async fn send_on(
    connecting: &Connecting,
    message: Message<'_>,
    is_asking: bool,
) -> Result<Value, (RedisError, bool)> {
    let connection = connecting.wait(message.deadline).await.map_err(|error| (error, false))?;
    // A message that must not run twice can be sent only once, so check first that the connection is open.
    if !message.may_repeat
        && let Some(error) = connection.closed_error()
    {
        return Err((error, true));
    }
    connection.send(message, is_asking).await.map_err(|error| {
        let may_resend =
            was_turned_away(&error) || (message.may_repeat && error.is_connection_dropped());
        (error, may_resend)
    })
}

/// When and why connecting failed, or the connection was found silent.
fn lasting_failure(connecting: &Connecting) -> Option<(Instant, &RedisError)> {
    connecting.failure().or_else(|| connecting.value()?.silence())
}

/// Whether the connection is of no more use. An error with no code did not come from the server.
fn is_broken(error: &RedisError) -> bool {
    was_turned_away(error) || (error.code().is_none() && !error.is_timeout())
}

/// Whether the server changed nothing, because it is master no more or the login has lapsed.
fn was_turned_away(error: &RedisError) -> bool {
    // Before Redis 7, an error inside a script has its own code only in its text.
    matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "NOAUTH"))
        || error.detail().is_some_and(|detail| detail.contains("-READONLY"))
}
