//! The packed word, and the codec that gives its wrapping time field a full-width meaning.
//!
//! ```text
//!                63                                     10 9        2    1       0
//! bucket         [ time, 54 bits                          | lease left | lease | cell index ]
//!                63             32 31                               2
//! warm-up        [ time, 32 bits  | drawn, 30 bits                     |   0   | cell index ]
//! empty store    [ time, low 32   | 1111 | time, high 26               |   0   | cell index ]
//! ```

use crate::arithmetic::widths::{
    BUCKET_TIME_BITS, EMPTY_STORE_HORIZON_UNITS, EMPTY_STORE_TIME_BITS, MAX_LEASE, MAX_STORE_COUNT,
    WARM_UP_TIME_BITS,
};
use crate::arithmetic::{Algorithm, State, Version};

/// 2⁶⁴ over the golden ratio. Its multiples lie far apart, in their low bits too.
const SALT_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// Multiplying by this undoes multiplying by the step.
const SALT_STEP_INVERSE: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SALT_STEP.wrapping_mul(SALT_STEP_INVERSE) == 1);
const CELL_INDEX: u64 = 0b01;
const LEASE_OPEN: u64 = 0b10;
const COUNT_SHIFT: u32 = 2;
const BUCKET_TIME_SHIFT: u32 = u64::BITS - BUCKET_TIME_BITS;
const WARM_UP_TIME_SHIFT: u32 = u64::BITS - WARM_UP_TIME_BITS;
/// Counts from here up mean that the store is empty, and hold the high bits of the time.
const EMPTY_STORE: u64 = MAX_STORE_COUNT + 1;
/// A bound is a whole number of *epochs*, and a wrap of the time field is 2⁴ of them.
const EPOCHS_PER_WRAP_LOG2: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Word(pub(super) u64);

impl Word {
    /// Which cell holds this word's rules.
    #[inline]
    pub(super) fn cell_index(self) -> usize {
        (self.0 & CELL_INDEX) as usize
    }

    #[inline]
    pub(super) fn lease_left(self) -> Option<u64> {
        (self.0 & LEASE_OPEN != 0).then_some((self.0 >> COUNT_SHIFT) & MAX_LEASE)
    }

    /// How far this bucket's time lies after that of `now`, by the nearer way round the field. That is
    /// the right way if the bound is near, and covers the time that it gives.
    #[inline]
    pub(super) fn units_after(self, now: Self) -> i64 {
        self.0.wrapping_sub(now.0) as i64 >> BUCKET_TIME_SHIFT
    }

    /// This word, which has no lease, with one.
    #[inline]
    pub(super) fn with_lease(self, lease_left: Option<u64>) -> Self {
        lease_left.map_or(self, |left| Self(self.0 | left << COUNT_SHIFT | LEASE_OPEN))
    }

    /// The word after taking `permits` from its lease, if it has that many. This needs no rules.
    #[inline]
    pub(super) fn spend_lease(self, permits: u64) -> Option<Self> {
        (self.lease_left()? >= permits).then(|| Self(self.0 - (permits << COUNT_SHIFT)))
    }
}

/// What it takes to read and write the words of one version of the rules.
///
/// The time field keeps only the low bits of the time. It stands for the latest time with those
/// bits that is not past the *bound*.
#[derive(Clone, Copy, Debug)]
pub(super) struct WordCodec {
    /// A bucket's word at time zero: the salt in the time field, and the cell index.
    ///
    /// The *salt* is added to every time, and is different for each version. Without it the word could
    /// come back two changes later, and a stalled check would commit a decision made under the old rules.
    pub(super) origin: Word,
    pub(super) bound_epoch: u64,
}

impl WordCodec {
    /// The codec of `version`, before it has a bound.
    pub(super) fn new(version: Version) -> Self {
        let salt = version.next().0.wrapping_mul(SALT_STEP);
        Self { origin: Word(salt << BUCKET_TIME_SHIFT | version.0 & CELL_INDEX), bound_epoch: 0 }
    }

    #[inline]
    pub(super) fn version(&self) -> Version {
        Version(
            self.salt().wrapping_mul(SALT_STEP_INVERSE).wrapping_sub(1) & mask(BUCKET_TIME_BITS),
        )
    }

    /// This codec with a bound that covers `state`, and one or two epochs to spare.
    pub(super) fn covering(self, algorithm: &Algorithm, state: &State) -> Self {
        let field = Field::of(algorithm, state);
        let needed_units = state.time_units.saturating_sub(field.reach_units.into());
        Self { bound_epoch: (needed_units >> field.epoch_bits) as u64 + 2, ..self }
    }

    pub(super) fn covers(&self, algorithm: &Algorithm, state: &State) -> bool {
        matches!(algorithm, Algorithm::Unlimited | Algorithm::Closed)
            || state.time_units <= self.top_units(Field::of(algorithm, state))
    }

    pub(super) fn unpack(&self, algorithm: &Algorithm, word: Word) -> State {
        match algorithm {
            Algorithm::Bucket(_) => State {
                lease_left: word.lease_left(),
                ..State::at(self.time_units(Field::BUCKET, word.0 >> BUCKET_TIME_SHIFT))
            },
            Algorithm::WarmUp(warm_up) => {
                let (time_units, drawn) = self.unpack_warm_up(word);
                State { drawn: drawn.unwrap_or(warm_up.store_count), ..State::at(time_units) }
            }
            Algorithm::Unlimited | Algorithm::Closed => State::at(0),
        }
    }

    /// The time, and what is drawn from the store unless that is empty.
    #[inline]
    pub(super) fn unpack_warm_up(&self, word: Word) -> (u128, Option<u64>) {
        let (low, count) =
            (word.0 >> WARM_UP_TIME_SHIFT, (word.0 & mask(WARM_UP_TIME_SHIFT)) >> COUNT_SHIFT);
        match count.checked_sub(EMPTY_STORE) {
            None => (self.time_units(Field::WARM_UP, low), Some(count)),
            Some(high) => {
                (self.time_units(Field::EMPTY_STORE, (high << WARM_UP_TIME_BITS) + low), None)
            }
        }
    }

    /// A time past the bound will read as whole wraps earlier, until the bound is raised.
    pub(super) fn pack(&self, algorithm: &Algorithm, state: &State) -> Word {
        let field = Field::of(algorithm, state);
        // A refund on a clock that has stepped far back could otherwise wrap round into debt.
        let earliest_units = self.top_units(field).saturating_sub(mask(field.bits).into());
        let time_low = state.time_units.max(earliest_units) as u64;
        match algorithm {
            Algorithm::Bucket(_) => self.pack_bucket(time_low).with_lease(state.lease_left),
            Algorithm::WarmUp(warm_up) => {
                let bits = time_low.wrapping_add(self.salt()) & mask(field.bits);
                let is_empty = state.drawn == warm_up.store_count;
                let count =
                    if is_empty { EMPTY_STORE + (bits >> WARM_UP_TIME_BITS) } else { state.drawn };
                Word(
                    (bits << WARM_UP_TIME_SHIFT)
                        + (count << COUNT_SHIFT)
                        + (self.origin.0 & CELL_INDEX),
                )
            }
            Algorithm::Unlimited | Algorithm::Closed => self.pack_bucket(0),
        }
    }

    /// A bucket's word with no lease. `time_low` is the low 64 bits of the time.
    #[inline]
    pub(super) fn pack_bucket(&self, time_low: u64) -> Word {
        Word(self.origin.0.wrapping_add(time_low << BUCKET_TIME_SHIFT))
    }

    /// Whether a bucket's bound lies after `now_units`, by less than half a wrap. If so, the low 64
    /// bits of a time are enough for the rest of a check.
    #[inline]
    pub(super) fn is_bucket_bound_near(&self, now_units: u128) -> bool {
        let now_epoch = (now_units >> Field::BUCKET.epoch_bits) as u64;
        let half_wrap_epochs: u64 = 1 << (EPOCHS_PER_WRAP_LOG2 - 1);
        // From -7 to -1, in one comparison.
        now_epoch.wrapping_sub(self.bound_epoch) > half_wrap_epochs.wrapping_neg()
    }

    /// Whether a bucket's time, within a few wraps of the bound, is not past it.
    #[inline]
    pub(super) fn covers_bucket(&self, time_low: u64) -> bool {
        (self.top_units(Field::BUCKET) as u64).wrapping_sub(time_low) as i64 >= 0
    }

    #[inline]
    fn salt(&self) -> u64 {
        self.origin.0 >> BUCKET_TIME_SHIFT
    }

    /// The latest time that `field` can stand for.
    #[inline]
    fn top_units(&self, field: Field) -> u128 {
        (u128::from(self.bound_epoch) << field.epoch_bits) + u128::from(field.reach_units)
    }

    #[inline]
    fn time_units(&self, field: Field, bits: u64) -> u128 {
        let top_units = self.top_units(field);
        let below_top_units =
            (top_units as u64).wrapping_add(self.salt()).wrapping_sub(bits) & mask(field.bits);
        top_units.saturating_sub(below_top_units.into())
    }
}

/// The shape of a time field.
#[derive(Clone, Copy)]
struct Field {
    bits: u32,
    epoch_bits: u32,
    /// How far past the bound it reaches.
    reach_units: u64,
}

impl Field {
    const BUCKET: Self = Self::plain(BUCKET_TIME_BITS);
    const WARM_UP: Self = Self::plain(WARM_UP_TIME_BITS);
    /// Shares the warm-up's bound, and is wide enough to reach far to both sides of it.
    const EMPTY_STORE: Self = Self {
        bits: EMPTY_STORE_TIME_BITS,
        reach_units: EMPTY_STORE_HORIZON_UNITS,
        ..Self::WARM_UP
    };

    const fn plain(bits: u32) -> Self {
        Self { bits, epoch_bits: bits - EPOCHS_PER_WRAP_LOG2, reach_units: 0 }
    }

    fn of(algorithm: &Algorithm, state: &State) -> Self {
        match algorithm {
            Algorithm::WarmUp(warm_up) if state.drawn == warm_up.store_count => Self::EMPTY_STORE,
            Algorithm::WarmUp(_) => Self::WARM_UP,
            _ => Self::BUCKET,
        }
    }
}

#[inline]
const fn mask(bits: u32) -> u64 {
    (1 << bits) - 1
}
