//! The textbook algorithms in exact fractions. Nothing here comes from the crate under test.
//!
//! Times are nanoseconds, and never go back.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Signed, Zero};

pub type Exact = BigRational;

pub fn exact(value: impl Into<BigInt>) -> Exact {
    Exact::from_integer(value.into())
}

#[derive(Clone, Debug, PartialEq)]
pub enum Policy {
    PayFirst,
    PayLater,
    WarmUp { period: Exact, cold_factor: Exact },
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub policy: Policy,
    /// Nanoseconds for each permit.
    pub interval: Exact,
    /// A warm-up works out its own.
    pub burst: Exact,
}

impl Limit {
    /// The most that can be stored.
    pub fn capacity(&self) -> Exact {
        match &self.policy {
            Policy::WarmUp { period, cold_factor } => {
                self.threshold() + exact(2) * period / (&self.interval * (cold_factor + exact(1)))
            }
            _ => self.burst.clone(),
        }
    }

    /// The idle time that fills an empty store.
    pub fn refill_time(&self) -> Exact {
        match &self.policy {
            Policy::WarmUp { period, .. } => period.clone(),
            _ => &self.burst * &self.interval,
        }
    }

    fn threshold(&self) -> Exact {
        match &self.policy {
            Policy::WarmUp { period, .. } => period / (exact(2) * &self.interval),
            _ => Exact::zero(),
        }
    }

    /// What it costs to draw the store down from `level` to nothing.
    fn price_of_store(&self, level: &Exact) -> Exact {
        let Policy::WarmUp { cold_factor, .. } = &self.policy else { return Exact::zero() };
        let above = level - self.threshold();
        if !above.is_positive() {
            return level * &self.interval;
        }
        let slope =
            (cold_factor - exact(1)) * &self.interval / (self.capacity() - self.threshold());
        level * &self.interval + slope * &above * &above / exact(2)
    }
}

#[derive(Clone, Debug)]
pub struct Model {
    pub limit: Limit,
    pub stored: Exact,
    /// When all that has been taken is paid for, and idleness starts to count.
    pub free_at: Exact,
    paused_until: Option<Exact>,
    /// From the pause's end on, [`Self::busy_until`] is no earlier than this.
    pause_floor: Exact,
}

impl Model {
    pub fn new(limit: Limit, stored: Exact, now: &Exact) -> Self {
        Self {
            stored: stored.min(limit.capacity()),
            limit,
            free_at: now.clone(),
            paused_until: None,
            pause_floor: Exact::zero(),
        }
    }

    /// Earns permits for the idle time up to `now`.
    pub fn advance(&mut self, now: &Exact) {
        let is_over = self.paused_until.as_ref().is_some_and(|end| end <= now);
        self.earn(now);
        if is_over {
            self.keep_to_pause_floor();
            self.earn(now);
        }
    }

    fn keep_to_pause_floor(&mut self) {
        if self.pause_floor > self.busy_until() {
            self.free_at = self.pause_floor.clone();
            if !self.is_warm_up() {
                (self.free_at, self.stored) =
                    (&self.free_at - self.limit.refill_time(), Exact::zero());
            }
        }
    }

    fn earn(&mut self, now: &Exact) {
        if *now > self.free_at {
            let capacity = self.limit.capacity();
            if capacity.is_positive() {
                let earned = (now - &self.free_at) * &capacity / self.limit.refill_time();
                self.stored = self.trimmed(&self.stored + earned).min(capacity);
            }
            self.free_at = now.clone();
        }
    }

    /// When the store will be full if nobody comes.
    pub fn rested_at(&self) -> Exact {
        let capacity = self.limit.capacity();
        let missing =
            if capacity.is_zero() { Exact::zero() } else { exact(1) - &self.stored / capacity };
        &self.free_at + missing * self.limit.refill_time()
    }

    /// The wait for `permits`, which is zero if they are there.
    pub fn wait(&self, permits: u64, now: &Exact) -> Exact {
        let mut after = self.clone();
        let resumes_at = now + self.paused_for(now);
        after.advance(&resumes_at);
        if self.limit.policy == Policy::PayFirst {
            after.take(permits, &resumes_at);
        }
        after.free_at - now
    }

    /// In a pause, a bucket that would be at rest by the end has the permits charged twice: now, and on
    /// top of what the pause leaves.
    pub fn take(&mut self, permits: u64, now: &Exact) {
        let resumes_at = now + self.paused_for(now);
        if resumes_at > *now && self.busy_until() >= resumes_at {
            self.keep_to_pause_floor();
        } else if resumes_at > *now {
            let mut resumed = self.clone();
            resumed.advance(&resumes_at);
            let before = resumed.busy_until();
            resumed.take(permits, &resumes_at);
            self.pause_floor =
                self.pause_floor.clone().max(resumes_at) + resumed.busy_until() - before;
        }
        self.advance(now);
        let from_store = exact(permits).min(self.stored.clone());
        let left = &self.stored - &from_store;
        let price = self.limit.price_of_store(&self.stored) - self.limit.price_of_store(&left);
        self.free_at += self.trimmed(price + (exact(permits) - from_store) * &self.limit.interval);
        self.stored = left;
    }

    /// Pays off debt first, and stores the rest.
    pub fn refund(&mut self, permits: u64, now: &Exact) {
        self.earn(now);
        let credit = exact(permits) * &self.limit.interval;
        let repaid = credit.clone().min(&self.free_at - now);
        self.free_at -= &repaid;
        if !matches!(self.limit.policy, Policy::WarmUp { .. }) {
            self.stored = (&self.stored + (credit - repaid) / &self.limit.interval)
                .min(self.limit.capacity());
        }
    }

    /// The store keeps its share. To or from a token bucket a debt keeps its permits, and otherwise its end.
    pub fn change(&mut self, limit: Limit, now: &Exact) {
        self.earn(now);
        let capacity = self.limit.capacity();
        let starts_cold = matches!(limit.policy, Policy::WarmUp { .. });
        let share =
            if capacity.is_zero() { exact(u8::from(starts_cold)) } else { &self.stored / capacity };
        self.stored = share * limit.capacity();
        if [&self.limit.policy, &limit.policy].contains(&&Policy::PayFirst) {
            self.free_at = now + (&self.free_at - now) / &self.limit.interval * &limit.interval;
        }
        self.limit = limit;
        self.set_pause_floor();
    }

    pub fn paused_for(&self, now: &Exact) -> Exact {
        self.paused_until.as_ref().map_or(now, |end| end.max(now)) - now
    }

    pub fn pause(&mut self, now: &Exact, until: Exact) {
        self.earn(now);
        if self.paused_until.as_ref().is_none_or(|end| *end < until) {
            let reserved_until = self.pause_floor.clone();
            self.paused_until = Some(until);
            self.set_pause_floor();
            self.pause_floor = reserved_until.max(self.pause_floor.clone());
        }
    }

    /// A bucket that refills within a minute has one permit at the pause's end, or none if it pays later.
    fn set_pause_floor(&mut self) {
        let (refill, is_paid_first) =
            (self.limit.refill_time(), self.limit.policy == Policy::PayFirst);
        self.pause_floor = match &self.paused_until {
            Some(end) if !self.is_warm_up() && refill <= exact(60_000_000_000_u64) => {
                end + refill
                    - if is_paid_first { self.limit.interval.clone() } else { Exact::zero() }
            }
            _ => Exact::zero(),
        };
    }

    /// When the limiter will be as if nobody had come, or paused it.
    pub fn at_ease_at(&self) -> Exact {
        let after_floor = &self.pause_floor + self.limit.refill_time();
        self.rested_at().max(after_floor).max(self.paused_until.clone().unwrap_or_default())
    }

    /// When a bucket is full, or a warm-up's requests are paid for.
    fn busy_until(&self) -> Exact {
        if self.is_warm_up() { self.free_at.clone() } else { self.rested_at() }
    }

    fn is_warm_up(&self) -> bool {
        matches!(self.limit.policy, Policy::WarmUp { .. })
    }

    /// A warm-up squares its store at each step, which would double the digits each time. It is
    /// cut to 100 binary places, far below anything that is compared. Buckets are left exact.
    fn trimmed(&self, value: Exact) -> Exact {
        let grid = exact(1_u128 << 100);
        match self.limit.policy {
            Policy::WarmUp { .. } => (value * &grid).round() / grid,
            _ => value,
        }
    }
}
