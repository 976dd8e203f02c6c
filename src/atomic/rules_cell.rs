//! The rules and their codec, held in atomics so that checks can read them without a lock.
//!
//! Every load and store here is Relaxed, and a reader can see parts of two versions. The fences in
//! `mod.rs` order them, and nothing read here is trusted until the word has been seen unchanged.

use std::array;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::word::{Word, WordCodec};
use crate::arithmetic::{
    Algorithm, Boundaries, BucketCosts, BucketRules, Rules, Version, WarmUp, Window,
};
use crate::sync::AtomicU64;
use crate::units::{Scale, TickLength};

const ALGORITHM_FIELDS: usize = 9;

/// Which algorithm the fields are those of.
pub(super) mod kind {
    pub(crate) const STEADY_BUCKET: u64 = 0;
    pub(crate) const FIXED_WINDOW: u64 = 1;
    pub(crate) const WARM_UP: u64 = 2;
    pub(crate) const UNLIMITED: u64 = 3;
    pub(crate) const CLOSED: u64 = 4;
}

/// In the order of use, so that a bucket's check touches two cache lines of it.
#[derive(Default)]
#[repr(C)]
pub(super) struct RulesCell {
    max_steady_request: AtomicU64,
    /// Before this tick a check must go the long way, because of a pause or of a waiter's claim.
    hold_tick: AtomicU64,
    scale_whole: AtomicU64,
    scale_fraction: AtomicU64,
    /// The codec's. The version can be worked out from its salt.
    origin: AtomicU64,
    /// Salted, so that a raise which stalled across two changes cannot move another version's bound.
    salted_bound_epoch: AtomicU64,
    algorithm: [AtomicU64; ALGORITHM_FIELDS],
    kind: AtomicU64,
    versions_since_change: AtomicU64,
    tick_length: AtomicU64,
    window_boundaries: AtomicU64,
    resume_tick: AtomicU64,
    resume_deficit_units: AtomicU64,
    counts_calls: AtomicU64,
}

impl RulesCell {
    pub(super) fn store(&self, rules: &Rules, codec: &WordCodec, hold_tick: u64) {
        let (kind, values): (u64, &[u64]) = match rules.algorithm {
            Algorithm::Bucket(rule) => (
                if rules.window.is_some() { kind::FIXED_WINDOW } else { kind::STEADY_BUCKET },
                &[
                    rule.bucket.permit_units,
                    rule.bucket.upfront_units,
                    rule.bucket.burst_units,
                    rule.bucket.floor_units,
                    rule.bucket.lease_permits,
                    rule.horizon_units,
                    rule.is_queue.into(),
                    rule.max_batch_permits,
                    rule.lendable_permits,
                ],
            ),
            Algorithm::WarmUp(warm_up) => (
                kind::WARM_UP,
                &[
                    warm_up.permit_units,
                    warm_up.permit_count,
                    warm_up.store_count,
                    warm_up.ramp_per_count.to_bits(),
                    warm_up.ramp_surcharge_units.to_bits(),
                    warm_up.cooling_count_per_unit.to_bits(),
                ],
            ),
            Algorithm::Unlimited => (kind::UNLIMITED, &[]),
            Algorithm::Closed => (kind::CLOSED, &[]),
        };
        self.kind.store(kind, Relaxed);
        self.max_steady_request.store(rules.max_steady_request(), Relaxed);
        self.hold_until(hold_tick);
        self.counts_calls.store(rules.counts_calls.into(), Relaxed);
        self.resume_tick.store(rules.resume_tick, Relaxed);
        self.resume_deficit_units.store(rules.resume_deficit_units, Relaxed);
        self.scale_whole.store(rules.scale.whole, Relaxed);
        self.scale_fraction.store(rules.scale.fraction, Relaxed);
        self.origin.store(codec.origin.0, Relaxed);
        self.salted_bound_epoch.store(codec.bound_epoch ^ codec.origin.0, Relaxed);
        for (field, value) in self.algorithm.iter().zip(values) {
            field.store(*value, Relaxed);
        }
        self.versions_since_change.store(rules.version.0 - rules.changed_in.0, Relaxed);
        self.tick_length.store(rules.tick_length.0, Relaxed);
        if let Some(window) = rules.window {
            self.window_boundaries.store(window.boundaries.0, Relaxed);
        }
    }

    /// The rules that `codec` was read with.
    #[inline]
    pub(super) fn rules(&self, codec: &WordCodec) -> Rules {
        let mut window = None;
        let algorithm = match self.kind() {
            kind @ (kind::STEADY_BUCKET | kind::FIXED_WINDOW) => {
                let [horizon_units, is_queue, max_batch_permits, lendable_permits] = self.fields(5);
                let (bucket, is_queue) = (self.bucket(), is_queue != 0);
                window = (kind == kind::FIXED_WINDOW).then(|| Window {
                    boundaries: Boundaries(self.window_boundaries.load(Relaxed)),
                    allowance: bucket.burst_units,
                    origin_nanos: 0,
                });
                let max_request =
                    window.map_or_else(|| self.max_steady_request(), |window| window.allowance);
                Algorithm::Bucket(BucketRules {
                    bucket,
                    max_request,
                    horizon_units,
                    is_queue,
                    max_batch_permits,
                    lendable_permits,
                })
            }
            kind::WARM_UP => {
                let [permit_units, permit_count, store_count] = self.fields(0);
                let [ramp_per_count, ramp_surcharge_units, cooling_count_per_unit] =
                    self.fields(3).map(f64::from_bits);
                Algorithm::WarmUp(WarmUp {
                    permit_units,
                    permit_count,
                    store_count,
                    ramp_per_count,
                    ramp_surcharge_units,
                    cooling_count_per_unit,
                })
            }
            kind::UNLIMITED => Algorithm::Unlimited,
            _ => Algorithm::Closed,
        };
        Rules {
            algorithm,
            scale: self.scale(),
            window,
            tick_length: TickLength(self.tick_length.load(Relaxed)),
            resume_tick: self.resume_tick.load(Relaxed),
            resume_deficit_units: self.resume_deficit_units.load(Relaxed),
            counts_calls: self.counts_calls.load(Relaxed) != 0,
            version: codec.version(),
            changed_in: self.changed_in(codec),
        }
    }

    #[inline]
    pub(super) fn kind(&self) -> u64 {
        self.kind.load(Relaxed)
    }

    #[inline]
    pub(super) fn changed_in(&self, codec: &WordCodec) -> Version {
        // Wrapping, since the two may be of different versions.
        Version(codec.version().0.wrapping_sub(self.versions_since_change.load(Relaxed)))
    }

    #[inline]
    pub(super) fn max_steady_request(&self) -> u64 {
        self.max_steady_request.load(Relaxed)
    }

    /// What a permit costs, under a bucket or a warm-up.
    #[inline]
    pub(super) fn permit_units(&self) -> u64 {
        self.algorithm[0].load(Relaxed)
    }

    #[inline]
    pub(super) fn bucket(&self) -> BucketCosts {
        let [permit_units, upfront_units, burst_units, floor_units, lease_permits] = self.fields(0);
        BucketCosts { permit_units, upfront_units, burst_units, floor_units, lease_permits }
    }

    #[inline]
    pub(super) fn scale(&self) -> Scale {
        Scale { whole: self.scale_whole.load(Relaxed), fraction: self.scale_fraction.load(Relaxed) }
    }

    #[inline]
    pub(super) fn hold_tick(&self) -> u64 {
        self.hold_tick.load(Relaxed)
    }

    pub(super) fn hold_until(&self, hold_tick: u64) {
        self.hold_tick.store(hold_tick, Relaxed);
    }

    #[inline]
    pub(super) fn codec(&self) -> WordCodec {
        let origin = Word(self.origin.load(Relaxed));
        WordCodec { origin, bound_epoch: self.salted_bound_epoch.load(Relaxed) ^ origin.0 }
    }

    /// Moves the bound from `seen` to `raised`, unless another thread has moved it first.
    pub(super) fn raise_bound(&self, seen: &WordCodec, raised: &WordCodec) {
        let (seen, raised) =
            (seen.bound_epoch ^ seen.origin.0, raised.bound_epoch ^ raised.origin.0);
        // Release: whoever sees this bound must also see the word that was caught up for it.
        // Relaxed on failure: the caller starts again either way.
        let _raced = self.salted_bound_epoch.compare_exchange(seen, raised, Release, Relaxed);
    }

    #[inline]
    fn fields<const N: usize>(&self, first: usize) -> [u64; N] {
        array::from_fn(|index| self.algorithm[first + index].load(Relaxed))
    }
}
