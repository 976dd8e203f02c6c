//! A command on its way to the server, and the time that it is given.

use std::io;
use std::time::Duration;

use redis::{Cmd, RedisError};
use tokio::time::Instant;

/// See [`Deadline::background_span`].
const MIN_BACKGROUND_TIME: Duration = Duration::from_secs(2);

/// A command, and how it may be sent.
#[derive(Clone, Copy)]
pub(in crate::redis) struct Message<'a> {
    pub(in crate::redis) command: &'a Cmd,
    /// Whether the command does no harm if it runs twice. Only such a command is sent again when a
    /// connection is lost before the reply, since the server may have run the first sending.
    pub(in crate::redis) may_repeat: bool,
    pub(in crate::redis) deadline: Deadline,
}

/// The time that a call gives the server.
#[derive(Clone, Copy)]
pub(in crate::redis) struct Deadline {
    pub(in crate::redis) started: Instant,
    pub(in crate::redis) span: Duration,
}

impl Deadline {
    pub(in crate::redis) fn from_now(span: Duration) -> Self {
        Self { started: Instant::now(), span }
    }

    pub(super) fn end(self) -> Instant {
        self.started + self.span
    }

    pub(super) fn unanswered(self) -> RedisError {
        self.missed("no answer")
    }

    pub(super) fn missed(self, what: &str) -> RedisError {
        io::Error::new(io::ErrorKind::TimedOut, format!("{what} within {:?}", self.span)).into()
    }

    /// The time between attempts to connect, and the time that a node gets to answer a survey. It
    /// is the deadline, but at least 2 s: a deadline that suits one round trip is too short for these.
    pub(super) fn background_span(self) -> Duration {
        self.span.max(MIN_BACKGROUND_TIME)
    }
}

pub(super) fn failure(cause: impl Into<String>) -> RedisError {
    io::Error::other(cause.into()).into()
}
