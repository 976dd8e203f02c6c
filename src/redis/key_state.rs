//! A key's buckets as the server reported them, and what follows from the report.
//!
//! The server alone grants permits. This copy gives balances, repeats a refusal without a round trip,
//! and forecasts a waiter's wait. Its sums are those of `buckets.lua`, in the same units.

use std::cmp::Reverse;
use std::time::Duration;

use super::terms::{ScriptUnits, Terms};
use super::windows::{LISTED_STARTS, WindowStarts};
use crate::error::{Denied, Reason};
use crate::plan::{Balance, Balances};
use crate::quota::{Policy, Quota};
use crate::units::Timestamp;

/// Times are microseconds on the server's clock.
#[derive(Clone, Default)]
pub(super) struct KeyState {
    now_micros: f64,
    /// The time as of which the deficits hold, and before which nothing more is released. It is
    /// later than now while a waiter holds a reservation or the key is paused.
    at_micros: f64,
    paused_until_micros: f64,
    buckets: Vec<ReportedBucket>,
}

/// The bucket of one of the plan's quotas, or a fixed window from an earlier plan that *binds* that
/// quota: until the old window ends, what it has counted is held to the quota's allowance too.
#[derive(Clone)]
struct ReportedBucket {
    quota_index: usize,
    quota: Quota,
    units: ScriptUnits,
    /// For a fixed window, its boundaries and the permits that each new window brings.
    window: Option<(WindowStarts, f64)>,
    deficit_units: f64,
}

impl KeyState {
    pub(super) fn new(now_micros: f64, at_micros: f64, paused_until_micros: f64) -> Self {
        Self { now_micros, at_micros, paused_until_micros, buckets: Vec::new() }
    }

    pub(super) fn add_bucket(&mut self, terms: &Terms, quota_index: usize, deficit_units: f64) {
        self.buckets.push(ReportedBucket::new(terms, quota_index, deficit_units));
    }

    /// Adds a window from an earlier plan, whose use counts against the quota at `quota_index`.
    pub(super) fn add_binding_window(
        &mut self,
        terms: &Terms,
        quota_index: usize,
        (used_permits, allowance): (f64, f64),
        starts: [f64; LISTED_STARTS],
    ) {
        let window = Some((WindowStarts::Listed(starts), allowance));
        self.buckets.push(ReportedBucket {
            window,
            ..ReportedBucket::new(terms, quota_index, used_permits)
        });
    }

    /// The state `age` later, if nobody has touched the key.
    pub(super) fn after(mut self, age: Duration) -> Self {
        self.now_micros += age.as_micros() as f64;
        self.move_to(self.at_micros.max(self.now_micros));
        self
    }

    /// Makes every bucket full, and ends any pause and all reservations.
    pub(super) fn reset(&mut self) {
        (self.at_micros, self.paused_until_micros) = (self.now_micros, 0.0);
        self.buckets.iter_mut().for_each(|bucket| bucket.deficit_units = 0.0);
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused_until_micros > self.now_micros
    }

    /// When the latest grant is due.
    pub(super) fn paid_at(&self) -> Timestamp {
        Timestamp::from_nanos((self.at_micros as u64).saturating_mul(1000))
    }

    /// How long a request of `cost` would wait, and the index of the quota with the longest wait.
    pub(super) fn wait_for(&self, cost: u64) -> (Duration, usize) {
        let waits = self.buckets.iter().map(|bucket| {
            let pays_later = !matches!(bucket.quota.policy, Policy::PayFirst | Policy::FixedWindow);
            let upfront_units = if pays_later { 0.0 } else { bucket.units_for(cost) };
            let lacking_units = bucket.deficit_units + upfront_units - bucket.units.capacity();
            (self.until_earned(bucket, lacking_units), bucket.quota_index)
        });
        // A pause holds every quota, even an unlimited first one that has no bucket here.
        let pause =
            self.is_paused().then(|| (duration(self.paused_until_micros - self.now_micros), 0));
        waits.chain(pause).max_by_key(|&(wait, index)| (wait, Reverse(index))).unwrap_or_default()
    }

    /// The wait that the server would grant a request of `cost`, or the refusal that it would give.
    pub(super) fn quote(
        &self,
        terms: &Terms,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Duration, Denied> {
        let (wait, index) = self.wait_for(cost);
        if wait > max_wait {
            return Err(terms.blame(Denied::new(Reason::NotYet, Some(wait)), index));
        }
        let overflows = self.buckets.iter().filter_map(|bucket| {
            let owed_units = bucket.earned(self.now_micros, self.at_micros) + bucket.deficit_units;
            let excess_units = owed_units + bucket.units_for(cost) - bucket.units.horizon;
            (excess_units > 0.0).then(|| {
                let retry_after = duration(bucket.micros_to_earn(self.now_micros, excess_units));
                let reason = terms.overflow_reason(bucket.quota_index);
                terms.blame(Denied::new(reason, Some(retry_after)), bucket.quota_index)
            })
        });
        overflows.reduce(Denied::longer).map_or(Ok(wait), Err)
    }

    /// Reserves `cost` in this copy, and says how long the request would wait.
    pub(super) fn reserve(&mut self, cost: u64) -> Duration {
        let (wait, _) = self.wait_for(cost);
        self.move_to(self.now_micros + wait.as_micros() as f64);
        for bucket in &mut self.buckets {
            // The server forgets a window from an earlier plan once that window is full.
            let is_forgotten = bucket.deficit_units == 0.0
                && matches!(bucket.window, Some((WindowStarts::Listed(_), _)));
            bucket.deficit_units += if is_forgotten { 0.0 } else { bucket.units_for(cost) };
        }
        wait
    }

    /// The least of the whole permits that the quotas have stored.
    pub(super) fn remaining(&self) -> u64 {
        match self.at_micros > self.now_micros {
            true => 0,
            false => self.buckets.iter().map(ReportedBucket::stored_permits).min().unwrap_or(0),
        }
    }

    /// A balance for each quota of `terms`. Permits that waiters have reserved count as debt.
    pub(super) fn balances(mut self, terms: &Terms) -> Balances {
        let (due_micros, reserved_for) =
            (self.at_micros, duration(self.at_micros - self.now_micros));
        // After a refund or a change of plan, every quota may have permits before the reservation is
        // due. The key is held all the same, so the quota with the fewest shows none until that time.
        let fewest = self.buckets.iter().min_by_key(|bucket| bucket.stored_permits());
        let held_index = fewest.map(|bucket| bucket.quota_index);
        self.move_to(self.now_micros.max(self.paused_until_micros));
        let pause = duration(self.at_micros - self.now_micros);
        let balance = |(index, quota): (usize, &Quota)| {
            let buckets = self.buckets.iter().filter(|bucket| bucket.quota_index == index);
            let held_for = if Some(index) == held_index { reserved_for } else { Duration::ZERO };
            let remaining = match buckets.clone().map(ReportedBucket::stored_permits).min() {
                None if quota.is_closed() => {
                    return Balance::new(0, 0, Duration::ZERO, Duration::ZERO);
                }
                _ if self.is_paused() || !held_for.is_zero() => 0,
                stored => stored.unwrap_or(u64::MAX),
            };
            let longest = |units: &dyn Fn(&ReportedBucket) -> f64| {
                buckets
                    .clone()
                    .map(|bucket| self.until_earned(bucket, units(bucket)).max(held_for))
                    .max()
                    .unwrap_or(pause)
            };
            // The first is the quota's own bucket. A binding window limits, but is not owed.
            let debt = buckets.clone().next().map_or(0, |own| {
                // What a quota earns while it waits for another is not owed either. Under
                // `7/s; 10/day fixed`, a reservation of 5 for tomorrow is a debt of 5 on both.
                let used_units = own.deficit_units - own.earned(self.at_micros, due_micros);
                own.debt_permits().min((used_units / own.units.cost).ceil() as u64)
            });
            Balance::new(
                remaining,
                debt,
                longest(&|bucket| bucket.units_lacking_for(remaining as f64 + 1.0)),
                longest(&|bucket| bucket.deficit_units),
            )
        };
        terms.plan.quotas().iter().enumerate().map(balance).collect()
    }

    /// The time from now until reservations and any pause are over, and `bucket` has earned `units`.
    fn until_earned(&self, bucket: &ReportedBucket, units: f64) -> Duration {
        duration(self.at_micros - self.now_micros + bucket.micros_to_earn(self.at_micros, units))
    }

    /// Restates the deficits as of `at_micros`. Moving back turns what was earned in between into debt.
    fn move_to(&mut self, at_micros: f64) {
        if at_micros != self.at_micros {
            for bucket in &mut self.buckets {
                let earned_units = bucket.earned(self.at_micros, at_micros);
                bucket.deficit_units = (bucket.deficit_units - earned_units).max(0.0);
            }
            self.at_micros = at_micros;
        }
    }
}

impl ReportedBucket {
    fn new(terms: &Terms, quota_index: usize, deficit_units: f64) -> Self {
        let quota = terms.plan.quotas()[quota_index];
        let units = ScriptUnits::of(&quota);
        let window =
            (quota.policy == Policy::FixedWindow).then(|| (WindowStarts::of(&quota), units.burst));
        Self { quota_index, quota, units, window, deficit_units }
    }

    fn units_for(&self, cost: u64) -> f64 {
        self.quota.permits_for(cost) as f64 * self.units.cost
    }

    fn stored_permits(&self) -> u64 {
        ((self.units.capacity() - self.deficit_units) / self.units.cost) as u64
    }

    fn debt_permits(&self) -> u64 {
        ((self.deficit_units - self.units.capacity()) / self.units.cost).ceil() as u64
    }

    /// The units to earn before `permits` are stored. If the burst has no room for that many, it is
    /// the units to earn before nothing is owed.
    fn units_lacking_for(&self, permits: f64) -> f64 {
        let room_units = self.units.capacity() - permits * self.units.cost;
        self.deficit_units - if room_units < 0.0 { self.units.capacity() } else { room_units }
    }

    fn earned(&self, from_micros: f64, to_micros: f64) -> f64 {
        match &self.window {
            Some((boundaries, allowance)) => {
                (boundaries.window_at(to_micros) - boundaries.window_at(from_micros)) * allowance
            }
            None => (to_micros - from_micros) * self.units.per_microsecond,
        }
    }

    fn micros_to_earn(&self, from_micros: f64, units: f64) -> f64 {
        match &self.window {
            _ if units <= 0.0 => 0.0,
            Some((boundaries, allowance)) => {
                let window = boundaries.window_at(from_micros) + (units / allowance).ceil();
                boundaries.start_micros(window) - from_micros
            }
            None => (units / self.units.per_microsecond).ceil(),
        }
    }
}

pub(super) fn duration(micros: f64) -> Duration {
    Duration::from_micros(micros as u64)
}
