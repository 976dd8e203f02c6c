//! Finding out that a connection has gone silent, whether or not its callers stay.
//!
//! A connection is *silent* if a command has waited for a whole deadline since it was sent, and no
//! command has had a reply in that time. A server that is late for some calls and answers others
//! is only slow.
//!
//! A caller may leave sooner, so a task then waits for the reply in the caller's place. Under a
//! deadline of 500 ms, if a caller gives up after 100 ms, the task waits for the other 400 ms. One
//! such task at a time is enough to tell, so the commands of other callers who leave are dropped.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use redis::{RedisError, RedisFuture, RedisResult, Value};
use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::message::{Deadline, Message};
use crate::sync::lock;

pub(super) struct WatchedConnection {
    connection: Box<dyn Connection>,
    /// Relaxed: only a count, whose change shows that the server is alive.
    replies: AtomicU64,
    /// Until when a task waits in a caller's place. This is a time and not a flag, so that a task
    /// on a runtime that nobody runs any more does not keep the place for ever.
    watched_until: Mutex<Option<Instant>>,
    /// When the connection was found silent, and the error that says so.
    silence: OnceLock<(Instant, RedisError)>,
}

/// What is noted as a command is sent, to judge the connection by afterwards.
#[derive(Clone, Copy)]
struct SendNote {
    /// Counts from the sending. The call's own deadline may have been partly used on connecting.
    deadline: Deadline,
    replies_before: u64,
}

/// A reply that a caller waits for. Dropped before the reply comes, it hands the wait to a task.
struct AwaitedReply<'a> {
    connection: &'a Arc<WatchedConnection>,
    note: SendNote,
    reply: Option<RedisFuture<'static, Value>>,
}

impl WatchedConnection {
    pub(super) fn new(connection: Box<dyn Connection>) -> Arc<Self> {
        Arc::new(Self {
            connection,
            replies: AtomicU64::new(0),
            watched_until: Mutex::new(None),
            silence: OnceLock::new(),
        })
    }

    /// The reply, or a time-out at the call's deadline.
    pub(super) async fn send(
        self: &Arc<Self>,
        message: Message<'_>,
        is_asking: bool,
    ) -> RedisResult<Value> {
        let note = SendNote {
            deadline: Deadline::from_now(message.deadline.span),
            replies_before: self.replies.load(Relaxed),
        };
        let mut awaited = AwaitedReply { connection: self, note, reply: None };
        let reply = awaited.reply.insert(self.connection.send(message.command.clone(), is_asking));
        let reply = match timeout_at(message.deadline.end(), reply).await {
            Ok(reply) => reply,
            Err(_) if Instant::now() >= note.deadline.end() => Err(note.deadline.unanswered()),
            // The call's time is up before the command's is, so `awaited` hands the wait on.
            Err(_) => return Err(message.deadline.unanswered()),
        };
        awaited.reply = None;
        self.judge(note, &reply);
        reply
    }

    /// When and why the connection was found silent, if it has been.
    pub(super) fn silence(&self) -> Option<(Instant, &RedisError)> {
        self.silence.get().map(|(found, cause)| (*found, cause))
    }

    /// The connection's error, if the `redis` crate knows already that the connection is closed.
    ///
    /// The crate tells this only by failing a command, and with the same error as for a command
    /// that the server ran. So this starts a probe, and sees whether the probe fails at once.
    pub(super) fn closed_error(&self) -> Option<RedisError> {
        let probe = pin!(unconstrained(self.connection.probe()));
        match probe.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Err(error)) if error.is_connection_dropped() => Some(error),
            _ => None,
        }
    }

    fn judge(&self, note: SendNote, reply: &RedisResult<Value>) {
        match reply {
            // The time-out is the deadline, or a shorter one that the user gave the connection.
            Err(error) if error.is_timeout() => {
                if self.replies.load(Relaxed) == note.replies_before {
                    self.silence.get_or_init(|| (Instant::now(), error.clone()));
                }
            }
            // Only an error that the server sent has a code.
            Err(error) if error.code().is_none() => {}
            _ => _ = self.replies.fetch_add(1, Relaxed),
        }
    }
}

impl Drop for AwaitedReply<'_> {
    fn drop(&mut self) {
        // A future that has panicked must not be polled again.
        let Some(reply) = self.reply.take().filter(|_| !std::thread::panicking()) else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        let (connection, note) = (Arc::clone(self.connection), self.note);
        {
            let mut watched_until = lock(&connection.watched_until);
            if watched_until.is_some_and(|until| Instant::now() < until) {
                return;
            }
            *watched_until = Some(note.deadline.end());
        }
        runtime.spawn(async move {
            let reply = timeout_at(note.deadline.end(), reply).await;
            connection.judge(note, &reply.unwrap_or_else(|_| Err(note.deadline.unanswered())));
            lock(&connection.watched_until).take_if(|until| *until == note.deadline.end());
        });
    }
}
