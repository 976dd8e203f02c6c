//! Replays answers recorded from Guava and Go. `data/README.md` has the format and the tolerance.
//!
//! Set `TICKBUCKET_TRACES` to replay the files of the same names from another folder.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use tickbucket::{ManualClock, Quota, RateLimiter};

struct Scenario {
    limiter: RateLimiter<ManualClock>,
    clock: ManualClock,
    tolerance_nanos: u128,
    tolerance_nanos_per_grant: u128,
}

fn nanos(text: &str) -> Duration {
    Duration::from_nanos(text.parse().unwrap())
}

fn float(text: &str) -> f64 {
    text.parse().unwrap()
}

impl Scenario {
    fn new(settings: &[&str]) -> Self {
        let (quota, tolerance_nanos_per_grant) = match settings {
            ["strict", rate, burst] => {
                (Quota::from_rate(float(rate)).unwrap().try_with_burst(burst.parse().unwrap()), 0)
            }
            ["bursty", rate, seconds] => (
                Quota::smooth(float(rate))
                    .unwrap()
                    .with_burst_window(Duration::from_secs_f64(float(seconds))),
                1000,
            ),
            ["warmup", rate, period, cold] => (
                Quota::warming_up(float(rate), nanos(period))
                    .unwrap()
                    .with_cold_factor(float(cold)),
                2000,
            ),
            _ => panic!("unknown scenario {settings:?}"),
        };
        let clock = ManualClock::new();
        let limiter = RateLimiter::with_clock(quota.unwrap(), clock.clone());
        Self { limiter, clock, tolerance_nanos: 2, tolerance_nanos_per_grant }
    }

    fn step(&mut self, at: &str, call: &[&str]) -> Result<(), String> {
        self.clock.set(nanos(at));
        let (permits, timeout, recorded) = match call {
            ["set_rate", rate] => {
                return self.limiter.set_rate(float(rate)).map_err(|error| error.to_string());
            }
            ["reserve", permits, wait] => (permits, Duration::MAX, Some(nanos(wait))),
            ["try", permits, timeout, "ok", wait] => (permits, nanos(timeout), Some(nanos(wait))),
            ["try", permits, timeout, "no"] => (permits, nanos(timeout), None),
            _ => panic!("unknown call {call:?}"),
        };
        let permits = permits.parse().unwrap();
        let answer = match timeout {
            Duration::ZERO => self.limiter.try_acquire_n(permits).map(|()| Duration::ZERO),
            _ => {
                self.limiter.reserve_within(permits, timeout).map(|reservation| reservation.delay())
            }
        };
        let tolerance_nanos = self.tolerance_nanos;
        self.tolerance_nanos += u128::from(answer.is_ok()) * self.tolerance_nanos_per_grant;
        match (answer, recorded) {
            (Ok(wait), Some(recorded)) if wait.abs_diff(recorded).as_nanos() <= tolerance_nanos => {
                Ok(())
            }
            (Err(_), None) => Ok(()),
            _ => Err(format!("got {answer:?}, with a tolerance of {tolerance_nanos} ns")),
        }
    }
}

fn replay(file: &str) {
    let folder = env::var_os("TICKBUCKET_TRACES")
        .map_or(concat!(env!("CARGO_MANIFEST_DIR"), "/data").into(), PathBuf::from);
    let trace = fs::read_to_string(folder.join(file)).unwrap();
    let (mut scenario, mut scenarios, mut mismatches) = (None, 0, Vec::new());
    for (number, line) in (1..).zip(trace.lines()).filter(|(_, line)| !line.starts_with('#')) {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            [] => {}
            ["scenario", _name, settings @ ..] => {
                (scenario, scenarios) = (Some(Scenario::new(settings)), scenarios + 1)
            }
            [at, call @ ..] => {
                if let Err(mismatch) = scenario.as_mut().unwrap().step(at, call) {
                    mismatches.push(format!("{file}:{number}: {line}: {mismatch}"));
                }
            }
        }
    }
    assert!(scenarios > 0, "{file} has no scenarios");
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn matches_go() {
    replay("go-strict.trace");
}

#[test]
fn matches_guava_bursty() {
    replay("guava-bursty.trace");
}

#[test]
fn matches_guava_warm_up() {
    replay("guava-warmup.trace");
}
