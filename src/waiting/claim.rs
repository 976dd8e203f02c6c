//! One bucket as the limit behind a queue.
//!
//! A `RateLimiter`'s tries are lock-free, and cannot see the queue. So a bucket's claim is a
//! reservation, whose debt holds later callers back. The reservation is *lifted* for each change of
//! quota and then made again, so that the waiter still follows the change.

use std::time::Duration;

use super::limit::{Claim, Dating, Demand, Forecast, Limit, Load, Progress};
use super::{Gains, Queue, SharedBucket, roll_back};
use crate::arithmetic::{Debit, Reading, State, Version};
use crate::error::{Denied, Reason};

/// What the bucket has been charged for the first waiter. The default is nothing.
#[derive(Default)]
pub(crate) struct BucketClaim {
    /// The part of a lifted reservation that had been earned. It stays charged.
    paid_permits: u64,
    /// The version of the rules under which the first of those permits was paid.
    paid_in: Option<Version>,
    /// A reservation for the rest of the waiter's permits, and the tick at which they are due.
    reserved: Option<(Debit, u64)>,
}

/// The state to store, the waiter's progress, and the claim's reservation from then on.
type Attempted = Result<(Option<State>, (Progress<BucketClaim>, Option<(Debit, u64)>)), Denied>;

impl Claim for BucketClaim {
    type Debit = Debit;

    fn is_made(&self) -> bool {
        self.paid_permits > 0 || self.reserved.is_some()
    }
}

impl<B: SharedBucket + AsRef<Gains>> Limit<BucketClaim> for B {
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
        let stamp = self.as_ref().stamp();
        let (progress, reserved) =
            self.transact(|reading| claim.decide(reading, demand, dating, stamp))?;
        claim.reserved = reserved;
        Ok(progress)
    }

    fn release(&self, claim: &mut BucketClaim) {
        claim.release(self);
    }

    fn roll_back(&self, claim: &mut BucketClaim, debit: &Debit) {
        claim.lift(self);
        roll_back(self, debit);
    }
}

impl Queue<BucketClaim> {
    /// Call this before a change of quota, and [`Self::follow`] after it, under one lock.
    pub(crate) fn before_change(&mut self, bucket: &(impl SharedBucket + AsRef<Gains>)) {
        self.serve(bucket);
        self.claim.lift(bucket);
    }

    /// A reset forgets every charge, even that of a claim which cannot be released.
    #[cfg(feature = "keyed")]
    pub(crate) fn before_reset(&mut self, bucket: &(impl SharedBucket + AsRef<Gains>)) {
        self.before_restart(bucket);
        self.claim = BucketClaim::default();
    }
}

impl BucketClaim {
    /// [`Limit::take`] at one reading.
    fn decide(
        &self,
        reading: &Reading<'_>,
        demand: &Demand,
        dating: Dating,
        gains_stamp: u64,
    ) -> Attempted {
        let stamped = |debit| Debit { gains_stamp, ..debit };
        let (tick, resume_tick) = (reading.tick, reading.rules.resume_tick);
        let load = Load::default();
        let waiting = |due_tick| Progress::Waiting(Forecast { tick, resume_tick, due_tick, load });
        reading.rules.admit(demand.permits)?;
        // A reservation that could not be lifted stands, unless it would end inside a pause.
        if let Some((debit, due_tick)) = self.reserved.filter(|(_, due)| *due >= resume_tick) {
            let progress = match due_tick.min(reading.due_tick_if_last(&debit)) {
                due_tick if due_tick > tick => waiting(due_tick),
                paid_tick => Progress::Granted { tick, paid_tick, debit },
            };
            return Ok((None, (progress, self.reserved)));
        }
        let owed_permits = demand.permits - self.paid_permits;
        let paid_tick = dating.since_tick(tick, |earlier| reading.is_in_window_of(earlier));
        if let Some(debit) = reading.take_since(owed_permits, paid_tick).map(stamped) {
            return Ok((Some(debit.after), (Progress::Granted { tick, paid_tick, debit }, None)));
        }
        let forecast @ Forecast { due_tick, .. } = Forecast::of(reading, 0, owed_permits, None)?;
        if due_tick > demand.deadline_tick {
            let wait = reading.rules.tick_length.between(tick, due_tick);
            return Err(Denied::new(Reason::NotYet, Some(wait)));
        }
        if demand.is_overtaken(&forecast)
            && let Some(state) = claimed_state(reading, owed_permits)
        {
            let debit = stamped(reading.debit(owed_permits, state));
            return Ok((Some(state), (waiting(due_tick), Some((debit, due_tick)))));
        }
        Ok((None, (Progress::Waiting(forecast), None)))
    }

    /// Takes the claim's debt off the bucket, unless a later reservation depends on that debt. The permits
    /// that have been earned stay charged, or a try could take them before the claim is made again.
    fn lift(&mut self, bucket: &impl SharedBucket) {
        let Some((debit, _)) = self.reserved else { return };
        let lifted = bucket.transact(|reading| Ok(reading.without_debt_of(&debit).unzip()));
        if let Ok(Some(lifted_permits)) = lifted {
            self.paid_permits += debit.permits - lifted_permits;
            (self.paid_in, self.reserved) = (self.paid_in.or(Some(debit.version)), None);
        }
    }

    fn release(&mut self, bucket: &impl SharedBucket) {
        if self.reserved.is_some_and(|(debit, _)| !bucket.store(|now| now.without(&debit))) {
            return;
        }
        // The claim's debt has refused every other caller since these permits were paid, so their refund
        // adds no grant. But a change of quota keeps the bucket's share, in which they count differently.
        if let Self { paid_permits: permits @ 1.., paid_in: Some(version), .. } =
            std::mem::take(self)
        {
            bucket.store(|now| {
                (!now.rules.has_changed_since(version)).then(|| now.refunded(permits))
            });
        }
    }
}

/// The state with `permits` reserved. A waiter was admitted to a leaky bucket's queue when it
/// arrived, so it is not turned away because others have filled the leaky bucket since.
fn claimed_state(reading: &Reading<'_>, permits: u64) -> Option<State> {
    match reading.take(permits, Duration::MAX) {
        Ok(grant) => Some(grant.state),
        Err(denied) if denied.reason() == Reason::QueueFull => reading.charge(permits).ok(),
        Err(_) => None,
    }
}
