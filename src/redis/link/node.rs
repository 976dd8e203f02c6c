//! One server's connection: made when first needed, and made again after a failure.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{AsyncConnectionConfig, Client, ConnectionInfo, RedisError, RedisResult, Value};
use tokio::time::Instant;

use super::background::Background;
use super::connection::Connection;
use super::{Deadline, Message, failure};
use crate::sync::lock;

/// After a failure, calls fail at once for this long, so that a flood does not meet a sick server.
pub(in crate::redis) const REST: Duration = Duration::from_millis(100);

type Attempt = Arc<Background<Open>>;

pub(in crate::redis) struct Node {
    connect: Box<dyn Fn(Deadline) -> Attempt + Send + Sync>,
    state: Mutex<State>,
}

enum State {
    Closed,
    Resting { until: Instant, cause: RedisError },
    Up(Attempt),
}

struct Open {
    connection: Box<dyn Connection>,
    /// Relaxed: only a count, whose change shows that the server is alive.
    replies: AtomicU64,
}

/// What a failed call means for the connection.
#[derive(PartialEq)]
enum Remedy {
    /// Nothing is wrong with it.
    Keep,
    Close,
    /// The server may be well again, and this call is only the first to find out.
    CloseAndResend,
}

impl Node {
    pub(super) fn new<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: Connection + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        let connect = Arc::new(connect);
        let spawn = move |deadline| {
            // Called inside the task, since the user's code must not run under the state's lock.
            let connect = Arc::clone(&connect);
            Background::spawn(deadline, async move {
                let connection =
                    connect().await.map_err(|error| failure(format!("cannot connect: {error}")))?;
                Ok(Open { connection: Box::new(connection), replies: AtomicU64::new(0) })
            })
        };
        Self { connect: Box::new(spawn), state: Mutex::new(State::Closed) }
    }

    pub(super) fn at(info: ConnectionInfo) -> Self {
        Self::new(move || {
            let client = Client::open(info.clone());
            // The calls' deadlines take the place of these.
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            async move { client?.get_multiplexed_async_connection_with_config(&config).await }
        })
    }

    pub(super) async fn send(&self, message: Message<'_>, is_asking: bool) -> RedisResult<Value> {
        let mut may_resend = true;
        loop {
            let attempt = self.attempt(message.deadline)?;
            let (error, remedy) = match send_on(&attempt, message, is_asking).await {
                Ok(reply) => return Ok(reply),
                Err(failed) => failed,
            };
            if remedy == Remedy::CloseAndResend && may_resend {
                self.replace(&attempt, State::Closed);
                may_resend = false;
                continue;
            }
            if remedy != Remedy::Keep {
                let until = Instant::now() + REST;
                self.replace(&attempt, State::Resting { until, cause: error.clone() });
            }
            return Err(error);
        }
    }

    fn attempt(&self, deadline: Deadline) -> RedisResult<Attempt> {
        let mut state = lock(&self.state);
        match &*state {
            State::Up(attempt) => Ok(Arc::clone(attempt)),
            State::Resting { until, cause } if Instant::now() < *until => Err(cause.clone()),
            State::Resting { .. } | State::Closed => {
                let attempt = (self.connect)(deadline);
                *state = State::Up(Arc::clone(&attempt));
                Ok(attempt)
            }
        }
    }

    fn replace(&self, failed: &Attempt, next: State) {
        let mut state = lock(&self.state);
        // A late failure of an old connection must not close its successor.
        if matches!(&*state, State::Up(current) if Arc::ptr_eq(current, failed)) {
            *state = next;
        }
    }
}

async fn send_on(
    attempt: &Attempt,
    message: Message<'_>,
    is_asking: bool,
) -> Result<Value, (RedisError, Remedy)> {
    let (deadline, is_old) = (message.deadline, attempt.outcome().is_some());
    let close =
        |may_resend| if is_old && may_resend { Remedy::CloseAndResend } else { Remedy::Close };
    let open = attempt.wait(deadline).await.map_err(|error| {
        (
            error,
            if attempt.outcome().is_some_and(Result::is_err) { close(true) } else { Remedy::Keep },
        )
    })?;

    let (replies_before, sent) = (open.replies.load(Relaxed), Instant::now());
    let reply = deadline.bound(open.connection.send(message.command, is_asking)).await;
    if reply.as_ref().err().is_none_or(|error| error.code().is_some()) {
        open.replies.fetch_add(1, Relaxed);
    }
    reply.map_err(|error| {
        let remedy = if error.is_timeout() {
            // A server that answers others, or was given only the rest of a deadline, is just slow.
            let had_its_time = sent - deadline.started <= deadline.span / 8;
            let is_silent = had_its_time && open.replies.load(Relaxed) == replies_before;
            if is_silent { Remedy::Close } else { Remedy::Keep }
        } else if error.code().is_none() {
            close(message.may_repeat && error.is_connection_dropped())
        } else if needs_another_connection(&error) {
            close(true)
        } else {
            Remedy::Keep
        };
        (error, remedy)
    })
}

/// Whether the server ran nothing, because it is master no more or the login has lapsed.
fn needs_another_connection(error: &RedisError) -> bool {
    // Before Redis 7, an error inside a script has its own code only in its text.
    matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "NOAUTH"))
        || error.detail().is_some_and(|detail| detail.contains("-READONLY"))
}
