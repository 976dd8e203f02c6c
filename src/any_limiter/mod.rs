//! The trait that every limiter implements. The files beside this one have an `impl` for each kind.

#[cfg(feature = "keyed")]
mod keyed;
#[cfg(feature = "redis")]
mod redis;
mod shared;
mod single;

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::error::{Denied, Reason};
use crate::plan::Receipt;
use crate::queue::WaitOptions;

/// Any limiter, in this process or on Redis, that can be asked about a `K`. Needs the `async` feature.
///
/// | Limiter | `K` |
/// |---|---|
/// | [`RateLimiter`](crate::RateLimiter) | [`Global`] |
/// | `KeyedLimiter` | its key |
/// | `PlanLimiter` | its key and a plan, as `(key, plan)` |
/// | `RedisLimiter` | any key that is `Display`, which is how it is sent |
/// | `RedisPlanLimiter` | such a key and a plan, as `(key, plan)` |
/// | any of these in an [`Arc`](std::sync::Arc), to keep a handle on it | the same |
///
/// ```
/// use tickbucket::{Denied, Global, Limiter, Quota, RateLimiter, WaitOptions};
///
/// async fn ask_the_model(limiter: &impl Limiter<Global>) -> Result<(), Denied> {
///     let receipt = limiter.spend_async(&Global, 800, WaitOptions::new()).await; // an estimate
///     receipt.result()?;
///     limiter.settle_async(&Global, receipt, 500).await // the true cost
/// }
///
/// let limiter = RateLimiter::new(Quota::per_day(1000));
/// pollster::block_on(ask_the_model(&limiter))?;
/// assert_eq!(limiter.available(), 500);
/// # Ok::<(), Denied>(())
/// ```
///
/// You can implement it, for a store of your own or a test double. Make a [`Receipt`] from a `Result`,
/// and a [`Denied`] from a [`Reason`]. The methods that have a default body serve the tower layers,
/// which work without them.
pub trait Limiter<K>: Send + Sync + 'static {
    /// Waits for `cost` permits in its turn, as `options` allow, and takes them. With a `max_wait` of
    /// zero it is granted at once or refused. A cost of 0 takes nothing.
    fn spend_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send;

    /// Charges `key`, or gives back, the difference between the true `cost` and what `receipt` paid.
    /// Nothing goes back to a fixed window that began after the spend. A quota that counts calls is
    /// left alone, and so is everything if the spend was refused.
    ///
    /// # Errors
    /// The limiter cannot hold the extra charge, or its server failed.
    fn settle_async(
        &self,
        key: &K,
        receipt: Receipt,
        cost: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send;

    /// Gives back all that `receipt` paid, the call itself included, because the work never happened.
    ///
    /// # Errors
    /// The limiter's server failed.
    fn cancel_async(
        &self,
        key: &K,
        receipt: Receipt,
    ) -> impl Future<Output = Result<(), Denied>> + Send;

    /// Releases nothing to `key` for `pause`. `Duration::MAX` holds until [`resume_async`](Self::resume_async).
    ///
    /// # Errors
    /// As for the limiter's own `pause_for`.
    fn pause_for_async(
        &self,
        key: &K,
        pause: Duration,
    ) -> impl Future<Output = Result<(), Denied>> + Send;

    /// Ends a pause of `key`, and keeps what it has used.
    ///
    /// # Errors
    /// The limiter's server failed.
    fn resume_async(&self, key: &K) -> impl Future<Output = Result<(), Denied>> + Send;

    /// A spend that makes no future. `None` means that nothing was taken, and that
    /// [`spend_async`](Self::spend_async) must answer, as it must by default and on Redis.
    ///
    /// With a `max_wait` of zero, a limiter in this process always answers, as its `try_acquire_n`
    /// would. With any other, it answers only if it can grant `cost` at once and pass no waiter.
    fn spend_now(&self, key: &K, cost: u64, max_wait: Duration) -> Option<Receipt> {
        let _ = (key, cost, max_wait);
        None
    }

    /// [`spend_now`](Self::spend_now) with a `max_wait` of zero, for a caller that needs no receipt.
    /// A limiter can then save the work of reading its balances.
    fn check_now(&self, key: &K, cost: u64) -> Option<Result<(), Denied>> {
        self.spend_now(key, cost, Duration::ZERO).map(|receipt| receipt.result())
    }

    /// A dry run of [`spend_async`](Self::spend_async), which never sleeps. If `cost` would be due
    /// within the `max_wait` it is charged at once, and the receipt's [`waited`](Receipt::waited) is the
    /// wait that it would have had. So later calls are told the waits of a real run. With a `max_wait` of
    /// zero it is a plain try, which is how a layer that does not wait asks a limiter on Redis.
    ///
    /// By default the charge is a spend of nothing that is settled for `cost`.
    fn rehearse_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send
    where
        K: Sync,
    {
        async move {
            let (max_wait, at_once) = (options.max_wait(), options.with_max_wait(Duration::ZERO));
            let tried = self.spend_async(key, cost, at_once).await;
            let not_yet = tried.result().err().filter(|denied| denied.reason() == Reason::NotYet);
            match not_yet.and_then(|denied| denied.retry_after()) {
                Some(waited) if waited <= max_wait && !max_wait.is_zero() => {
                    let free = self.spend_async(key, 0, at_once).await;
                    match free.result().and(self.settle_async(key, free, cost).await) {
                        Ok(()) => Receipt { result: Ok(()), waited, ..tried },
                        refused => refused.into(),
                    }
                }
                _ => tried,
            }
        }
    }

    /// What a layer's observer is shown as the key. A limiter of plans leaves the plan out.
    fn shown_key(key: &K) -> &dyn Any
    where
        K: 'static,
    {
        key
    }
}

/// The one key of a limit that all callers share. On Redis it is sent as `global`. Needs the `async`
/// feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Global;

impl fmt::Display for Global {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("global")
    }
}
