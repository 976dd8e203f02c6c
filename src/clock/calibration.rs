//! Whether the CPU's counter can be trusted, and how fast it runs.
//!
//! quanta's own calibration stops when its offset is small, which can leave the rate 0.3 % off.
//! This one stops when the rate's worst-case error is small.

use std::time::Duration;
use std::{fs, thread};

use crate::units::TickLength;

const KERNEL_CLOCK_SOURCES: &str =
    "/sys/devices/system/clocksource/clocksource0/available_clocksource";
const WANTED_ERROR_PPM: f64 = 40.0;
const MAX_ERROR_PPM: f64 = 100.0;
const ROUND: Duration = Duration::from_millis(1);
const MAX_ROUNDS: u32 = 50;
/// Of this many tries at a sample, at least one should escape interrupts and cache misses.
const TRIES: u32 = 32;
/// An OS clock that does not move in this many readings is too coarse to measure against.
const STEP_READINGS: u32 = 1000;

pub(super) const MAY_HAVE_COUNTER: bool =
    cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// The length of `counter`'s ticks, if its readings can be trusted.
pub(super) fn trusted_tick_length(counter: &quanta::Clock) -> Option<TickLength> {
    if !MAY_HAVE_COUNTER {
        return None;
    }
    // On Unix, quanta's fallback is the OS clock in nanoseconds. Trusting it saves a second reading.
    if !reads_the_cpu(counter) {
        return cfg!(unix).then_some(TickLength::NANOSECOND);
    }
    // Without the file (another OS, or a bare container) there is only the CPU's word to go by.
    if cfg!(target_arch = "x86_64")
        && fs::read_to_string(KERNEL_CLOCK_SOURCES).is_ok_and(|list| !lists_tsc(&list))
    {
        return None;
    }
    let os_resolution = smallest_step(unadjusted_time)?;
    measure(os_resolution, || Sample::best(counter), || thread::sleep(ROUND))
}

/// quanta does not say whether it has fallen back to the OS clock, except by leaving its readings
/// unscaled. On Arm it never falls back, and a counter that runs at exactly 1 GHz is common there.
pub(super) fn reads_the_cpu(counter: &quanta::Clock) -> bool {
    cfg!(all(target_arch = "aarch64", not(target_os = "ios")))
        || counter.delta_as_nanos(0, 1 << 40) != 1 << 40
}

/// The time to measure the CPU's counter against. `Instant` will not do on Linux, where a time
/// daemon may be running it up to a twelfth fast or slow for the moment.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn unadjusted_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicRaw);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time to measure the CPU's counter against.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn unadjusted_time() -> Duration {
    Duration::from_nanos(super::Clock::now(&super::SystemClock::new()).as_nanos())
}

fn lists_tsc(clock_sources: &str) -> bool {
    clock_sources.split_whitespace().any(|source| source == "tsc")
}

/// The least that a clock moves between two readings, which is no less than its resolution.
/// That is 100 ns on Windows.
fn smallest_step(mut read: impl FnMut() -> Duration) -> Option<Duration> {
    let mut last = read();
    let steps = (1..STEP_READINGS).map(|_| {
        let now = read();
        now.saturating_sub(std::mem::replace(&mut last, now))
    });
    steps.filter(|step| !step.is_zero()).min()
}

/// A reading of the OS clock, and the counter just before and after it.
#[derive(Clone, Copy)]
struct Sample {
    os_time: Duration,
    before_tick: u64,
    width_ticks: u64,
}

impl Sample {
    fn best(counter: &quanta::Clock) -> Self {
        let take = |_| {
            let (before_tick, os_time, after_tick) =
                (counter.raw(), unadjusted_time(), counter.raw());
            Self { os_time, before_tick, width_ticks: after_tick.wrapping_sub(before_tick) }
        };
        (0..TRIES).map(take).min_by_key(|sample| sample.width_ticks).expect("there are tries")
    }

    fn middle_tick(&self) -> u64 {
        self.before_tick.wrapping_add(self.width_ticks / 2)
    }
}

fn measure(
    os_resolution: Duration,
    mut sample: impl FnMut() -> Sample,
    mut pause: impl FnMut(),
) -> Option<TickLength> {
    let first = sample();
    for round in 1..=MAX_ROUNDS {
        pause();
        let last = sample();
        let ticks = last.middle_tick().checked_sub(first.middle_tick())?;
        let elapsed = last.os_time.saturating_sub(first.os_time);
        // Each OS time was read within half its sample's width of the middle, give or take a tick.
        let error_ticks = first.width_ticks / 2 + last.width_ticks / 2 + 2;
        // Both OS times are rounded the same way, so `elapsed` is out by less than one step.
        // If either clock has stood still, the error is infinite.
        let error = error_ticks as f64 / ticks as f64 + os_resolution.div_duration_f64(elapsed);
        let allowed_ppm = if round < MAX_ROUNDS { WANTED_ERROR_PPM } else { MAX_ERROR_PPM };
        if error * 1e6 <= allowed_ppm {
            return Some(TickLength::measured(elapsed, ticks));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures a made-up counter, one sample a millisecond. Returns its second and the samples.
    fn measure_counter(ticks_per_ms: i64, width_ticks: u64) -> (Option<Duration>, u32) {
        let mut samples = 0;
        let sample = || {
            samples += 1;
            let before_tick = (1_u64 << 40).wrapping_add_signed(ticks_per_ms * i64::from(samples));
            Sample { os_time: ROUND * samples, before_tick, width_ticks }
        };
        let length = measure(Duration::from_nanos(1), sample, || ());
        (length.map(|length| length.duration(ticks_per_ms as u128 * 1000)), samples)
    }

    #[test]
    fn sharp_samples_take_one_round_and_blurred_ones_more() {
        let second = Some(Duration::from_secs(1));
        assert_eq!(measure_counter(2_000_000, 60), (second, 2));
        assert_eq!(measure_counter(2_000_000, 700), (second, 10));
        assert_eq!(measure_counter(2_000_000, 9_000), (second, 51));
    }

    #[test]
    fn a_counter_that_is_stuck_reversed_or_too_blurred_is_not_used() {
        assert_eq!(measure_counter(0, 0).0, None);
        assert_eq!(measure_counter(-2_000_000, 60).0, None);
        assert_eq!(measure_counter(2_000_000, 11_000).0, None);
    }

    /// Measures a 2 GHz counter against an OS clock that moves in steps of `step_nanos`. The first
    /// reading is rounded down by nearly a whole step. Returns the error in ppm, and the samples.
    fn measure_against_steps_of(step_nanos: u64) -> (Option<u128>, u64) {
        let mut samples = 0;
        let sample = || {
            let true_nanos = if samples == 0 { step_nanos - 1 } else { samples * 1_000_000 };
            samples += 1;
            let os_time = Duration::from_nanos(true_nanos - true_nanos % step_nanos);
            Sample { os_time, before_tick: 2 * true_nanos, width_ticks: 20 }
        };
        let length = measure(Duration::from_nanos(step_nanos), sample, || ());
        let error_ppm =
            |length: TickLength| length.duration(2_000_000_000).as_micros().abs_diff(1_000_000);
        (length.map(error_ppm), samples)
    }

    #[test]
    fn a_coarse_os_clock_is_measured_for_longer_or_not_relied_on() {
        assert_eq!(measure_against_steps_of(100), (Some(33), 4));
        assert_eq!(measure_against_steps_of(4_000), (Some(79), 51));
        assert_eq!(measure_against_steps_of(10_000), (None, 51));
    }

    /// A clock that takes 30 ns to read, and rounds down to a multiple of `step_nanos`.
    fn step_seen(step_nanos: u64) -> Option<Duration> {
        let mut true_nanos = 0;
        smallest_step(|| {
            true_nanos += 30;
            Duration::from_nanos(true_nanos - true_nanos % step_nanos)
        })
    }

    #[test]
    fn the_step_that_is_seen_is_never_less_than_the_real_one() {
        assert_eq!(step_seen(1), Some(Duration::from_nanos(30)));
        assert_eq!(step_seen(100), Some(Duration::from_nanos(100)));
        assert_eq!(step_seen(1_000_000), None);
    }

    #[test]
    fn a_counter_of_one_gigahertz_is_measured() {
        assert_eq!(measure_counter(1_000_000, 20).0, Some(Duration::from_secs(1)));
    }

    #[test]
    fn only_the_kernels_own_name_for_the_tsc_counts() {
        assert!(lists_tsc("kvm-clock tsc acpi_pm \n"));
        assert!(!lists_tsc("hpet acpi_pm \n"));
        assert!(!lists_tsc("hyperv_clocksource_tsc_page tsc-early\n"));
    }
}
