//! Several limits at once.

use std::ptr;
#[cfg(feature = "async")]
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::Reading;
use crate::clock::Clock;
use crate::demand::Attempt;
use crate::error::Denied;
#[cfg(feature = "async")]
use crate::queue::{TaskWaiter, WaitOptions, give_way, must_yield};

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
/// The call looks at every limiter, and only then takes from each in turn. It is lock-free, and so not
/// atomic across them. If another thread empties one in between, the call is refused, and undoes what it
/// took from the others. Where one of those was used in that moment too, the permits stay spent, since
/// giving them back could exceed the limit.
///
/// # Errors
/// The refusal with the longest `retry_after`, where `None` is the longest.
pub fn try_acquire_all<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<(), Denied> {
    take_all(&merge_repeats(costs), Attempt::TRY)
}

/// Waits until each limiter has its cost, takes them all at that moment, and returns the wait. Needs
/// the `async` feature.
///
/// ```
/// use tickbucket::{Quota, RateLimiter, acquire_all_async};
///
/// # pollster::block_on(async {
/// let requests = RateLimiter::new(Quota::per_minute(60));
/// let tokens = RateLimiter::new(Quota::per_minute(40_000));
///
/// acquire_all_async([(&requests, 1), (&tokens, 800)]).await?; // an estimate
/// tokens.charge(150)?; // the reply says that it was 950
/// # Ok::<(), tickbucket::Denied>(())
/// # }).unwrap();
/// ```
///
/// It is one waiter in each limiter's queue. While it waits for one limiter, later waiters on another may
/// go first, if that limiter can spare the permits. So one user's empty bucket does not hold up a limit
/// that all users share. The taking itself is [`try_acquire_all`]'s.
///
/// # Errors
/// One of the limiters refuses, as for [`RateLimiter::acquire_async`]. Nothing is taken then.
#[cfg(feature = "async")]
pub async fn acquire_all_async<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
) -> Result<Duration, Denied> {
    acquire_all_async_with(costs, WaitOptions::new()).await
}

/// [`acquire_all_async`], with a priority, a tenant and a limit on the wait.
///
/// # Errors
/// One of the limiters refuses, as for [`RateLimiter::acquire_async_with`]. Nothing is taken then.
#[cfg(feature = "async")]
pub async fn acquire_all_async_with<C: Clock, const N: usize>(
    costs: [(&RateLimiter<C>, u64); N],
    options: WaitOptions,
) -> Result<Duration, Denied> {
    if must_yield() {
        give_way().await;
    }
    let costs = merge_repeats(costs);
    let charged = costs.iter().filter(|(_, permits)| *permits > 0);
    let has_waiters = charged.clone().any(|(limiter, _)| limiter.queue.waiters() > 0);
    if !has_waiters && take_all(&costs, Attempt::TRY).is_ok() {
        return Ok(Duration::ZERO);
    }
    let places = charged.map(|(limiter, permits)| limiter.place(*limiter, *permits)).collect();
    let waiter = TaskWaiter::new(places, options);
    waiter.wait(|attempt| take_all(&costs, attempt)).await.map(|((), wait)| wait)
}

fn take_all<C: Clock, const N: usize>(
    costs: &[(&RateLimiter<C>, u64); N],
    attempt: Attempt,
) -> Result<(), Denied> {
    let charged = || costs.iter().enumerate().filter(|(_, (_, permits))| *permits > 0);
    let longest_refusal = || {
        let refusal = |(_, (limiter, permits)): (usize, &(&RateLimiter<C>, u64))| {
            limiter
                .inspect(|reading| limiter.state.attempt_in_full(reading, *permits, attempt).err())
        };
        charged().filter_map(refusal).reduce(Denied::longer)
    };
    longest_refusal().map_or(Ok(()), Err)?;

    let mut debits = [None; N];
    for (index, (limiter, permits)) in charged() {
        let debit = |reading: &Reading<'_>, after| reading.debit(after);
        match limiter.take_and_look(*permits, attempt, debit) {
            (Ok(()), debit) => debits[index] = Some(debit),
            (Err(denied), _) => {
                let taken = costs
                    .iter()
                    .zip(debits)
                    .filter_map(|((limiter, _), debit)| Some((limiter, debit?)));
                taken.for_each(|(limiter, debit)| _ = limiter.undo(&debit));
                return Err(longest_refusal().unwrap_or(denied));
            }
        }
    }
    Ok(())
}

fn merge_repeats<C, const N: usize>(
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
