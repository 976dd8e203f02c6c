//! Changes of rules. They are made one at a time, under a lock, for which no check ever waits.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::DerefMut;
use std::task::Waker;
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::Rules;
use crate::atomic::RulesWriter;
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::quota::{CENTURY, Quota, QuotaError};
use crate::sync::lock;
use crate::waiting::Ticket;

/// What the current rules were made from.
pub(super) struct RulesSource {
    pub(super) quota: Quota,
    pub(super) writer: RulesWriter,
    /// The part of the burst that is set aside for handles.
    pub(super) lent_permits: u64,
    /// When the waits promised before the last change end. A rate of zero has no state to hold it.
    free_tick: u64,
    /// The tasks to wake at the next change of quota, although they are in no queue.
    pub(super) change_watchers: BTreeMap<Ticket, Waker>,
}

impl RulesSource {
    pub(super) fn new(quota: Quota, writer: RulesWriter) -> Self {
        Self { quota, writer, lent_permits: 0, free_tick: 0, change_watchers: BTreeMap::new() }
    }
}

impl<C: Clock> RateLimiter<C> {
    /// The quota in force. Unlike a check, this waits for a change that is under way.
    pub fn quota(&self) -> Quota {
        self.rules_source().quota
    }

    /// Changes the quota, to any policy, while other threads go on checking.
    ///
    /// Stored permits keep their share of the burst, and waits already promised stand, as does a
    /// pause. From a burst of zero the new bucket is empty, or the warm-up cold. From unlimited it
    /// is full, or warm. The new quota's initial permits play no part.
    ///
    /// ```
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::per_second(10), ManualClock::new());
    /// limiter.try_acquire_n(5)?;
    /// limiter.set_quota(Quota::per_second(100))?;
    /// assert_eq!(limiter.available(), 50); // still half full
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The waits already promised are beyond the new quota's horizon. Nothing changes then.
    pub fn set_quota(&self, quota: Quota) -> Result<(), QuotaError> {
        self.change_quota(|_| Ok(quota))
    }

    /// [`set_quota`](Self::set_quota) with only the rate changed. A burst that was given in permits
    /// stays, and any other follows the rate. An unlimited quota becomes a token bucket. A fixed window
    /// keeps its period, and gets the nearest whole allowance. A quota from [`Quota::at_most`] becomes a
    /// plain token bucket, whose burst comes on top: give `set_quota` another `at_most` to keep its cap.
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_second(10).with_burst(3));
    /// limiter.set_rate(2.5)?;
    /// assert_eq!(limiter.quota().to_string(), "2.5/s burst 3");
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    ///
    /// # Errors
    /// The rate is out of range for this quota, or as for `set_quota`. Nothing changes then.
    pub fn set_rate(&self, per_second: f64) -> Result<(), QuotaError> {
        self.change_quota(|quota| quota.with_rate(per_second))
    }

    /// Releases nothing new for `pause`, as when a server has said to back off.
    ///
    /// The limiter then comes back with at most one permit, not with a burst. A refund meanwhile
    /// adds to that, and a change of quota keeps its share. A warm-up cools as if idle, and a fixed
    /// window keeps what is left of its allowance.
    ///
    /// Reservations already made stand. Pauses overlap rather than add up, neither a
    /// refund nor a change of quota shortens one, and a pause of zero does nothing.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{ManualClock, Quota, RateLimiter};
    /// let limiter = RateLimiter::with_clock(Quota::per_second(10), ManualClock::new());
    /// limiter.pause_for(Duration::from_secs(30))?;
    /// assert_eq!(limiter.acquire()?, Duration::from_secs(30));
    /// assert_eq!(limiter.acquire()?, Duration::from_millis(100));
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    ///
    /// # Errors
    /// [`Reason::BeyondHorizon`](crate::Reason::BeyondHorizon) for a pause of more than a century. Nothing changes then.
    pub fn pause_for(&self, pause: Duration) -> Result<(), Denied> {
        let Some(pause_ticks) = self.state.clock.pause_ticks(pause)? else { return Ok(()) };
        let mut rules_source = self.rules_source();
        let (Ok(()), wakers) = self.lock_queue(|queue| {
            queue.before_restart(self);
            let paused =
                self.state.replace_rules::<Infallible>(&mut rules_source.writer, |reading| {
                    let (rules, state) =
                        reading.paused_until(reading.tick.saturating_add(pause_ticks));
                    Ok((rules.changed_as(rules.version.next()), state))
                });
            queue.follow(self);
            paused
        });
        drop(rules_source);
        wakers.wake();
        Ok(())
    }

    fn change_quota(
        &self,
        change: impl FnOnce(Quota) -> Result<Quota, QuotaError>,
    ) -> Result<(), QuotaError> {
        let mut rules_source = self.rules_source();
        let quota = change(rules_source.quota)?;
        let (changed, wakers) = self.lock_queue(|queue| {
            queue.before_change(self);
            let changed = self.install(&mut rules_source, quota);
            queue.follow(self);
            changed
        });
        let watchers = std::mem::take(&mut rules_source.change_watchers);
        drop(rules_source);
        wakers.wake();
        watchers.into_values().for_each(Waker::wake);
        changed
    }

    fn install(&self, rules_source: &mut RulesSource, quota: Quota) -> Result<(), QuotaError> {
        let fresh = rules_on(&self.state.clock, &quota, rules_source.lent_permits);
        let (earlier_free_tick, mut free_tick) = (rules_source.free_tick, 0);
        let replaced = self.state.replace_rules(&mut rules_source.writer, |reading| {
            let portable = reading.portable(earlier_free_tick);
            free_tick = portable.free_tick;
            let owed_ticks = free_tick - reading.tick;
            portable.apply(&fresh.changed_as(reading.rules.version.next())).ok_or(owed_ticks)
        });
        replaced.map_err(|owed_ticks| {
            let owed = self.state.clock.tick_length().duration(owed_ticks.into());
            QuotaError::new(format_args!(
                "a debt of {owed:?} is beyond the horizon of the quota \"{quota}\""
            ))
        })?;
        (rules_source.quota, rules_source.free_tick) = (quota, free_tick);
        Ok(())
    }

    pub(super) fn rules_source(&self) -> impl DerefMut<Target = RulesSource> {
        lock(&self.rules_source)
    }
}

/// The rules for `quota` on `clock`, while handles have `lent_permits` of its burst.
pub(super) fn rules_on<C: Clock>(clock: &C, quota: &Quota, lent_permits: u64) -> Rules {
    Rules::new(quota, clock.tick_length(), C::DEFAULT_SLACK.min(CENTURY), lent_permits)
        .with_origin(clock.origin_nanos())
}
