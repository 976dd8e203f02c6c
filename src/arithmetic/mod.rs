//! Every decision as a pure function of a state and a clock reading: no atomics, clocks or locks.
//!
//! Time is counted in *units*. Each quota chooses its unit so that a permit costs a whole number
//! of them, which is why no interval is ever rounded. `docs/design.md` explains the model.

mod bucket;
mod change;
mod debit;
mod pause;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod queued;
mod reading;
mod rules;
mod saturation;
#[cfg(test)]
mod tests;
mod warm_up;
mod window;

pub(crate) use bucket::{BucketCosts, Quote};
pub(crate) use change::Converted;
pub(crate) use debit::Debit;
pub(crate) use pause::{PAUSE_MEMORY, pause_end};
pub(crate) use reading::Reading;
pub(crate) use rules::{Algorithm, BucketRules, Rules, State, Version};
pub(crate) use warm_up::WarmUp;
pub(crate) use window::{Boundaries, Window};

/// How many bits the arithmetic may use. The word's layout is built from these.
pub(crate) mod widths {
    /// Bits for a bucket's time.
    pub(crate) const BUCKET_TIME_BITS: u32 = 54;
    /// The most permits in a lease.
    pub(crate) const MAX_LEASE: u64 = 255;
    /// Bits for a warm-up's time while its store holds anything.
    pub(crate) const WARM_UP_TIME_BITS: u32 = 32;
    /// The largest count of a warm-up's store: fifteen sixteenths of 30 bits.
    pub(crate) const MAX_STORE_COUNT: u64 = (15 << 26) - 1;
    /// Bits for a warm-up's time once its store is empty, and needs no count.
    pub(crate) const EMPTY_STORE_TIME_BITS: u32 = 58;

    /// How far a bucket's time may run ahead. The rest of the field is for the time bound.
    pub(super) const BUCKET_HORIZON_UNITS: u64 = 13 << (BUCKET_TIME_BITS - 4);
    /// Just under a quarter of the field, and prime. If a wrap were a round number of periods, round
    /// spells of idleness would bring the same word back, and a racing CAS could not tell.
    pub(super) const MAX_WARM_UP_PERIOD_UNITS: u64 = (1 << (WARM_UP_TIME_BITS - 2)) - 35;
    /// Over the 1.5 periods that a whole store costs.
    pub(super) const WARM_UP_HORIZON_UNITS: u64 = 7 << (WARM_UP_TIME_BITS - 4);
    /// Longer than any warm-up period: after this much idleness the store is full.
    pub(super) const WARM_UP_REST_UNITS: u64 = 5 << (WARM_UP_TIME_BITS - 4);
    /// How far a warm-up's time may run ahead once its store is empty.
    pub(crate) const EMPTY_STORE_HORIZON_UNITS: u64 = 1 << (EMPTY_STORE_TIME_BITS - 1);
    /// The most that a permit or a burst costs, unless a permit is down to a single unit.
    pub(super) const MAX_SPAN_UNITS: u64 = 1 << (BUCKET_TIME_BITS - 4);

    // Every time that matters must fit in thirteen sixteenths of the field: the bound needs the rest.
    const _: () = assert!(BUCKET_HORIZON_UNITS <= (1 << BUCKET_TIME_BITS) / 16 * 13);
    const _: () =
        assert!(WARM_UP_HORIZON_UNITS + WARM_UP_REST_UNITS <= (1 << WARM_UP_TIME_BITS) / 16 * 13);
    // No count of a store may look like the mark of an empty one.
    const _: () = assert!(
        MAX_STORE_COUNT + 1 + (1 << (EMPTY_STORE_TIME_BITS - WARM_UP_TIME_BITS)) == 1 << 30
    );
}
