//! The limiter's async verbs.

use std::time::Duration;

use super::RateLimiter;
use super::all_async::take_unqueued;
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::{QueuedLimit, WaitOptions, acquire_in_queue, must_yield};

impl<C: Clock> RateLimiter<C> {
    /// Waits for `permits` behind all earlier async callers, and returns the wait. Needs the
    /// `async` feature, and works on any executor.
    ///
    /// - With permits stored and nobody waiting, it takes no lock and allocates nothing.
    /// - Waiters are served in the order of their first polls. A future that is kept but no longer
    ///   polled holds nobody up: its permits are taken for it when they are due.
    /// - A dropped future takes nothing, and waiters follow a change of quota, a pause or a refund.
    /// - The verbs that do not queue, such as `try_acquire`, may take permits ahead of a waiter, but
    ///   only until the time at which the waiter would have been served without them.
    ///
    /// The manual's page on waiting lists the few exceptions.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickbucket::{ManualClock, Quota, RateLimiter};
    ///
    /// # pollster::block_on(async {
    /// let limiter = RateLimiter::with_clock(Quota::per_second(10), ManualClock::new());
    /// assert_eq!(limiter.acquire_async(10).await?, Duration::ZERO);
    /// assert_eq!(limiter.acquire_async(5).await?, Duration::from_millis(500));
    /// # Ok::<(), tickbucket::Denied>(())
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve): at once, or when a new quota can never grant the request.
    /// Or it has to wait, and the clock has no async sleep, or the tokio runtime around it shuts down.
    #[inline]
    pub fn acquire_async(
        &self,
        permits: u64,
    ) -> impl Future<Output = Result<Duration, Denied>> + Send + '_ {
        self.acquire_async_with(permits, WaitOptions::new())
    }

    /// [`acquire_async`](Self::acquire_async), if the wait behind those already queued would be no
    /// more than `max_wait`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Quota, RateLimiter};
    /// # pollster::block_on(async {
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// assert!(limiter.acquire_async_within(1, Duration::from_secs(1)).await.is_ok());
    /// assert!(limiter.acquire_async_within(1, Duration::from_secs(1)).await.is_err()); // at once
    /// # });
    /// ```
    ///
    /// # Errors
    /// At once if the wait would be longer. If it grows longer later, then no more than a few
    /// milliseconds after `max_wait`. Otherwise as for `acquire_async`.
    #[inline]
    pub fn acquire_async_within(
        &self,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Duration, Denied>> + Send + '_ {
        self.acquire_async_with(permits, WaitOptions::new().with_max_wait(max_wait))
    }

    /// [`acquire_async`](Self::acquire_async), with a priority and a limit on the wait.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter, WaitOptions};
    /// # pollster::block_on(async {
    /// let limiter = RateLimiter::new(Quota::per_second(100));
    /// limiter.acquire_async_with(1, WaitOptions::new().with_priority(1)).await?;
    /// # Ok::<(), tickbucket::Denied>(())
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`acquire_async_within`](Self::acquire_async_within).
    #[inline]
    pub async fn acquire_async_with(
        &self,
        permits: u64,
        options: WaitOptions,
    ) -> Result<Duration, Denied> {
        let must_yield = must_yield();
        let is_taken = match must_yield {
            false => self.try_acquire_unqueued(permits),
            true => take_unqueued([(self, permits)], true).await,
        };
        if is_taken {
            return Ok(Duration::ZERO);
        }
        acquire_in_queue(self, permits, options, must_yield).await.map(|turn| turn.wait)
    }
}
