//! Noticing that the CPU's counter has gone back, as some do when the machine wakes.
//!
//! A reading is believed at once if it lies in the *window*, which is the quarter of a second after
//! the last reading that was compared with the OS clock. Any other reading is compared too. If the
//! counter has kept up, the window moves to it. If not, the counter is given up for good, and the
//! OS clock carries on from the last tick at which the two agreed. That mints nothing, since only
//! time that the OS clock has seen is counted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) const WINDOW: Duration = Duration::from_millis(250);
/// The end of the window once the counter is given up. No reading comes near it.
const GIVEN_UP: u64 = u64::MAX;
/// A time daemon may run the OS clock a twelfth fast. So beyond one window, the counter may fall
/// behind by one part in this many of the time since it was last compared.
const SLEW_PARTS: u64 = 8;

/// Every access is Relaxed: any value that either field has had is safe to use, whatever the other
/// holds, and they publish nothing. The alignment keeps other writes off the line that checks read.
#[repr(align(128))]
pub(super) struct CounterWatch {
    window_end_tick: AtomicU64,
    /// How far the counter was ahead of the OS clock when they last agreed. It wraps if behind.
    lead_ticks: AtomicU64,
}

impl CounterWatch {
    pub(super) const fn new() -> Self {
        Self { window_end_tick: AtomicU64::new(0), lead_ticks: AtomicU64::new(0) }
    }

    #[inline]
    pub(super) fn believes(&self, tick: u64, window_ticks: u64) -> bool {
        self.window_end_tick.load(Relaxed).wrapping_sub(tick) < window_ticks
    }

    pub(super) fn give_up(&self) {
        self.window_end_tick.store(GIVEN_UP, Relaxed);
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.window_end_tick.load(Relaxed) == GIVEN_UP
    }

    /// The tick now, for a caller whose reading was not believed.
    pub(super) fn compare(
        &self,
        window_ticks: u64,
        counter_tick: impl Fn() -> u64,
        os_tick: impl Fn() -> u64,
    ) -> u64 {
        let (end_tick, lead_ticks) =
            (self.window_end_tick.load(Relaxed), self.lead_ticks.load(Relaxed));
        // The OS clock is read before the counter here, and after it below. A stall between the
        // readings then neither makes a sound counter look slow, nor adds to its lead.
        let expected_tick = os_tick().wrapping_add(lead_ticks);
        if end_tick == GIVEN_UP {
            return expected_tick;
        }
        let tick = counter_tick();
        let slew_ticks = expected_tick.saturating_sub(end_tick) / SLEW_PARTS;
        if expected_tick.saturating_sub(tick) > window_ticks + slew_ticks {
            self.give_up();
            return expected_tick;
        }
        self.lead_ticks.store(tick.wrapping_sub(os_tick()), Relaxed);
        // The maximum, so that a slow thread cannot bring back a counter that has been given up.
        self.window_end_tick.fetch_max(tick.saturating_add(window_ticks - 1), Relaxed);
        tick
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// In these tests a tick is a millisecond.
    const WINDOW_TICKS: u64 = 250;
    const HOUR: u64 = 3_600_000;

    struct Machine {
        watch: CounterWatch,
        counter: u64,
        os: u64,
        os_reads: Cell<u32>,
    }

    impl Machine {
        fn up_for(ticks: u64) -> Self {
            let watch = CounterWatch::new();
            let machine = Self { watch, counter: ticks, os: ticks, os_reads: Cell::new(0) };
            assert_eq!(machine.read(), ticks);
            machine
        }

        fn read(&self) -> u64 {
            if self.watch.believes(self.counter, WINDOW_TICKS) {
                return self.counter;
            }
            let os_tick = || {
                self.os_reads.set(self.os_reads.get() + 1);
                self.os
            };
            self.watch.compare(WINDOW_TICKS, || self.counter, os_tick)
        }

        fn read_after(&mut self, ticks: u64) -> u64 {
            (self.counter, self.os) = (self.counter + ticks, self.os + ticks);
            self.read()
        }
    }

    #[test]
    fn a_sound_counter_is_compared_four_times_a_second() {
        let mut machine = Machine::up_for(HOUR);
        assert!((1..1000).all(|tick| machine.read_after(1) == HOUR + tick));
        assert_eq!(machine.os_reads.get(), 2 * 4);
    }

    #[test]
    fn time_goes_on_after_a_restart_even_while_the_counter_passes_its_old_readings() {
        let mut machine = Machine::up_for(5000);
        machine.counter = 0;
        assert!((1..20_000).all(|tick| machine.read_after(1) == 5000 + tick));
    }

    #[test]
    fn a_restart_is_noticed_after_the_counter_has_passed_its_old_readings() {
        let mut machine = Machine::up_for(HOUR);
        machine.counter = 0;
        assert_eq!(machine.read_after(2 * HOUR), 3 * HOUR);
    }

    #[test]
    fn drift_slewing_and_a_counter_that_runs_through_a_suspend_are_no_restart() {
        let mut machine = Machine::up_for(HOUR);
        for (counter_ticks, os_ticks) in [(12 * HOUR, 13 * HOUR), (9 * HOUR, 1), (300, 300)] {
            machine.counter += counter_ticks;
            machine.os += os_ticks;
            assert_eq!(machine.read(), machine.counter);
        }
        // The OS clock carries on from the counter's time, and not from its own.
        let last_tick = std::mem::take(&mut machine.counter);
        assert_eq!(machine.read_after(7), last_tick + 7);
    }

    #[test]
    fn no_step_back_mints_time_or_stops_it_for_a_second() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut machine = Machine::up_for(random.u64(..3000));
            let before_tick = machine.read_after(random.u64(..600));
            machine.counter = random.u64(..=machine.counter);
            while machine.os < before_tick + 900 {
                assert!(machine.read_after(random.u64(..100)) <= machine.os);
            }
            assert!(machine.read() > before_tick);
        }
    }
}
