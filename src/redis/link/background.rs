//! Work that many calls wait for, and that goes on when they give up.

use std::sync::{Arc, OnceLock};

use redis::RedisResult;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Deadline, failure};

/// A part of connecting, in a task of its own.
pub(super) struct Background<T> {
    pub(super) started: Instant,
    outcome: OnceLock<RedisResult<T>>,
    ended: Notify,
}

impl<T: Send + Sync + 'static> Background<T> {
    pub(super) fn spawn(
        deadline: Deadline,
        work: impl Future<Output = RedisResult<T>> + Send + 'static,
    ) -> Arc<Self> {
        let background = Arc::new(Self {
            started: Instant::now(),
            outcome: OnceLock::new(),
            ended: Notify::new(),
        });
        let ending = Ending(Arc::clone(&background));
        tokio::spawn(async move {
            if let Ok(outcome) = timeout(deadline.background_span(), work).await {
                ending.end(outcome);
            }
        });
        background
    }

    pub(super) fn outcome(&self) -> Option<&RedisResult<T>> {
        self.outcome.get()
    }

    /// Once the work has used up one call's deadline, further calls do not wait for it.
    pub(super) async fn wait(&self, deadline: Deadline) -> RedisResult<&T> {
        if self.outcome().is_none() {
            // Made before the second look, so that an end after that look wakes it.
            let ended = self.ended.notified();
            if self.outcome().is_none() {
                _ = timeout_at(self.started.min(deadline.started) + deadline.span, ended).await;
            }
        }
        let outcome = self.outcome().ok_or_else(|| deadline.missed("not connected"))?;
        outcome.as_ref().map_err(Clone::clone)
    }
}

/// Gives an outcome however the task ends, a panic and the runtime's shutdown included.
struct Ending<T>(Arc<Background<T>>);

impl<T> Ending<T> {
    fn end(&self, outcome: RedisResult<T>) {
        let _already_ended = self.0.outcome.set(outcome);
        self.0.ended.notify_waiters();
    }
}

impl<T> Drop for Ending<T> {
    fn drop(&mut self) {
        self.end(Err(failure("cannot connect: no answer")));
    }
}
