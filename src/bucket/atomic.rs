use core::fmt;
// Relaxed throughout: the word is the whole state, and it publishes no other memory.
use core::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::Backoff;

use super::{Bucket, PreparedQuota};
use crate::error::Denied;
use crate::sync::AtomicU64;
use crate::units::Timestamp;

/// A [`Bucket`] that threads share. It is 8 bytes and lock-free, and a refusal writes nothing.
///
/// Its answers, and its rules for timestamps, are `Bucket`'s. Threads need not agree on the time:
/// a timestamp that is behind another thread's can only make a call stricter.
///
/// ```
/// use std::sync::LazyLock;
/// use tickbucket::{AtomicBucket, Clock, DefaultClock, PreparedQuota, Quota};
///
/// static QUOTA: LazyLock<PreparedQuota> = LazyLock::new(|| Quota::per_hour(1).prepare().unwrap());
/// static BUCKET: AtomicBucket = AtomicBucket::full();
///
/// let clock = DefaultClock::new();
/// assert!(BUCKET.try_acquire(&QUOTA, clock.now()).is_ok());
/// assert!(BUCKET.try_acquire(&QUOTA, clock.now()).is_err());
/// ```
#[derive(Default)]
pub struct AtomicBucket {
    word: AtomicU64,
}

impl AtomicBucket {
    /// A bucket that is full under any quota, at any time. It is also the default.
    #[must_use]
    pub const fn full() -> Self {
        Self { word: AtomicU64::new(Bucket::full().word) }
    }

    /// Takes one permit if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, or the quota can never grant it.
    #[inline(always)]
    pub fn try_acquire(&self, quota: &PreparedQuota, now: Timestamp) -> Result<(), Denied> {
        self.try_acquire_n(quota, 1, now)
    }

    /// Takes all of `permits` if that needs no wait, or else none.
    ///
    /// # Errors
    /// They would need a wait, or the quota can never grant that many.
    #[inline(always)]
    pub fn try_acquire_n(
        &self,
        quota: &PreparedQuota,
        permits: u64,
        now: Timestamp,
    ) -> Result<(), Denied> {
        self.update(
            #[inline(always)]
            move |bucket| bucket.try_acquire_n(quota, permits, now),
        )
    }

    /// The whole permits stored, without taking any; `u64::MAX` when unlimited.
    #[must_use]
    pub fn available(&self, quota: &PreparedQuota, now: Timestamp) -> u64 {
        self.load().available(quota, now)
    }

    /// Gives back permits that were taken and not used, as far as the burst can hold them.
    pub fn refund(&self, quota: &PreparedQuota, permits: u64, now: Timestamp) {
        let _never_refused = self.update(|bucket| {
            bucket.refund(quota, permits, now);
            Ok(())
        });
    }

    /// Records work that is already done. It may go past the burst, into debt that later requests
    /// wait out.
    ///
    /// # Errors
    /// The debt is beyond the horizon, or the rate is zero. Nothing changes then.
    pub fn charge(
        &self,
        quota: &PreparedQuota,
        permits: u64,
        now: Timestamp,
    ) -> Result<(), Denied> {
        self.update(|bucket| bucket.charge(quota, permits, now))
    }

    /// Moves the bucket to another quota, as [`Bucket::convert`] does: the permits that it is short
    /// of full stay the same.
    ///
    /// The bucket does not know its quota, so the caller must order the change. Every call with
    /// `from` must end before this one, and every call with `to` must begin after it. A call with the
    /// wrong quota can leave the bucket full, or in debt for weeks. Keep the quota in an `RwLock`, as
    /// below, or use a `RateLimiter`, whose `set_quota` needs no such care.
    ///
    /// ```
    /// # use std::sync::RwLock;
    /// # use tickbucket::{AtomicBucket, Quota, Timestamp};
    /// let quota = RwLock::new(Quota::per_minute(10).prepare()?);
    /// let (bucket, now) = (AtomicBucket::full(), Timestamp::from_nanos(0));
    /// bucket.try_acquire_n(&quota.read().unwrap(), 7, now)?;
    ///
    /// let paid = Quota::per_minute(100).prepare()?;
    /// let mut current = quota.write().unwrap();
    /// bucket.convert(&current, &paid, now);
    /// *current = paid;
    /// assert_eq!(bucket.available(&current, now), 93);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn convert(&self, from: &PreparedQuota, to: &PreparedQuota, now: Timestamp) {
        let _never_refused = self.update(|bucket| {
            bucket.convert(from, to, now);
            Ok(())
        });
    }

    #[inline(always)]
    fn update(&self, change: impl Fn(&mut Bucket) -> Result<(), Denied>) -> Result<(), Denied> {
        if self.attempt(&change)? { Ok(()) } else { self.update_contended(change) }
    }

    #[cold]
    #[inline(never)]
    fn update_contended(
        &self,
        change: impl Fn(&mut Bucket) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let backoff = Backoff::new();
        while !self.attempt(&change)? {
            backoff.spin();
        }
        Ok(())
    }

    /// Says whether the change was made, which it is unless another thread got there first.
    #[inline(always)]
    fn attempt(&self, change: &impl Fn(&mut Bucket) -> Result<(), Denied>) -> Result<bool, Denied> {
        let seen = self.load();
        let mut next = seen;
        change(&mut next)?;
        Ok(next == seen
            || self.word.compare_exchange_weak(seen.word, next.word, Relaxed, Relaxed).is_ok())
    }

    #[inline]
    fn load(&self) -> Bucket {
        Bucket { word: self.word.load(Relaxed) }
    }
}

impl From<Bucket> for AtomicBucket {
    fn from(bucket: Bucket) -> Self {
        Self { word: AtomicU64::from(bucket.word) }
    }
}

impl fmt::Debug for AtomicBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AtomicBucket").field(&self.load()).finish()
    }
}
