//! Copies a file no faster than a quota, and shows its progress.
//!
//! `cargo run --release --example copy -- FROM TO 10MB/s`

use std::error::Error;
use std::fs::{self, File};
use std::io::{IsTerminal, Read};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, io};

use tickbucket::{Quota, RateLimiter, Throttled};

fn main() -> ExitCode {
    copy()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn copy() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [from, to, quota] = &arguments[..] else {
        return Err("usage: copy FROM TO QUOTA, where TO does not exist yet, as in: copy a.iso b.iso 10MB/s".into());
    };
    // Starting empty keeps the first second to the rate too. An empty fixed window would wait for the next.
    let quota = quota.parse::<Quota>()?;
    let is_window = quota.to_string().contains(" fixed");
    let limiter = RateLimiter::new(if is_window { quota } else { quota.with_initial(0) });
    let source = File::open(from).map_err(|error| format!("cannot read {from}: {error}"))?;
    let mut target =
        File::create_new(to).map_err(|error| format!("cannot create {to}: {error}"))?;

    let (size_bytes, start) = (source.metadata()?.len(), Instant::now());
    let copied = copy_with_progress(Throttled::new(source, limiter), &mut target, size_bytes);
    if copied.is_err() {
        fs::remove_file(to)?;
    }
    let bytes = copied.map_err(|error| format!("cannot copy {from} to {to}: {error}"))?;
    let seconds = start.elapsed().as_secs_f64();
    println!("{bytes} bytes in {seconds:.2} s, {:.2} MB/s", bytes as f64 / seconds / 1e6);
    Ok(())
}

/// Copies a hundredth of `size_bytes` at a time, and returns the bytes that there really were.
fn copy_with_progress(
    mut source: impl Read,
    target: &mut File,
    size_bytes: u64,
) -> io::Result<u64> {
    let (step_bytes, mut copied_bytes) = (size_bytes.div_ceil(100).max(512), 0);
    while let bytes @ 1.. = io::copy(&mut source.by_ref().take(step_bytes), target)? {
        copied_bytes += bytes;
        if io::stderr().is_terminal() {
            eprint!("{copied_bytes} of {size_bytes} bytes\r");
        }
    }
    Ok(copied_bytes)
}
