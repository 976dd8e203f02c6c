//! The keyed limiter beside governor's, and plans beside it: throughput, memory and the worst pause.
//!
//! `cargo bench --features keyed --bench keyed`

mod support;

use std::alloc::System;
use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use support::{Subject, median, paired, ratio, run};
use tickbucket::{KeyedLimiter, ManualClock, Plan, PlanLimiter, Quota};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MANY_KEYS: u64 = 10_000_000;

/// Grants every call, and so slowly that no key is full again during a run.
fn ours() -> impl Fn(u64) -> bool + Sync {
    ours_with(Quota::per_hour(60).with_burst(100_000_000))
}

fn ours_with(quota: Quota) -> impl Fn(u64) -> bool + Sync {
    let limiter = KeyedLimiter::<u64>::new(quota).unwrap().with_max_keys(usize::MAX);
    move |key| limiter.try_acquire(&key).is_ok()
}

fn plan_of_two() -> impl Fn(u64) -> bool + Sync {
    let plan: Plan = "60/h burst 100M; 1G/day fixed".parse().unwrap();
    let limiter = PlanLimiter::<u64>::new().with_max_keys(usize::MAX);
    move |key| limiter.try_acquire(&key, &plan).is_ok()
}

/// The time of a call at the cap, where places come free one at a time and two new keys want each.
fn at_the_cap(cap: u64) -> Duration {
    const PLACES: u64 = 10_000;
    let (clock, step) = (ManualClock::new(), Duration::from_nanos(100));
    let limiter = KeyedLimiter::<u64, _>::with_clock(Quota::per_second(1), clock.clone()).unwrap();
    let limiter = limiter.with_max_keys(cap as usize);
    let take = |keys: &[u64]| {
        let granted = keys.iter().filter(|key| limiter.try_acquire(key).is_ok()).count();
        clock.advance(step);
        assert_eq!(granted, 1);
    };
    (0..cap).for_each(|key| take(&[key]));
    clock.set(Duration::from_secs(1));
    let start = Instant::now();
    (0..PLACES).for_each(|place| take(&[cap + 2 * place, cap + 2 * place + 1]));
    start.elapsed() / (2 * PLACES as u32)
}

fn governor() -> impl Fn(u64) -> bool + Sync {
    let whole = |count| NonZeroU32::new(count).unwrap();
    let quota = governor::Quota::per_hour(whole(60)).allow_burst(whole(100_000_000));
    let limiter = governor::RateLimiter::keyed(quota);
    move |key: u64| limiter.check_key(&key).is_ok()
}

/// Each thread calls with keys drawn at random from `keys`, all of which are held.
fn random_keys(check: impl Fn(u64) -> bool + Sync + 'static, keys: u64) -> Subject {
    assert!((0..keys).all(&check));
    let mut seed = 0;
    Box::new(move |load| {
        seed += load.threads as u64;
        let run = run(load, |thread| {
            let (mut random, check) = (fastrand::Rng::with_seed(seed + thread as u64), &check);
            move || check(black_box(random.u64(..keys)))
        });
        assert_eq!(run.grants, run.calls(), "refused where it should grant");
        run
    })
}

/// The longest of some calls, and the 99.99th percentile.
fn pauses(keys: impl Iterator<Item = u64>, check: &impl Fn(u64) -> bool) -> String {
    let mut pauses: Vec<Duration> = Vec::with_capacity(MANY_KEYS as usize);
    for key in keys {
        let start = Instant::now();
        black_box(check(key));
        pauses.push(start.elapsed());
    }
    pauses.sort_unstable();
    format!(
        "{:.1?} (p99.99 {:.1?})",
        pauses[pauses.len() - 1],
        pauses[pauses.len() / 10_000 * 9_999]
    )
}

fn fill(name: &str, check: impl Fn(u64) -> bool) {
    let region = Region::new(ALLOCATOR);
    let pauses = pauses(0..MANY_KEYS, &check);
    let change = region.change();
    let bytes_per_key =
        (change.bytes_allocated - change.bytes_deallocated) as f64 / MANY_KEYS as f64;
    println!(
        "{name}, adding {MANY_KEYS} keys: {bytes_per_key:.1} bytes a key, worst pause {pauses}"
    );
}

fn main() {
    let (mut criterion, mut table) = (support::criterion(), String::new());
    for keys in [1000, 10_000, 1_000_000] {
        let mut group = criterion.benchmark_group(format!("{keys} keys"));
        let (mut ours, mut governor) = (random_keys(ours(), keys), random_keys(governor(), keys));
        let mut plans = random_keys(plan_of_two(), keys);
        for threads in support::thread_counts() {
            let pairs = paired(&mut group, "KeyedLimiter", threads, &mut ours, &mut governor);
            let plan_pairs = paired(&mut group, "PlanLimiter", threads, &mut plans, &mut ours);
            if !pairs.is_empty() && !plan_pairs.is_empty() {
                let millions = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e6;
                table += &format!(
                    "| {keys} | {threads} | {millions:.1} | {:.2} | {:.2} |\n",
                    ratio(&pairs),
                    1.0 / ratio(&plan_pairs)
                );
            }
        }
    }
    println!(
        "\n| Keys | Threads | M calls/s | × governor | A plan of two, × the cost |\n|--:|--:|--:|--:|--:|\n{table}"
    );

    for cap in [10_000, 100_000, 1_000_000] {
        println!("At a cap of {cap}: {:?} a call", at_the_cap(cap));
    }
    fill("KeyedLimiter", ours());
    fill("PlanLimiter", plan_of_two());
    fill("governor", governor());
    let expiring = ours_with("1/5s".parse().unwrap());
    assert!((0..MANY_KEYS).all(&expiring));
    std::thread::sleep(Duration::from_secs(6));
    let pauses = pauses((0..MANY_KEYS / 10).map(|_| 0), &expiring);
    println!("KeyedLimiter, forgetting {MANY_KEYS} keys: worst pause {pauses}");
}
