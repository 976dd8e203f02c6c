//! The time that a call gives the server, and the link's own errors.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use redis::RedisError;
use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until};

#[derive(Clone, Copy)]
pub(in crate::redis) struct Deadline {
    pub(super) started: Instant,
    pub(super) span: Duration,
}

impl Deadline {
    pub(in crate::redis) fn from_now(span: Duration) -> Self {
        Self { started: Instant::now(), span }
    }

    /// What `work` gives, if it ends in time. Unlike tokio's `timeout`, this follows a future that is
    /// moved to another runtime, since the timers of the first may stand still or be gone.
    pub(super) async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let end = self.started + self.span;
        let (mut work, mut timer) = (pin!(work), pin!(sleep_until(end)));
        let mut runtime = Handle::current().id();
        // Unconstrained, because tokio lets a task go on with only 128 operations a turn. A task that
        // joins 10,000 calls would poll them all again at each turn, and miss their deadlines.
        unconstrained(poll_fn(|context| {
            if let Poll::Ready(output) = work.as_mut().poll(context) {
                return Poll::Ready(Some(output));
            }
            if std::mem::replace(&mut runtime, Handle::current().id()) != runtime {
                timer.set(sleep_until(end));
            }
            timer.as_mut().poll(context).map(|()| None)
        }))
        .await
    }
}

pub(super) fn timed_out(what: &str, span: Duration) -> RedisError {
    io::Error::new(io::ErrorKind::TimedOut, format!("{what} within {span:?}")).into()
}

pub(super) fn failure(cause: impl Into<String>) -> RedisError {
    io::Error::other(cause.into()).into()
}

pub(super) fn cannot_connect(cause: RedisError) -> RedisError {
    let kind = if cause.is_timeout() { io::ErrorKind::TimedOut } else { io::ErrorKind::Other };
    io::Error::new(kind, format!("cannot connect: {cause}")).into()
}
