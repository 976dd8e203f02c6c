//! Keeping what calls need, which is a node's connection or a cluster's map, on each runtime.
//!
//! A socket or a task moves only while its runtime runs, and a current-thread runtime runs only
//! inside `block_on`. So each runtime that makes a call has a *session* of its own. The session's
//! task makes the thing, tends it, and makes it again if it goes silent. Calls never pass through
//! that task: they only read its [`Phase`].

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{RedisError, RedisFuture, RedisResult};
use tokio::runtime::{Handle, Id};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::deadline::{Deadline, failure, timed_out};
use crate::sync::lock;

/// After a failure, calls fail at once for this long, so that a flood does not meet a sick server.
pub(in crate::redis) const REST: Duration = Duration::from_millis(100);
/// A task that is still trying fails calls for this long, and renews that every [`REST`]. So if its
/// runtime has stood still, the next call tries for itself, and does not fail on old news.
const LEASE: Duration = Duration::from_millis(250);
/// The least time between two attempts. A deadline that suits one round trip is too short for this.
const MIN_ATTEMPT_INTERVAL: Duration = Duration::from_secs(2);

pub(super) trait Kept: Send + Sync + 'static {
    /// Looks after the thing, and ends only if the thing goes silent. `span` is the calls' deadline.
    fn tend(&self, span: Duration) -> impl Future<Output = RedisError> + Send;
}

/// One attempt to make a `T`. It is told the calls' deadline, and whether calls are failing meanwhile.
type Make<T> = dyn Fn(Duration, bool) -> RedisFuture<'static, T> + Send + Sync;

pub(super) struct Keeper<T> {
    make: Arc<Make<T>>,
    sessions: Mutex<Vec<Session<T>>>,
}

struct Session<T> {
    runtime: Id,
    status: Arc<Status<T>>,
    task: JoinHandle<()>,
}

/// Not a `watch` channel, which would wake calls in a random order.
struct Status<T> {
    phase: Mutex<Phase<T>>,
    changed: Notify,
}

enum Phase<T> {
    /// Calls wait. This lasts one deadline at most.
    Starting,
    Up(Arc<T>),
    /// Calls fail at once with `cause`. The first call after `until` starts a new session.
    Down {
        cause: RedisError,
        until: Instant,
    },
}

impl<T: Kept> Keeper<T> {
    pub(super) fn new(
        make: impl Fn(Duration, bool) -> RedisFuture<'static, T> + Send + Sync + 'static,
    ) -> Self {
        Self { make: Arc::new(make), sessions: Mutex::default() }
    }

    /// The current runtime's `T`, which is made if there is none.
    pub(super) async fn get(&self, deadline: Deadline) -> RedisResult<Arc<T>> {
        let cause = loop {
            let status = self.status(deadline.span);
            let changed = status.changed.notified();
            match &*lock(&status.phase) {
                Phase::Up(kept) => return Ok(Arc::clone(kept)),
                Phase::Down { cause, .. } => break cause.clone(),
                Phase::Starting => {}
            }
            deadline
                .limit(changed)
                .await
                .ok_or_else(|| timed_out("not connected", deadline.span))?;
        };
        // Calls that fail at once may be all that a runtime runs, and would starve the session's task.
        yield_now().await;
        Err(cause)
    }

    /// Gives up `broken`, unless it has a successor already. Calls then fail for `rest`.
    pub(super) fn discard(&self, broken: &Arc<T>, cause: &RedisError, rest: Duration) {
        for Session { status, .. } in &*lock(&self.sessions) {
            if matches!(&*lock(&status.phase), Phase::Up(kept) if Arc::ptr_eq(kept, broken)) {
                status.set_down(cause, rest);
            }
        }
    }

    /// The current runtime's session. Starting one also clears away those of runtimes that are gone.
    fn status(&self, span: Duration) -> Arc<Status<T>> {
        let (runtime, mut sessions) = (Handle::current().id(), lock(&self.sessions));
        if let Some(own) = sessions.iter().find(|own| own.runtime == runtime && !own.is_over()) {
            return Arc::clone(&own.status);
        }
        sessions.retain(|other| other.runtime != runtime && !other.is_over());
        let status =
            Arc::new(Status { phase: Mutex::new(Phase::Starting), changed: Notify::new() });
        let task = tokio::spawn(keep(Arc::clone(&self.make), Arc::clone(&status), span));
        sessions.push(Session { runtime, status: Arc::clone(&status), task });
        status
    }
}

impl<T> Session<T> {
    fn is_over(&self) -> bool {
        match &*lock(&self.status.phase) {
            Phase::Down { until, .. } => *until <= Instant::now(),
            _ => self.task.is_finished(),
        }
    }
}

impl<T> Drop for Session<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<T> Status<T> {
    fn set(&self, phase: Phase<T>) {
        *lock(&self.phase) = phase;
        self.changed.notify_waiters();
    }

    fn set_down(&self, cause: &RedisError, length: Duration) {
        self.set(Phase::Down { cause: cause.clone(), until: Instant::now() + length });
    }
}

/// A session's task. A failure that takes a whole deadline to show must not be met by one call after
/// another, so the task outlasts it by itself. A quick failure costs a call little, and ends the task,
/// so that a limiter which is not used does not keep knocking.
async fn keep<T: Kept>(make: Arc<Make<T>>, status: Arc<Status<T>>, span: Duration) {
    let mut cause = None;
    loop {
        let started = Instant::now();
        let mut attempts = pin!(first_outcome(&make, span, cause.is_some()));
        let outcome = loop {
            if let Some(cause) = &cause {
                status.set_down(cause, LEASE);
            }
            match timeout(if cause.is_some() { REST } else { span }, &mut attempts).await {
                Ok(outcome) => break outcome.map(Arc::new),
                Err(_) => cause.get_or_insert_with(|| timed_out("not connected", span)),
            };
        };
        match outcome {
            Ok(kept) => {
                status.set(Phase::Up(Arc::clone(&kept)));
                cause = Some(kept.tend(span).await);
            }
            Err(error) if error.is_timeout() || started.elapsed() >= span => {
                status.set_down(cause.insert(error), LEASE);
                sleep(REST).await;
            }
            Err(error) => {
                // If only the session and this task hold the status, every caller has left. The
                // failure then stays longer, so that some call reports it.
                let rest = if Arc::strong_count(&status) > 2 { REST } else { 5 * REST };
                return status.set_down(&error, rest);
            }
        }
    }
}

/// Starts one attempt after another, until some attempt succeeds or fails.
///
/// A slow attempt looks the same as one that will never end, so no single time limit suits both.
/// Instead, attempts overlap. The first has no limit, and at 2 s apart the later ones get 4, 8, 4, 16,
/// 4, 8, 4, 32 s and so on. So a connector of any slowness gets its time in the end, and only one
/// attempt of each length is under way at once: at most 17 after a day.
async fn first_outcome<T: Kept>(
    make: &Arc<Make<T>>,
    span: Duration,
    is_down: bool,
) -> RedisResult<T> {
    let interval = span.max(MIN_ATTEMPT_INTERVAL);
    let (mut attempts, mut number) = (JoinSet::new(), 0_u32);
    loop {
        let limit = interval.saturating_mul(2_u32.saturating_pow(number.trailing_zeros() + 1));
        let (make, is_down) = (Arc::clone(make), is_down || number > 0);
        // Called inside the task, so that the task catches a connector's panic.
        attempts.spawn(async move { timeout(limit, make(span, is_down)).await });
        let next_start = Instant::now() + interval;
        while let Ok(Some(attempt)) = timeout_at(next_start, attempts.join_next()).await {
            if let Ok(outcome) =
                attempt.map_err(|panic| failure(format!("cannot connect: {panic}")))?
            {
                return outcome;
            }
        }
        number += 1;
    }
}
