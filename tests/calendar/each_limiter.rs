//! The three limiters of one process behind one set of verbs, so that a test runs on each.

use futures_executor::block_on;
use tickbucket::{Clock, Global, KeyedLimiter, Limiter, Plan, PlanLimiter, Receipt, WaitOptions};

use super::keys::stored;
use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    Keyed,
    Plans,
}

pub const KINDS: [Kind; 3] = [Kind::Single, Kind::Keyed, Kind::Plans];

/// A `RateLimiter` ignores the key.
pub enum Subject<C: Clock> {
    Single(Box<RateLimiter<C>>),
    Keyed(Box<KeyedLimiter<u32, C>>),
    Plans(Box<PlanLimiter<u32, C>>, Plan),
}

/// Calls a method of the trait `Limiter`.
macro_rules! call {
    ($subject:expr, $method:ident($key:expr $(, $argument:expr)*)) => {
        match $subject {
            Subject::Single(it) => block_on(it.$method(&Global $(, $argument)*)),
            Subject::Keyed(it) => block_on(it.$method(&$key $(, $argument)*)),
            Subject::Plans(it, plan) => block_on(it.$method(&($key, plan.clone()) $(, $argument)*)),
        }
    };
}

impl<C: Clock> Subject<C> {
    pub fn new(kind: Kind, text: &str, clock: &C) -> Self {
        let (quota, clock) = (quota(text), clock.clone());
        match kind {
            Kind::Single => Self::Single(RateLimiter::with_clock(quota, clock).into()),
            Kind::Keyed => Self::Keyed(KeyedLimiter::with_clock(quota, clock).unwrap().into()),
            Kind::Plans => Self::Plans(PlanLimiter::with_clock(clock).into(), quota.into()),
        }
    }

    pub fn spend(&self, key: u32, cost: u64) -> Receipt {
        call!(self, spend_async(key, cost, WaitOptions::new().with_max_wait(Duration::ZERO)))
    }

    pub fn take(&self, key: u32, cost: u64) -> Result<(), Denied> {
        match self {
            Self::Single(it) => it.try_acquire_n(cost),
            Self::Keyed(it) => it.try_acquire_n(&key, cost),
            Self::Plans(it, plan) => it.try_acquire_n(&key, plan, cost),
        }
    }

    pub fn available(&self, key: u32) -> u64 {
        match self {
            Self::Single(it) => it.available(),
            Self::Keyed(it) => it.available(&key),
            Self::Plans(it, plan) => it.available(&key, plan),
        }
    }

    pub fn settle(&self, key: u32, receipt: Receipt, cost: u64) {
        call!(self, settle_async(key, receipt, cost)).unwrap();
    }

    pub fn cancel(&self, key: u32, receipt: Receipt) {
        call!(self, cancel_async(key, receipt)).unwrap();
    }

    pub fn pause_for(&self, key: u32, pause: Duration) {
        call!(self, pause_for_async(key, pause)).unwrap();
    }

    pub fn resume(&self, key: u32) {
        call!(self, resume_async(key)).unwrap();
    }

    /// Under plans, later calls come with this quota.
    pub fn set_quota(&mut self, text: &str) {
        match self {
            Self::Single(it) => it.set_quota(quota(text)).unwrap(),
            Self::Keyed(it) => it.set_quota(quota(text)).unwrap(),
            Self::Plans(_, plan) => *plan = quota(text).into(),
        }
    }

    pub fn sweep(&self) {
        match self {
            Self::Single(_) => {}
            Self::Keyed(it) => _ = it.sweep(),
            Self::Plans(it, _) => _ = it.sweep(),
        }
    }

    /// Moves to a new limiter by an export and a restore. A `RateLimiter` has neither, and stays.
    pub fn restart(&mut self, clock: &C) {
        match self {
            Self::Single(_) => {}
            Self::Keyed(old) => {
                let new = KeyedLimiter::with_clock(old.quota(), clock.clone()).unwrap();
                old.usage().iter().for_each(|(key, row)| new.restore(key, &stored(row)).unwrap());
                **old = new;
            }
            Self::Plans(old, _) => {
                let new = PlanLimiter::with_clock(clock.clone());
                old.usage().iter().for_each(|(key, row)| new.restore(key, &stored(row)).unwrap());
                **old = new;
            }
        }
    }
}
