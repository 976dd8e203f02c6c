//! What an async call costs when it need not wait, and what rate waiters and wrappers deliver.
//!
//! `cargo bench --features tokio --bench waiting`

mod support;

use std::future::poll_fn;
use std::hint::black_box;
use std::io::{self, Read};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use support::{Run, Subject, paired, ratio};
use tickbucket::{RateLimiter, Throttled, WaitOptions};
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const COPY_BYTES: u64 = 300_000_000;
const GRANTS: u64 = 40_000;
const BLOCKED_GRANTS: u64 = 2_000_000;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

fn runtime_of_two_threads() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap()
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

/// Has `tasks` wait for one permit after another, and reports their rate and their polls. While thousands of
/// new tasks have their first polls, no waiter runs, so the rate of the second half is given as well.
async fn report_crowd(name: &str, tasks: u64, tenant_of: fn(u64) -> u64) {
    let (limiter, start) = (Arc::new(limiter("20000/s burst 1")), Instant::now());
    let worker = |task| {
        let (limiter, mut polls) = (Arc::clone(&limiter), 0);
        let mut work = Box::pin(async move {
            let (options, mut grants) = (WaitOptions::new().with_tenant(tenant_of(task)), vec![]);
            for _ in 0..GRANTS / tasks {
                limiter.acquire_async_with(1, options).await.unwrap();
                grants.push(start.elapsed());
            }
            grants
        });
        poll_fn(move |context| {
            polls += 1;
            work.as_mut().poll(context).map(|grants| (polls, grants))
        })
    };
    let results = (0..tasks).map(worker).collect::<JoinSet<_>>().join_all().await;
    let polls: u64 = results.iter().map(|(polls, _)| polls).sum();
    let mut grants: Vec<Duration> = results.into_iter().flat_map(|(_, grants)| grants).collect();
    grants.sort();
    let (middle, end) = (grants[grants.len() / 2 - 1], grants[grants.len() - 1]);
    let percent = |grants: u64, time: Duration| grants as f64 / time.as_secs_f64() / 200.0;
    println!(
        "  {name}: {:.1} % of the rate, {:.1} % in the second half, {:.1} polls a grant",
        percent(GRANTS, end),
        percent(GRANTS / 2, end - middle),
        polls as f64 / GRANTS as f64
    );
}

fn report_blocked_threads() {
    let (limiter, start) = (limiter("1M/s initial 0"), Instant::now());
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..BLOCKED_GRANTS / 8).for_each(|_| _ = limiter.acquire().unwrap()));
        }
    });
    let per_second = BLOCKED_GRANTS as f64 / start.elapsed().as_secs_f64();
    println!("8 threads blocked at 1M/s: {per_second:.0}/s, {:.1} % of the rate", per_second / 1e4);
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

    for (threads, runtime) in [(1, runtime()), (2, runtime_of_two_threads())] {
        println!("At 20000/s burst 1, on {threads} of tokio's threads:");
        runtime.block_on(report_crowd("1,000 waiters", 1000, |_| 0));
        runtime.block_on(report_crowd("10,000 tenants", 10_000, |task| task));
    }
    report_blocked_threads();
}
