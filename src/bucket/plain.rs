use super::PreparedQuota;
use crate::arithmetic::{Algorithm, BucketCosts, Quote, Reading, State};
use crate::error::Denied;
use crate::units::{Moment, Timestamp, WaitInUnits};

/// The one value that is no time. Zeroed memory is therefore a full bucket.
const FULL: u64 = 0;
/// Added to each time, so that the one which would read as `FULL` is not a round one.
const SALT: u64 = 0x6a09_e667;

/// One limit's state in 8 bytes, to embed in a connection, a flow or a tenant. The caller brings
/// the quota and the time. To share one between threads, use `AtomicBucket`.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{Bucket, Quota, Timestamp};
///
/// let quota = Quota::per_second(10).with_burst(1).prepare()?;
/// let at = |millis| Timestamp::from(Duration::from_millis(millis));
///
/// let mut bucket = Bucket::full();
/// assert!(bucket.try_acquire(&quota, at(0)).is_ok());
/// assert!(bucket.try_acquire(&quota, at(99)).is_err());
/// assert!(bucket.try_acquire(&quota, at(100)).is_ok());
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
///
/// Its answers are those of a `RateLimiter` with zero slack. Any timestamp will do, Unix time
/// included, and one that is earlier than the last mints nothing.
///
/// - **Timestamps must not lie too far apart.** Each must be within a century of the last that
///   changed the bucket, or within the time that earns 2⁶² permits if that is less: 53 days at
///   10¹² a second. Further away, before or after, the bucket may read as full or as in debt.
/// - **A bucket means something only beside its own quota.** With another the answers may be
///   wrong, though nothing panics. [`convert`](Self::convert) moves it to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bucket {
    /// The salted low 64 bits of the time at which it is full, in its quota's units. Under a rate of
    /// zero, where no time would fill it, the permits that it is short of full.
    pub(super) word: u64,
}

impl Bucket {
    /// A bucket that is full under any quota, at any time. It is also the default.
    #[must_use]
    pub const fn full() -> Self {
        Self { word: FULL }
    }

    /// Takes one permit if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, or the quota can never grant it.
    #[inline(always)]
    pub fn try_acquire(&mut self, quota: &PreparedQuota, now: Timestamp) -> Result<(), Denied> {
        self.try_acquire_n(quota, 1, now)
    }

    /// Takes all of `permits` if that needs no wait, or else none.
    ///
    /// # Errors
    /// They would need a wait, or the quota can never grant that many.
    #[inline(always)]
    pub fn try_acquire_n(
        &mut self,
        quota: &PreparedQuota,
        permits: u64,
        now: Timestamp,
    ) -> Result<(), Denied> {
        let rules = &quota.rules;
        let not_yet = |units, passed| {
            let (scale, tick_length) = (rules.scale, rules.tick_length);
            Denied::not_yet(WaitInUnits { units, passed, scale, tick_length })
        };
        if permits.wrapping_sub(1) < quota.max_steady_request {
            let Moment { units: now_units, fraction } = rules.scale.at(now.as_nanos());
            return self.take(quota, permits, now_units).map_err(|units| not_yet(units, fraction));
        }
        match rules.bucket_for(permits) {
            Some(_) if rules.has_calendar() => {
                let wait_nanos;
                (*self, wait_nanos) = self.take_by_calendar(quota, permits, now);
                if wait_nanos == 0 { Ok(()) } else { Err(not_yet(wait_nanos, 0)) }
            }
            Some(_) => self
                .take(quota, permits, rules.moment(now.as_nanos()).units)
                .map_err(|units| Denied::not_yet(rules.wait(now.as_nanos(), units))),
            // What is left is a request for nothing, an unlimited quota, or a refusal for good.
            None => rules.admit(permits),
        }
    }

    /// The whole permits stored, without taking any; `u64::MAX` when unlimited.
    #[must_use]
    pub fn available(&self, quota: &PreparedQuota, now: Timestamp) -> u64 {
        self.read(quota, now).available()
    }

    /// Gives back permits that were taken and not used, as far as the burst can hold them.
    pub fn refund(&mut self, quota: &PreparedQuota, permits: u64, now: Timestamp) {
        if permits > 0 && quota.rules.keeps_count() {
            *self = Self::from_state(quota, self.read(quota, now).refunded(permits), now);
        }
    }

    /// Records work that is already done. It may go past the burst, into debt that later requests
    /// wait out.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Bucket, Quota, Timestamp};
    /// let (quota, now) = (Quota::per_second(10).prepare()?, Timestamp::from_nanos(0));
    /// let mut bucket = Bucket::full();
    /// bucket.charge(&quota, 29, now)?;
    /// let denied = bucket.try_acquire(&quota, now).unwrap_err();
    /// assert_eq!(denied.retry_after(), Some(Duration::from_secs(2)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The debt is beyond the horizon, or the rate is zero. Nothing changes then.
    pub fn charge(
        &mut self,
        quota: &PreparedQuota,
        permits: u64,
        now: Timestamp,
    ) -> Result<(), Denied> {
        if permits == 0 || !quota.rules.keeps_count() {
            return quota.rules.admit(permits);
        }
        *self = Self::from_state(quota, self.read(quota, now).charge(permits)?, now);
        Ok(())
    }

    /// Moves the bucket to another quota. The permits that it is short of full stay the same, which
    /// under a smaller burst may be a debt, as far as the new quota's horizon can hold it. Under an
    /// unlimited quota a bucket is always full.
    ///
    /// ```
    /// # use tickbucket::{Bucket, Quota, Timestamp};
    /// let (free, paid) = (Quota::per_minute(10).prepare()?, Quota::per_minute(100).prepare()?);
    /// let (mut bucket, now) = (Bucket::full(), Timestamp::from_nanos(0));
    /// bucket.try_acquire_n(&free, 7, now)?;
    /// bucket.convert(&free, &paid, now);
    /// assert_eq!(bucket.available(&paid, now), 93);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn convert(&mut self, from: &PreparedQuota, to: &PreparedQuota, now: Timestamp) {
        *self = match &to.rules.algorithm {
            Algorithm::Bucket(rule) => {
                let deficit_units = self.short_of_full(from, rule.bucket.permit_units, now);
                Self::at_deficit(to, deficit_units.min(rule.most_debt_units()), now)
            }
            Algorithm::Closed => Self { word: self.short_of_full(from, 1, now) },
            _ => Self::full(),
        };
    }

    /// Takes `permits`, or returns the units that they would have to wait.
    #[inline(always)]
    fn take(&mut self, quota: &PreparedQuota, permits: u64, now_units: u128) -> Result<(), u64> {
        let costs = BucketCosts { floor_units: 0, ..quota.costs };
        let Quote { wait_units, deficit_units } =
            costs.decide(costs.settle(self.ahead_units(now_units), None), permits);
        if wait_units > 0 {
            return Err(wait_units);
        }
        *self = Self::full_after(now_units, deficit_units);
        Ok(())
    }

    /// The bucket after a try, and the wait in nanoseconds, which is 0 for a grant. Both come back in
    /// registers: a `&mut self` or a `Denied` here would send the common answers through memory too.
    #[cold]
    #[inline(never)]
    fn take_by_calendar(
        mut self,
        quota: &PreparedQuota,
        permits: u64,
        now: Timestamp,
    ) -> (Self, u64) {
        let (rules, nanos) = (&quota.rules, now.as_nanos());
        let refused = self.take(quota, permits, rules.moment(nanos).units).err();
        (self, refused.map_or(0, |units| rules.wait(nanos, units).units))
    }

    /// How far short of full it is, in units of which a permit is `permit_units`. Rounds up.
    fn short_of_full(self, quota: &PreparedQuota, permit_units: u64, now: Timestamp) -> u64 {
        match quota.rules.algorithm {
            Algorithm::Closed => self.word.saturating_mul(permit_units),
            _ => self.read(quota, now).deficit_in(permit_units),
        }
    }

    fn at_deficit(quota: &PreparedQuota, deficit_units: u64, now: Timestamp) -> Self {
        Self::full_after(quota.rules.moment(now.as_nanos()).units, deficit_units)
    }

    fn from_state(quota: &PreparedQuota, state: State, now: Timestamp) -> Self {
        if !quota.rules.keeps_count() {
            return Self::full();
        }
        let deficit_units = state.time_units - quota.rules.moment(now.as_nanos()).units;
        Self::at_deficit(quota, deficit_units as u64, now)
    }

    fn read(self, quota: &PreparedQuota, now: Timestamp) -> Reading<'_> {
        let now_units = quota.rules.moment(now.as_nanos()).units;
        let ahead_units = self.ahead_units(now_units).max(0) as u128;
        quota.rules.read(State::at(now_units + ahead_units), now.as_nanos())
    }

    #[inline]
    fn full_after(now_units: u128, deficit_units: u64) -> Self {
        match salted(now_units).wrapping_add(deficit_units) {
            FULL => Self::just_after_the_mark(),
            word => Self { word },
        }
    }

    /// A time that happens to be the mark of a full bucket is put off by one unit. It is hidden from
    /// the compiler, which would otherwise work the choice into the arithmetic of every grant.
    #[cold]
    #[inline(never)]
    fn just_after_the_mark() -> Self {
        core::hint::black_box(Self { word: FULL + 1 })
    }

    /// How far its time lies after `now_units`. The nearer way round the 64 bits is the right one.
    #[inline]
    fn ahead_units(self, now_units: u128) -> i64 {
        if self.word == FULL { 0 } else { self.word.wrapping_sub(salted(now_units)) as i64 }
    }
}

impl PreparedQuota {
    /// A bucket as the quota starts at `now`: empty for [`Quota::smooth`](crate::Quota::smooth), with the permits of
    /// [`with_initial`](crate::Quota::with_initial), or else full.
    ///
    /// ```
    /// use tickbucket::{Quota, Timestamp};
    ///
    /// let (quota, now) = (Quota::per_second(10).with_initial(3).prepare()?, Timestamp::from_nanos(0));
    /// assert_eq!(quota.bucket(now).available(&quota, now), 3);
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    #[must_use]
    pub fn bucket(&self, now: Timestamp) -> Bucket {
        let state = self.rules.initial_state(&self.quota, now.as_nanos());
        Bucket::from_state(self, state, now)
    }
}

#[inline]
fn salted(time_units: u128) -> u64 {
    (time_units as u64).wrapping_add(SALT)
}

#[test]
fn a_time_that_lands_on_the_mark_of_a_full_bucket_is_not_full() {
    let quota = crate::quota::Quota::per_second(1).prepare().unwrap();
    let (mut bucket, now) =
        (Bucket::full(), Timestamp::from_nanos(SALT.wrapping_neg() - 1_000_000_000));
    bucket.try_acquire(&quota, now).unwrap();
    assert_eq!((bucket.word, bucket.available(&quota, now)), (FULL + 1, 0));
}
