//! The line under its lock: waking the first waiter, passing a late one, and publishing the claim.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

#[cfg(feature = "async")]
use super::alarm::Alarm;
use super::line::{Line, Ticket};
use crate::clock::Clock;
use crate::demand::{Claim, Load};
use crate::sync::{AtomicU64, Mutex, fence, lock};
use crate::units::Timestamp;

pub(super) const NEVER: Timestamp = Timestamp::from_nanos(u64::MAX);
/// How long a claim outlasts the patience of a waiter that is not polled.
const CLAIM_GRACE: Duration = Duration::from_millis(20);
/// For each late waiter, this many more are woken. So 1,000 waiters that nobody polls are passed in
/// four rounds, and not one by one.
const WOKEN_PER_LATE_WAITER: usize = 8;

pub(crate) struct Queue<C> {
    pub(super) clock: C,
    pub(crate) claim: Arc<Claim>,
    /// The length of the line, for callers that must not take the lock.
    waiters: AtomicU64,
    line: Mutex<Line<Entry>>,
    #[cfg(feature = "async")]
    alarm: Alarm,
}

struct Entry {
    /// `None` from when the waiter is woken until it runs.
    waker: Option<Waker>,
    patience: Duration,
    /// When the waiter is expected to run. It is late if it has not run by `patience` after that.
    expected_at: Timestamp,
    /// When the waiter's claim begins, if the waiter has made one.
    claims_from: Option<Timestamp>,
}

/// What a waiter learns when it stands in the line.
pub(super) struct Standing {
    pub(super) is_first: bool,
    /// Whether the waiter had to be put in the line: it is new, had stepped out, or was late.
    pub(super) has_joined: bool,
    /// Bounds on what goes before the waiter, as if it were the last of its tenant.
    pub(super) least_ahead: Load,
    pub(super) most_ahead: Load,
    /// When the first waiter is expected, or else when it is late, whichever is next.
    pub(super) next_event_at: Timestamp,
}

/// The line while it is locked. Waking or dropping a waker can run a task's own code, so both wait
/// until the lock is released.
struct Locked<'a> {
    line: &'a mut Line<Entry>,
    now: Timestamp,
    to_wake: Vec<Waker>,
    to_drop: Vec<Waker>,
}

impl<C: Clock> Queue<C> {
    pub(crate) fn new(clock: C) -> Arc<Self> {
        Arc::new_cyclic(|_queue| Self {
            clock,
            claim: Arc::default(),
            waiters: AtomicU64::default(),
            line: Mutex::new(Line::new()),
            #[cfg(feature = "async")]
            alarm: {
                let queue = _queue.clone();
                Alarm::new(move || _ = queue.upgrade().map(|queue: Arc<Self>| queue.ring()))
            },
        })
    }

    #[inline]
    pub(crate) fn waiters(&self) -> u64 {
        // Relaxed: a waiter that this misses is one whose arrival nothing ordered before our call.
        self.waiters.load(Relaxed)
    }

    /// Wakes the first `count` waiters to look at the limit again. Call this after every refund, change,
    /// pause and resume. One waiter is enough, since each that leaves wakes the next.
    pub(crate) fn wake_first(&self, count: usize) {
        // SeqCst, paired with `stand`: either we see the waiter, or the waiter sees the change.
        fence(SeqCst);
        if self.waiters() > 0 {
            self.with_line(None, |locked| locked.wake_first(count));
        }
    }

    /// Puts a running waiter in the line, unless it is there already. The waiter looks at the limit after
    /// this, and if it is first it must then call [`Self::expect`].
    pub(super) fn stand(
        &self,
        ticket: Ticket,
        cost: u64,
        patience: Duration,
        waker: &Waker,
    ) -> Standing {
        let standing = self.with_line(Some(ticket), |locked| {
            let has_joined = locked.line.entry(ticket).is_none();
            let entry = Entry {
                waker: Some(waker.clone()),
                patience,
                expected_at: NEVER,
                claims_from: None,
            };
            match locked.line.entry(ticket) {
                Some(own) => locked.to_drop.extend(std::mem::replace(own, entry).waker),
                None => locked.line.insert(ticket, cost, entry),
            }
            locked.pass_late_waiters();

            let (now, (least, most)) = (locked.now, locked.line.least_and_most_load(ticket));
            let next_event = |first: &mut Entry| match first.expected_at {
                expected_at if expected_at > now => expected_at,
                _ => first.late_at(),
            };
            Standing {
                is_first: locked.line.first() == Some(ticket),
                has_joined,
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
    pub(super) fn expect(&self, ticket: Ticket, at: Timestamp, claims_from: Option<Timestamp>) {
        self.with_line(Some(ticket), |locked| {
            if let Some(entry) = locked.line.entry(ticket) {
                entry.expected_at = if entry.waker.is_some() { at } else { entry.expected_at };
                entry.claims_from = claims_from;
            }
        });
    }

    pub(super) fn leave(&self, ticket: Ticket, is_granted: bool) {
        self.with_line(None, |locked| {
            let entry = locked.line.remove(ticket, is_granted);
            locked.to_drop.extend(entry.and_then(|entry| entry.waker));
            // The claim may be that of a waiter which was passed, and so has no entry.
            if locked.first().is_none_or(|first| first.claims_from.is_none()) {
                self.claim.end();
            }
        });
    }

    #[cfg(feature = "async")]
    fn ring(&self) {
        self.with_line(None, |locked| locked.pass_late_waiters());
    }

    /// Runs `work` under the lock, on behalf of the waiter that is `running`, if any. Then wakes a waiter
    /// that has become first, and brings the claim and the alarm up to date.
    fn with_line<T>(&self, running: Option<Ticket>, work: impl FnOnce(&mut Locked<'_>) -> T) -> T {
        let mut line = lock(&self.line);
        let (old_first, now) = (line.first(), self.clock.now());
        let mut locked = Locked { line: &mut line, now, to_wake: Vec::new(), to_drop: Vec::new() };
        let outcome = work(&mut locked);

        if ![old_first, running].contains(&locked.line.first()) {
            // Where a sleep moves the time there is no alarm, so every waiter has to watch the first.
            locked.wake_first(if C::SLEEP_MOVES_TIME { usize::MAX } else { 1 });
        }
        if let Some(first @ &mut Entry { claims_from: Some(from), .. }) = locked.first() {
            self.claim.set(from, first.expected_at, first.late_at().after(CLAIM_GRACE));
        }
        // Relaxed: the lock orders the stores.
        self.waiters.store(locked.line.len() as u64, Relaxed);
        // A late waiter that is alone holds nobody up.
        let needs_alarm = locked.line.len() > 1 && !C::SLEEP_MOVES_TIME;
        let _alarm_at = locked.first().filter(|_| needs_alarm).map(|first| first.late_at());

        let Locked { to_wake, to_drop, .. } = locked;
        drop(line);
        drop(to_drop);
        to_wake.into_iter().for_each(Waker::wake);
        #[cfg(feature = "async")]
        self.alarm.ring_by(&self.clock, _alarm_at.unwrap_or(NEVER), now);
        outcome
    }
}

impl Entry {
    fn late_at(&self) -> Timestamp {
        self.expected_at.after(self.patience)
    }
}

impl Locked<'_> {
    fn first(&mut self) -> Option<&mut Entry> {
        self.line.entry(self.line.first()?)
    }

    fn wake_first(&mut self, count: usize) {
        for ticket in self.line.front().take(count).collect::<Vec<_>>() {
            if let Some(entry) = self.line.entry(ticket)
                && let Some(waker) = entry.waker.take()
            {
                entry.expected_at = self.now;
                self.to_wake.push(waker);
            }
        }
    }

    /// Takes the late waiters at the front out of the line. Each has been woken, by us or by its timer,
    /// and comes back by its ticket if it is ever polled.
    fn pass_late_waiters(&mut self) {
        let (now, mut passed) = (self.now, 0);
        while self.first().is_some_and(|first| first.late_at() <= now && first.late_at() < NEVER) {
            let entry = self.line.first().and_then(|first| self.line.remove(first, false));
            self.to_drop.extend(entry.and_then(|entry| entry.waker));
            passed += 1;
        }
        self.wake_first(passed * WOKEN_PER_LATE_WAITER);
    }
}
