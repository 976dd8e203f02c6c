//! Takes permits from a key on Redis as fast as they come. Start several, and they share the quota.
//!
//! `cargo run --release --features redis --example fleet -- redis://127.0.0.1:6379 demo "500/s burst 100" 4`

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tickbucket::Reason;
use tickbucket::redis::RedisLimiter;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [url, key, quota, seconds] = &arguments[..] else {
        return Err(
            "usage: fleet URL KEY QUOTA SECONDS, as in: fleet redis://127.0.0.1 demo 500/s 4"
                .into(),
        );
    };
    let limiter = RedisLimiter::new(url, "fleet", quota.parse()?)?;
    let span =
        seconds.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let span = span.ok_or_else(|| format!("{seconds:?} is not a number of seconds"))?;

    let (start, mut granted) = (Instant::now(), 0_u64);
    while let Some(left) = span.checked_sub(start.elapsed()) {
        match limiter.try_acquire(key).await {
            Ok(_) => granted += 1,
            Err(denied) if denied.reason() == Reason::ZeroRate => break,
            Err(denied) => tokio::time::sleep(denied.retry_after().ok_or(denied)?.min(left)).await,
        }
    }
    let failure = limiter
        .last_failure()
        .map(|cause| format!("the server failed {} calls: {cause}", limiter.failures()));
    let outcome = match failure {
        Some(failure) if granted == 0 => Err(failure.into()),
        Some(failure) => {
            eprintln!("{failure}");
            Ok(())
        }
        None => Ok(()),
    };
    println!("{granted} granted in {:.1?}", start.elapsed());
    outcome
}
