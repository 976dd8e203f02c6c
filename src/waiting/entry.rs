//! One waiter in the queue, and when its timer is to end.

use std::task::Waker;
use std::time::Duration;

use super::claim::Request;
use super::{SharedBucket, Wakers};
use crate::arithmetic::Reading;
use crate::error::Denied;
use crate::units::TickLength;

/// How late a timer may be without costing the queue any of its rate. Waiters that fell due
/// meanwhile are charged as of their due times, and released together.
const TIMER_LATENESS: Duration = Duration::from_millis(3);
/// If a caller of several limiters has not come for its permits this long after it was due, those
/// behind it go first.
const CALLER_PATIENCE: Duration = Duration::from_millis(20);

pub(super) struct Entry {
    pub(super) request: Request,
    /// The permits that had been asked for before it. Less the first waiter's, that is what is ahead
    /// of it, apart from any that have been dropped.
    pub(super) position: u128,
    /// When its timer ends.
    pub(super) wake_tick: u64,
    /// `None` once it has been woken.
    pub(super) waker: Option<Waker>,
    /// For a caller of several limiters: when it means to come back.
    pub(super) caller_back_tick: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) tick_length: TickLength,
    pub(super) sleep_moves_time: bool,
}

impl Entry {
    pub(super) fn forecast(
        &self,
        reading: &Reading<'_>,
        ahead_permits: u128,
    ) -> Result<u64, Denied> {
        reading.rules.admit(self.request.permits)?;
        Ok(reading.behind(ahead_permits).due_tick(self.request.permits))
    }

    /// When a waiter that is not first should be due, and when its timer is to end. That is clear of
    /// the timers of those ahead, since an executor runs tasks whose timers end together in any order.
    pub(super) fn forecast_behind(
        &self,
        reading: &Reading<'_>,
        ahead_permits: u128,
        first_due_tick: u64,
        timing: Timing,
    ) -> Result<(u64, u64), Denied> {
        let due_tick = self.forecast(reading, ahead_permits)?.max(first_due_tick);
        let ahead_due_tick =
            reading.behind(ahead_permits.saturating_sub(1)).due_tick(1).max(first_due_tick);
        Ok((due_tick, due_tick.max(ahead_due_tick.saturating_add(timing.lateness_ticks()))))
    }

    pub(super) fn is_starved_behind(&self, caller: &Self, bucket: &impl SharedBucket) -> bool {
        let is_starved = bucket.look(|Reading { rules, tick, .. }| {
            let promised_tick = self.request.promised_tick.max(rules.resume_tick);
            Ok(*tick > promised_tick.saturating_add(rules.ticks_to_earn(caller.request.permits)))
        });
        is_starved == Ok(true)
    }

    /// Wakes the waiter to set an earlier timer, if its own would end after `tick`.
    pub(super) fn wake_by(&mut self, tick: u64, wakers: &mut Wakers) {
        if tick < self.wake_tick {
            wakers.to_wake.extend(self.waker.take());
        }
    }

    /// When this first waiter should have come for its permits; `None` if it is too late.
    pub(super) fn wait_for_caller(
        &mut self,
        bucket: &impl SharedBucket,
        timing: Timing,
        wakers: &mut Wakers,
    ) -> Option<u64> {
        let (tick, due_tick) = bucket
            .look(|reading| Ok((reading.tick, self.forecast(reading, 0).unwrap_or(reading.tick))))
            .ok()?;
        let mut expected_tick = self.caller_back_tick?;
        if due_tick > tick {
            expected_tick = expected_tick.max(due_tick);
        }
        if due_tick < self.wake_tick && self.waker.is_some() {
            self.wake_by(due_tick, wakers);
            expected_tick = due_tick;
        } else if self.waker.is_none() {
            // It has been woken since it named its time, so that time no longer holds.
            expected_tick = expected_tick.min(due_tick);
        }
        self.caller_back_tick = Some(expected_tick);
        let last_tick = expected_tick.saturating_add(timing.tick_length.ticks(CALLER_PATIENCE));
        [expected_tick, last_tick]
            .into_iter()
            .find(|next_tick| *next_tick > tick || *next_tick == u64::MAX)
    }
}

impl Timing {
    pub(super) fn lateness_ticks(self) -> u64 {
        self.tick_length.ticks(TIMER_LATENESS)
    }
}
