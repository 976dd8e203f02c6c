//! The limiter's verbs that promise permits for later.

use std::time::Duration;

use super::RateLimiter;
use crate::clock::Clock;
use crate::error::Denied;
use crate::waiting::Reservation;

impl<C: Clock> RateLimiter<C> {
    /// Takes `permits` now, and says how long to wait before using them. It never sleeps.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::per_second(10), ManualClock::new());
    /// assert_eq!(limiter.reserve(10)?.delay(), Duration::ZERO);
    /// assert_eq!(limiter.reserve(5)?.delay(), Duration::from_millis(500));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    ///
    /// # Errors
    /// The rate is zero, the request exceeds the burst, a leaky bucket's queue is full, or the
    /// wait is beyond the horizon.
    pub fn reserve(&self, permits: u64) -> Result<Reservation, Denied> {
        self.reserve_within(permits, Duration::MAX)
    }

    /// [`reserve`](Self::reserve), if the delay would be no more than `max_wait`.
    ///
    /// # Errors
    /// The delay would be longer, or as for [`reserve`](Self::reserve).
    pub fn reserve_within(&self, permits: u64, max_wait: Duration) -> Result<Reservation, Denied> {
        Ok(Reservation::make(self, permits, max_wait)?.issued_by(self.id))
    }

    /// Undoes a reservation whose permits were not used, and says whether it could.
    ///
    /// It can only while the reservation is the last thing that changed this limiter. Giving back
    /// a place with others queued behind it would let two callers share a due time.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_hour(1));
    /// let (first, second) = (limiter.reserve(1)?, limiter.reserve(1)?);
    /// let third = limiter.reserve(1)?;
    /// assert!(!limiter.cancel(first));
    /// assert!(limiter.cancel(third));
    /// assert!(limiter.cancel(second));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    pub fn cancel(&self, reservation: Reservation) -> bool {
        reservation.cancel(self, self.id)
    }
}
