//! Guava's warm-up: a store that fills while idle, and whose permits cost extra.

use core::time::Duration;

use super::widths::{EMPTY_STORE_HORIZON_UNITS, MAX_STORE_COUNT, WARM_UP_HORIZON_UNITS};

/// The state is the units of time until earlier requests are paid for, and the count *drawn* from
/// the store: 0 when cold, `store_count` when it is empty.
///
/// With interval `I`, period `W` and cold factor `c`, the store holds `2W / (I (1 + c))` permits
/// on the ramp and `W / 2I` below it. Each permit costs `I`. Those on the ramp add a surcharge
/// that falls in a straight line from `(c - 1) I` to nothing, and sums to `W (c - 1) / (c + 1)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WarmUp {
    pub(crate) permit_units: u64,
    pub(crate) permit_count: u64,
    pub(crate) store_count: u64,
    /// The share of the ramp that a count of 1 is.
    pub(crate) ramp_per_count: f64,
    pub(crate) ramp_surcharge_units: f64,
    pub(crate) cooling_count_per_unit: f64,
}

impl WarmUp {
    /// The most that a request may cost, before any surcharge.
    pub(crate) const MAX_COST_UNITS: u64 = EMPTY_STORE_HORIZON_UNITS / 2;

    pub(super) fn new(
        interval_nanos: f64,
        permit_units: u64,
        period: Duration,
        cold_factor: f64,
    ) -> Self {
        // A period of zero has no store. Any length keeps the ratios below finite.
        let period_permits = period.as_nanos().max(1) as f64 / interval_nanos;
        let period_units = period_permits * permit_units as f64;
        let ramp_permits = 2.0 * period_permits / (1.0 + cold_factor);
        let store_permits = ramp_permits + period_permits / 2.0;
        let permit_count = (MAX_STORE_COUNT as f64 / store_permits) as u64;
        let store_count = store_permits * permit_count as f64;
        Self {
            permit_units,
            permit_count,
            store_count: if period.is_zero() { 0 } else { (store_count + 0.5) as u64 },
            ramp_per_count: 1.0 / (ramp_permits * permit_count as f64),
            ramp_surcharge_units: period_units * (cold_factor - 1.0) / (cold_factor + 1.0),
            cooling_count_per_unit: store_count / period_units,
        }
    }

    /// The largest request that can ever be granted.
    pub(super) fn max_request(&self) -> u64 {
        Self::MAX_COST_UNITS / self.permit_units
    }

    /// What is still drawn after `idle_units` of idleness.
    pub(super) fn cool(&self, drawn: u64, idle_units: u64) -> u64 {
        drawn.saturating_sub((idle_units as f64 * self.cooling_count_per_unit + 0.5) as u64)
    }

    /// What is drawn after taking `permits`, and their cost in units.
    pub(super) fn draw(&self, drawn: u64, permits: u64) -> (u64, u64) {
        let after =
            permits.saturating_mul(self.permit_count).saturating_add(drawn).min(self.store_count);
        let surcharge_units = self.surcharge_units(after) - self.surcharge_units(drawn);
        (after, permits * self.permit_units + surcharge_units)
    }

    pub(super) fn horizon_units(&self, drawn: u64) -> u64 {
        if drawn == self.store_count { EMPTY_STORE_HORIZON_UNITS } else { WARM_UP_HORIZON_UNITS }
    }

    /// Whether this debt, and the cost of all that is still stored, lie within the horizon.
    pub(super) fn can_hold_debt(&self, debt_units: u64, drawn: u64) -> bool {
        let (_, store_units) = self.draw(drawn, (self.store_count - drawn) / self.permit_count);
        debt_units + store_units <= self.horizon_units(drawn)
    }

    /// The surcharge for everything up to `drawn`. A request pays the difference of two of these,
    /// so rounding does not add up.
    fn surcharge_units(&self, drawn: u64) -> u64 {
        // Keeps a whole number of units from rounding down through float error.
        const FLOAT_ERROR_UNITS: f64 = 1e-3;
        let ramp_left = (1.0 - drawn as f64 * self.ramp_per_count).max(0.0);
        (self.ramp_surcharge_units * (1.0 - ramp_left * ramp_left) + FLOAT_ERROR_UNITS) as u64
    }
}
