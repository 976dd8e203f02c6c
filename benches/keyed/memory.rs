//! The bytes that a key takes, the worst pause, and the time of a call at the cap.

use std::alloc::System;
use std::hash::RandomState;
use std::hint::black_box;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tickbucket::{KeyedLimiter, ManualClock, Plan, PlanLimiter, Quota};

use crate::limiters::{GRANTING_BURST, governor, keyed, plan_of_two};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MANY_KEYS: u64 = 10_000_000;
/// This many keys fill the tables as far as [`MANY_KEYS`] do, in a sixteenth of the memory.
const PLAN_KEYS: u64 = MANY_KEYS / 16;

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

/// The longest of some calls, and the 99.99th percentile.
fn pauses(keys: impl Iterator<Item = u64>, check: &impl Fn(&u64) -> bool) -> String {
    let mut pauses: Vec<Duration> = Vec::with_capacity(MANY_KEYS as usize);
    for key in keys {
        let start = Instant::now();
        black_box(check(&key));
        pauses.push(start.elapsed());
    }
    pauses.sort_unstable();
    format!(
        "{:.1?} (p99.99 {:.1?})",
        pauses[pauses.len() - 1],
        pauses[pauses.len() / 10_000 * 9_999]
    )
}

fn bytes_per_key(region: &Region<'_, System>, keys: u64) -> f64 {
    let change = region.change();
    (change.bytes_allocated - change.bytes_deallocated) as f64 / keys as f64
}

fn fill(name: &str, check: impl Fn(&u64) -> bool) {
    let region = Region::new(ALLOCATOR);
    let pauses = pauses(0..MANY_KEYS, &check);
    let bytes = bytes_per_key(&region, MANY_KEYS);
    println!("{name}, adding {MANY_KEYS} keys: {bytes:.1} bytes a key, worst pause {pauses}");
}

/// Prints the bytes of a key that `history` has put in a new limiter.
fn after(name: &str, history: impl FnOnce(&PlanLimiter<u64, ManualClock>)) {
    let region = Region::new(ALLOCATOR);
    let limiter = PlanLimiter::with_clock(ManualClock::new());
    history(&limiter);
    assert_eq!(limiter.len() as u64, PLAN_KEYS);
    println!("PlanLimiter, {name}: {:.1} bytes a key", bytes_per_key(&region, PLAN_KEYS));
}

fn use_each_key(limiter: &PlanLimiter<u64, ManualClock>, plan: &str) {
    let plan: Plan = plan.parse().unwrap();
    assert!((0..PLAN_KEYS).all(|key| limiter.try_acquire(&key, &plan).is_ok()));
}

fn plans() {
    let two = "10/min; 1000/day fixed";
    after("a plan of three", |limiter| use_each_key(limiter, "5/s; 10/min; 1000/day fixed"));
    after("moved to another period", |limiter| {
        [two, "10/min; 500/12h fixed"].into_iter().for_each(|plan| use_each_key(limiter, plan));
    });
    after("restored", |limiter| {
        let before = PlanLimiter::with_clock(ManualClock::new());
        use_each_key(&before, two);
        for (key, usage) in before.usage() {
            limiter.restore(&key, &usage).unwrap();
        }
    });
}

pub fn report() {
    for cap in [10_000, 100_000, 1_000_000] {
        println!("At a cap of {cap}: {:?} a call", at_the_cap(cap));
    }
    fill("KeyedLimiter", keyed(GRANTING_BURST, RandomState::new()));
    fill("PlanLimiter", plan_of_two(GRANTING_BURST));
    fill("governor", governor(GRANTING_BURST, RandomState::new()));
    plans();
    let limiter = KeyedLimiter::new("1/5s".parse().unwrap()).unwrap().with_max_keys(usize::MAX);
    let expiring = |key: &u64| limiter.try_acquire(key).is_ok();
    assert!((0..MANY_KEYS).all(|key| expiring(&key)));
    std::thread::sleep(Duration::from_secs(6));
    let pauses = pauses((0..MANY_KEYS / 10).map(|_| 0), &expiring);
    println!("KeyedLimiter, forgetting {MANY_KEYS} keys: worst pause {pauses}");
}
