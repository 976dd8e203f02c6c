//! Random calls on a limiter, each answer held against the exact model given the same grants.

use std::sync::Arc;
use std::time::Duration;

use tickbucket::{Denied, LocalLimiter, ManualClock, RateLimiter, Reason, Reservation};

use super::exact::{Exact, Model, Policy, exact};
use super::settings::{Choices, Settings, float};

const CENTURY_NANOS: u64 = 36_525 * 86_400 * 1_000_000_000;

/// What a trial got to check, so that a test can see that it was not idle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checked {
    pub grants: u64,
    pub waits: u64,
    pub changes: u64,
}

struct Trial {
    settings: Settings,
    limiter: Arc<RateLimiter<ManualClock>>,
    handles: [Option<LocalLimiter<'static, ManualClock>>; 3],
    clock: ManualClock,
    /// Real time, which goes on when the clock steps back.
    now_nanos: u64,
    /// The end of the last pause, by the clock.
    resumes_at: Duration,
    has_reserved_in_pause: bool,
    latest_reading: Duration,
    model: Model,
    /// When the model was last at rest. Errors in the rate count from there.
    busy_since_nanos: u64,
    /// What changes of quota, steps of the clock and a warm-up's rounding have added to the limits.
    early_nanos: f64,
    late_nanos: f64,
    /// Due times and sizes of the grants since the last change or refund.
    released: Vec<(u128, u64)>,
    /// The last reservation, and the model before it, while nothing else has been granted.
    undoable: Option<(Reservation, Model)>,
    checked: Checked,
    log: Vec<String>,
}

/// Makes `calls` random calls under a random quota. Panics if one breaks the contract.
pub fn run(choices: &mut impl Choices, warm_up: bool, calls: usize) -> Checked {
    let Some(settings) = Settings::choose(choices, warm_up) else { return Checked::default() };
    let (clock, now_nanos) = (ManualClock::new(), choices.up_to(CENTURY_NANOS));
    clock.set(Duration::from_nanos(now_nanos));
    let mut trial = Trial {
        limiter: Arc::new(RateLimiter::with_clock(settings.quota, clock.clone())),
        handles: [None, None, None],
        model: Model::new(settings.limit.clone(), settings.initial.clone(), &exact(now_nanos)),
        log: vec![format!("{} at {now_nanos}", settings.quota)],
        settings,
        now_nanos,
        resumes_at: Duration::ZERO,
        has_reserved_in_pause: false,
        latest_reading: clock.elapsed(),
        busy_since_nanos: now_nanos,
        early_nanos: 0.0,
        late_nanos: 0.0,
        clock,
        released: Vec::new(),
        undoable: None,
        checked: Checked::default(),
    };
    for _ in 0..calls {
        trial.step(choices, warm_up);
    }
    trial.check_every_window();
    trial.checked
}

impl Trial {
    fn step(&mut self, choices: &mut impl Choices, warm_up: bool) {
        let capacity = float(&self.settings.limit.capacity()) as u64;
        let permits = match choices.below(8) {
            0..=2 => 1,
            3 => capacity.max(1),
            4 => (float(&self.model.stored) as u64 + choices.below(2)).max(1),
            5 if choices.one_in(4) => 1 + choices.up_to(u64::MAX - 1),
            _ => 1 + choices.up_to(capacity + 2),
        };
        match choices.below(32) {
            0..=7 => self.pass_time(choices),
            8..=13 => {
                let answer = self.limiter.try_acquire_n(permits).map(|()| Duration::ZERO);
                self.judge("try", permits, Duration::ZERO, answer);
            }
            14..=17 => {
                let handle = &mut self.handles[choices.below(3) as usize];
                let answer =
                    handle.get_or_insert_with(|| self.limiter.local_owned()).try_acquire_n(permits);
                self.judge("handle", permits, Duration::ZERO, answer.map(|()| Duration::ZERO));
            }
            18..=23 => {
                self.reserve(permits, if choices.one_in(3) { self.span(choices) } else { u64::MAX })
            }
            24 => self.cancel(),
            25 => self.take_stored(permits),
            26 => self.take_stored(0),
            27 => self.handles[choices.below(3) as usize] = None,
            // Debt that was carried into a warm-up may be held as a pause, which no refund shortens.
            // Nor does a refund shorten what was reserved in a pause.
            28 if (!warm_up || self.checked.changes == 0) && !self.has_reserved_in_pause => {
                self.refund(permits)
            }
            29 => self.change(Settings::choose(choices, warm_up)),
            30 => self.pause(self.span(choices).min(CENTURY_NANOS / 8)),
            // A step back shortens idleness, which leaves a warm-up warmer: early, and rightly so.
            31 if !warm_up => self.step_back(self.span(choices)),
            _ => {}
        }
    }

    /// A time on the scale of a permit, a refill or a century.
    fn span(&self, choices: &mut impl Choices) -> u64 {
        let limit = &self.settings.limit;
        let most_nanos = match choices.below(8) {
            0..=3 => float(&limit.interval) * 4.0,
            4..=6 => float(&limit.refill_time()) * 2.0,
            _ => CENTURY_NANOS as f64,
        };
        choices.up_to((most_nanos as u64).clamp(4, CENTURY_NANOS))
    }

    fn pass_time(&mut self, choices: &mut impl Choices) {
        let until_free = float(&(&self.model.free_at - self.now())) as u64;
        let nanos =
            self.span(choices).saturating_add(if choices.one_in(2) { until_free } else { 0 });
        let nanos = nanos.min(4 * CENTURY_NANOS - self.now_nanos);
        self.log.push(format!("advance {nanos}"));
        self.clock.advance(Duration::from_nanos(nanos));
        self.now_nanos += nanos;
        self.latest_reading = self.latest_reading.max(self.clock.elapsed());
        let behind_nanos = (self.latest_reading - self.clock.elapsed()).as_nanos() as f64;
        let rested_nanos = float(&(self.now() - self.model.at_ease_at()));
        if rested_nanos > self.late_limit(0.0) + self.early_limit(0.0) && self.undoable.is_none() {
            (self.early_nanos, self.late_nanos, self.busy_since_nanos) =
                (0.0, behind_nanos, self.now_nanos);
            self.has_reserved_in_pause = false;
        }
    }

    fn step_back(&mut self, nanos: u64) {
        self.log.push(format!("step back {nanos}"));
        self.clock.set(self.clock.elapsed().saturating_sub(Duration::from_nanos(nanos)));
        self.late_nanos += nanos as f64;
    }

    fn reserve(&mut self, permits: u64, max_wait_nanos: u64) {
        let max_wait = if max_wait_nanos == u64::MAX {
            Duration::MAX
        } else {
            Duration::from_nanos(max_wait_nanos)
        };
        let (before, answer) = (self.model.clone(), self.limiter.reserve_within(permits, max_wait));
        self.judge(
            "reserve",
            permits,
            max_wait,
            answer.as_ref().map(Reservation::delay).map_err(|denied| *denied),
        );
        self.has_reserved_in_pause |= answer.is_ok() && self.clock.elapsed() < self.resumes_at;
        // A reservation in a pause may be final.
        if let Ok(reservation) = answer
            && self.clock.elapsed() >= self.resumes_at
        {
            self.undoable = Some((reservation, before));
        }
    }

    fn cancel(&mut self) {
        let Some((reservation, before)) = self.undoable.take() else { return };
        self.log.push("cancel".into());
        if self.limiter.cancel(reservation) {
            self.model = before;
            self.released.pop();
        } else {
            // Only a handle, leaving its seat, can have come in between.
            self.require(
                self.settings.slack_nanos > 0.0,
                "the last reservation could not be cancelled",
            );
        }
    }

    /// `try_acquire_up_to`, or `available` for no permits.
    fn take_stored(&mut self, permits: u64) {
        let count = if permits == 0 {
            self.limiter.available()
        } else {
            self.limiter.try_acquire_up_to(permits)
        };
        self.log.push(format!("up to {permits}: {count}"));
        if matches!(self.model.limit.policy, Policy::WarmUp { .. }) {
            return self.require(count == 0, "a warm-up stores nothing");
        }
        let mut paying_first = self.model.clone();
        paying_first.limit.policy = Policy::PayFirst;
        let wait_for = |count| float(&paying_first.wait(count, &self.now()));
        self.require(count == 0 || wait_for(count) <= self.early_limit(0.0), "more than is stored");
        if count < permits || permits == 0 {
            paying_first.advance(&self.now());
            let spare_nanos =
                float(&((&paying_first.stored - exact(count + 1)) * &self.model.limit.interval));
            let paused = self.clock.elapsed() < self.resumes_at;
            self.require(paused || spare_nanos <= self.late_limit(0.0), "fewer than are stored");
        }
        if permits > 0 && count > 0 {
            self.granted(count, Duration::ZERO);
        }
    }

    fn refund(&mut self, permits: u64) {
        self.log.push(format!("refund {permits}"));
        self.start_new_stretch();
        self.account_for_cooling();
        self.limiter.refund(permits);
        self.model.refund(permits, &self.now());
    }

    fn pause(&mut self, nanos: u64) {
        self.log.push(format!("pause {nanos}"));
        self.start_new_stretch();
        self.limiter.pause_for(Duration::from_nanos(nanos)).unwrap();
        if nanos > 0 {
            self.resumes_at =
                self.resumes_at.max(self.clock.elapsed() + Duration::from_nanos(nanos));
            self.amplify_rounding();
            self.model.pause(&self.now(), self.now() + exact(nanos));
        }
    }

    fn change(&mut self, settings: Option<Settings>) {
        let Some(settings) = settings else { return };
        self.log.push(format!("change to {}", settings.quota));
        self.start_new_stretch();
        let mut changed = self.model.clone();
        changed.change(settings.limit.clone(), &self.now());
        let owed_nanos = |model: &Model| float(&(&model.free_at - self.now())).max(0.0);
        let debt_nanos = owed_nanos(&self.model);
        // An error in a token bucket's debt is as many permits at the new rate.
        let is_in_permits =
            [&self.settings, &settings].iter().any(|it| it.limit.policy == Policy::PayFirst);
        let slowdown = float(&(&settings.limit.interval / &self.settings.limit.interval));
        let debt_gain = if is_in_permits { slowdown.max(1.0) } else { 1.0 };
        if self.limiter.set_quota(settings.quota).is_err() {
            let most_nanos = owed_nanos(&changed) + self.late_limit(debt_nanos) * debt_gain;
            let is_far = most_nanos > least_horizon_nanos(&settings).min(1e18);
            return self
                .require(is_far && self.limiter.quota() == self.settings.quota, "change refused");
        }
        // An error in the share of a small burst is as large a share of the new one.
        let (old_refill, new_refill) =
            (float(&self.settings.limit.refill_time()), float(&settings.limit.refill_time()));
        let gain = if old_refill > 0.0 { (new_refill / old_refill).max(1.0) } else { 1.0 };
        let gain = gain.max(debt_gain);
        (self.early_nanos, self.late_nanos) =
            (self.early_limit(debt_nanos) * gain, self.late_limit(debt_nanos) * gain);
        if matches!(settings.limit.policy, Policy::WarmUp { .. }) {
            self.early_nanos = self.early_nanos.max(self.late_nanos);
        }
        self.model = changed;
        self.settings = settings;
        self.amplify_rounding();
        self.checked.changes += 1;
    }

    fn judge(
        &mut self,
        call: &str,
        permits: u64,
        max_wait: Duration,
        answer: Result<Duration, Denied>,
    ) {
        let exact_wait = self.model.wait(permits, &self.now());
        self.log.push(format!(
            "{call} {permits} within {max_wait:?}: {answer:?}, exactly {} ns",
            float(&exact_wait)
        ));
        let limit = &self.settings.limit;
        let exceeds = |share: f64| {
            limit.policy == Policy::PayFirst && permits as f64 > float(&limit.burst) * share
        };
        let (early_limit, late_limit) =
            (self.early_limit(float(&exact_wait)), self.late_limit(float(&exact_wait)));
        let ends_in_nanos = float(&exact_wait) + permits as f64 * float(&limit.interval);
        let queue_nanos =
            self.settings.queue.map(|queue| (f64::from(queue) + 1.0) * float(&limit.interval));

        let wait = match answer.map_err(|denied| (denied.reason(), denied.retry_after())) {
            Ok(wait) => {
                self.require(wait <= max_wait && !exceeds(1.0 + 1e-15), "granted too much");
                let queued_nanos = ends_in_nanos - float(&self.model.paused_for(&self.now()));
                let fits = queue_nanos.is_none_or(|nanos| {
                    queued_nanos <= (nanos + early_limit) + ends_in_nanos * 1e-15
                });
                self.require(fits, "the queue overflowed");
                wait
            }
            Err((Reason::NotYet, Some(wait))) => {
                self.require(wait > max_wait, "refused a wait that was allowed");
                wait
            }
            Err((Reason::ExceedsBurst, None)) => {
                let lent =
                    self.handles.iter().any(Option::is_some) && self.settings.slack_nanos > 0.0;
                return self
                    .require(exceeds(if lent { 0.75 } else { 1.0 - 1e-15 }), "it fits the burst");
            }
            Err((Reason::QueueFull, _)) => {
                let full = queue_nanos
                    .is_some_and(|nanos| ends_in_nanos * (1.0 + 1e-15) + late_limit > nanos);
                return self.require(full, "the queue has room");
            }
            Err((Reason::BeyondHorizon, _)) => {
                return self.require(
                    ends_in_nanos + late_limit > least_horizon_nanos(&self.settings),
                    "within the horizon",
                );
            }
            Err(other) => panic!("{other:?} after\n{}", self.log.join("\n")),
        };
        let late_nanos = float(&(exact(wait.as_nanos()) - &exact_wait));
        // A handle's batch was drawn before any reservation that is now waiting, so it may pass
        // that reservation, as the model never does. The check of every window still covers it.
        let may_overtake = call == "handle"
            && answer.is_ok()
            && self.released.iter().any(|(due, _)| *due > self.now_nanos.into());
        self.require(
            -late_nanos <= early_limit || may_overtake,
            &format!("{} ns early, of {early_limit}", -late_nanos),
        );
        self.require(late_nanos <= late_limit, &format!("{late_nanos} ns late, of {late_limit}"));
        self.checked.waits += u64::from(!wait.is_zero());
        if answer.is_ok() {
            self.granted(permits, wait);
        }
    }

    fn granted(&mut self, permits: u64, wait: Duration) {
        self.account_for_cooling();
        self.model.take(permits, &self.now());
        self.released.push((u128::from(self.now_nanos) + wait.as_nanos(), permits));
        self.undoable = None;
        self.checked.grants += 1;
    }

    /// Rule 1, straight from the recorded grants and without the model.
    fn check_every_window(&mut self) {
        let limit = &self.settings.limit;
        let mut released = std::mem::take(&mut self.released);
        released.sort_by_key(|(due, _)| *due);
        for (first, (start, _)) in released.iter().enumerate() {
            let mut total = exact(0);
            for (end, permits) in &released[first..] {
                let unpaid = if limit.policy == Policy::PayFirst { 0 } else { *permits };
                total += exact(*permits);
                let needed_nanos = (&total - exact(unpaid) - &limit.burst) * &limit.interval;
                // A due time is reported in whole nanoseconds, rounded up.
                let allowed_nanos = 1.0 + self.rounding_nanos((end - start) as f64);
                self.require(
                    float(&(needed_nanos - exact(end - start))) <= allowed_nanos,
                    &format!("too many from {start} to {end}"),
                );
            }
        }
    }

    /// Rule 1 holds between changes and refunds, and handles follow a change only in time.
    fn start_new_stretch(&mut self) {
        self.check_every_window();
        (self.handles, self.undoable) = ([None, None, None], None);
    }

    fn account_for_cooling(&mut self) {
        if self.now() > &self.model.free_at - exact(self.early_limit(0.0) as u128) {
            self.amplify_rounding();
        }
    }

    /// A warm-up's store is rounded whenever it cools, and an error in the store comes back in the
    /// price. Above a cold factor of 3 that makes it larger each time, so only a few steps from a
    /// cold start are compared closely.
    fn amplify_rounding(&mut self) {
        let Policy::WarmUp { cold_factor, .. } = &self.settings.limit.policy else { return };
        let cold_factor = float(cold_factor);
        let gain = (cold_factor - 1.0) * (0.5 + 2.0 / (1.0 + cold_factor));
        let fresh_nanos = 3.0 * self.settings.unit_nanos * (1.0 + gain);
        self.early_nanos = self.early_nanos
            * (1.0 + if cold_factor > 3.0 { gain } else { gain / 2.0 })
            + fresh_nanos;
        self.late_nanos = self.early_nanos;
    }

    /// Two units of time, and the error in the rate over `span_nanos`: a float's last digit, and
    /// the last digit of the scale.
    fn rounding_nanos(&self, span_nanos: f64) -> f64 {
        self.settings.unit_nanos * (2.0 + span_nanos / 2_f64.powi(63)) + span_nanos / 2_f64.powi(50)
    }

    fn early_limit(&self, wait_nanos: f64) -> f64 {
        let refill_nanos = float(&self.settings.limit.refill_time());
        self.early_nanos
            + self.rounding_nanos(
                (self.now_nanos - self.busy_since_nanos) as f64 + wait_nanos + refill_nanos,
            )
    }

    fn late_limit(&self, wait_nanos: f64) -> f64 {
        let rounding_nanos = if self.checked.changes > 0 {
            self.rounding_nanos(wait_nanos)
        } else {
            self.settings.unit_nanos
        };
        // After a step back of a year, a float's last digit is several nanoseconds.
        let added_nanos = self.late_nanos * (1.0 + 1e-15);
        added_nanos + self.settings.slack_nanos * (1.0 + 1e-6) + rounding_nanos + 1.0
    }

    fn now(&self) -> Exact {
        exact(self.now_nanos)
    }

    #[track_caller]
    fn require(&self, holds: bool, complaint: &str) {
        assert!(holds, "{complaint}, after\n{}", self.log.join("\n"));
    }
}

/// The horizon holds at least 2⁵³ units beyond the burst. A unit is over half a nanosecond, unless
/// it is a whole permit.
fn least_horizon_nanos(settings: &Settings) -> f64 {
    2_f64.powi(53) * float(&settings.limit.interval).min(0.5)
}
