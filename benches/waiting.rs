//! What an async call costs when it need not wait, and what rate waiters and wrappers deliver.
//!
//! `cargo bench --features tokio --bench waiting`

mod support;

use std::hint::black_box;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use support::{Run, Subject, paired, ratio};
use tickbucket::{RateLimiter, Throttled};
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const COPY_BYTES: u64 = 300_000_000;
const GRANTS: u32 = 40_000;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

fn limiter(quota: &str) -> RateLimiter {
    RateLimiter::new(quota.parse().unwrap())
}

fn in_a_task(quota: &str, call: impl AsyncFn(&RateLimiter) -> bool + 'static) -> Subject {
    let (runtime, limiter) = (runtime(), limiter(quota));
    Box::new(move |load| {
        let (start, calls) = (Instant::now(), load.calls.max(1));
        runtime.block_on(async {
            for _ in 0..calls {
                assert!(call(black_box(&limiter)).await, "refused where it should grant");
            }
        });
        Run { elapsed: start.elapsed(), calls_by_thread: vec![calls], ..Run::default() }
    })
}

fn report_copy(name: &str, copy: impl FnOnce(RateLimiter) -> io::Result<u64>) {
    let start = Instant::now();
    assert_eq!(copy(limiter("150MB/s initial 0")).unwrap(), COPY_BYTES);
    println!(
        "{name} at 150 MB/s: {:.2} MB/s",
        COPY_BYTES as f64 / start.elapsed().as_secs_f64() / 1e6
    );
}

fn main() {
    let (mut criterion, mut costs) = (support::criterion(), String::new());
    let mut group = criterion.benchmark_group("acquire_async");
    for (name, quota) in [("leased", "1e9/s"), ("clocked", "1e9/s slack 0s")] {
        let mut waiting =
            in_a_task(quota, async |limiter| limiter.acquire_async(1).await == Ok(Duration::ZERO));
        let mut trying = in_a_task(quota, async |limiter| limiter.try_acquire().is_ok());
        let pairs = paired(&mut group, name, 1, &mut waiting, &mut trying);
        if !pairs.is_empty() {
            costs += &format!(
                "acquire_async, {name}: {:.2} times the cost of try_acquire\n",
                1.0 / ratio(&pairs)
            );
        }
    }
    print!("\n{costs}");

    let source = || io::repeat(0).take(COPY_BYTES);
    report_copy("Read", |limiter| {
        io::copy(&mut Throttled::new(source(), limiter), &mut io::sink())
    });
    report_copy("Write", |limiter| {
        io::copy(&mut source(), &mut Throttled::new(io::sink(), limiter))
    });
    let source = || tokio::io::repeat(0).take(COPY_BYTES);
    report_copy("AsyncRead", |limiter| {
        runtime().block_on(tokio::io::copy(
            &mut Throttled::new(source(), limiter),
            &mut tokio::io::sink(),
        ))
    });
    report_copy("AsyncWrite", |limiter| {
        runtime().block_on(tokio::io::copy(
            &mut source(),
            &mut Throttled::new(tokio::io::sink(), limiter),
        ))
    });

    runtime().block_on(async {
        let (limiter, start) = (Arc::new(limiter("20000/s burst 1")), Instant::now());
        let worker = |limiter: Arc<RateLimiter>| async move {
            for _ in 0..GRANTS / 1000 {
                limiter.acquire_async(1).await.unwrap();
            }
        };
        (0..1000).map(|_| worker(Arc::clone(&limiter))).collect::<JoinSet<_>>().join_all().await;
        println!(
            "1,000 waiters at 20000/s burst 1: {:.0}/s",
            f64::from(GRANTS) / start.elapsed().as_secs_f64()
        );
    });
}
