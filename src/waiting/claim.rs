//! Taking permits for the first waiter, and keeping callers that do not queue from starving it.
//!
//! A waiter owes the bucket nothing, so the synchronous verbs can take the permits that it sleeps
//! for. Once the time that it was promised has passed, it makes a *claim*: a reservation, whose debt
//! holds later callers back. The claim is lifted for each change and pause and then made again, so
//! the waiter still follows them.

use std::time::Duration;

use super::SharedBucket;
use crate::arithmetic::{Debit, Reading, State};
use crate::error::{Denied, Reason};

/// What a waiter has asked for.
pub(super) struct Request {
    pub(super) permits: u64,
    pub(super) arrival_tick: u64,
    /// It is refused rather than served after this.
    pub(super) deadline_tick: u64,
    /// The earliest time that it has been told to expect.
    pub(super) promised_tick: u64,
}

/// What the bucket has been charged for the first waiter. The default is nothing.
#[derive(Default)]
pub(super) struct Claim {
    /// Charged and already earned, and kept from a reservation that was lifted.
    paid_permits: u64,
    /// A reservation for the rest, and when it is due.
    reserved: Option<(Debit, u64)>,
}

pub(super) enum Progress {
    Granted { tick: u64, debit: Debit },
    DueAt(u64),
}

impl Claim {
    pub(super) fn charged_permits(&self) -> u64 {
        self.paid_permits + self.reserved.map_or(0, |(debit, _)| debit.permits)
    }

    /// Grants `request` if it is due, or else says when it will be. The grant is dated up to
    /// `backdate_ticks` ago, and not before `earliest_tick`.
    pub(super) fn advance(
        &mut self,
        bucket: &impl SharedBucket,
        request: &mut Request,
        backdate_ticks: u64,
        earliest_tick: u64,
    ) -> Result<Progress, Denied> {
        let owed_permits = request.permits - self.paid_permits;
        let (reserved, progress) = bucket.transact(|reading| {
            let tick = reading.tick;
            reading.rules.admit(request.permits)?;
            // A reservation that could not be lifted stands, unless it would end inside a pause.
            if let Some((debit, due_tick)) = self.reserved
                && due_tick >= reading.rules.resume_tick
            {
                let progress = match due_tick.min(reading.due_tick_if_last(&debit)) {
                    due_tick if due_tick > tick => Progress::DueAt(due_tick),
                    _ => Progress::Granted { tick, debit },
                };
                return Ok((None, (self.reserved, progress)));
            }
            let since_tick =
                tick.saturating_sub(backdate_ticks).max(request.arrival_tick).max(earliest_tick);
            if let Some(debit) = reading.take_since(owed_permits, since_tick) {
                return Ok((Some(debit.after), (None, Progress::Granted { tick, debit })));
            }
            let due_tick = reading.due_tick(owed_permits);
            if due_tick > request.deadline_tick {
                let wait = reading.rules.tick_length.between(tick, due_tick);
                return Err(Denied::new(Reason::NotYet, Some(wait)));
            }
            // Nobody can pass a waiter during a pause. At the end of the clock's range nothing is due.
            let is_overtaken =
                (request.promised_tick..due_tick).contains(&tick) && reading.held_ticks() == 0;
            let state = is_overtaken.then(|| claimed_state(reading, owed_permits)).flatten();
            let reserved = state.map(|state| (reading.debit(owed_permits, state), due_tick));
            Ok((state, (reserved, Progress::DueAt(due_tick))))
        })?;
        self.reserved = reserved;
        match progress {
            Progress::Granted { .. } => *self = Self::default(),
            Progress::DueAt(due_tick) => {
                request.promised_tick = request.promised_tick.min(due_tick)
            }
        }
        Ok(progress)
    }

    /// Takes the claim's debt off the bucket, unless a later reservation depends on it. What has
    /// been earned stays the waiter's, or a try could take it before the claim is made again.
    pub(super) fn lift(&mut self, bucket: &impl SharedBucket) {
        let Some((debit, _)) = self.reserved else { return };
        let lifted = bucket.transact(|reading| Ok(reading.without_debt_of(&debit).unzip()));
        if let Ok(Some(lifted_permits)) = lifted {
            self.paid_permits += debit.permits - lifted_permits;
            self.reserved = None;
        }
    }

    /// Gives the bucket back all that was charged, unless a later reservation depends on it.
    pub(super) fn release(&mut self, bucket: &impl SharedBucket) {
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
