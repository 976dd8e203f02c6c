//! From a clock's ticks to a quota's units of time, and back.

use core::time::Duration;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// How long a clock's tick is, in nanoseconds with 32 fractional bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TickLength(pub(crate) u64);

impl TickLength {
    pub(crate) const NANOSECOND: Self = Self(1 << 32);

    pub(crate) fn measured(elapsed: Duration, ticks: u64) -> Self {
        Self(((elapsed.as_nanos() << 32) / u128::from(ticks)) as u64)
    }

    /// Rounds up, so that a wait is never cut short.
    #[inline]
    pub(crate) fn duration(self, ticks: u128) -> Duration {
        // Within 584 years it needs no division of 128 bits.
        let short = u64::try_from(ticks)
            .map(|ticks| (u128::from(ticks) * u128::from(self.0)).div_ceil(1 << 32));
        match short.and_then(u64::try_from) {
            Ok(nanos) => Duration::from_nanos(nanos),
            Err(_) => self.long_duration(ticks),
        }
    }

    #[cold]
    fn long_duration(self, ticks: u128) -> Duration {
        let Some(fixed_point) = ticks.checked_mul(self.0.into()) else { return Duration::MAX };
        let nanos = fixed_point.div_ceil(1 << 32);
        u64::try_from(nanos / NANOS_PER_SECOND).map_or(Duration::MAX, |seconds| {
            Duration::new(seconds, (nanos % NANOS_PER_SECOND) as u32)
        })
    }

    /// The time from one tick to another; zero if that is not later.
    pub(crate) fn between(self, from_tick: u64, to_tick: u64) -> Duration {
        self.duration(to_tick.saturating_sub(from_tick).into())
    }

    /// The whole nanoseconds from tick zero to `tick`, wrapping after 584 years.
    #[inline]
    pub(crate) fn nanos_at(self, tick: u64) -> u64 {
        ((u128::from(tick) * u128::from(self.0)) >> 32) as u64
    }

    /// Rounds up, and stops at the end of the clock's range.
    pub(crate) fn ticks(self, duration: Duration) -> u64 {
        u64::try_from((duration.as_nanos() << 32).div_ceil(self.0.into())).unwrap_or(u64::MAX)
    }
}

/// Units in a tick, with 64 fractional bits. Rounded up, so that a permit is never late.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    pub(crate) whole: u64,
    pub(crate) fraction: u64,
}

/// A tick, scaled to units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub(crate) units: u128,
    /// The part of the next unit that has passed, out of 2⁶⁴.
    pub(crate) fraction: u64,
}

impl Scale {
    pub(crate) const ONE: Self = Self { whole: 1, fraction: 0 };

    /// The scale for nanoseconds at which each of `permits` in `period` costs `permit_units`.
    pub(crate) fn per_nanosecond(permits: f64, period: Duration, permit_units: u64) -> Self {
        let mantissa = (permits.to_bits() & ((1 << 52) - 1)) | (1 << 52);
        let exponent = (permits.to_bits() >> 52) as i32 - 1075;
        let units = u128::from(mantissa) * u128::from(permit_units);
        Self::from_bits(shifted_ratio_ceil(units, exponent + 64, period.as_nanos()))
    }

    /// This scale for nanoseconds, as one for ticks.
    pub(crate) fn per_tick(self, tick: TickLength) -> Self {
        Self::from_bits((self.bits() * u128::from(tick.0)).div_ceil(1 << 32))
    }

    #[inline]
    pub(crate) fn at(self, tick: u64) -> Moment {
        let low = u128::from(tick) * u128::from(self.fraction);
        Moment {
            units: u128::from(tick) * u128::from(self.whole) + (low >> 64),
            fraction: low as u64,
        }
    }

    /// [`Self::at`] for a tick of the CPU's counter. That is usually shorter than a unit, and then
    /// one multiply is enough.
    #[inline]
    pub(crate) fn at_short_tick(self, tick: u64) -> Moment {
        if self.whole != 0 {
            keep_as_a_branch();
            return self.at(tick);
        }
        Self { whole: 0, ..self }.at(tick)
    }

    /// The first tick that scales to `units` or more; `u64::MAX` if there is none.
    #[cfg(any(test, feature = "keyed"))]
    pub(crate) fn first_tick_at(self, units: u128) -> u64 {
        // In two halves: `units` has up to 74 bits, so it cannot be shifted by 64 at once.
        let (high, rest) = ((units << 32) / self.bits(), (units << 32) % self.bits());
        u64::try_from(high.saturating_mul(1 << 32) + (rest << 32).div_ceil(self.bits()))
            .unwrap_or(u64::MAX)
    }

    #[inline]
    fn bits(self) -> u128 {
        (u128::from(self.whole) << 64) + u128::from(self.fraction)
    }

    fn from_bits(bits: u128) -> Self {
        Self { whole: (bits >> 64) as u64, fraction: bits as u64 }
    }
}

/// `numerator * 2^shift / denominator`, rounded up, for a denominator below 2⁶⁴.
fn shifted_ratio_ceil(numerator: u128, shift: i32, denominator: u128) -> u128 {
    let Ok(mut bits_left) = u32::try_from(shift) else {
        return numerator.div_ceil(denominator << shift.unsigned_abs());
    };
    let (mut quotient, mut remainder) = (numerator / denominator, numerator % denominator);
    while bits_left > 0 {
        let bits = bits_left.min(64);
        quotient = (quotient << bits) + (remainder << bits) / denominator;
        remainder = (remainder << bits) % denominator;
        bits_left -= bits;
    }
    quotient + u128::from(remainder > 0)
}

/// A wait that is still in units. Making it a duration takes a division, which a refusal should
/// not pay for unless its caller asks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitInUnits {
    pub(crate) units: u64,
    /// The part of the first unit that has already passed, out of 2⁶⁴.
    pub(crate) passed: u64,
    pub(crate) scale: Scale,
    pub(crate) tick_length: TickLength,
}

impl WaitInUnits {
    /// The exact inverse of [`Scale::at`]: the fewest ticks that end the wait.
    #[inline]
    pub(crate) fn ticks(&self) -> u128 {
        match self.units {
            0 => 0,
            // This rounds up with one division, where `div_ceil` also works out the remainder.
            units => {
                ((u128::from(units) << 64) - u128::from(self.passed) - 1) / self.scale.bits() + 1
            }
        }
    }

    #[inline]
    pub(crate) fn duration(&self) -> Duration {
        self.tick_length.duration(self.ticks())
    }
}

/// Has the compiler jump to what follows, rather than work it out on every call to save the jump.
#[cold]
#[inline]
pub(crate) fn keep_as_a_branch() {}
