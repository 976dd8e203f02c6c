//! What a number stands for when it is too large for 64 bits.

/// The end of a pause that holds until it is lifted.
pub(super) const UNTIL_RESUMED: u64 = u64::MAX;

#[inline]
pub(super) fn saturate(units: u128) -> u64 {
    u64::try_from(units).unwrap_or(u64::MAX)
}
