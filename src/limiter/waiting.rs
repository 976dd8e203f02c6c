//! The limiter's verbs that wait, and the limiter as the limit behind its queue.

use std::sync::Arc;
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::Reading;
use crate::clock::Clock;
use crate::demand::{Attempt, Forecast, Load};
use crate::error::{Denied, Reason};
use crate::queue::{Limit, Place, WaitOptions, Waiter, block};
#[cfg(feature = "async")]
use crate::queue::{TaskWaiter, give_way, must_yield};
use crate::units::Timestamp;

impl<C: Clock> RateLimiter<C> {
    /// Blocks the thread until one permit is due, and returns the wait. A blocked thread takes nothing
    /// until then, and follows a pause, a refund and a change of quota.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::smooth(2.0)?, ManualClock::new());
    /// assert_eq!(limiter.acquire()?, Duration::ZERO);
    /// assert_eq!(limiter.acquire()?, Duration::from_millis(500));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`acquire_within`](Self::acquire_within).
    pub fn acquire(&self) -> Result<Duration, Denied> {
        self.acquire_n(1)
    }

    /// Blocks the thread until `permits` are due, and returns the wait.
    ///
    /// # Errors
    /// As for [`acquire_within`](Self::acquire_within).
    pub fn acquire_n(&self, permits: u64) -> Result<Duration, Denied> {
        self.acquire_within(permits, Duration::MAX)
    }

    /// Blocks the thread until `permits` are due, if that is within `max_wait`, and returns the wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// assert!(limiter.acquire_within(1, Duration::from_secs(1)).is_ok());
    /// assert!(limiter.acquire_within(1, Duration::from_secs(1)).is_err()); // without waiting
    /// ```
    ///
    /// # Errors
    /// The wait would be longer, the quota can never grant the request, or a leaky bucket's queue is full.
    /// Or the clock cannot block, as none of the real ones can in a browser or in Node.js.
    pub fn acquire_within(&self, permits: u64, max_wait: Duration) -> Result<Duration, Denied> {
        let tried = self.try_acquire_n(permits);
        if tried.is_ok() || max_wait.is_zero() {
            return tried.map(|()| Duration::ZERO);
        }
        self.block(permits, WaitOptions::new().with_max_wait(max_wait), false).map(|(_, wait)| wait)
    }

    /// Blocks until `permits` are taken. Returns the wall time of the payment, and the wait. A transfer
    /// passes no waiter, so that it gets its share and no more, and is let into a leaky bucket's full queue.
    pub(crate) fn block(
        &self,
        permits: u64,
        options: WaitOptions,
        is_transfer: bool,
    ) -> Result<(Timestamp, Duration), Denied> {
        let is_leaky = self.inspect(|reading| reading.rules.overflow_reason() == Reason::QueueFull);
        let joins_at_once = is_leaky || (is_transfer && self.queue.waiters() > 0);
        let mut paid_at = Timestamp::default();
        let take = |attempt| self.take(permits, attempt).map(|at| paid_at = at);
        let join = |max_wait| {
            let mut waiter =
                Waiter::new(vec![self.place(self, permits)], options.with_max_wait(max_wait));
            waiter.always_has_room = is_transfer;
            Ok(waiter)
        };
        let wait = block(&self.state.clock, options.max_wait(), joins_at_once, take, join)?;
        Ok((paid_at, wait))
    }

    /// Makes `attempt`, and returns the wall time of the payment.
    pub(crate) fn take(&self, permits: u64, attempt: Attempt) -> Result<Timestamp, Denied> {
        let paid_at = |reading: &Reading<'_>, _| self.state.wall_at(reading.tick).latest;
        let (taken, paid_at) = self.take_and_look(permits, attempt, paid_at);
        taken.map(|()| paid_at)
    }

    /// Takes `permits` if nobody waits and they need no wait.
    #[inline]
    pub(crate) fn try_acquire_unqueued(&self, permits: u64) -> bool {
        (self.queue.waiters() == 0 || permits == 0) && self.try_acquire_n(permits).is_ok()
    }

    /// A place in this limiter's queue, for a waiter that reaches the limiter through `limit`.
    pub(crate) fn place<L: Limit>(&self, limit: L, permits: u64) -> Place<C, L> {
        Place::new(Arc::clone(&self.queue), limit, permits)
    }
}

impl<C: Clock> Limit for RateLimiter<C> {
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied> {
        self.inspect(|reading| {
            let (rules, permits) = (reading.rules, reading.rules.permits_for(cost));
            let ahead_permits = if rules.counts_calls { ahead.calls.into() } else { ahead.permits };
            rules.admit(permits).map(|()| reading.forecast(ahead_permits, permits))
        })
    }

    fn follow_claim(&self) {
        self.state.follow_claim(&mut self.rules_source().writer);
    }
}

#[cfg(feature = "async")]
impl<C: Clock> RateLimiter<C> {
    /// Waits for `permits` behind all earlier async callers, and returns the wait. Needs the
    /// `async` feature, and works on any executor.
    ///
    /// - With permits stored and nobody waiting, it takes no lock and allocates nothing.
    /// - Waiters are served in the order of their first polls. One that is not polled when its turn comes
    ///   is passed within a few milliseconds, and has its place again when it is polled.
    /// - A dropped future costs nothing, and waiters follow a change of quota, a pause or a refund.
    /// - The verbs that do not queue, such as `try_acquire`, may take permits ahead of a waiter, but
    ///   only until the time at which the waiter would have been served without them.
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
    /// At once if the wait would be longer. If it grows longer later, then at `max_wait`.
    /// Otherwise as for `acquire_async`.
    #[inline]
    pub fn acquire_async_within(
        &self,
        permits: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Duration, Denied>> + Send + '_ {
        self.acquire_async_with(permits, WaitOptions::new().with_max_wait(max_wait))
    }

    /// [`acquire_async`](Self::acquire_async), with a priority, a tenant and a limit on the wait.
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
        if must_yield() {
            give_way().await;
        }
        if self.try_acquire_unqueued(permits) {
            return Ok(Duration::ZERO);
        }
        let waiter = TaskWaiter::new(vec![self.place(self, permits)], options);
        waiter.wait(|attempt| self.take(permits, attempt)).await.map(|(_, wait)| wait)
    }
}
