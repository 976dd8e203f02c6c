//! A rules and its codec, held in atomics so that checks can read them without a lock.
//!
//! Every load and store here is Relaxed, and a reader can see parts of two rules. The shell's
//! fences order them, and it trusts nothing read here until it has seen the word unchanged.

use std::array;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::word::WordCodec;
use crate::arithmetic::{
    Algorithm, BucketCosts, BucketRules, Rules, Scale, TickLength, Version, WarmUp, Window,
};
use crate::sync::AtomicU64;

const BUCKET: u64 = 0;
const WARM_UP: u64 = 1;
const UNLIMITED: u64 = 2;
const CLOSED: u64 = 3;
const ALGORITHM_FIELDS: usize = 10;

/// In the order of use, so that a bucket's check touches two cache lines of it.
#[derive(Default)]
#[repr(C)]
pub(super) struct RulesCell {
    /// 0 unless this is a bucket that refills steadily, so that one comparison tests for both.
    max_steady_request: AtomicU64,
    resume_tick: AtomicU64,
    scale_whole: AtomicU64,
    scale_fraction: AtomicU64,
    salt: AtomicU64,
    /// Salted, so that a raise which stalled across two changes cannot move another rules's bound.
    salted_bound_epoch: AtomicU64,
    algorithm: [AtomicU64; ALGORITHM_FIELDS],
    kind: AtomicU64,
    tick_length: AtomicU64,
    /// A period of 0 means that there is no window.
    window: [AtomicU64; 3],
    version: AtomicU64,
    changed_in: AtomicU64,
}

impl RulesCell {
    pub(super) fn store(&self, rules: &Rules, codec: &WordCodec) {
        let (kind, cells): (u64, &[u64]) = match rules.algorithm {
            Algorithm::Bucket(algorithm) => (
                BUCKET,
                &[
                    algorithm.bucket.permit_units,
                    algorithm.bucket.upfront_units,
                    algorithm.bucket.burst_units,
                    algorithm.bucket.floor_units,
                    algorithm.bucket.lease_permits,
                    algorithm.horizon_units,
                    algorithm.is_queue.into(),
                    algorithm.batch_permits,
                    algorithm.lendable_permits,
                    algorithm.max_request,
                ],
            ),
            Algorithm::WarmUp(warm_up) => (
                WARM_UP,
                &[
                    warm_up.permit_units,
                    warm_up.permit_count,
                    warm_up.store_count,
                    warm_up.ramp_per_count.to_bits(),
                    warm_up.ramp_surcharge_units.to_bits(),
                    warm_up.cooling_count_per_unit.to_bits(),
                ],
            ),
            Algorithm::Unlimited => (UNLIMITED, &[]),
            Algorithm::Closed => (CLOSED, &[]),
        };
        self.kind.store(kind, Relaxed);
        let is_steady = kind == BUCKET && rules.window.is_none();
        self.max_steady_request.store(if is_steady { rules.max_request() } else { 0 }, Relaxed);
        self.resume_tick.store(rules.resume_tick, Relaxed);
        self.scale_whole.store(rules.scale.whole, Relaxed);
        self.scale_fraction.store(rules.scale.fraction, Relaxed);
        self.salt.store(codec.salt, Relaxed);
        self.salted_bound_epoch.store(codec.bound_epoch ^ codec.salt, Relaxed);
        for (cell, value) in self.algorithm.iter().zip(cells) {
            cell.store(*value, Relaxed);
        }
        self.tick_length.store(rules.tick_length.0, Relaxed);
        let window = rules
            .window
            .map_or([0; 3], |window| [window.period_nanos, window.allowance, window.origin_nanos]);
        for (field, value) in self.window.iter().zip(window) {
            field.store(value, Relaxed);
        }
        self.version.store(rules.version.0, Relaxed);
        self.changed_in.store(rules.changed_in.0, Relaxed);
    }

    #[inline]
    pub(super) fn rules(&self) -> Rules {
        let algorithm = match self.kind.load(Relaxed) {
            BUCKET => {
                let [horizon_units, is_queue, batch_permits, lendable_permits, max_request] =
                    self.fields(5);
                let (bucket, is_queue) = (self.bucket(), is_queue != 0);
                Algorithm::Bucket(BucketRules {
                    bucket,
                    max_request,
                    horizon_units,
                    is_queue,
                    batch_permits,
                    lendable_permits,
                })
            }
            WARM_UP => {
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
            UNLIMITED => Algorithm::Unlimited,
            _ => Algorithm::Closed,
        };
        let [period_nanos, allowance, origin_nanos] =
            self.window.each_ref().map(|field| field.load(Relaxed));
        Rules {
            algorithm,
            scale: self.scale(),
            window: (period_nanos > 0).then_some(Window { period_nanos, allowance, origin_nanos }),
            tick_length: TickLength(self.tick_length.load(Relaxed)),
            resume_tick: self.resume_tick(),
            version: Version(self.version.load(Relaxed)),
            changed_in: Version(self.changed_in.load(Relaxed)),
        }
    }

    #[inline]
    pub(super) fn max_steady_request(&self) -> u64 {
        self.max_steady_request.load(Relaxed)
    }

    /// Whether this grants everything, whatever the time.
    #[inline]
    pub(super) fn is_wide_open(&self) -> bool {
        self.kind.load(Relaxed) == UNLIMITED && self.resume_tick() == 0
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
    pub(super) fn resume_tick(&self) -> u64 {
        self.resume_tick.load(Relaxed)
    }

    #[inline]
    pub(super) fn codec(&self, cell_index: usize) -> WordCodec {
        let salt = self.salt.load(Relaxed);
        WordCodec { cell_index, salt, bound_epoch: self.salted_bound_epoch.load(Relaxed) ^ salt }
    }

    /// Moves the bound from `seen` to `raised`, unless another thread has moved it first.
    pub(super) fn raise_bound(&self, seen: &WordCodec, raised: &WordCodec) {
        let (seen, raised) = (seen.bound_epoch ^ seen.salt, raised.bound_epoch ^ raised.salt);
        // Release: whoever sees this bound must also see the word that was caught up for it.
        // Relaxed on failure: the caller starts again either way.
        let _raced = self.salted_bound_epoch.compare_exchange(seen, raised, Release, Relaxed);
    }

    #[inline]
    fn fields<const N: usize>(&self, first: usize) -> [u64; N] {
        array::from_fn(|index| self.algorithm[first + index].load(Relaxed))
    }
}
