//! The connection: made when first needed, and made again after a failure.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, Pipeline, RedisFuture, RedisResult, Value};
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::SetupError;
use crate::sync::lock;

/// After a failure, calls fail at once for this long, so that a flood does not meet a sick server.
pub(super) const REST: Duration = Duration::from_millis(100);
/// Connecting goes on in the background, so it may take longer than a call's deadline.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Enough to follow a slot that has moved. More would only charge a lost call again.
const CLUSTER_RETRIES: u32 = 3;

#[derive(Clone)]
pub(super) enum Servers {
    Single(Client),
    Cluster(Arc<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) struct Link {
    servers: Servers,
    state: Mutex<State>,
    /// Relaxed: only a count.
    failures: AtomicU64,
    last_failure: Mutex<Option<String>>,
}

enum State {
    Down { until: Option<Instant> },
    Up(Arc<Attempt>),
}

struct Attempt {
    started: Instant,
    outcome: SetOnce<Result<Connection, String>>,
}

struct Failure {
    cause: String,
    /// Whether the server may be well again, and this call is only the first to find out.
    may_be_old: bool,
}

impl Servers {
    pub(super) fn single(url: &str) -> Result<Self, SetupError> {
        Client::open(url.trim()).map(Self::Single).map_err(bad_url)
    }

    pub(super) fn cluster<'a>(urls: impl Iterator<Item = &'a str>) -> Result<Self, SetupError> {
        let builder = ClusterClient::builder(urls.map(str::trim));
        // Without a time-out, calls given up on a stalled node would pile up in the client.
        let builder = builder.retries(CLUSTER_RETRIES).min_retry_wait(10).max_retry_wait(100);
        let client = builder.response_timeout(CONNECT_TIMEOUT).build().map_err(bad_url)?;
        Ok(Self::Cluster(Arc::new(client)))
    }

    async fn connect(&self) -> RedisResult<Connection> {
        Ok(match self {
            Self::Single(client) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(None)
                    .set_response_timeout(None);
                Connection::Single(
                    client.get_multiplexed_async_connection_with_config(&config).await?,
                )
            }
            Self::Cluster(client) => Connection::Cluster(client.get_async_connection().await?),
        })
    }
}

/// Leaves the URL out, since it may hold a password.
fn bad_url(error: redis::RedisError) -> SetupError {
    SetupError::new(format!(
        "cannot use the Redis URL, which should look like redis://host:6379: {error}"
    ))
}

impl Link {
    pub(super) fn new(servers: Servers) -> Self {
        let state = Mutex::new(State::Down { until: None });
        Self { servers, state, failures: AtomicU64::new(0), last_failure: Mutex::new(None) }
    }

    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        lock(&self.last_failure).clone()
    }

    pub(super) fn count_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// What `call` makes of the connection, unless that fails or takes until `started + deadline`.
    pub(super) async fn call<T, F>(
        &self,
        started: Instant,
        deadline: Duration,
        call: impl Fn(Connection) -> F,
    ) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut may_retry = true;
        loop {
            let attempt = self.attempt()?;
            let failure = match attempt.call(started, deadline, &call).await {
                Ok(reply) => return Some(reply),
                Err(failure) => failure,
            };
            let retries = may_retry && failure.may_be_old;
            self.close(&attempt, if retries { Duration::ZERO } else { REST });
            if !retries {
                *lock(&self.last_failure) = Some(failure.cause);
                return None;
            }
            may_retry = false;
        }
    }

    fn attempt(&self) -> Option<Arc<Attempt>> {
        let mut state = lock(&self.state);
        match &*state {
            State::Up(attempt) => return Some(Arc::clone(attempt)),
            State::Down { until: Some(until) } if Instant::now() < *until => return None,
            State::Down { .. } => {}
        }
        let attempt = Arc::new(Attempt { started: Instant::now(), outcome: SetOnce::new() });
        let (servers, connecting) = (self.servers.clone(), Connecting(Arc::clone(&attempt)));
        tokio::spawn(async move {
            if let Ok(outcome) = timeout(CONNECT_TIMEOUT, servers.connect()).await {
                connecting.end(outcome.map_err(|error| format!("cannot connect: {error}")));
            }
        });
        *state = State::Up(Arc::clone(&attempt));
        Some(attempt)
    }

    fn close(&self, attempt: &Arc<Attempt>, rest: Duration) {
        // A cluster's connection mends itself, and one node's failure is not that of the others.
        if matches!(attempt.outcome.get(), None | Some(Ok(Connection::Cluster(_)))) {
            return;
        }
        let mut state = lock(&self.state);
        // A late failure of an old connection must not close its successor.
        if matches!(&*state, State::Up(current) if Arc::ptr_eq(current, attempt)) {
            *state = State::Down { until: Some(Instant::now() + rest) };
        }
    }
}

impl Attempt {
    async fn call<T, F>(
        &self,
        started: Instant,
        deadline: Duration,
        call: impl Fn(Connection) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let is_old = self.outcome.initialized();
        let late =
            |what| Failure { cause: format!("{what} within {deadline:?}"), may_be_old: false };
        let outcome = match self.outcome.get() {
            Some(outcome) => outcome,
            // Once connecting has used up one call's deadline, further calls do not wait for it.
            None => timeout_at(self.started.min(started) + deadline, self.outcome.wait())
                .await
                .map_err(|_| late("not connected"))?,
        };
        let connection = outcome.clone().map_err(|cause| Failure { cause, may_be_old: is_old })?;
        let reply = timeout_at(started + deadline, call(connection))
            .await
            .map_err(|_| late("no answer"))?;
        reply.map_err(|error| Failure {
            cause: error.to_string(),
            may_be_old: is_old && error.is_connection_dropped(),
        })
    }
}

/// Ends an attempt however its task ends, the runtime's shutdown included.
struct Connecting(Arc<Attempt>);

impl Connecting {
    fn end(&self, outcome: Result<Connection, String>) {
        let _already_ended = self.0.outcome.set(outcome);
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        self.end(Err("cannot connect: no answer".into()));
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Single(connection) => connection.req_packed_command(command),
            Self::Cluster(connection) => connection.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Single(connection) => connection.req_packed_commands(pipeline, offset, count),
            Self::Cluster(connection) => connection.req_packed_commands(pipeline, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Single(connection) => connection.get_db(),
            Self::Cluster(connection) => connection.get_db(),
        }
    }
}
