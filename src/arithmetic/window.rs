//! The fixed window: a token bucket on a time that stands still, and then jumps by a whole burst.

/// Turns nanoseconds into units. A permit is one unit, so each window adds `allowance` of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) period_nanos: u64,
    pub(crate) allowance: u64,
    /// The clock's timestamp at tick zero. Windows count from timestamp zero.
    pub(crate) origin_nanos: u64,
}

impl Window {
    #[inline]
    pub(super) fn units_at(&self, nanos: u64) -> u128 {
        let windows = nanos.wrapping_add(self.origin_nanos) / self.period_nanos;
        u128::from(windows) * u128::from(self.allowance)
    }

    /// The inverse of [`Self::units_at`]: when `units` is first reached.
    #[cfg(feature = "keyed")]
    pub(super) fn first_nanos_at(&self, units: u128) -> u128 {
        let timestamp = units.div_ceil(self.allowance.into()) * u128::from(self.period_nanos);
        // The origin is before zero if the counter has run for longer than timestamps have.
        timestamp.saturating_add_signed(-i128::from(self.origin_nanos as i64))
    }

    /// The time from `nanos` to the start of the window by which `units` more have been added.
    #[inline]
    pub(super) fn wait_nanos(&self, nanos: u64, units: u64) -> u64 {
        let passed_nanos = nanos.wrapping_add(self.origin_nanos) % self.period_nanos;
        units
            .div_ceil(self.allowance)
            .saturating_mul(self.period_nanos)
            .saturating_sub(passed_nanos)
    }

    /// The deficit that a request is added to. One that does not fit in the rest of a window gives
    /// that rest up: it is released in the next, which must not get more than its own allowance.
    pub(super) fn start_units(&self, deficit_units: u64, permits: u64) -> u64 {
        if deficit_units % self.allowance + permits > self.allowance {
            deficit_units.next_multiple_of(self.allowance)
        } else {
            deficit_units
        }
    }
}
