//! Receipts for one bucket: a `RateLimiter`'s own, or a key's in a `KeyedLimiter`. Such a receipt's
//! `paid_at` is in the ticks of the limiter's clock.

use std::time::Duration;

use crate::arithmetic::Reading;
use crate::error::Denied;
use crate::plan::{Balance, Balances, Receipt, ReceiptPlan};
use crate::quota::Quota;
use crate::units::Timestamp;
use crate::waiting::{QueuedBucket, SharedBucket, WaitOptions, acquire_in_queue};

/// A bucket's balance, and the tick at which it was read.
pub(super) type Sight = (Balance, u64);

#[inline]
pub(super) fn sight(reading: &Reading<'_>) -> Sight {
    (Balance::of(reading), reading.tick)
}

#[inline]
pub(super) fn receipt(
    quota: Quota,
    cost: u64,
    answer: Result<Duration, Denied>,
    seen: Option<Sight>,
) -> Receipt {
    Receipt {
        result: answer.map(drop),
        waited: answer.unwrap_or_default(),
        balances: Balances::from_iter(seen.map(|(balance, _)| balance)),
        plan: ReceiptPlan::Lone(quota),
        permits: cost,
        paid_at: Timestamp::from_nanos(seen.map_or(0, |(_, tick)| tick)),
        is_fallback: false,
    }
}

/// Takes `cost` at once if it is due within `max_wait`, into debt if need be.
#[inline]
pub(super) fn reserve(
    bucket: &impl SharedBucket,
    quota: Quota,
    cost: u64,
    max_wait: Duration,
) -> Receipt {
    let mut seen = None;
    let answer = bucket.transact(|reading| {
        let taken = (cost > 0).then(|| reading.take(cost, max_wait)).transpose();
        let Ok(Some(taken)) = taken else {
            seen = Some(sight(reading));
            return taken.map(|_| (None, Duration::ZERO));
        };
        seen = Some(sight(&reading.rules.read(taken.state, reading.tick)));
        Ok((Some(taken.state), taken.wait))
    });
    receipt(quota, cost, answer, seen)
}

pub(super) async fn spend(
    bucket: &impl QueuedBucket,
    quota: impl FnOnce() -> Quota,
    cost: u64,
    options: WaitOptions,
) -> Receipt {
    let turn = acquire_in_queue(bucket, cost, options, false).await;
    let balance = bucket.look(|reading| Ok(Balance::of(reading))).ok();
    let seen = balance.map(|balance| (balance, turn.map_or(0, |turn| turn.paid_tick)));
    receipt(quota(), cost, turn.map(|turn| turn.wait), seen)
}

pub(super) fn settle(
    bucket: &impl QueuedBucket,
    receipt: &Receipt,
    cost: u64,
) -> Result<(), Denied> {
    if receipt.result.is_err() {
        return Ok(());
    }
    bucket.return_permits(receipt.permits.saturating_sub(cost), receipt.paid_at.as_nanos());
    bucket.add_charge(cost.saturating_sub(receipt.permits))
}
