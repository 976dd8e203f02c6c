//! Changes of rules. They are made one at a time, under a lock, for which no check ever waits.

use std::convert::Infallible;
use std::ops::DerefMut;
use std::sync::PoisonError;
use std::time::Duration;

use super::RateLimiter;
use crate::arithmetic::Rules;
use crate::atomic::RulesWriter;
use crate::clock::{Clock, default_slack};
use crate::error::{Denied, Reason};
use crate::quota::{CENTURY, Quota, QuotaError};
use crate::waiting::SharedBucket;

/// What the current rules was made from.
pub(super) struct Settings {
    pub(super) quota: Quota,
    pub(super) writer: RulesWriter,
    /// The part of the burst that is set aside for handles.
    pub(super) lent_permits: u64,
    /// When the waits promised before the last change end. A rate of zero has no state to hold it.
    free_tick: u64,
}

impl Settings {
    pub(super) fn new(quota: Quota, writer: RulesWriter) -> Self {
        Self { quota, writer, lent_permits: 0, free_tick: 0 }
    }
}

impl<C: Clock> RateLimiter<C> {
    /// The quota in force. Unlike a check, this waits for a change that is under way.
    pub fn quota(&self) -> Quota {
        self.settings().quota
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
    /// stays, and any other follows the rate. An unlimited quota becomes a token bucket.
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
    /// adds to that, and a change of quota keeps its share. A warm-up cools as if idle.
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
    /// [`Reason::BeyondHorizon`] for a pause of more than a century. Nothing changes then.
    pub fn pause_for(&self, pause: Duration) -> Result<(), Denied> {
        if pause > CENTURY {
            return Err(Denied::new(Reason::BeyondHorizon, None));
        }
        if !pause.is_zero() {
            let pause_ticks = self.clock.tick_length().ticks(pause);
            let Ok(()) = self.state.replace_rules::<Infallible>(
                &mut self.settings().writer,
                &self.clock,
                |reading| {
                    let (rules, state) =
                        reading.paused_until(reading.tick.saturating_add(pause_ticks));
                    Ok((rules.changed_as(rules.version.next()), state))
                },
            );
            self.wake_waiters();
        }
        Ok(())
    }

    fn change_quota(
        &self,
        change: impl FnOnce(Quota) -> Result<Quota, QuotaError>,
    ) -> Result<(), QuotaError> {
        let mut settings = self.settings();
        let quota = change(settings.quota)?;
        let fresh = self.rules(&quota, settings.lent_permits);
        let (earlier_free_tick, mut free_tick) = (settings.free_tick, 0);
        let changed = self.state.replace_rules(&mut settings.writer, &self.clock, |reading| {
            let portable = reading.portable(earlier_free_tick);
            free_tick = portable.free_tick;
            let owed_ticks = free_tick - reading.tick;
            portable.apply(&fresh.changed_as(reading.rules.version.next())).ok_or(owed_ticks)
        });
        if let Err(owed_ticks) = changed {
            let owed = self.clock.tick_length().duration(owed_ticks.into());
            return Err(QuotaError::new(format!(
                "a debt of {owed:?} is beyond the horizon of the quota \"{quota}\""
            )));
        }
        (settings.quota, settings.free_tick) = (quota, free_tick);
        // Waking a task runs foreign code, which must not find the lock held.
        drop(settings);
        self.wake_waiters();
        Ok(())
    }

    pub(super) fn rules(&self, quota: &Quota, lent_permits: u64) -> Rules {
        Rules::new(quota, self.clock.tick_length(), default_slack::<C>(), lent_permits)
    }

    pub(super) fn settings(&self) -> impl DerefMut<Target = Settings> {
        // No user code runs under this lock, so poison cannot mean a half-made change.
        self.settings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
