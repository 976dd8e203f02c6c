//! A quota, worked out in units for one clock.

use core::time::Duration;

use super::widths::{BUCKET_HORIZON_UNITS, MAX_LEASE, MAX_SPAN_UNITS, MAX_WARM_UP_PERIOD_UNITS};
use super::{BucketCosts, WarmUp, Window};
use crate::quota::{Burst, CENTURY, Policy, Quota, round_up};
use crate::units::{Moment, Scale, TickLength, WaitInUnits};

/// A lease, and all handles together, each get at most one part in this many of the burst.
const BURST_PARTS: u64 = 4;
/// At least this many handles can have a batch at once.
const MIN_BATCHES: u64 = 16;
/// Enough to make a refill's cost vanish among the grants that it serves.
const MAX_BATCH_REQUESTS: u64 = 1024;

/// Everything that a decision needs, apart from the state and the time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) algorithm: Algorithm,
    /// From ticks to units, or to nanoseconds if there is a `window`.
    pub(crate) scale: Scale,
    pub(crate) window: Option<Window>,
    pub(crate) tick_length: TickLength,
    /// The end of a pause. Nothing is released before this tick.
    pub(crate) resume_tick: u64,
    /// The least deficit that the pause leaves at its end.
    pub(crate) resume_deficit_units: u64,
    /// Whether a request of any cost takes one permit.
    pub(crate) counts_calls: bool,
    pub(crate) version: Version,
    /// The version that the last change of quota or pause made. A handle's seat makes a new version
    /// too, and is no change in this sense.
    pub(crate) changed_in: Version,
}

/// Numbers the rules that a limiter has had, from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) u64);

impl Version {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Algorithm {
    Bucket(BucketRules),
    WarmUp(WarmUp),
    Unlimited,
    Closed,
}

/// A bucket, and the limits on it that a plain check does not need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketRules {
    pub(crate) bucket: BucketCosts,
    /// The largest request that can ever be granted. Its cost cannot overflow.
    pub(crate) max_request: u64,
    /// The largest deficit that a request may leave.
    pub(crate) horizon_units: u64,
    /// Whether the horizon is a leaky bucket's queue rather than the end of the word's range.
    pub(crate) is_queue: bool,
    /// The largest batch that a handle can have; 0 if handles get none.
    pub(crate) max_batch_permits: u64,
    /// What is left to lend to further handles.
    pub(crate) lendable_permits: u64,
}

/// A limiter's whole changing state, at full width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State {
    /// When a bucket will be full, or when a warm-up's requests will be paid for.
    pub(crate) time_units: u128,
    /// What has been drawn from a warm-up's store.
    pub(crate) drawn: u64,
    /// The permits left in a bucket's open lease.
    pub(crate) lease_left: Option<u64>,
}

impl State {
    #[inline]
    pub(crate) fn at(time_units: u128) -> Self {
        Self { time_units, drawn: 0, lease_left: None }
    }
}

impl Rules {
    /// The rules for `quota` while handles have `lent_permits` of its burst.
    pub(crate) fn new(
        quota: &Quota,
        tick_length: TickLength,
        default_slack: Duration,
        lent_permits: u64,
    ) -> Self {
        let interval_nanos = quota.period.as_nanos() as f64 / quota.permits.0;
        // A unit is a nanosecond or just under, unless `most_units` calls for a longer one.
        let scaled = |most_units: f64| {
            let permit_units =
                round_up(interval_nanos).min(most_units as u64).clamp(1, MAX_SPAN_UNITS);
            (
                permit_units,
                Scale::per_nanosecond(quota.earned_permits(), quota.period, permit_units),
            )
        };
        let (mut algorithm, per_nanosecond) = match quota.policy {
            _ if quota.is_unlimited() => (Algorithm::Unlimited, Scale::ONE),
            _ if quota.is_closed() => (Algorithm::Closed, Scale::ONE),
            Policy::WarmUp { period, cold_factor } => {
                let (permit_units, scale) = scaled(
                    MAX_WARM_UP_PERIOD_UNITS as f64 * interval_nanos / period.as_nanos() as f64,
                );
                (
                    Algorithm::WarmUp(WarmUp::new(
                        interval_nanos,
                        permit_units,
                        period,
                        cold_factor.0,
                    )),
                    scale,
                )
            }
            Policy::Leaky { queue } => {
                let (permit_units, scale) =
                    scaled(MAX_SPAN_UNITS as f64 / (f64::from(queue) + 1.0));
                (Algorithm::Bucket(BucketRules::leaky(permit_units, queue)), scale)
            }
            Policy::FixedWindow => {
                (Algorithm::Bucket(BucketRules::fixed_window(quota)), Scale::ONE)
            }
            Policy::PayFirst | Policy::PayLater => {
                let (permit_units, scale) = scaled(MAX_SPAN_UNITS as f64 / quota.burst());
                // A lease or a batch would count a request's cost.
                let slack =
                    quota.slack.get().unwrap_or(default_slack) * u32::from(!quota.counts_calls);
                (
                    Algorithm::Bucket(BucketRules::storing(
                        quota,
                        permit_units,
                        scale,
                        slack,
                        lent_permits,
                    )),
                    scale,
                )
            }
        };
        if let Algorithm::Bucket(rule) = &mut algorithm
            && quota.counts_calls
        {
            // A check for more then goes the long way, where it counts as 1.
            rule.max_request = rule.max_request.min(1);
        }
        let window = Window::of(quota).filter(|_| !quota.is_closed());
        Self {
            algorithm,
            window,
            scale: per_nanosecond.per_tick(tick_length),
            tick_length,
            resume_tick: 0,
            resume_deficit_units: 0,
            counts_calls: quota.counts_calls,
            version: Version::default(),
            changed_in: Version::default(),
        }
    }

    /// These rules for a clock whose wall time at tick zero is `origin_nanos`.
    pub(crate) fn with_origin(self, origin_nanos: u64) -> Self {
        Self { window: self.window.map(|window| Window { origin_nanos, ..window }), ..self }
    }

    /// Whether [`Self::moment`] and [`Self::wait`] have to call into a calendar. The mere chance of a
    /// call makes a check save its registers, so a check that is inlined asks this first, and leaves
    /// calendars to a function of their own.
    #[inline]
    pub(crate) fn has_calendar(&self) -> bool {
        self.window.is_some_and(|window| window.boundaries.period_nanos().is_none())
    }

    /// `tick` in units.
    #[inline]
    pub(crate) fn moment(&self, tick: u64) -> Moment {
        let scaled = self.scale.at(tick);
        match &self.window {
            None => scaled,
            Some(window) => Moment { units: window.units_at(scaled.units as u64), ..scaled },
        }
    }

    /// The first tick whose moment is `units` or more; `u64::MAX` if there is none.
    #[cfg(feature = "keyed")]
    pub(crate) fn first_tick_at(&self, units: u128) -> u64 {
        let in_range = |nanos: u128| nanos.min(1 << u64::BITS);
        self.scale.first_tick_at(
            self.window.map_or(units, |window| in_range(window.first_nanos_at(units))),
        )
    }

    /// The time from `tick` until `units` more have passed.
    #[inline]
    pub(crate) fn wait(&self, tick: u64, units: u64) -> WaitInUnits {
        let scaled = self.scale.at(tick);
        WaitInUnits {
            units: self
                .window
                .map_or(units, |window| window.wait_nanos(scaled.units as u64, units)),
            passed: scaled.fraction,
            scale: self.scale,
            tick_length: self.tick_length,
        }
    }

    /// The whole permits that `span` earns, on average.
    pub(crate) fn permits_earned_in(&self, span: Duration) -> u64 {
        let scaled = self.scale.at(self.tick_length.ticks(span)).units;
        let earned = match self.window {
            None => scaled / u128::from(self.permit_units().max(1)),
            Some(window) => {
                scaled * u128::from(window.allowance)
                    / u128::from(window.boundaries.average_nanos())
            }
        };
        u64::try_from(earned).unwrap_or(u64::MAX)
    }

    /// The permits that a request of `cost` takes.
    #[inline]
    pub(crate) fn permits_for(&self, cost: u64) -> u64 {
        if self.counts_calls { cost.min(1) } else { cost }
    }

    /// What a permit costs; 0 if grants are not counted.
    pub(crate) fn permit_units(&self) -> u64 {
        match &self.algorithm {
            Algorithm::Bucket(rule) => rule.bucket.permit_units,
            Algorithm::WarmUp(warm_up) => warm_up.permit_units,
            Algorithm::Unlimited | Algorithm::Closed => 0,
        }
    }

    /// The bucket, if this is one and `permits` is a request that it could grant and must charge.
    /// Such a request needs no more than [`BucketCosts::decide`].
    #[inline]
    pub(crate) fn bucket_for(&self, permits: u64) -> Option<&BucketCosts> {
        match &self.algorithm {
            Algorithm::Bucket(rule) if (1..=rule.max_request).contains(&permits) => {
                Some(&rule.bucket)
            }
            _ => None,
        }
    }

    /// These rules as the change of quota, or the pause, that makes `version`.
    pub(crate) fn changed_as(self, version: Version) -> Self {
        Self { version, changed_in: version, ..self }
    }

    /// Whether the quota was changed or paused after `version`. Permits that were taken before
    /// that cannot be returned.
    #[inline]
    pub(crate) fn has_changed_since(&self, version: Version) -> bool {
        self.changed_in > version
    }

    /// The state of a limiter that is made at `tick`.
    pub(crate) fn initial_state(&self, quota: &Quota, tick: u64) -> State {
        let deficit_units = match (self.algorithm, quota.initial) {
            (Algorithm::Bucket(BucketRules { bucket, .. }), Some(permits)) => bucket
                .burst_units
                .saturating_sub(bucket.permit_units.saturating_mul(permits.into())),
            (Algorithm::Bucket(BucketRules { bucket, .. }), None)
                if quota.policy == Policy::PayLater =>
            {
                bucket.burst_units
            }
            _ => 0,
        };
        State::at(self.moment(tick).units + u128::from(deficit_units))
    }
}

impl BucketRules {
    fn storing(
        quota: &Quota,
        permit_units: u64,
        per_nanosecond: Scale,
        slack: Duration,
        lent_permits: u64,
    ) -> Self {
        let units_in = |span: Duration| {
            u64::try_from(per_nanosecond.at(span.as_nanos() as u64).units).unwrap_or(u64::MAX)
        };
        let pays_first = quota.policy == Policy::PayFirst;
        let upfront_units = if pays_first { permit_units } else { 0 };
        let burst_units = match quota.burst {
            Burst::Permits(permits) => permits * permit_units,
            Burst::Window(window) => units_in(window).max(upfront_units),
        };

        // Leases and batches both delay other callers, so they share the slack between them.
        // A batch counts twice: its seat is not refilled, and it is drawn before it is used.
        let slack_permits = units_in(slack) / permit_units;
        let part_permits = burst_units / permit_units / BURST_PARTS;
        let lease_permits = slack_permits.min(part_permits).min(MAX_LEASE);
        // Paying later, a large request must hold up all that follow it, and a batch would not wait.
        let lending_permits =
            if pays_first { ((slack_permits - lease_permits) / 2).min(part_permits) } else { 0 };
        // More than a part is out only after the burst has shrunk. Idle handles must not block it.
        let floor_units = lent_permits.min(part_permits) * permit_units;

        let request_units =
            if pays_first { burst_units - floor_units } else { BUCKET_HORIZON_UNITS - burst_units };
        let max_request = request_units / permit_units;
        Self {
            bucket: BucketCosts {
                permit_units,
                upfront_units,
                burst_units,
                floor_units,
                lease_permits,
            },
            max_request,
            horizon_units: BUCKET_HORIZON_UNITS,
            is_queue: false,
            max_batch_permits: lending_permits / MIN_BATCHES,
            lendable_permits: lending_permits.saturating_sub(lent_permits),
        }
    }

    /// A lease or a batch could be spent in a later window than it was taken in, so there are none.
    fn fixed_window(quota: &Quota) -> Self {
        let allowance = quota.permits.0 as u64;
        let windows_in_century = (CENTURY.as_nanos() / quota.period.as_nanos()) as u64;
        Self {
            bucket: BucketCosts {
                permit_units: 1,
                upfront_units: 1,
                burst_units: allowance,
                floor_units: 0,
                lease_permits: 0,
            },
            max_request: allowance,
            horizon_units: allowance
                .saturating_mul(windows_in_century + 1)
                .min(BUCKET_HORIZON_UNITS),
            is_queue: false,
            max_batch_permits: 0,
            lendable_permits: 0,
        }
    }

    /// The batch for a handle whose requests are for `permits`; 0 if it can have none.
    pub(crate) fn batch_permits(&self, permits: u64) -> u64 {
        self.max_batch_permits.min(permits.saturating_mul(MAX_BATCH_REQUESTS))
    }

    /// The largest deficit that can be held. Work that is already done does not stop at a queue.
    pub(crate) fn most_debt_units(&self) -> u64 {
        if self.is_queue { BUCKET_HORIZON_UNITS } else { self.horizon_units }
    }

    /// Pay-later with no burst, and a horizon of the queue plus the permit in service.
    fn leaky(permit_units: u64, queue: u32) -> Self {
        let max_request = u64::from(queue) + 1;
        Self {
            bucket: BucketCosts {
                permit_units,
                upfront_units: 0,
                burst_units: 0,
                floor_units: 0,
                lease_permits: 0,
            },
            max_request,
            horizon_units: max_request * permit_units,
            is_queue: true,
            max_batch_permits: 0,
            lendable_permits: 0,
        }
    }
}
