//! The token bucket, which is also the pay-later and the leaky bucket.

/// A bucket's whole state is its *deficit*: the units of time until it is full. It is empty at a
/// deficit of `burst_units`, and in debt beyond that.
///
/// No sum here overflows on the costs of one quota. They wrap because a check that races a change
/// may work on a mix of two, before it finds that out and starts again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BucketCosts {
    pub(crate) permit_units: u64,
    /// What must be stored for each permit before it is released: its cost, or 0 when paying later.
    pub(crate) upfront_units: u64,
    pub(crate) burst_units: u64,
    /// The deficit never settles below this, since handles may be holding that much of the burst.
    pub(crate) floor_units: u64,
    /// The size of a lease; 0 if there are none.
    pub(crate) lease_permits: u64,
}

/// What a request comes to.
#[derive(Clone, Copy)]
pub(crate) struct Quote {
    /// Zero if the request passes at once.
    pub(crate) wait_units: u64,
    /// The deficit with the request charged.
    pub(crate) deficit_units: u64,
}

impl BucketCosts {
    /// The deficit now, when the state's time is `ahead_units` in the future, or the past.
    ///
    /// Leased permits were taken at unknown moments up to now, so they are charged as if taken
    /// now. Charging them any earlier would let the bucket earn them back before they were used.
    #[inline]
    pub(crate) fn settle(&self, ahead_units: i64, lease_left: Option<u64>) -> u64 {
        let deficit_units = ahead_units.max(self.floor_units as i64) as u64;
        match lease_left {
            Some(left) => self.charge(deficit_units, self.lease_permits.wrapping_sub(left)),
            None => deficit_units,
        }
    }

    /// The one decision that every limiter makes: how long `permits` wait, and the deficit that
    /// they leave if they are taken.
    #[inline]
    pub(crate) fn decide(&self, deficit_units: u64, permits: u64) -> Quote {
        Quote {
            wait_units: deficit_units
                .wrapping_add(permits.wrapping_mul(self.upfront_units))
                .saturating_sub(self.burst_units),
            deficit_units: self.charge(deficit_units, permits),
        }
    }

    #[inline]
    pub(crate) fn charge(&self, deficit_units: u64, permits: u64) -> u64 {
        deficit_units.wrapping_add(permits.wrapping_mul(self.permit_units))
    }

    /// Whether a whole lease is stored.
    #[inline]
    pub(crate) fn can_lease(&self, deficit_units: u64) -> bool {
        self.charge(deficit_units, self.lease_permits) <= self.burst_units
    }

    pub(super) fn stored_units(&self, deficit_units: u64) -> u64 {
        self.burst_units.saturating_sub(deficit_units)
    }
}
