//! What a queue needs of the limit behind it, which is one bucket or all the buckets of a plan.

use std::ops::{Add, Sub};
use std::time::Duration;

use super::Queue;
use crate::arithmetic::Reading;
use crate::clock::Clock;
use crate::error::Denied;

/// A limit, as its queue sees it under the queue's lock.
pub(crate) trait Limit<C: Claim> {
    fn tick(&self) -> u64;

    /// When `permits` should be due, behind waiters whose load is `ahead`. Fails if the limit can never
    /// grant them. With a `max_wait`, also fails where a reservation would, as at a full leaky bucket.
    fn forecast(
        &self,
        ahead: Load,
        permits: u64,
        max_wait: Option<Duration>,
    ) -> Result<Forecast, Denied>;

    /// Takes the first waiter's permits if they are due. Otherwise says when they will be due, and
    /// makes the claim if tries have kept the waiter past its promised time.
    fn take(&self, claim: &mut C, demand: &Demand, dating: Dating) -> Result<Progress<C>, Denied>;

    /// Gives the claim up, unless a later reservation depends on it.
    fn release(&self, claim: &mut C);

    /// Gives back what is safe of a grant that was never collected.
    fn roll_back(&self, claim: &mut C, debit: &C::Debit);
}

/// What keeps the verbs that do not queue, such as `try_acquire`, from starving the first waiter. They
/// may take permits until the time that was promised to the waiter. Then the claim holds them back.
pub(crate) trait Claim: Default + 'static {
    /// What the limit needs to roll a grant back.
    type Debit;

    fn is_made(&self) -> bool;
}

/// A limit with a clock and a queue, as a waiting task sees it.
pub(crate) trait QueuedLimit {
    type Clock: Clock;
    type Claim: Claim;

    fn clock(&self) -> &Self::Clock;

    /// Runs `work` under the queue's lock, and then wakes the tasks that `work` chose. If a new key
    /// finds no place under the cap, `work` may run again from the start, or the call fails.
    fn with_queue<T>(
        &self,
        work: impl FnMut(&mut Queue<Self::Claim>, &dyn Limit<Self::Claim>) -> T,
    ) -> Result<T, Denied>;

    /// Takes `permits` if nobody waits and they need no wait. After `false` the caller must queue.
    fn try_acquire_unqueued(&self, permits: u64) -> bool;
}

/// What a waiter has asked for.
pub(crate) struct Demand {
    pub(crate) permits: u64,
    pub(crate) arrival_tick: u64,
    /// The waiter is refused if its permits are due any later.
    pub(crate) deadline_tick: u64,
    /// The earliest time that the waiter has been told to expect.
    pub(crate) promised_tick: u64,
}

/// What some waiters will take from a limit. The sums are signed so that they can be subtracted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) permits: i128,
    pub(crate) calls: i128,
    /// What the waiters will leave unused in fixed windows. Under `5/s fixed`, a request for 3 behind
    /// another request for 3 goes in the next window, and forfeits 2.
    pub(crate) forfeited: i128,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Forecast {
    pub(crate) tick: u64,
    /// The end of the last pause.
    pub(crate) resume_tick: u64,
    pub(crate) due_tick: u64,
    /// What the request itself adds to the load that is ahead of later waiters.
    pub(crate) load: Load,
}

pub(crate) enum Progress<C: Claim> {
    /// Granted at `tick`, and charged as of `paid_tick` or later.
    Granted { tick: u64, paid_tick: u64, debit: C::Debit },
    /// Not yet due. The load leaves out whatever a claim has charged already.
    Waiting(Forecast),
}

/// How far back a waiter that is served late may be charged, so that the lateness costs no rate.
#[derive(Clone, Copy)]
pub(crate) struct Dating {
    pub(super) earliest_tick: u64,
    pub(super) lateness_ticks: u64,
    /// When the waiter's timer ended, if nobody polls the waiter any more.
    pub(super) absent_since_tick: Option<u64>,
}

impl Demand {
    /// Whether other callers have kept the waiter past its promised time. A pause does not count.
    pub(crate) fn is_overtaken(&self, forecast: &Forecast) -> bool {
        (self.promised_tick.max(forecast.resume_tick)..forecast.due_tick).contains(&forecast.tick)
    }
}

impl Forecast {
    /// [`Limit::forecast`] for one bucket.
    pub(crate) fn of(
        reading: &Reading<'_>,
        ahead_permits: u128,
        permits: u64,
        max_wait: Option<Duration>,
    ) -> Result<Self, Denied> {
        let behind = reading.behind(ahead_permits);
        match max_wait {
            Some(max_wait) => _ = behind.take(permits, max_wait)?,
            None => reading.rules.admit(permits)?,
        }
        Ok(Self {
            tick: reading.tick,
            resume_tick: reading.rules.resume_tick,
            due_tick: behind.due_tick(permits),
            load: Load::of(permits, behind.forfeited(permits)),
        })
    }
}

impl Dating {
    /// The earliest time as of which a waiter that is served at `tick` may be charged. A waiter that
    /// is still polled is released at `tick`, so it must count in the fixed window of `tick`.
    pub(crate) fn since_tick(self, tick: u64, is_in_same_window: impl Fn(u64) -> bool) -> u64 {
        let before = |tick: u64| tick.saturating_sub(self.lateness_ticks).max(self.earliest_tick);
        let since_tick = match self.absent_since_tick {
            Some(absent_tick) if absent_tick < before(tick) => before(absent_tick),
            _ if is_in_same_window(before(tick)) => before(tick),
            _ => tick,
        };
        since_tick.min(tick)
    }
}

impl Load {
    pub(crate) fn of(permits: u64, forfeited: u64) -> Self {
        Self { permits: permits.into(), calls: (permits > 0).into(), forfeited: forfeited.into() }
    }

    pub(super) fn zip(self, other: Self, join: impl Fn(i128, i128) -> i128) -> Self {
        Self {
            permits: join(self.permits, other.permits),
            calls: join(self.calls, other.calls),
            forfeited: join(self.forfeited, other.forfeited),
        }
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, Add::add)
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, Sub::sub)
    }
}
