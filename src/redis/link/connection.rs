//! One connection: sending on it, and finding out that it is closed or has gone silent.
//!
//! Callers may leave before their replies come, so the lack of a reply proves nothing. When a command
//! has been sent and nothing is heard for a moment, the session's task sends a *probe*. The connection
//! is *silent* if the probe waits a whole deadline and no command has a reply in that time. A server
//! that works through a backlog answers some, and so is only slow.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{Cmd, RedisError, RedisFuture, RedisResult, Value};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Notify, SetOnce};
use tokio::task::{coop::unconstrained, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::deadline::{Deadline, timed_out};
use super::keeper::{Kept, REST};
use crate::sync::lock;

/// A connection that was seen open this recently is not checked again, so a busy one never is.
const STILL_OPEN: Duration = Duration::from_micros(100);

/// Any of the `redis` crate's async connections.
trait Transport: Send + Sync {
    /// `is_asking` puts `ASKING` before the command. A cluster's node that is still taking over a
    /// slot serves the slot's keys only after that word.
    fn request<'a>(&'a self, command: &'a Cmd, is_asking: bool) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync> Transport for C {
    fn request<'a>(&'a self, command: &'a Cmd, is_asking: bool) -> RedisFuture<'a, Value> {
        let mut connection = self.clone();
        Box::pin(async move {
            if !is_asking {
                return connection.req_packed_command(command).await?.extract_error();
            }
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(command.clone());
            let mut replies = connection.req_packed_commands(&both, 0, 2).await?;
            replies.pop().unwrap_or(Value::Nil).extract_error()
        })
    }
}

pub(super) struct Connection {
    transport: Box<dyn Transport>,
    health: Mutex<Health>,
    /// Tells the session's task that the doubt has left [`Doubt::None`].
    sent: Notify,
    silence: SetOnce<RedisError>,
    caught_up: Notify,
}

#[derive(Default)]
struct Health {
    doubt: Doubt,
    seen_open: Option<Instant>,
    has_served: bool,
}

/// How far things have gone since the last reply. Any reply puts it back to `None`.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Doubt {
    #[default]
    None,
    Sent,
    /// The session's task has seen `Sent`. Time counts only from here, so that a runtime which is too
    /// busy to write commands or read replies does not blame the server.
    Watched,
    /// The probe has waited for four of its ten steps.
    Probed,
    /// A call has missed its deadline as well. Calls fail at once, and are not sent.
    Overdue,
}

impl Connection {
    pub(super) fn new(transport: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        let (health, sent, silence, caught_up) = Default::default();
        Self { transport: Box::new(transport), health, sent, silence, caught_up }
    }

    /// Fails if the connection is known to be closed.
    ///
    /// The `redis` crate tells that only by failing a command, and with the same error as for one that
    /// the server ran. So this starts a harmless command, and drops it unless it fails at once. The
    /// crate does not write a command that was dropped, so there is no round trip.
    pub(super) async fn check_open(self: &Arc<Self>, deadline: Deadline) -> RedisResult<()> {
        if lock(&self.health).seen_open.is_some_and(|seen| seen.elapsed() < STILL_OPEN) {
            return Ok(());
        }
        // Such a runtime may have stood still since the last call, and must first look at its sockets.
        // A task yields for the calls, which would change their order if each yielded for itself.
        if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
            let (caught_up, connection) = (self.caught_up.notified(), Arc::clone(self));
            tokio::spawn(async move {
                yield_now().await;
                connection.caught_up.notify_waiters();
            });
            deadline.limit(caught_up).await;
        }
        let time = redis::cmd("TIME");
        let request = pin!(unconstrained(self.transport.request(&time, false)));
        match request.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Err(error)) if error.is_connection_dropped() => return Err(error),
            _ => lock(&self.health).seen_open = Some(Instant::now()),
        }
        Ok(())
    }

    /// The reply. Or a time-out, at the deadline or as soon as the connection is found silent.
    pub(super) async fn send(
        &self,
        command: &Cmd,
        is_asking: bool,
        deadline: Deadline,
    ) -> RedisResult<Value> {
        match self.raise_doubt(Doubt::None, Doubt::Sent) {
            Doubt::None => self.sent.notify_one(),
            Doubt::Overdue => return Err(timed_out("no answer", deadline.span)),
            _ => {}
        }
        let mut request = self.transport.request(command, is_asking);
        let mut silence = pin!(self.silence.wait());
        let reply = deadline.limit(poll_fn(|context| match request.as_mut().poll(context) {
            Poll::Pending => silence.as_mut().poll(context).map(|cause| Err(cause.clone())),
            reply => reply,
        }));
        self.note(reply.await.unwrap_or_else(|| Err(timed_out("no answer", deadline.span))))
    }

    /// Fails only by the connection's own time-out, if it has one: any other end is not silence.
    ///
    /// The probe is a write, so that a server which holds back only writes does not pass. It changes
    /// nothing, since every limiter's keys have a second colon.
    pub(super) async fn probe(&self) -> RedisResult<()> {
        let reply = self.transport.request(redis::cmd("DEL").arg("tickbucket:probe"), false).await;
        self.note(reply).err().filter(RedisError::is_timeout).map_or(Ok(()), Err)
    }

    /// Waits in ten steps, so that a runtime which is held up for seconds counts that as one step.
    async fn probe_within(&self, span: Duration) -> RedisResult<()> {
        let mut probe = pin!(self.probe());
        for step in 0..10 {
            match timeout(span / 10, &mut probe).await {
                Ok(probed) => return probed,
                Err(_) if step == 3 => _ = self.raise_doubt(Doubt::Watched, Doubt::Probed),
                Err(_) => {}
            }
        }
        Err(timed_out("no answer", span))
    }

    /// Whether the server has ever taken a command from this connection.
    pub(super) fn has_served(&self) -> bool {
        lock(&self.health).has_served
    }

    fn note(&self, reply: RedisResult<Value>) -> RedisResult<Value> {
        match &reply {
            Err(error) if error.is_timeout() => _ = self.raise_doubt(Doubt::Probed, Doubt::Overdue),
            Err(error) if is_broken(error) => lock(&self.health).doubt = Doubt::None,
            _ => {
                let seen_open = Some(Instant::now());
                *lock(&self.health) = Health { doubt: Doubt::None, seen_open, has_served: true };
            }
        }
        reply
    }

    /// Moves the doubt on if it is at `from`, and gives what it was.
    fn raise_doubt(&self, from: Doubt, to: Doubt) -> Doubt {
        let doubt = &mut lock(&self.health).doubt;
        if *doubt == from { std::mem::replace(doubt, to) } else { *doubt }
    }
}

impl Kept for Connection {
    async fn tend(&self, span: Duration) -> RedisError {
        loop {
            self.sent.notified().await;
            self.raise_doubt(Doubt::Sent, Doubt::Watched);
            sleep(REST.min(span / 4)).await;
            if lock(&self.health).doubt == Doubt::Watched
                && let Err(cause) = self.probe_within(span).await
                && lock(&self.health).doubt >= Doubt::Watched
            {
                _ = self.silence.set(cause.clone());
                return cause;
            }
        }
    }
}

/// Whether the connection is of no more use. An error with no code did not come from the server.
pub(super) fn is_broken(error: &RedisError) -> bool {
    was_turned_away(error) || (error.code().is_none() && !error.is_timeout())
}

/// Whether the server changed nothing, because it cannot act as a master or the login has lapsed.
pub(super) fn was_turned_away(error: &RedisError) -> bool {
    // Before Redis 7, an error inside a script has its own code only in its text.
    let is_named = |code: &&str| {
        error.code() == Some(&code[1..]) || error.detail().is_some_and(|text| text.contains(code))
    };
    ["-READONLY", "-MASTERDOWN", "-NOREPLICAS", "-NOAUTH"].iter().any(is_named)
}
