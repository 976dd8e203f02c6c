//! The permits that a transfer has paid for and not yet spent.
//!
//! A *transfer* is one direction of a `Throttled`, or one `ThrottledStream`. It takes permits from the
//! limiter in *instalments*, and holds them as its *credit* until the bytes have moved.
//!
//! Take `1000/s`, an empty bucket, and a write of 5,000 bytes. The instalment is 100 permits, which is
//! what the rate earns in 100 ms, so the call waits that long and offers 100 bytes to the inner writer.
//! If the writer accepts 60, the credit keeps 40 for the next call.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Clock, Ticks};
use crate::error::{Denied, Reason};
use crate::limiter::RateLimiter;
#[cfg(feature = "async")]
use crate::queue::TaskWaiter;
use crate::queue::WaitOptions;
use crate::units::Timestamp;

/// An instalment is at most the stored permits, or what the rate earns in this time. Short instalments
/// keep a transfer smooth, and quick to follow a change of quota.
const LONGEST_INSTALMENT: Duration = Duration::from_millis(100);
/// A transfer that queues behind others asks for at least what the rate earns in this time, however
/// small its buffer. Timers tick once a millisecond, so smaller instalments would not get a fair share.
const SHORTEST_QUEUED_INSTALMENT: Duration = Duration::from_micros(1500);
/// A small instalment sets a limit on the other transfers' instalments, so that all get equal shares.
/// The limit lasts for this long, plus the time that the small instalment may have to queue.
const INSTALMENT_LIMIT_LIFE: Duration = Duration::from_secs(1);

/// Permits that are kept unused for this long are lost. Otherwise each stalled transfer would store a
/// burst of its own. They are not refunded, since the other transfers would then get that burst.
const KEPT_PERMITS_LIFE: Duration = Duration::from_secs(1);

/// Permits that were stored are easy to get again, so what a call does not use is refunded at once.
/// Permits that had to be waited for are kept for the next call. The rest is refunded on drop.
pub(super) struct Credit<C: Clock> {
    pub(super) limiter: Arc<RateLimiter<C>>,
    pub(super) options: WaitOptions,
    permits: u64,
    /// A wall time no later than the payment of the oldest of `permits`. A later fixed window gets no refund.
    paid_at: Timestamp,
    was_waited_for: bool,
    /// When the permits that the last call left unused are lost.
    expiry_tick: Option<u64>,
    /// The instalment that an async call is waiting for, and its waiter.
    #[cfg(feature = "async")]
    pub(super) waiter: Option<(u64, Box<TransferWaiter<C>>)>,
}

#[cfg(feature = "async")]
type TransferWaiter<C> = TaskWaiter<C, Arc<RateLimiter<C>>>;

impl<C: Clock> Credit<C> {
    pub(super) fn new(limiter: Arc<RateLimiter<C>>) -> Self {
        Self {
            limiter,
            permits: 0,
            paid_at: Timestamp::default(),
            options: WaitOptions::new(),
            was_waited_for: false,
            expiry_tick: None,
            #[cfg(feature = "async")]
            waiter: None,
        }
    }

    /// How much of a buffer of `wanted` bytes to read into, before anything is paid.
    pub(super) fn read_size(&self, wanted: usize) -> usize {
        self.limiter.inspect(|reading| reading.instalment(wanted as u64, LONGEST_INSTALMENT))
            as usize
    }

    /// Pays for and spends exactly `permits`, if that needs no wait and passes no waiter.
    pub(super) fn try_spend(&mut self, permits: u64) -> bool {
        self.expire();
        let is_paid = permits == 0
            || self.covers(permits)
            || (permits > self.permits
                && self.limiter.try_acquire_unqueued(permits - self.permits));
        if is_paid {
            self.permits = self.permits.saturating_sub(permits);
        }
        is_paid
    }

    /// Blocks until the credit holds `needed` permits. Returns how many it holds, up to `wanted`.
    pub(super) fn pay(&mut self, needed: u64, wanted: u64) -> Result<u64, Denied> {
        self.expire();
        let mut is_paid = self.covers(needed);
        while !is_paid {
            let permits = self.next_instalment(wanted);
            match self.limiter.block(permits, self.options, true) {
                Ok((paid_at, wait)) => {
                    is_paid = self.add(permits, paid_at, !wait.is_zero()) >= needed
                }
                Err(denied) => pass_if_shrunk(denied, permits)?,
            }
        }
        Ok(self.usable(wanted))
    }

    /// Ends a call that used `spent_permits`.
    pub(super) fn spend(&mut self, spent_permits: u64) {
        self.permits = self.permits.saturating_sub(spent_permits);
        if !self.was_waited_for || self.permits == 0 {
            self.give_back();
        } else if spent_permits > 0 || self.expiry_tick.is_none() {
            let clock = &self.limiter.state.clock;
            self.expiry_tick =
                Some(clock.ticks().saturating_add(clock.tick_length().ticks(KEPT_PERMITS_LIFE)));
        }
    }

    /// Drops the permits if they have been kept unused for too long.
    pub(super) fn expire(&mut self) {
        if self.expiry_tick.take_if(|tick| *tick < self.limiter.state.clock.ticks()).is_some() {
            self.permits = 0;
        }
    }

    /// Refunds all the permits that the credit holds.
    pub(super) fn give_back(&mut self) {
        self.expire();
        (self.was_waited_for, self.expiry_tick) = (false, None);
        self.limiter.give_back(std::mem::take(&mut self.permits), 0, self.paid_at);
    }

    /// Whether `needed` permits can be spent now.
    pub(super) fn covers(&self, needed: u64) -> bool {
        needed == 0 || (self.permits >= needed && !self.is_stopped())
    }

    /// Whether the limiter is paused or has a rate of zero. Even permits that are paid for wait then.
    fn is_stopped(&self) -> bool {
        self.limiter.inspect(|reading| reading.is_paused() || reading.rules.max_request() == 0)
    }

    pub(super) fn usable(&self, wanted: u64) -> u64 {
        self.permits.min(wanted)
    }

    /// Adds an instalment, and returns the total.
    pub(super) fn add(&mut self, permits: u64, paid_at: Timestamp, was_waited_for: bool) -> u64 {
        self.paid_at = if self.permits == 0 { paid_at } else { self.paid_at };
        self.was_waited_for |= was_waited_for;
        self.expiry_tick = None;
        self.permits = self.permits.saturating_add(permits);
        self.permits
    }

    /// The size of the next instalment, for a call that wants `wanted` permits in all. It is at least 1.
    pub(super) fn next_instalment(&self, wanted: u64) -> u64 {
        let (limiter, unpaid) = (&self.limiter, wanted.saturating_sub(self.permits));
        let transfers = u32::try_from(limiter.queue.waiters() + 1).unwrap_or(u32::MAX);
        limiter.inspect(|reading| {
            let most = reading.instalment(u64::MAX, LONGEST_INSTALMENT);
            // A cost that needs several instalments takes smaller ones in a crowd. Ten transfers each ask
            // for 10 ms of the rate, so each still gets a turn every 100 ms.
            let part_span = (LONGEST_INSTALMENT / transfers).max(SHORTEST_QUEUED_INSTALMENT);
            let mut permits =
                if unpaid > most { reading.instalment(most, part_span) } else { unpaid.max(1) };
            if permits < most && (transfers > 1 || reading.is_in_debt()) {
                permits = permits
                    .max(reading.rules.permits_earned_in(SHORTEST_QUEUED_INSTALMENT))
                    .min(most);
                let life = INSTALMENT_LIMIT_LIFE + LONGEST_INSTALMENT * (transfers - 1);
                let life_ticks = reading.rules.tick_length.ticks(life);
                limiter.instalment_limit.lower_to(permits, reading.tick, life_ticks);
            }
            let limit = limiter.instalment_limit.at(reading.tick);
            limit.map_or(permits, |limit| permits.min(limit.max(reading.available())).max(1))
        })
    }
}

impl<C: Clock> Drop for Credit<C> {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// Lets a transfer ask again, for less, if the burst has shrunk since an instalment of `permits` was sized.
pub(super) fn pass_if_shrunk(denied: Denied, permits: u64) -> Result<(), Denied> {
    let is_too_large = denied.retry_after().is_none()
        && matches!(
            denied.reason(),
            Reason::ExceedsBurst | Reason::QueueFull | Reason::BeyondHorizon
        );
    if is_too_large && permits > 1 { Ok(()) } else { Err(denied) }
}
