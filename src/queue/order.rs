//! The line under its lock: waking the first waiter, passing a late one, and publishing the claim.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use super::line::{Line, Ticket};
use crate::clock::Clock;
use crate::demand::{Claim, Load};
use crate::sync::{AtomicU64, Mutex, fence, lock};
use crate::units::Timestamp;

pub(super) const NEVER: Timestamp = Timestamp::from_nanos(u64::MAX);
/// How long a claim outlasts the patience of a waiter that is not polled.
const CLAIM_GRACE: Duration = Duration::from_millis(20);
/// For each late waiter, this many more are woken. So 1,000 waiters that nobody polls are passed in
/// five rounds, and not one by one.
const WOKEN_PER_LATE_WAITER: usize = 8;
/// The most that are woken so if another waiter has run meanwhile. The executor may then be only busy, and
/// each wake-up would make more waiters late.
const MAX_WOKEN_WHILE_BUSY: usize = 128;

pub(crate) struct Queue<C> {
    pub(super) clock: C,
    pub(crate) claim: Arc<Claim>,
    /// The length of the line, for callers that must not take the lock.
    waiters: AtomicU64,
    order: Mutex<Order>,
    #[cfg(feature = "async")]
    pub(super) alarm: Mutex<Alarm>,
}

#[derive(Default)]
struct Order {
    line: Line<Entry>,
    /// When any waiter last ran. That tells a busy executor from waiters that nobody polls.
    last_run_at: Timestamp,
}

#[cfg(feature = "async")]
#[derive(Default)]
pub(super) struct Alarm {
    /// When it rings, and its sleep.
    pub(super) set: Option<(Timestamp, crate::clock::Sleep)>,
    /// The runtime of the last waiter that had one. A refund may come from a thread that has none.
    #[cfg(feature = "tokio")]
    pub(super) runtime: Option<tokio::runtime::Handle>,
}

#[derive(Default)]
struct Entry {
    /// `None` from when the waiter is woken until it runs.
    waker: Option<Waker>,
    /// When the waiter is expected to run: when it was woken, or when its own timer ends. It is `NEVER`
    /// while the waiter runs, or waits to be woken. So only a waiter that will be woken can be late.
    expected_at: Timestamp,
    /// How long after that time the waiter is late.
    patience: Duration,
    claim: Option<ClaimTimes>,
    /// Whether the waiter is waiting for its turn in another line.
    is_held_up: bool,
}

/// When a waiter's claim begins, and when the waiter is due.
#[derive(Clone, Copy)]
pub(super) struct ClaimTimes {
    pub(super) from: Timestamp,
    pub(super) due: Timestamp,
}

/// What a waiter learns when it stands in the line.
#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    pub(super) is_first: bool,
    #[cfg(feature = "async")]
    pub(super) was_woken: bool,
    /// Whether the first waiter is another of this priority, which is waiting for its turn in another line.
    pub(super) is_first_held_up: bool,
    /// Bounds on what goes before the waiter, as if it were the last of its tenant.
    pub(super) least_ahead: Load,
    pub(super) most_ahead: Load,
    /// When the first waiter is expected, or else when it is late, whichever is next.
    pub(super) next_event_at: Timestamp,
}

/// The line while it is locked. Waking or dropping a waker can run a task's own code, so both wait
/// until the lock is released.
struct Locked<'a, C> {
    queue: &'a Queue<C>,
    line: &'a mut Line<Entry>,
    now: Timestamp,
    last_run_at: Timestamp,
    to_wake: Vec<Waker>,
    to_drop: Vec<Waker>,
}

impl<C: Clock> Queue<C> {
    pub(crate) fn new(clock: C) -> Arc<Self> {
        Arc::new(Self {
            clock,
            claim: Arc::default(),
            waiters: AtomicU64::default(),
            order: Mutex::default(),
            #[cfg(feature = "async")]
            alarm: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn waiters(&self) -> u64 {
        // Relaxed: a waiter that this misses is one whose arrival nothing ordered before our call.
        self.waiters.load(Relaxed)
    }

    /// Wakes the first `count` waiters to look at the limit again. Call this after every refund, change,
    /// pause and resume. One waiter is enough, since each that leaves wakes the next.
    pub(crate) fn wake_first(self: &Arc<Self>, count: usize) {
        // SeqCst, paired with `stand`: either we see the waiter, or the waiter sees the change.
        fence(SeqCst);
        if self.waiters() > 0 {
            self.with_line(None, |locked| locked.wake_first(count));
        }
    }

    /// Wakes one waiter, if it stands here and is asleep.
    pub(super) fn wake(self: &Arc<Self>, ticket: Ticket) {
        self.with_line(None, |locked| locked.wake(ticket));
    }

    /// Puts a running waiter in the line, unless it is there already. The waiter looks at the limit after
    /// this, and if it is first it must then leave or call [`Self::expect`].
    pub(super) fn stand(
        self: &Arc<Self>,
        ticket: Ticket,
        cost: u64,
        has_stood: bool,
        patience: Duration,
        waker: &Waker,
    ) -> Standing {
        let standing = self.with_line(Some(ticket), |locked| {
            let entry = locked.line.join(ticket, cost, has_stood);
            #[cfg(feature = "async")]
            let was_woken = entry.waker.is_none();
            locked.to_drop.extend(entry.waker.replace(waker.clone()));
            (entry.expected_at, entry.patience, entry.is_held_up) = (NEVER, patience, false);
            locked.pass_late_waiters();

            let (now, (least, most)) = (locked.now, locked.line.least_and_most_load(ticket));
            let next_event = |first: &mut Entry| match first.expected_at > now {
                true => first.expected_at,
                false => first.late_at(),
            };
            let is_first_a_peer =
                locked.line.first().is_some_and(|it| it.priority == ticket.priority);
            Standing {
                is_first: locked.line.first() == Some(ticket),
                is_first_held_up: is_first_a_peer && locked.first().is_some_and(|it| it.is_held_up),
                #[cfg(feature = "async")]
                was_woken,
                least_ahead: least.less(Load::of(cost)),
                most_ahead: most.less(Load::of(cost)),
                next_event_at: locked.first().map_or(NEVER, next_event),
            }
        });
        // SeqCst, paired with `wake_first`.
        fence(SeqCst);
        standing
    }

    /// Notes when a first waiter will run next, unless it has just been woken, and whether it claims.
    pub(super) fn expect(
        self: &Arc<Self>,
        ticket: Ticket,
        at: Timestamp,
        claim: Option<ClaimTimes>,
        is_held_up: bool,
    ) {
        self.with_line(Some(ticket), |locked| {
            if let Some(entry) = locked.line.entry(ticket) {
                entry.expected_at = if entry.waker.is_some() { at } else { entry.expected_at };
                (entry.claim, entry.is_held_up) = (claim, is_held_up);
            }
        });
    }

    /// Says whether the claim may have changed: it has ended, or is now the next waiter's.
    pub(super) fn leave(self: &Arc<Self>, ticket: Ticket, is_granted: bool) -> bool {
        self.with_line(None, |locked| {
            let entry = locked.line.remove(ticket, is_granted);
            // The claim may be that of a waiter which was passed, and so has no entry.
            let ends_claim = is_granted || entry.as_ref().is_none_or(|it| it.claim.is_some());
            locked.to_drop.extend(entry.and_then(|it| it.waker));
            locked.first().is_some_and(|first| first.claim.is_some())
                || (ends_claim && self.claim.end())
        })
    }

    #[cfg(feature = "async")]
    pub(super) fn pass_late_waiters(self: &Arc<Self>) {
        self.with_line(None, |_| ());
    }

    /// Runs `work` under the lock, on behalf of the waiter that is `running`, if any. Then passes late
    /// waiters, wakes one that has become first or no longer is, and brings the claim and the alarm up to date.
    fn with_line<T>(
        self: &Arc<Self>,
        running: Option<Ticket>,
        work: impl FnOnce(&mut Locked<'_, C>) -> T,
    ) -> T {
        let (mut guard, now) = (lock(&self.order), self.clock.now());
        let (old_first, last_run_at, line) =
            (guard.line.first(), guard.last_run_at, &mut guard.line);
        let mut locked =
            Locked { queue: self, line, now, last_run_at, to_wake: vec![], to_drop: vec![] };
        let outcome = work(&mut locked);

        locked.pass_late_waiters();
        if ![old_first, running].contains(&locked.line.first()) {
            locked.wake_first(1);
        }
        // One that has lost the front looks again, since it may be first in another line and now be held up.
        // Its claim runs out as a passed waiter's does.
        if let Some(old_first) = old_first.filter(|it| Some(*it) != locked.line.first()) {
            locked.wake(old_first);
            locked.line.entry(old_first).inspect(|entry| entry.publish(&self.claim));
        }
        locked.first().inspect(|first| first.publish(&self.claim));
        // Relaxed: the lock orders the stores.
        self.waiters.store(locked.line.len() as u64, Relaxed);
        // A late waiter that is alone holds nobody up.
        let needs_alarm = locked.line.len() > 1 && !C::SLEEP_MOVES_TIME;
        let _alarm_at = locked.first().filter(|_| needs_alarm).map(|first| first.late_at());

        let Locked { to_wake, to_drop, .. } = locked;
        guard.last_run_at = if running.is_some() { now } else { last_run_at };
        drop(guard);
        drop(to_drop);
        to_wake.into_iter().for_each(Waker::wake);
        #[cfg(feature = "async")]
        self.set_alarm(_alarm_at.unwrap_or(NEVER), now);
        outcome
    }
}

impl Entry {
    fn late_at(&self) -> Timestamp {
        self.expected_at.after(self.patience)
    }

    /// Makes this waiter's claim, if it has one, the queue's. One that is running has yet to give its time.
    fn publish(&self, claim: &Claim) {
        if let Some(ClaimTimes { from, due }) = self.claim.filter(|_| self.expected_at < NEVER) {
            // The claim of a waiter that has been woken, or passed, counts from when it was expected.
            let due = if self.waker.is_some() { due } else { self.expected_at };
            claim.set(from, due, due.after(self.patience).after(CLAIM_GRACE));
        }
    }
}

impl<C: Clock> Locked<'_, C> {
    fn first(&mut self) -> Option<&mut Entry> {
        self.line.entry(self.line.first()?)
    }

    fn wake_first(&mut self, count: usize) {
        // Where a sleep moves the time there is no alarm, so every waiter has to watch the first.
        let count = if C::SLEEP_MOVES_TIME && count > 0 { usize::MAX } else { count };
        for ticket in self.line.front().take(count).collect::<Vec<_>>() {
            self.wake(ticket);
        }
    }

    fn wake(&mut self, ticket: Ticket) {
        if let Some(entry) = self.line.entry(ticket)
            && let Some(waker) = entry.waker.take()
        {
            entry.expected_at = entry.expected_at.min(self.now);
            self.to_wake.push(waker);
        }
    }

    /// Takes the late waiters at the front out of the line. Each comes back by its ticket if it is polled.
    fn pass_late_waiters(&mut self) {
        let (now, mut passed) = (self.now, 0);
        let is_busy = self.first().map_or(NEVER, |first| first.expected_at) < self.last_run_at;
        while self.first().is_some_and(|first| first.late_at() <= now && first.late_at() < NEVER)
            && let Some(mut entry) =
                self.line.first().and_then(|first| self.line.remove(first, false))
        {
            self.to_drop.extend(entry.waker.take());
            entry.publish(&self.queue.claim);
            passed += 1;
        }
        let most = if is_busy { MAX_WOKEN_WHILE_BUSY } else { usize::MAX };
        self.wake_first(most.min(passed * WOKEN_PER_LATE_WAITER));
    }
}
