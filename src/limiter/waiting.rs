//! The limiter's async verbs.

use std::time::Duration;

use super::RateLimiter;
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::acquire;

impl<C: Clock> RateLimiter<C> {
    /// Waits for `permits` behind all earlier async callers, and returns the wait. Needs the
    /// `async` feature, and works on any executor.
    ///
    /// - With permits stored and nobody waiting, it takes no lock and allocates nothing.
    /// - Waiters are served in the order of their first polls. One that is kept but no longer
    ///   polled holds nobody up: its permits are taken for it when they are due.
    /// - Dropping the future costs nobody anything, and waiters follow a change of quota, a pause
    ///   or a refund at once.
    /// - The synchronous verbs do not queue, and may take permits ahead of a waiter, but only until
    ///   the time at which it would have been served without them.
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
    /// Or it has to wait, and the clock has no async sleep.
    ///
    /// # Panics
    /// If it has to wait in a tokio runtime that has no timer, or has shut down.
    #[inline]
    pub fn acquire_async(
        &self,
        permits: u64,
    ) -> impl Future<Output = Result<Duration, Denied>> + Send + '_ {
        self.acquire_async_within(permits, Duration::MAX)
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
    ///
    /// # Panics
    /// As for `acquire_async`.
    #[inline]
    pub fn acquire_async_within(
        &self,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Duration, Denied>> + Send + '_ {
        acquire(self, permits, max_wait)
    }
}
