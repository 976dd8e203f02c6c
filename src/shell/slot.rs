//! A plan and its frame, held in atomics so that checks can read them without a lock.
//!
//! Every load and store here is Relaxed, and a reader can see parts of two plans. The shell's
//! fences order them, and it trusts nothing read here until it has seen the word unchanged.

use std::array;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::word::Frame;
use crate::arithmetic::{Bucket, BucketRule, Plan, Rule, Scale, TickLength, WarmUp};
use crate::sync::AtomicU64;

const BUCKET: u64 = 0;
const WARM_UP: u64 = 1;
const UNLIMITED: u64 = 2;
const CLOSED: u64 = 3;
const RULE_CELLS: usize = 9;

/// In the order of use, so that a bucket's check touches two cache lines of it.
#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    /// 0 unless the rule is a bucket, so that one comparison tests for both.
    max_bucket_request: AtomicU64,
    resume_tick: AtomicU64,
    scale_whole: AtomicU64,
    scale_fraction: AtomicU64,
    salt: AtomicU64,
    /// Salted, so that a raise which stalled across two changes cannot move another plan's bound.
    salted_bound_epoch: AtomicU64,
    rule: [AtomicU64; RULE_CELLS],
    kind: AtomicU64,
    tick_length: AtomicU64,
    serial: AtomicU64,
}

impl Slot {
    pub(super) fn store(&self, plan: &Plan, frame: &Frame) {
        let (kind, cells): (u64, &[u64]) = match plan.rule {
            Rule::Bucket(rule) => (
                BUCKET,
                &[
                    rule.bucket.permit_units,
                    rule.bucket.upfront_units,
                    rule.bucket.burst_units,
                    rule.bucket.floor_units,
                    rule.bucket.lease_permits,
                    rule.horizon_units,
                    rule.is_queue.into(),
                    rule.batch_permits,
                    rule.lendable_permits,
                ],
            ),
            Rule::WarmUp(warm_up) => (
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
            Rule::Unlimited => (UNLIMITED, &[]),
            Rule::Closed => (CLOSED, &[]),
        };
        self.kind.store(kind, Relaxed);
        self.max_bucket_request.store(if kind == BUCKET { plan.max_request() } else { 0 }, Relaxed);
        self.resume_tick.store(plan.resume_tick, Relaxed);
        self.scale_whole.store(plan.scale.whole, Relaxed);
        self.scale_fraction.store(plan.scale.fraction, Relaxed);
        self.salt.store(frame.salt, Relaxed);
        self.salted_bound_epoch.store(frame.bound_epoch ^ frame.salt, Relaxed);
        for (cell, value) in self.rule.iter().zip(cells) {
            cell.store(*value, Relaxed);
        }
        self.tick_length.store(plan.tick_length.0, Relaxed);
        self.serial.store(plan.serial, Relaxed);
    }

    #[inline]
    pub(super) fn plan(&self) -> Plan {
        let rule = match self.kind.load(Relaxed) {
            BUCKET => {
                let [horizon_units, is_queue, batch_permits, lendable_permits] = self.cells(5);
                let (bucket, is_queue) = (self.bucket(), is_queue != 0);
                Rule::Bucket(BucketRule {
                    bucket,
                    max_request: self.max_bucket_request(),
                    horizon_units,
                    is_queue,
                    batch_permits,
                    lendable_permits,
                })
            }
            WARM_UP => {
                let [permit_units, permit_count, store_count] = self.cells(0);
                let [ramp_per_count, ramp_surcharge_units, cooling_count_per_unit] =
                    self.cells(3).map(f64::from_bits);
                Rule::WarmUp(WarmUp {
                    permit_units,
                    permit_count,
                    store_count,
                    ramp_per_count,
                    ramp_surcharge_units,
                    cooling_count_per_unit,
                })
            }
            UNLIMITED => Rule::Unlimited,
            _ => Rule::Closed,
        };
        Plan {
            rule,
            scale: self.scale(),
            tick_length: TickLength(self.tick_length.load(Relaxed)),
            resume_tick: self.resume_tick(),
            serial: self.serial.load(Relaxed),
        }
    }

    #[inline]
    pub(super) fn max_bucket_request(&self) -> u64 {
        self.max_bucket_request.load(Relaxed)
    }

    /// Whether this grants everything, whatever the time.
    #[inline]
    pub(super) fn is_wide_open(&self) -> bool {
        self.kind.load(Relaxed) == UNLIMITED && self.resume_tick() == 0
    }

    #[inline]
    pub(super) fn bucket(&self) -> Bucket {
        let [permit_units, upfront_units, burst_units, floor_units, lease_permits] = self.cells(0);
        Bucket { permit_units, upfront_units, burst_units, floor_units, lease_permits }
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
    pub(super) fn frame(&self, generation: usize) -> Frame {
        let salt = self.salt.load(Relaxed);
        Frame { generation, salt, bound_epoch: self.salted_bound_epoch.load(Relaxed) ^ salt }
    }

    /// Moves the bound from `seen` to `raised`, unless another thread has moved it first.
    pub(super) fn raise_bound(&self, seen: &Frame, raised: &Frame) {
        let (seen, raised) = (seen.bound_epoch ^ seen.salt, raised.bound_epoch ^ raised.salt);
        // Release: whoever sees this bound must also see the word that was caught up for it.
        // Relaxed on failure: the caller starts again either way.
        let _raced = self.salted_bound_epoch.compare_exchange(seen, raised, Release, Relaxed);
    }

    #[inline]
    fn cells<const N: usize>(&self, first: usize) -> [u64; N] {
        array::from_fn(|index| self.rule[first + index].load(Relaxed))
    }
}
