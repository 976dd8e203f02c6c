//! Hands 20 tasks to a worker thread at 2 a second.
//!
//! `cargo run --release --example pace`

use std::error::Error;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use tickbucket::{Quota, RateLimiter};

fn main() -> Result<(), Box<dyn Error>> {
    let (tasks, inbox) = mpsc::channel();
    let worker = thread::spawn(move || {
        let mut last = None;
        for task in inbox {
            let now = Instant::now();
            let gap = now - last.replace(now).unwrap_or(now);
            println!("task {task:2}: {:3.0} ms after the one before", gap.as_secs_f64() * 1000.0);
        }
    });

    let limiter = RateLimiter::new(Quota::smooth(2.0)?);
    for task in 1..=20 {
        limiter.acquire()?;
        tasks.send(task)?;
    }
    drop(tasks);
    worker.join().map_err(|_| "the worker panicked")?;
    Ok(())
}
