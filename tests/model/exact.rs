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
    paused_until: Exact,
}

impl Model {
    pub fn new(limit: Limit, stored: Exact, now: &Exact) -> Self {
        Self {
            stored: stored.min(limit.capacity()),
            limit,
            free_at: now.clone(),
            paused_until: now.clone(),
        }
    }

    /// Earns permits for the idle time up to `now`.
    pub fn advance(&mut self, now: &Exact) {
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
        after.advance(now);
        if self.limit.policy == Policy::PayFirst {
            after.take(permits, now);
        }
        after.free_at - now
    }

    pub fn take(&mut self, permits: u64, now: &Exact) {
        self.advance(now);
        let from_store = exact(permits).min(self.stored.clone());
        let left = &self.stored - &from_store;
        let price = self.limit.price_of_store(&self.stored) - self.limit.price_of_store(&left);
        self.free_at += self.trimmed(price + (exact(permits) - from_store) * &self.limit.interval);
        self.stored = left;
    }

    /// Pays off debt first, and stores the rest.
    pub fn refund(&mut self, permits: u64, now: &Exact) {
        self.advance(now);
        let credit = exact(permits) * &self.limit.interval;
        let repaid = credit.clone().min(&self.free_at - now.max(&self.paused_until));
        self.free_at -= &repaid;
        if !matches!(self.limit.policy, Policy::WarmUp { .. }) {
            self.stored = (&self.stored + (credit - repaid) / &self.limit.interval)
                .min(self.limit.capacity());
        }
    }

    /// Guava's rule: the store keeps its share, and the debt its end.
    pub fn change(&mut self, limit: Limit, now: &Exact) {
        self.advance(now);
        let capacity = self.limit.capacity();
        let starts_cold = matches!(limit.policy, Policy::WarmUp { .. });
        let share =
            if capacity.is_zero() { exact(u8::from(starts_cold)) } else { &self.stored / capacity };
        self.stored = share * limit.capacity();
        self.limit = limit;
    }

    pub fn paused_for(&self, now: &Exact) -> Exact {
        now.max(&self.paused_until) - now
    }

    pub fn pause(&mut self, until: &Exact) {
        self.paused_until = until.max(&self.paused_until).clone();
        self.advance(until);
        match self.limit.policy {
            Policy::PayFirst => self.stored = self.stored.clone().min(exact(1)),
            Policy::PayLater => self.stored = Exact::zero(),
            Policy::WarmUp { .. } => {}
        }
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
