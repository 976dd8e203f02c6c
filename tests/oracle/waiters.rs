//! A run's async waits. They are polled by hand, so that a script can neglect or drop any of them.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::fault::{ensure, excuse};
use super::history::{Event, Manner, Outcome, Request, What};
use super::run::Run;
use super::script::{Door, Wait};
use super::subject::{Answer, Reply, Verb};

/// A waiter that is polled this often is spinning.
const MAX_POLLS: u32 = 2000;

pub struct Waiter {
    reply: Reply,
    /// Its place in the record.
    pub event: usize,
    alarm: Arc<Alarm>,
    is_neglected: bool,
    polls: u32,
}

struct Alarm {
    has_rung: AtomicBool,
    any_has_rung: Arc<Notify>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.any_has_rung.notify_one();
    }
}

impl Run<'_> {
    pub fn start_waiter(&mut self, wait: Wait) {
        let manner = Manner::Wait { wait, was_neglected: false };
        let request = Request { permits: wait.permits, manner, outcome: Outcome::Dropped };
        let (event, plan) = (self.record(self.key, self.plan, What::Request(request)), self.plan);
        self.note(self.key, format_args!("plan {plan}  #{event} {wait:?}"));
        let any_has_rung = Arc::clone(&self.any_has_rung);
        self.waiters.push(Waiter {
            reply: Rc::clone(&self.subject).call(self.call(Verb::Wait(wait))),
            event,
            alarm: Arc::new(Alarm { has_rung: AtomicBool::new(true), any_has_rung }),
            is_neglected: false,
            polls: 0,
        });
    }

    pub fn neglect(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        waiter.is_neglected = !waiter.is_neglected;
        let (event, is_neglected) = (waiter.event, waiter.is_neglected);
        if let What::Request(Request { manner: Manner::Wait { was_neglected, .. }, .. }) =
            &mut self.events[event].what
        {
            *was_neglected = true;
        }
        self.note(self.events[event].key, format_args!("#{event} is neglected: {is_neglected}"));
    }

    pub fn end_waiter(&mut self, index: usize, outcome: Outcome) {
        let event = self.waiters.remove(index).event;
        if self.follows_set_quota() && !self.script.kind.is_on_redis() {
            self.events[event].plan = self.plan;
        }
        self.close(event, outcome);
    }

    /// Whatever has brought a first waiter's permits nearer must have woken it. On Redis a waiter's
    /// time is fixed by its reservation instead.
    pub async fn ensure_none_is_kept_waiting(&self) {
        for waiter in &self.waiters {
            let event = &self.events[waiter.event];
            let is_ahead = |other: &Event| {
                other.key == event.key
                    && (other.plan == event.plan || !self.script.kind.takes_plans())
                    && (other.goes_before(event) || other.wait().unwrap().door == Door::All)
            };
            // A call under another plan may change how the key refills, and wakes nobody.
            let moves_key = |other: &Event| {
                other.key == event.key
                    && other.names_plan()
                    && other.plan != event.plan
                    && (other.began > event.began || other.wait().is_some())
            };
            let may_have_moved =
                self.script.kind.takes_plans() && self.events.iter().any(moves_key);
            if waiter.is_neglected
                || self.waiters.iter().any(|other| is_ahead(&self.events[other.event]))
            {
                continue;
            }
            if may_have_moved || self.script.kind.is_on_redis() {
                excuse("a waiter is served once its permits are there");
                continue;
            }
            let plan = if self.follows_set_quota() { self.plan } else { event.plan };
            let (remaining, permits) =
                (self.remaining_under(event.key, plan).await, event.wait().unwrap().permits);
            ensure!(
                self.limits[plan]
                    .iter()
                    .zip(&remaining)
                    .any(|(limit, left)| *left < limit.count(permits, 1)),
                "a waiter is served once its permits are there",
                "#{} is not, with {remaining:?}",
                waiter.event
            );
        }
    }

    pub fn ensure_no_live_waiter(&self) {
        let live = self.waiters.iter().find(|waiter| !waiter.is_neglected);
        ensure!(live.is_none(), "every live waiter ends", "#{} has not", live.unwrap().event);
    }

    pub fn drop_waiters(&mut self) {
        while !self.waiters.is_empty() {
            self.end_waiter(self.waiters.len() - 1, Outcome::Dropped);
        }
    }

    pub fn close(&mut self, event: usize, outcome: Outcome) {
        self.events[event].ended = self.now();
        if let What::Request(request) = &mut self.events[event].what {
            request.outcome = outcome;
        }
        self.note(self.events[event].key, format_args!("#{event} ends: {outcome:?}"));
    }

    pub async fn serve(&mut self) {
        for _ in 0..40 {
            if self.waiters.iter().any(|waiter| !waiter.is_neglected) {
                self.sleep(self.script.period_ms / 20).await;
            }
        }
    }

    /// Lets time pass, and polls each waiter that is woken and not neglected.
    pub async fn sleep(&mut self, ms: u64) {
        let deadline = Instant::now() + Duration::from_millis(ms);
        loop {
            // The runtime fires its timers, and runs the limiter's own tasks, during a yield.
            tokio::task::yield_now().await;
            if self.poll_one_waiter() {
                continue;
            }
            if Instant::now() >= deadline {
                return;
            }
            _ = timeout_at(deadline, self.any_has_rung.notified()).await;
        }
    }

    /// Says whether there was one to poll.
    fn poll_one_waiter(&mut self) -> bool {
        let is_due =
            |waiter: &Waiter| !waiter.is_neglected && waiter.alarm.has_rung.swap(false, Relaxed);
        let Some(index) = self.waiters.iter().position(is_due) else { return false };
        let waiter = &mut self.waiters[index];
        waiter.polls += 1;
        ensure!(waiter.polls < MAX_POLLS, "no waiter spins", "#{} does", waiter.event);
        let waker = Waker::from(Arc::clone(&waiter.alarm));
        match waiter.reply.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => {}
            Poll::Ready(Ok(Answer::NoSuchVerb)) => {
                self.waiters.pop();
                self.events.pop();
            }
            Poll::Ready(answer) => {
                self.end_waiter(index, answer.map_or_else(Outcome::Refused, |_| Outcome::Granted))
            }
        }
        true
    }
}
