//! Checks permits in a tight loop on every core: first on one shared limiter, then through handles.
//!
//! `cargo run --release --example hot_path`

use std::error::Error;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use tickbucket::{Quota, RateLimiter};

const ROUND_CHECKS: u64 = 10_000;

fn main() -> Result<(), Box<dyn Error>> {
    let threads = thread::available_parallelism()?.get();
    for text in ["100000/s burst 1000", "1e11/s burst 100000000"] {
        let quota: Quota = text.parse()?;
        println!("{text}, on {threads} threads for a second");

        let limiter = RateLimiter::new(quota);
        run("shared", threads, || || limiter.try_acquire().is_ok());

        let limiter = RateLimiter::new(quota);
        run("handles", threads, || {
            let mut local = limiter.local();
            move || black_box(&mut local).try_acquire().is_ok()
        });
    }
    Ok(())
}

fn run<Check: FnMut() -> bool>(name: &str, threads: usize, new_check: impl Fn() -> Check + Sync) {
    let end = Instant::now() + Duration::from_secs(1);
    let work = || {
        let (mut check, mut checks, mut grants) = (new_check(), 0, 0);
        while Instant::now() < end {
            grants += (0..ROUND_CHECKS).map(|_| u64::from(check())).sum::<u64>();
            checks += ROUND_CHECKS;
        }
        (checks, grants)
    };
    let (checks, grants) = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let counts = workers.into_iter().map(|worker| worker.join().expect("a worker panicked"));
        counts.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1))
    });
    println!("  {name:8} {checks:>12} checks {grants:>12} granted");
}
