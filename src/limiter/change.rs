//! Changes of rules. They are made one at a time, under a lock, for which no check ever waits.

use std::ops::DerefMut;
use std::time::Duration;

use super::source::{Kept, RulesSource, rules_on};
use super::{RateLimiter, counted, refunded};
use crate::arithmetic::{Converted, Reading, Rules, State, pause_end};
use crate::clock::{Clock, Ticks};
use crate::error::Denied;
use crate::quota::{Quota, QuotaError};
use crate::sync::lock;
use crate::units::Timestamp;

impl<C: Clock> RateLimiter<C> {
    /// The quota in force. Unlike a check, this waits for a change that is under way.
    pub fn quota(&self) -> Quota {
        self.rules_source().quota
    }

    /// Changes the quota, to any policy, while other threads go on checking.
    ///
    /// Between two steady quotas, stored permits keep their share of the burst. A debt is permits,
    /// which the new rate earns back, except between two policies that pay later, where it keeps its time.
    /// From a burst of zero the new bucket is empty, or the warm-up cold. From unlimited it is full, or warm.
    ///
    /// To or from a fixed window, what was used stays used, even if `unlimited` or a rate of zero came
    /// between. A pause stands, and the new quota's initial permits play no part.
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
    /// The debt is beyond the new quota's horizon. Nothing changes then.
    pub fn set_quota(&self, quota: Quota) -> Result<(), QuotaError> {
        self.change_quota(|_| Ok(quota))
    }

    /// [`set_quota`](Self::set_quota) with only the rate changed. A burst that was given in permits
    /// stays, and any other follows the rate. An unlimited quota becomes a token bucket. A fixed window
    /// or an `at_most` quota keeps its period, and gets the nearest whole allowance or cap.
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

    /// Releases nothing for `pause`, as when a server has said to back off. `Duration::MAX`, or anything
    /// over a century, holds until [`resume`](Self::resume). Waiters and blocked threads wait.
    ///
    /// A steady quota that refills within a minute then comes back with at most one permit, so that no burst
    /// follows. A slower quota and a fixed window lose nothing, and a warm-up cools as if idle.
    ///
    /// Reservations already made stand. Pauses overlap rather than add up, neither a refund nor a change of
    /// quota shortens one, and a pause of zero does nothing.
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
    /// None on this limiter. The `Result` is for the limiters on which a pause can fail.
    pub fn pause_for(&self, pause: Duration) -> Result<(), Denied> {
        let length = |pause| self.state.clock.tick_length().ticks(pause);
        self.change_pause(|old, tick| {
            let end = pause_end(pause, |pause| tick.saturating_add(length(pause)));
            (end > old.max(tick)).then_some(end)
        });
        Ok(())
    }

    /// Ends a pause now, as if its time had run out. What was used stays used.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Quota, RateLimiter};
    /// let limiter = RateLimiter::new(Quota::per_day(1000));
    /// limiter.try_acquire_n(400)?;
    /// limiter.pause_for(Duration::MAX)?;
    /// assert_eq!(limiter.available(), 0);
    /// limiter.resume();
    /// assert_eq!(limiter.available(), 600);
    /// # Ok::<(), tickbucket::Denied>(())
    /// ```
    pub fn resume(&self) {
        self.change_pause(|old, tick| (old > tick).then_some(tick));
    }

    /// Moves the end of the pause to what `new_end` makes of the old end and the time, if anything.
    fn change_pause(&self, new_end: impl Fn(u64, u64) -> Option<u64>) {
        let mut source = self.rules_source();
        let RulesSource { quota, writer, resume_tick, kept, .. } = &mut *source;
        let (old_end, mut end) = (resume_tick.unwrap_or(0), None);
        let _unchanged = self.state.replace_rules(writer, |reading| {
            end = new_end(old_end, reading.tick);
            let rules = held(*reading.rules, quota, Some(end.ok_or(())?), kept.held_tick)
                .behind(reading.rules);
            Ok::<_, ()>((rules.changed_as(rules.version.next()), reading.used()))
        });
        *resume_tick = end.or(*resume_tick);
        drop(source);
        self.queue.wake_first(1);
    }

    fn change_quota(
        &self,
        change: impl FnOnce(Quota) -> Result<Quota, QuotaError>,
    ) -> Result<(), QuotaError> {
        let mut source = self.rules_source();
        let quota = change(source.quota)?;
        let fresh = rules_on(&self.state.clock, &quota, source.lent_permits);
        let (old_kept, mut kept, resume_tick) = (source.kept, source.kept, source.resume_tick);

        self.state.replace_rules(&mut source.writer, |reading| {
            let rules = self.state.on_wall_time(fresh, reading.tick);
            let state;
            (state, kept) = self.convert(reading, &rules, old_kept).map_err(|owed| {
                QuotaError::new(format_args!(
                    "a debt that now lasts {owed:?} is beyond the horizon of the quota \"{quota}\""
                ))
            })?;
            let rules = held(
                rules,
                &quota,
                resume_tick.filter(|end| is_recent(*end, reading)),
                kept.held_tick,
            );
            Ok::<_, QuotaError>((rules.changed_as(reading.rules.version.next()), state))
        })?;

        (source.quota, source.kept) = (quota, kept);
        drop(source);
        // A stream may be first, and waiting for a rate of zero to end. Those behind it must still fail.
        self.queue.wake_first(if quota.is_closed() { usize::MAX } else { 1 });
        Ok(())
    }

    /// The state under `rules`, or how long the debt lasts if they cannot hold it.
    fn convert(
        &self,
        reading: &Reading<'_>,
        rules: &Rules,
        kept: Kept,
    ) -> Result<(State, Kept), Duration> {
        let (counting, state) =
            kept.dormant.unwrap_or((reading.rules.without_floor(), reading.used()));
        if !rules.keeps_count() {
            let dormant = Some((counting, state));
            return Ok((State::at(rules.moment(reading.tick).units), Kept { dormant, ..kept }));
        }

        let counting = self.state.on_wall_time(counting, reading.tick);
        let is_unlimited = reading.rules.max_request() == u64::MAX;
        let held_tick = if is_unlimited { 0 } else { kept.held_tick };
        let before = counting.read(state, reading.tick.max(held_tick));
        let is_same_window = counting.moment(reading.tick).units == kept.window_units;
        let converted = before.converted(
            reading.rules,
            rules,
            if is_same_window { kept.excess_permits } else { 0 },
        );

        let Converted { mut state, fits, excess_permits, .. } = converted;
        let held_tick =
            converted.held_tick.max(if held_tick > reading.tick { held_tick } else { 0 });
        let window_units = rules.moment(reading.tick).units;
        if rules.window.is_some() {
            // The use belongs to the present window, even if a held debt lasts into a later one.
            state.time_units -= rules.moment(before.tick).units - window_units;
        }
        let kept = Kept { dormant: None, held_tick, excess_permits, window_units };
        fits.then_some((state, kept)).ok_or_else(|| before.forecast(0, 0).wait())
    }

    /// [`Self::give_back`] under a fixed window. After a cut of the allowance, a refund pays what is owed, then
    /// what was used beyond the new allowance, and only then makes room. The lock keeps a cut from coming between.
    pub(super) fn give_back_to_window(&self, permits: u64, calls: u64, paid_at: Timestamp) {
        let kept = &mut self.rules_source().kept;
        let from_excess = self.update(|reading| {
            let (rules, permits) = (reading.rules, counted(reading, permits, calls));
            let wall = self.state.wall_at(reading.tick).latest;
            if rules
                .with_origin(0)
                .window
                .is_some_and(|it| it.number_at(paid_at) < it.number_at(wall))
            {
                return (None, 0);
            }
            let is_same_window = rules.moment(reading.tick).units == kept.window_units;
            let excess = if is_same_window { kept.excess_permits } else { 0 };
            let from_excess = permits.saturating_sub(reading.debt_permits()).min(excess);
            (Some(refunded(reading, permits - from_excess)), from_excess)
        });
        kept.excess_permits -= from_excess;
    }

    pub(super) fn rules_source(&self) -> impl DerefMut<Target = RulesSource> {
        lock(&self.rules_source)
    }
}

/// `rules` with the pause that ends at `resume_tick`, and with nothing released before `held_tick`.
fn held(rules: Rules, quota: &Quota, resume_tick: Option<u64>, held_tick: u64) -> Rules {
    let held_tick = if rules.keeps_count() { held_tick } else { 0 };
    let paused = resume_tick.map_or(rules, |resume_tick| rules.paused_until(resume_tick, quota));
    match held_tick > paused.resume_tick {
        // What the pause takes from the burst is earned back from the pause's own end.
        true => Rules { resume_tick: held_tick, ..paused.without_floor() }.behind(&paused),
        false => paused,
    }
}

/// Whether a pause that ends at `resume_tick` can still change an answer. Forgetting one that cannot lets an
/// unlimited check skip the clock again.
fn is_recent(resume_tick: u64, reading: &Reading<'_>) -> bool {
    reading.rules.tick_length.between(resume_tick, reading.tick) < crate::arithmetic::PAUSE_MEMORY
}
