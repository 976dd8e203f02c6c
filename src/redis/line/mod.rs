//! Waiting for a key's permits on Redis.
//!
//! An instance's waiters on one key and plan form a *line*. A task of the line's own makes all its
//! calls to the server, so a waiter that is dropped, or is not polled, holds up nobody.
//!
//! Take `10/s`, an empty key, and the waiters A, B and C:
//!
//! | Time | Event | The line's task |
//! |--:|---|---|
//! | 0 ms | A, B and C join | reserves A's permit, which is due at 100 ms |
//! | 100 ms | | releases A, and reserves B's permit, which is due at 200 ms |
//! | 150 ms | B is dropped | keeps B's reservation, which is now *abandoned* |
//! | 200 ms | | checks that the key is not paused, gives B's permit to C, and ends |
//!
//! This file has the lines and their tasks. [`Roster`] decides what a task does next.

mod forecast;
mod roster;

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::key_state::KeyState;
use super::keyspace::Keyspace;
use super::link::Deadline;
use super::reply::Reply;
use super::script::ScriptCall;
use super::terms::Terms;
use crate::sync::lock;
use roster::{Chore, Roster};

/// The lines of one limiter. Code that locks both `by_key` and a line's roster locks `by_key` first.
pub(super) struct KeyLines {
    keyspace: Arc<Keyspace>,
    by_key: Mutex<HashMap<Box<[u8]>, LinesByPlan>>,
}

/// A key has one line for each plan that its waiters came with.
type LinesByPlan = Vec<Arc<KeyLine>>;

struct KeyLine {
    key: Box<[u8]>,
    terms: Terms,
    roster: Mutex<Roster>,
    /// Wakes the line's task.
    changed: Notify,
}

/// What came of asking to join a line.
pub(super) enum Joined {
    Waiting(PlaceInLine),
    /// The wait behind those already in the line would be too long.
    Refused(Reply),
    /// The key has no line. The caller must try the server, and if it is refused come again with the
    /// key's state.
    NoLine,
    /// The line's state of the key is too old to go by. The caller must read the key, and come again
    /// with its state. A try would pass the waiters that have no reservation.
    NeedsState,
}

/// A waiter's place. Dropping the place takes the waiter out of the line.
pub(super) struct PlaceInLine {
    line: Arc<KeyLine>,
    ticket: u64,
    answer: oneshot::Receiver<Reply>,
}

/// The task that serves a line. Dropping it, as a runtime that shuts down does, closes the line.
struct LineTask {
    lines: Arc<KeyLines>,
    line: Arc<KeyLine>,
    /// The time that the server is given for each call.
    deadline: Duration,
}

impl KeyLines {
    pub(super) fn new(keyspace: Arc<Keyspace>) -> Self {
        Self { keyspace, by_key: Mutex::default() }
    }

    /// Puts a request at the end of its line. `state` is the key's state, if the server has just given it.
    pub(super) fn join(
        self: &Arc<Self>,
        key: &[u8],
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        state: Option<KeyState>,
        deadline: Duration,
    ) -> Joined {
        let (mut by_key, now) = (lock(&self.by_key), Instant::now());
        let found = by_key.get(key).and_then(|lines| line_for(lines, terms)).cloned();
        let is_new = found.is_none();
        let line = match (found, state) {
            (None, None) => return Joined::NoLine,
            (None, Some(state)) => {
                let (roster, changed) = (Mutex::new(Roster::new(state, now)), Notify::new());
                Arc::new(KeyLine { key: key.into(), terms: terms.clone(), roster, changed })
            }
            (Some(line), state) => {
                state.into_iter().for_each(|state| lock(&line.roster).set_state(state, now));
                line
            }
        };
        let (ticket, answer) = match lock(&line.roster).add(terms, permits, max_wait, now) {
            Ok(added) => added,
            Err(refusal) => {
                return refusal.map_or(Joined::NeedsState, |reply| Joined::Refused(*reply));
            }
        };
        if is_new {
            by_key.entry(key.into()).or_default().push(Arc::clone(&line));
            drop(by_key);
            LineTask { lines: Arc::clone(self), line: Arc::clone(&line), deadline }.start();
        } else {
            line.changed.notify_one();
        }
        Joined::Waiting(PlaceInLine { line, ticket, answer })
    }

    /// The refusal of a try that would pass this instance's waiters, if there are any.
    pub(super) fn refuse_try(&self, key: &[u8], terms: &Terms, permits: u64) -> Option<Reply> {
        let by_key = lock(&self.by_key);
        let line = line_for(by_key.get(key)?, terms)?;
        lock(&line.roster).refuse_try(terms, permits, Instant::now())
    }

    /// Tells the line for `terms` what a call from outside the line has made of the key.
    pub(super) fn note_state(&self, key: &[u8], terms: &Terms, state: &KeyState) {
        self.change_each(key, |line, roster| match line.terms.plan == terms.plan {
            true => roster.set_state(state.clone(), Instant::now()),
            false => roster.ask_for_look(),
        });
    }

    pub(super) fn note_pause(&self, key: &[u8]) {
        self.change_each(key, |_, roster| roster.distrust_state());
    }

    pub(super) fn note_reset(&self, key: &[u8]) {
        self.change_each(key, |_, roster| roster.reset(Instant::now()));
    }

    fn change_each(&self, key: &[u8], change: impl Fn(&KeyLine, &mut Roster)) {
        for line in lock(&self.by_key).get(key).into_iter().flatten() {
            change(line, &mut lock(&line.roster));
            line.changed.notify_one();
        }
    }
}

fn line_for<'a>(lines: &'a [Arc<KeyLine>], terms: &Terms) -> Option<&'a Arc<KeyLine>> {
    lines.iter().find(|line| line.terms.plan == terms.plan)
}

impl PlaceInLine {
    /// `None` if the server did not answer.
    pub(super) async fn served(mut self) -> Option<Reply> {
        (&mut self.answer).await.ok()
    }
}

impl Drop for PlaceInLine {
    fn drop(&mut self) {
        if lock(&self.line.roster).remove(self.ticket) {
            self.line.changed.notify_one();
        }
    }
}

impl LineTask {
    /// The first poll is made here, so that the reservation is sent before any later call by the
    /// same caller.
    fn start(self) {
        let mut serving = Box::pin(self.serve());
        if serving.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            tokio::spawn(serving);
        }
    }

    async fn serve(self) {
        let (KeyLine { key, terms, roster, changed }, keyspace) =
            (&*self.line, &self.lines.keyspace);
        loop {
            let chore = lock(roster).next_chore(terms, Instant::now());
            let deadline = Deadline::from_now(self.deadline);
            match chore {
                Chore::Reserve(bookings) => {
                    let calls = bookings.iter().map(|booking| async {
                        let call = ScriptCall::take(booking.permits, booking.max_wait);
                        let reply = keyspace.take(key, terms, call, deadline).await;
                        lock(roster).record_booking(booking, reply, Instant::now());
                    });
                    run_together(calls).await;
                }
                Chore::Look => {
                    let state =
                        keyspace.look(key, terms, deadline).await.and_then(|reply| reply.state);
                    lock(roster).record_look(terms, state, Instant::now());
                }
                Chore::SleepUntil(wake) => _ = timeout_at(wake, changed.notified()).await,
                Chore::End if self.close_if(Roster::is_idle) => return,
                Chore::End => {}
            }
        }
    }

    /// Takes the line out of the map if `should_close`, so that nobody more joins it.
    fn close_if(&self, should_close: impl Fn(&Roster) -> bool) -> bool {
        let mut by_key = lock(&self.lines.by_key);
        let closes = should_close(&lock(&self.line.roster));
        if closes && let Some(lines) = by_key.get_mut(&self.line.key) {
            lines.retain(|line| !Arc::ptr_eq(line, &self.line));
            if lines.is_empty() {
                by_key.remove(&self.line.key);
            }
        }
        closes
    }
}

impl Drop for LineTask {
    fn drop(&mut self) {
        self.close_if(|_| true);
        lock(&self.line.roster).dismiss_all();
    }
}

/// Polls the futures in their order until all have ended, so that their round trips overlap.
async fn run_together(futures: impl Iterator<Item = impl Future<Output = ()>>) {
    let mut running: Vec<_> = futures.map(Box::pin).collect();
    poll_fn(|context| {
        running.retain_mut(|future| future.as_mut().poll(context).is_pending());
        if running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
