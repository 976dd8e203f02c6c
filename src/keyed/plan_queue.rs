//! A plan as the limit behind a queue, and a key's queues, one for each plan that is waited on.

use std::cell::RefCell;
use std::time::Duration;

use super::account::{Account, QuotaBucket};
use crate::arithmetic::Debit;
use crate::bucket::Bucket;
use crate::error::Denied;
use crate::plan::Plan;
use crate::units::Timestamp;
use crate::waiting::{Claim, Dating, Demand, Forecast, Gains, Limit, Load, Progress, Queue};

/// Boxed, so that a key with no waiters pays only a word for its queues.
pub(super) type PlanQueues = Option<Box<Vec<PlanQueue>>>;

pub(super) struct PlanQueue {
    pub(super) plan: Plan,
    pub(super) queue: Queue<PlanClaim>,
    pub(super) gains: Gains,
}

/// A try under a plan takes the key's lock, and so can see the queue. The claim is only a flag that turns
/// tries away. A charge would not do: a quick quota would earn it back before the waiter is released.
#[derive(Default)]
pub(crate) struct PlanClaim(bool);

/// A key's account under its lock, on the plan that the queue is for.
pub(super) struct LockedAccount<'a> {
    pub(super) account: RefCell<&'a mut Account>,
    pub(super) now: Timestamp,
    pub(super) gains: &'a Gains,
}

impl Claim for PlanClaim {
    /// One for each of the plan's quotas.
    type Debit = Box<[Debit]>;

    fn is_made(&self) -> bool {
        self.0
    }
}

/// Each quota is asked alone, so a forecast behind others may be early. The first waiter's is exact.
fn forecast_at(
    account: &Account,
    at: Timestamp,
    ahead: Load,
    cost: u64,
    max_wait: Option<Duration>,
) -> Result<Forecast, Denied> {
    // A load has one count of forfeits. That count is kept for the window that ends most often.
    let windows = account.split().0.iter().filter(|held| held.allowance().is_some());
    let of_cost = windows.filter(|held| !held.quota.meter.counts_calls);
    let shortest_window = of_cost.min_by_key(|held| held.quota.quota.period);
    let (tick, resume_tick) = (at.as_nanos(), account.resume_at.as_nanos());
    let mut forecast = Forecast { tick, resume_tick, due_tick: tick, load: Load::of(cost, 0) };
    account.longest_refusal(cost, at, |held, reading, permits| {
        let has_forfeits = shortest_window.is_some_and(|window| std::ptr::eq(window, held));
        let ahead_permits = match held.quota.meter.counts_calls {
            true => ahead.calls,
            false => ahead.permits + if has_forfeits { ahead.forfeited } else { 0 },
        };
        let own = Forecast::of(reading, ahead_permits as u128, permits, max_wait)?;
        forecast.due_tick = forecast.due_tick.max(own.due_tick);
        forecast.load = if has_forfeits { own.load } else { forecast.load };
        Ok(())
    })?;
    Ok(forecast)
}

impl Limit<PlanClaim> for LockedAccount<'_> {
    fn tick(&self) -> u64 {
        self.now.as_nanos()
    }

    fn forecast(
        &self,
        ahead: Load,
        cost: u64,
        max_wait: Option<Duration>,
    ) -> Result<Forecast, Denied> {
        forecast_at(&self.account.borrow(), self.now, ahead, cost, max_wait)
    }

    fn take(
        &self,
        claim: &mut PlanClaim,
        demand: &Demand,
        dating: Dating,
    ) -> Result<Progress<PlanClaim>, Denied> {
        let (account, tick, cost) = (&mut **self.account.borrow_mut(), self.tick(), demand.permits);
        let forecast = forecast_at(account, self.now, Load::default(), cost, None)?;
        if forecast.due_tick > tick || tick == u64::MAX {
            if forecast.due_tick > demand.deadline_tick {
                forecast_at(account, self.now, Load::default(), cost, Some(Duration::ZERO))?;
            }
            claim.0 = demand.is_overtaken(&forecast);
            return Ok(Progress::Waiting(forecast));
        }
        let is_in_window =
            |earlier| account.list.iter().all(|held| held.read(self.now).is_in_window_of(earlier));
        let since = Timestamp::from_nanos(dating.since_tick(tick, is_in_window));
        let paid_tick =
            forecast_at(account, since, Load::default(), cost, None)?.due_tick.min(tick);
        let (before, paid_at) = (account.split().0.to_vec(), Timestamp::from_nanos(paid_tick));
        account.take(cost, Duration::ZERO, paid_at)?;
        let debit = |(before, after): (&QuotaBucket, &QuotaBucket)| {
            let permits = before.quota.quota.permits_for(cost);
            let debit = before.read(paid_at).debit(permits, after.read(paid_at).found);
            Debit { gains_stamp: self.gains.stamp(), ..debit }
        };
        let debit = before.iter().zip(&account.list).map(debit).collect();
        Ok(Progress::Granted { tick, paid_tick, debit })
    }

    fn release(&self, claim: &mut PlanClaim) {
        claim.0 = false;
    }

    fn roll_back(&self, _: &mut PlanClaim, debits: &Box<[Debit]>) {
        for (held, debit) in self.account.borrow_mut().list.iter_mut().zip(debits) {
            let gained_permits = self.gains.since(debit.gains_stamp);
            if let Some(state) = held.read(self.now).rolled_back(debit, gained_permits) {
                let deficit_units = held.quota.rules.read(state, self.tick()).deficit_units();
                held.bucket = Bucket::with_deficit(&held.quota, deficit_units, self.now);
            }
        }
        self.gains.count(debits.iter().map(|debit| debit.permits).max().unwrap_or(0), || true);
    }
}
