//! The requests that wait for one key under one plan, in order of arrival.
//!
//! A limiter's own queue claims permits from one bucket ahead of time, and a plan takes from all of
//! its buckets at once or not at all. So here nothing is taken before it is due. The rest is alike:
//! whoever holds the lock serves those at the front, and each waiter sleeps until its own forecast,
//! so none depends on another being polled.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::ControlFlow;
use std::ptr;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::plan::{check, check_behind};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::keyed::PlanLimiter;
use crate::plan::Plan;
use crate::sync::{Mutex, SHARDS, lock};
use crate::tower::verdict::Verdict;
use crate::waiting::Timer;

/// The queues in use, of all limiters, by a secret hash of the limiter's address, the key and the
/// plan. Waiters borrow their limiter, so it does not move while it has a queue.
static QUEUES: [Mutex<BTreeMap<u64, Queue>>; SHARDS] =
    [const { Mutex::new(BTreeMap::new()) }; SHARDS];
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The permits that had been asked of a queue before a waiter came.
type Position = u128;

#[derive(Default)]
struct Queue {
    waiting: BTreeMap<Position, Entry>,
    /// Not yet collected.
    answers: BTreeMap<Position, Verdict>,
    next_position: Position,
    queued_permits: u128,
    /// Waking runs foreign code, so it is left until the lock is released.
    to_wake: Vec<Waker>,
}

struct Entry {
    permits: u64,
    /// When its timer ends, and its waker. `None` while it is awake.
    sleep: Option<(u64, Waker)>,
}

/// The way to one key's queue.
pub(super) struct PlanQueue<'a, K, C> {
    limiter: &'a PlanLimiter<K, C>,
    key: &'a (K, Plan),
    hash: u64,
}

/// A request for at least one permit. It joins the queue at its first poll, and leaves on drop.
struct Waiter<'a, K: Hash + Eq + Clone, C: Clock> {
    queue: PlanQueue<'a, K, C>,
    permits: u64,
    max_wait: Duration,
    /// Its position, and the tick at which it joined.
    place: Option<(Position, u64)>,
    timer: Timer,
}

/// A waiter's answer, or the tick at which it is to look again.
type Status = ControlFlow<Verdict, u64>;

impl Queue {
    fn join(&mut self, permits: u64) -> Position {
        let position = self.next_position;
        self.next_position += u128::from(permits);
        self.queued_permits += u128::from(permits);
        self.waiting.insert(position, Entry { permits, sleep: None });
        position
    }

    fn remove(&mut self, position: Position) -> Option<Entry> {
        let entry = self.waiting.remove(&position)?;
        self.queued_permits -= u128::from(entry.permits);
        Some(entry)
    }

    /// May count some that have left. The waiter is then woken early, when it comes to be first.
    fn permits_ahead_of(&self, position: Position, own_permits: u64) -> u128 {
        let first = self.waiting.keys().next().map_or(position, |first| *first);
        (position - first).min(self.queued_permits - u128::from(own_permits))
    }
}

impl<'a, K: Hash + Eq + Clone, C: Clock> PlanQueue<'a, K, C> {
    pub(super) fn new(limiter: &'a PlanLimiter<K, C>, key: &'a (K, Plan)) -> Self {
        Self { limiter, key, hash: HASHER.hash_one((ptr::from_ref(limiter).addr(), key)) }
    }

    /// Takes `permits` behind all earlier arrivals, if they are due within `max_wait`.
    pub(super) async fn acquire(self, permits: u64, max_wait: Duration) -> Verdict {
        if permits == 0 {
            return check(self.limiter, self.key, 0);
        }
        let mut waiter =
            Waiter { queue: self, permits, max_wait, place: None, timer: Timer::default() };
        poll_fn(|context| waiter.poll(context)).await
    }

    /// Gives permits back, and has the waiters follow.
    pub(super) fn refund(&self, permits: u64) {
        self.limiter.refund(&self.key.0, &self.key.1, permits);
        self.locked(|queue| self.serve(queue));
    }

    fn locked<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queues = lock(&QUEUES[self.hash as usize % SHARDS]);
        let queue = queues.entry(self.hash).or_default();
        let (outcome, to_wake) = (work(queue), std::mem::take(&mut queue.to_wake));
        if queue.waiting.is_empty() && queue.answers.is_empty() {
            queues.remove(&self.hash);
        }
        drop(queues);
        to_wake.into_iter().for_each(Waker::wake);
        outcome
    }

    /// Answers those at the front that need no wait, and returns why the next one does.
    fn serve(&self, queue: &mut Queue) -> Option<Denied> {
        loop {
            let (&position, first) = queue.waiting.iter_mut().next()?;
            let verdict = check(self.limiter, self.key, first.permits);
            let due_tick = verdict.wait_needed().map(|wait| self.tick_after(wait));
            let is_late = |(wake_tick, _): &mut _| due_tick.is_none_or(|due| due < *wake_tick);
            queue.to_wake.extend(first.sleep.take_if(is_late).map(|(_, waker)| waker));
            if due_tick.is_some() {
                return verdict.answer.err();
            }
            queue.remove(position);
            queue.answers.insert(position, verdict);
        }
    }

    fn tick_after(&self, wait: Duration) -> u64 {
        let clock = self.limiter.clock();
        clock.ticks().saturating_add(clock.tick_length().ticks(wait))
    }
}

impl<K: Hash + Eq + Clone, C: Clock> Waiter<'_, K, C> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Verdict> {
        let clock = self.queue.limiter.clock();
        loop {
            let (tick, mut place) = (clock.ticks(), self.place);
            let (status, _old_waker) = self.queue.locked(|queue| {
                let (position, arrival_tick) =
                    *place.get_or_insert_with(|| (queue.join(self.permits), tick));
                let old_sleep = queue.waiting.get_mut(&position).and_then(|own| own.sleep.take());
                let waited = clock.tick_length().between(arrival_tick, tick);
                (self.look(queue, position, waited, context.waker()), old_sleep)
            });
            let wake_tick = match status {
                Status::Continue(wake_tick) => wake_tick,
                Status::Break(verdict) => {
                    self.place = None;
                    return Poll::Ready(verdict);
                }
            };
            self.place = place;
            if let Err(denied) = ready!(self.timer.poll_until(context, clock, tick, wake_tick)) {
                return Poll::Ready(Verdict::new(Err(denied), []));
            }
        }
    }

    fn look(&self, queue: &mut Queue, at: Position, waited: Duration, waker: &Waker) -> Status {
        let first_refusal = self.queue.serve(queue);
        if let Some(verdict) = queue.answers.remove(&at) {
            return Status::Break(Verdict { answer: verdict.answer.map(|_| waited), ..verdict });
        }
        let first_refusal = first_refusal.expect("a waiter with no answer is still in the queue");
        let PlanQueue { limiter, key, .. } = self.queue;
        let ahead_permits = queue.permits_ahead_of(at, self.permits);
        let forecast = check_behind(limiter, key, self.permits, ahead_permits, first_refusal);
        let Some(wait) = forecast.wait_within(self.max_wait.saturating_sub(waited)) else {
            queue.remove(at);
            self.queue.serve(queue);
            return Status::Break(forecast);
        };
        // Where a sleep moves the time, a longer one would make the first waiter late.
        let step = first_refusal.retry_after().filter(|_| C::SLEEP_MOVES_TIME);
        let wake_tick = self.queue.tick_after(step.unwrap_or(wait));
        queue.waiting.entry(at).and_modify(|own| own.sleep = Some((wake_tick, waker.clone())));
        Status::Continue(wake_tick)
    }
}

impl<K: Hash + Eq + Clone, C: Clock> Drop for Waiter<'_, K, C> {
    fn drop(&mut self) {
        let Some((position, _)) = self.place else { return };
        let (_entry, answer) =
            self.queue.locked(|queue| (queue.remove(position), queue.answers.remove(&position)));
        let is_granted = answer.is_some_and(|verdict| verdict.answer.is_ok());
        self.queue.refund(if is_granted { self.permits } else { 0 });
    }
}
