//! One bucket as the limit behind a queue.
//!
//! A `RateLimiter`'s tries are lock-free, and cannot see the queue. So a bucket's claim is a
//! reservation, whose debt holds later callers back. The reservation is *lifted* for each change of
//! quota and then made again, so that the waiter still follows the change.

use std::time::Duration;

use super::limit::{Claim, Dating, Demand, Forecast, Limit, Load, Progress};
use super::{Queue, SharedBucket};
use crate::arithmetic::{Debit, Reading, State};
use crate::error::{Denied, Reason};

/// What the bucket has been charged for the first waiter. The default is nothing.
#[derive(Default)]
pub(crate) struct BucketClaim {
    /// Charged and already earned, and kept from a reservation that was lifted.
    paid_permits: u64,
    /// A reservation for the rest, and when it is due.
    reserved: Option<(Debit, u64)>,
}

impl Claim for BucketClaim {
    type Debit = Debit;

    fn is_made(&self) -> bool {
        self.paid_permits > 0 || self.reserved.is_some()
    }
}

impl<B: SharedBucket> Limit<BucketClaim> for B {
    fn tick(&self) -> u64 {
        self.look(|reading| Ok(reading.tick)).unwrap_or_default()
    }

    fn forecast(
        &self,
        ahead: Load,
        permits: u64,
        max_wait: Option<Duration>,
    ) -> Result<Forecast, Denied> {
        self.look(|reading| {
            Forecast::of(reading, (ahead.permits + ahead.forfeited) as u128, permits, max_wait)
        })
    }

    fn take(
        &self,
        claim: &mut BucketClaim,
        demand: &Demand,
        dating: Dating,
    ) -> Result<Progress<BucketClaim>, Denied> {
        // Permits must be charged to the fixed window that releases them. So after a change to fixed
        // windows, what was paid under the old quota does not count.
        if claim.paid_permits > 0
            && claim.reserved.is_none()
            && self.look(|reading| Ok(reading.rules.window.is_some()))?
        {
            claim.paid_permits = 0;
        }
        let owed_permits = demand.permits - claim.paid_permits;
        let (reserved, progress) = self.transact(|reading| {
            let (tick, resume_tick) = (reading.tick, reading.rules.resume_tick);
            let reserved_until = |due_tick| {
                Progress::Waiting(Forecast { tick, resume_tick, due_tick, load: Load::default() })
            };
            reading.rules.admit(demand.permits)?;
            // A reservation that could not be lifted stands, unless it would end inside a pause.
            if let Some((debit, due_tick)) = claim.reserved
                && due_tick >= resume_tick
            {
                let progress = match due_tick.min(reading.due_tick_if_last(&debit)) {
                    due_tick if due_tick > tick => reserved_until(due_tick),
                    paid_tick => Progress::Granted { tick, paid_tick, debit },
                };
                return Ok((None, (claim.reserved, progress)));
            }
            let paid_tick = dating.since_tick(tick, |earlier| reading.is_in_window_of(earlier));
            if let Some(debit) = reading.take_since(owed_permits, paid_tick) {
                return Ok((
                    Some(debit.after),
                    (None, Progress::Granted { tick, paid_tick, debit }),
                ));
            }
            let forecast @ Forecast { due_tick, .. } =
                Forecast::of(reading, 0, owed_permits, None)?;
            if due_tick > demand.deadline_tick {
                let wait = reading.rules.tick_length.between(tick, due_tick);
                return Err(Denied::new(Reason::NotYet, Some(wait)));
            }
            Ok(
                match demand
                    .is_overtaken(&forecast)
                    .then(|| claimed_state(reading, owed_permits))
                    .flatten()
                {
                    Some(state) => (
                        Some(state),
                        (
                            Some((reading.debit(owed_permits, state), due_tick)),
                            reserved_until(due_tick),
                        ),
                    ),
                    None => (None, (None, Progress::Waiting(forecast))),
                },
            )
        })?;
        claim.reserved = reserved;
        Ok(progress)
    }

    fn release(&self, claim: &mut BucketClaim) {
        claim.release(self);
    }

    fn roll_back(&self, claim: &mut BucketClaim, debit: &Debit) {
        claim.lift(self);
        self.store(|reading| reading.rolled_back(debit));
    }
}

impl Queue<BucketClaim> {
    /// Call this before a change of quota, and [`Self::follow`] after it, under one lock.
    pub(crate) fn before_change(&mut self, bucket: &impl SharedBucket) {
        self.serve(bucket);
        self.claim.lift(bucket);
    }

    /// A reset forgets every charge, even that of a claim which cannot be released.
    #[cfg(feature = "keyed")]
    pub(crate) fn before_reset(&mut self, bucket: &impl SharedBucket) {
        self.before_restart(bucket);
        self.claim = BucketClaim::default();
    }
}

impl BucketClaim {
    /// Takes the claim's debt off the bucket, unless a later reservation depends on it. What has
    /// been earned stays the waiter's, or a try could take it before the claim is made again.
    fn lift(&mut self, bucket: &impl SharedBucket) {
        let Some((debit, _)) = self.reserved else { return };
        let lifted = bucket.transact(|reading| Ok(reading.without_debt_of(&debit).unzip()));
        if let Ok(Some(lifted_permits)) = lifted {
            self.paid_permits += debit.permits - lifted_permits;
            self.reserved = None;
        }
    }

    fn release(&mut self, bucket: &impl SharedBucket) {
        if self.reserved.is_some_and(|(debit, _)| !bucket.store(|reading| reading.without(&debit)))
        {
            return;
        }
        // Nobody else has been granted anything while these were held, so this adds no grant.
        let Self { paid_permits, .. } = std::mem::take(self);
        if paid_permits > 0 {
            bucket.store(|reading| Some(reading.refunded(paid_permits)));
        }
    }
}

/// The state with `permits` reserved. A waiter was admitted to a leaky bucket's queue when it
/// arrived, so it is not turned away because others have filled that since.
fn claimed_state(reading: &Reading<'_>, permits: u64) -> Option<State> {
    match reading.take(permits, Duration::MAX) {
        Ok(grant) => Some(grant.state),
        Err(denied) if denied.reason() == Reason::QueueFull => reading.charge(permits).ok(),
        Err(_) => None,
    }
}
