//! How far the default clock's rate is from the OS clock's, over 400 starts of a process.
//!
//! `cargo bench --bench calibration`

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use tickbucket::{DefaultClock, Quota, RateLimiter};

const STARTS: usize = 400;
const ONE_START: &str = "--one-start";

/// Prints the error in ppm, and the milliseconds that calibrating took.
fn one_start() {
    let start = Instant::now();
    let clock = DefaultClock::new();
    let calibrating = start.elapsed();

    // At a permit a nanosecond, what is stored is the time by the limiter's clock.
    let limiter = RateLimiter::with_clock(Quota::per_second(1_000_000_000).with_initial(0), clock);
    let sample = || {
        let tries = (0..100).map(|_| (Instant::now(), limiter.available(), Instant::now()));
        let (before, nanos, after) =
            tries.min_by_key(|(before, _, after)| *after - *before).unwrap();
        (before + (after - before) / 2, nanos as f64)
    };
    let first = sample();
    thread::sleep(Duration::from_millis(40));
    let last = sample();
    let error = (last.1 - first.1) / (last.0 - first.0).as_nanos() as f64 - 1.0;
    println!("{} {}", error.abs() * 1e6, calibrating.as_secs_f64() * 1e3);
}

fn main() {
    if env::args().any(|argument| argument == ONE_START) {
        return one_start();
    }
    let start = |_| {
        let output = Command::new(env::current_exe().unwrap()).arg(ONE_START).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let (ppm, millis) = text.trim().split_once(' ').unwrap();
        (ppm.parse::<f64>().unwrap(), millis.parse::<f64>().unwrap())
    };
    let (errors, times): (Vec<_>, Vec<_>) = (0..STARTS).map(start).unzip();
    println!("{:?}, {STARTS} starts", DefaultClock::new());
    for (name, mut values) in [("error in ppm", errors), ("calibration in ms", times)] {
        values.sort_by(f64::total_cmp);
        println!("{name}: median {:.1}, worst {:.1}", values[STARTS / 2], values[STARTS - 1]);
    }
}
