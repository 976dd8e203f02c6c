//! Work that many calls wait for, and that goes on when they give up.

use std::sync::{Arc, OnceLock, Weak};

use redis::{RedisError, RedisResult};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use super::message::{Deadline, failure};

/// Connecting, or surveying a cluster, in a task of its own. Dropping this ends the task.
pub(super) struct Background<T> {
    pub(super) started: Instant,
    /// When the work ended, and what it came to.
    outcome: OnceLock<(Instant, RedisResult<T>)>,
    ended: Notify,
    task: OnceLock<AbortHandle>,
}

impl<T: Send + Sync + 'static> Background<T> {
    pub(super) fn spawn(work: impl Future<Output = RedisResult<T>> + Send + 'static) -> Arc<Self> {
        let background = Self::new();
        let end_guard = EndGuard(Arc::downgrade(&background));
        let task = tokio::spawn(async move { end_guard.end(work.await) });
        background.task.get_or_init(|| task.abort_handle());
        background
    }

    /// Work that has succeeded already, and so needs no runtime.
    pub(super) fn done(value: T) -> Arc<Self> {
        let background = Self::new();
        background.outcome.get_or_init(|| (background.started, Ok(value)));
        background
    }

    fn new() -> Arc<Self> {
        Arc::new(Self {
            started: Instant::now(),
            outcome: OnceLock::new(),
            ended: Notify::new(),
            task: OnceLock::new(),
        })
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// What the work made, if it has succeeded.
    pub(super) fn value(&self) -> Option<&T> {
        self.outcome.get()?.1.as_ref().ok()
    }

    /// When and why the work failed, if it has.
    pub(super) fn failure(&self) -> Option<(Instant, &RedisError)> {
        let (ended, outcome) = self.outcome.get()?;
        Some((*ended, outcome.as_ref().err()?))
    }

    /// Waits for the work, but only until the work is one deadline old. Under a deadline of 500 ms,
    /// a call that comes 400 ms into the work waits 100 ms, and one that comes at 600 ms fails at once.
    pub(super) async fn wait(&self, deadline: Deadline) -> RedisResult<&T> {
        if !self.has_ended() {
            // Made before the second look, so that work which ends after that look wakes the call.
            let ended = self.ended.notified();
            if !self.has_ended() {
                _ = timeout_at(self.started.min(deadline.started) + deadline.span, ended).await;
            }
        }
        let (_, outcome) = self.outcome.get().ok_or_else(|| deadline.missed("not connected"))?;
        outcome.as_ref().map_err(Clone::clone)
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

/// Gives the work an outcome even if the runtime drops the task, as it does when it shuts down.
struct EndGuard<T>(Weak<Background<T>>);

impl<T> EndGuard<T> {
    fn end(&self, outcome: RedisResult<T>) {
        if let Some(background) = self.0.upgrade() {
            background.outcome.get_or_init(|| (Instant::now(), outcome));
            background.ended.notify_waiters();
        }
    }
}

impl<T> Drop for EndGuard<T> {
    fn drop(&mut self) {
        self.end(Err(failure("cannot connect: the runtime shut down")));
    }
}
