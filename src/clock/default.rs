use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use super::counter_watch::{CounterWatch, WINDOW};
use super::{Clock, Private, REAL_CLOCK_SLACK, SystemClock, Ticks, calibration, os};
use crate::units::{TickLength, Timestamp};

/// The CPU's time-stamp counter, read through quanta, or the OS clock where that is not to be
/// trusted.
///
/// The first one made in a process measures the counter against the OS clock, which usually takes a
/// few milliseconds, and at worst a quarter of a second. No check ever does. The OS clock is used if
/// the CPU has no steady counter, if Linux has rejected it, or if its speed cannot be measured to
/// 100 ppm. It also takes over if the counter goes back, as some do when the machine wakes.
///
/// ```
/// let source = if tickbucket::DefaultClock::new().uses_tsc() { "counter" } else { "OS clock" };
/// println!("limiters read the {source}");
/// ```
#[derive(Clone)]
pub struct DefaultClock {
    counter: quanta::Clock,
    window_ticks: u64,
    tick_length: TickLength,
    /// The timestamp at tick zero.
    origin_nanos: u64,
}

static WATCH: CounterWatch = CounterWatch::new();

static PROCESS_CLOCK: LazyLock<DefaultClock> = LazyLock::new(|| {
    let counter = quanta::Clock::new();
    let (tick_length, origin_nanos) = match calibration::trusted_tick_length(&counter) {
        Some(length) => {
            let now_nanos = SystemClock::new().now().as_nanos();
            (length, now_nanos.wrapping_sub(length.nanos_at(counter.raw())))
        }
        None => {
            WATCH.give_up();
            (TickLength::NANOSECOND, 0)
        }
    };
    let window_ticks = tick_length.ticks(WINDOW);
    let clock = DefaultClock { counter, window_ticks, tick_length, origin_nanos };
    // Opens the first window.
    clock.compared_ticks();
    clock
});

impl DefaultClock {
    /// The process's clock. Call this at start-up to get the calibration out of the way.
    #[must_use]
    pub fn new() -> Self {
        PROCESS_CLOCK.clone()
    }

    /// Whether this reads the CPU's counter (the TSC on x86-64) rather than the OS clock.
    #[must_use]
    pub fn uses_tsc(&self) -> bool {
        !WATCH.has_given_up() && calibration::reads_the_cpu(&self.counter)
    }

    #[cold]
    #[inline(never)]
    fn compared_ticks(&self) -> u64 {
        let os_tick = || {
            let nanos = SystemClock::new().now().as_nanos().wrapping_sub(self.origin_nanos);
            match self.tick_length {
                // Saves a division of 128 bits at each check, where there is no counter.
                TickLength::NANOSECOND => nanos,
                length => length.ticks(Duration::from_nanos(nanos)),
            }
        };
        WATCH.compare(self.window_ticks, || self.counter.raw(), os_tick)
    }
}

impl Default for DefaultClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for DefaultClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DefaultClock").field("uses_tsc", &self.uses_tsc()).finish_non_exhaustive()
    }
}

impl Clock for DefaultClock {
    const DEFAULT_SLACK: Duration = REAL_CLOCK_SLACK;

    #[inline]
    fn now(&self) -> Timestamp {
        self.timestamp_at(self.ticks())
    }

    fn wall_time(&self) -> Timestamp {
        super::system::unix_time()
    }

    fn runs_in_real_time(&self, _: Private) -> bool {
        true
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        os::sleep_until(self, deadline)
    }

    #[cfg(feature = "async")]
    fn sleep_until_async(&self, deadline: Timestamp) -> Option<super::Sleep> {
        super::runtime::sleep_until(self, deadline)
    }

    #[inline]
    fn raw_ticks(&self, _: Private) -> u64 {
        if calibration::MAY_HAVE_COUNTER
            && let tick = self.counter.raw()
            && WATCH.believes(tick, self.window_ticks)
        {
            return tick;
        }
        self.compared_ticks()
    }

    #[inline]
    fn raw_timebase(&self, _: Private) -> (TickLength, u64) {
        (self.tick_length, self.origin_nanos)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two measurements would not agree to the last of 32 fractional bits.
    #[test]
    fn a_thousand_clocks_share_one_calibration() {
        let lengths: Vec<_> = (0..1000).map(|_| DefaultClock::new().tick_length.0).collect();
        assert!(lengths.iter().all(|length| *length == lengths[0]));
    }
}
