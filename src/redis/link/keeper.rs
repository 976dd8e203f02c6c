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
use tokio::sync::watch;
use tokio::task::JoinSet;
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
    /// The task holds the sender, so the channel closes when the task or its runtime ends.
    phase: watch::Receiver<Phase<T>>,
    /// Ends the task when the session is dropped.
    _task: JoinSet<()>,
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
        loop {
            let mut phase = {
                let mut sessions = lock(&self.sessions);
                let session = self.session(&mut sessions, deadline.span);
                match &*session.phase.borrow() {
                    Phase::Up(kept) => return Ok(Arc::clone(kept)),
                    Phase::Down { cause, .. } => return Err(cause.clone()),
                    Phase::Starting => session.phase.clone(),
                }
            };
            let changed = deadline.limit(phase.changed()).await;
            let changed = changed.ok_or_else(|| timed_out("not connected", deadline.span))?;
            changed.map_err(|_| failure("cannot connect: the runtime shut down"))?;
        }
    }

    /// Gives up `broken`, unless it has a successor already. Calls then fail for `rest`.
    pub(super) fn discard(&self, broken: &Arc<T>, cause: &RedisError, rest: Duration) {
        for Session { phase, .. } in &mut *lock(&self.sessions) {
            if matches!(&*phase.borrow(), Phase::Up(kept) if Arc::ptr_eq(kept, broken)) {
                *phase = watch::channel(Phase::down(cause, rest)).1;
            }
        }
    }

    /// The current runtime's session. Starting one also clears away those of runtimes that are gone.
    fn session<'a>(&self, sessions: &'a mut Vec<Session<T>>, span: Duration) -> &'a Session<T> {
        let runtime = Handle::current().id();
        let found = sessions.iter().position(|own| own.runtime == runtime && !own.is_over());
        let index = found.unwrap_or_else(|| {
            sessions.retain(|other| other.runtime != runtime && !other.is_over());
            let ((sender, phase), mut task) = (watch::channel(Phase::Starting), JoinSet::new());
            task.spawn(keep(Arc::clone(&self.make), sender, span));
            sessions.push(Session { runtime, phase, _task: task });
            sessions.len() - 1
        });
        &sessions[index]
    }
}

impl<T> Session<T> {
    fn is_over(&self) -> bool {
        match &*self.phase.borrow() {
            Phase::Down { until, .. } => *until <= Instant::now(),
            _ => self.phase.has_changed().is_err(),
        }
    }
}

impl<T> Phase<T> {
    fn down(cause: &RedisError, length: Duration) -> Self {
        Self::Down { cause: cause.clone(), until: Instant::now() + length }
    }
}

/// A session's task. A failure that takes a whole deadline to show must not be met by one call after
/// another, so the task outlasts it by itself. A quick failure costs a call little, and ends the task,
/// so that a limiter which is not used does not keep knocking.
async fn keep<T: Kept>(make: Arc<Make<T>>, phase: watch::Sender<Phase<T>>, span: Duration) {
    let mut cause = None;
    loop {
        let started = Instant::now();
        let mut attempts = pin!(first_outcome(&make, span, cause.is_some()));
        let outcome = loop {
            if let Some(cause) = &cause {
                phase.send_replace(Phase::down(cause, LEASE));
            }
            match timeout(if cause.is_some() { REST } else { span }, &mut attempts).await {
                Ok(outcome) => break outcome.map(Arc::new),
                Err(_) => cause.get_or_insert_with(|| timed_out("not connected", span)),
            };
        };
        match outcome {
            Ok(kept) => {
                phase.send_replace(Phase::Up(Arc::clone(&kept)));
                cause = Some(kept.tend(span).await);
            }
            Err(error) if error.is_timeout() || started.elapsed() >= span => {
                phase.send_replace(Phase::down(cause.insert(error), LEASE));
                sleep(REST).await;
            }
            Err(error) => {
                // If every caller has left, the failure stays longer, so that some call reports it.
                let rest = if phase.receiver_count() > 1 { REST } else { 5 * REST };
                return drop(phase.send_replace(Phase::down(&error, rest)));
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
