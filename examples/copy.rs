//! Copies a file no faster than a quota, with a progress bar.
//!
//! `cargo run --release --example copy -- FROM TO 10MB/s`

use std::error::Error;
use std::fs::{self, File};
use std::process::ExitCode;
use std::{env, io};

use indicatif::{ProgressBar, ProgressStyle};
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
    // Starting empty keeps the first second to the rate too.
    let limiter = RateLimiter::new(quota.parse::<Quota>()?.with_initial(0));
    let source = File::open(from).map_err(|error| format!("cannot read {from}: {error}"))?;
    let mut target =
        File::create_new(to).map_err(|error| format!("cannot create {to}: {error}"))?;

    let style = ProgressStyle::with_template(
        "{wide_bar} {decimal_bytes} at {decimal_bytes_per_sec}, {eta} left",
    )?;
    let bar = ProgressBar::new(source.metadata()?.len()).with_style(style);
    let copied = io::copy(&mut bar.wrap_read(Throttled::new(source, limiter)), &mut target);
    bar.finish_and_clear();
    if copied.is_err() {
        fs::remove_file(to)?;
    }
    let bytes = copied.map_err(|error| format!("cannot copy {from} to {to}: {error}"))?;
    let seconds = bar.elapsed().as_secs_f64();
    println!("{bytes} bytes in {seconds:.2} s, {:.2} MB/s", bytes as f64 / seconds / 1e6);
    Ok(())
}
