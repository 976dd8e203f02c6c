//! Several limits at once.

use std::ptr;
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::Debit;
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::roll_back;

/// Takes each cost from its limiter if none needs a wait, or else takes nothing.
///
/// A limiter that is listed twice is charged the sum.
///
/// ```
/// use tickbucket::{Quota, RateLimiter, try_acquire_all};
///
/// let requests = RateLimiter::new(Quota::per_hour(60));
/// let tokens = RateLimiter::new(Quota::per_hour(1000));
///
/// assert!(try_acquire_all([(&requests, 1), (&tokens, 800)]).is_ok());
/// assert!(try_acquire_all([(&requests, 1), (&tokens, 800)]).is_err());
/// assert_eq!(requests.available(), 59);
/// ```
///
/// # Under a race
/// The call looks at every limiter, and only then takes from each in turn. It is lock-free, and so
/// not atomic across them. If another thread gets to one in between, the call gives back what it
/// took from the others, and is refused. No limit is ever exceeded, but:
///
/// - other callers may be refused during the moment in which it held those permits;
/// - a limiter that was also used in that moment gets them back less any that it might have
///   lost meanwhile by being full;
/// - if that limiter is a warm-up, is in debt, or had its quota changed or paused in that moment,
///   they stay spent.
///
/// # Errors
/// The refusal with the longest `retry_after`, where `None` is the longest.
pub fn try_acquire_all<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<(), Denied> {
    take_all(merge_repeats(costs)).map(Unreleased::release)
}

/// Permits that have been taken and not yet handed to the caller. They are rolled back on drop.
pub(super) struct Unreleased<'a, C: Clock, const N: usize>(
    [(&'a RateLimiter<C>, Option<Debit>); N],
);

/// Takes each cost if none needs a wait.
pub(super) fn take_all<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<Unreleased<'_, C, N>, Denied> {
    longest_refusal(&costs).map_or(Ok(()), Err)?;

    let mut taken = Unreleased(costs.map(|(limiter, _)| (limiter, None)));
    for (index, (limiter, permits)) in costs.into_iter().enumerate() {
        let gains_stamp = limiter.gains.stamp();
        match limiter.reserve_within(permits, Duration::ZERO) {
            Ok(made) => taken.0[index].1 = made.debit.map(|debit| Debit { gains_stamp, ..debit }),
            Err(denied) => {
                drop(taken);
                return Err(longest_refusal(&costs).unwrap_or(denied));
            }
        }
    }
    Ok(taken)
}

impl<C: Clock, const N: usize> Unreleased<'_, C, N> {
    pub(super) fn release(mut self) {
        self.0.iter_mut().for_each(|(_, debit)| *debit = None);
    }
}

impl<C: Clock, const N: usize> Drop for Unreleased<'_, C, N> {
    fn drop(&mut self) {
        for (limiter, debit) in self.0 {
            if debit.is_some_and(|debit| roll_back(limiter, &debit)) {
                limiter.serve_waiters();
            }
        }
    }
}

pub(super) fn merge_repeats<C, const N: usize>(
    mut costs: [(&RateLimiter<C>, u64); N],
) -> [(&RateLimiter<C>, u64); N] {
    for later in 1..N {
        if let Some(first) = (0..later).find(|&first| ptr::eq(costs[first].0, costs[later].0)) {
            costs[first].1 = costs[first].1.saturating_add(costs[later].1);
            costs[later].1 = 0;
        }
    }
    costs
}

fn longest_refusal<C: Clock>(costs: &[(&RateLimiter<C>, u64)]) -> Option<Denied> {
    costs
        .iter()
        .filter(|(_, permits)| *permits > 0)
        .filter_map(|(limiter, permits)| {
            limiter.inspect(|reading| reading.take(*permits, Duration::ZERO).err())
        })
        .reduce(Denied::longer)
}
