//! Counts allocations. It is one test, since tests beside it would allocate meanwhile.

use std::alloc::System;
use std::hint::black_box;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tickbucket::{
    AtomicBucket, Bucket, ManualClock, Quota, RateLimiter, Timestamp, try_acquire_all,
};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn allocations(work: impl FnOnce()) -> usize {
    let region = Region::new(ALLOCATOR);
    work();
    region.change().allocations + region.change().reallocations
}

fn no_check_allocates() {
    let quotas = [
        "1e9/s",
        "1e9/s slack 0s",
        "5/h",
        "5/s smooth",
        "5/s warmup 1s",
        "5/s leaky queue 3",
        "0/s",
        "unlimited",
    ];
    for quota in quotas {
        let limiter = RateLimiter::new(quota.parse().unwrap());
        let count = allocations(|| {
            let mut local = limiter.local();
            for permits in 0..2000 {
                black_box(
                    (
                        limiter.try_acquire().map_err(|denied| denied.retry_after()),
                        local.try_acquire(),
                    )
                        .0
                        .is_ok(),
                );
                black_box((limiter.try_acquire_up_to(permits), limiter.available()));
                black_box(limiter.reserve(permits).is_ok_and(|held| limiter.cancel(held)));
                black_box(limiter.acquire_within(permits, Duration::ZERO).is_ok());
                black_box(try_acquire_all([(&limiter, 1), (&limiter, 2)]).is_ok());
                limiter.refund(1);
            }
        });
        assert_eq!(count, 0, "{quota}");
    }
}

fn bare_buckets_do_not_allocate_and_a_limiter_is_no_larger_than_documented() {
    let (mut bucket, shared) = (Bucket::full(), AtomicBucket::full());
    let count = allocations(|| {
        let quota = Quota::per_second(5).prepare().unwrap();
        for now in (0..2000).map(|step| Timestamp::from_nanos(step << 24)) {
            black_box((
                bucket.try_acquire(&quota, now).is_ok(),
                shared.charge(&quota, 1, now).is_ok(),
            ));
        }
    });
    assert_eq!(count, 0);
    assert!(size_of::<RateLimiter>() <= 1300, "{}", size_of::<RateLimiter>());
}

fn passing_the_time_bound_does_not_allocate() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::with_clock(Quota::per_second(1), clock.clone());
    clock.advance(Duration::from_secs(1 << 30));
    assert_eq!(allocations(|| limiter.try_acquire().unwrap()), 0);
}

#[cfg(feature = "tokio")]
fn taking_stored_permits_in_a_task_does_not_allocate() {
    let limiter = RateLimiter::new("1/s burst 100000".parse().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        // tokio allocates the first time that a task yields.
        tokio::task::yield_now().await;
        let region = Region::new(ALLOCATOR);
        for _ in 0..10_000 {
            limiter.acquire_async(1).await.unwrap();
        }
        assert_eq!(region.change().allocations, 0);
    });
}

#[cfg(feature = "keyed")]
fn keys_are_found_without_allocating_and_their_memory_comes_back() {
    let clock = ManualClock::new();
    let limiter =
        tickbucket::KeyedLimiter::<String, _>::with_clock(Quota::per_second(500), clock.clone())
            .unwrap();
    let region = Region::new(ALLOCATOR);
    let held_bytes = || region.change().bytes_allocated - region.change().bytes_deallocated;
    limiter.try_acquire("held").unwrap();
    assert_eq!(allocations(|| (0..1000).for_each(|_| _ = limiter.try_acquire("held"))), 0);

    for key in 0..100_000 {
        // One key in a hundred stays in debt, so that the tables shrink rather than vanish.
        limiter.try_acquire_n(&key.to_string(), if key % 100 == 0 { 500 } else { 1 }).unwrap();
    }
    assert!(held_bytes() > 3_000_000);
    for (wait_millis, most_bytes) in [(500, 250_000), (500, 500)] {
        clock.advance(Duration::from_millis(wait_millis));
        (0..5000).for_each(|_| _ = limiter.try_acquire("held"));
        assert!(held_bytes() < most_bytes, "{} bytes for {} keys", held_bytes(), limiter.len());
    }
}

#[cfg(feature = "keyed")]
fn a_u64_key_of_one_quota_takes_29_bytes() {
    // As full as the tables of ten million keys are.
    const KEYS: u64 = 156_000;

    let quota = Quota::per_hour(10);
    let limiter =
        tickbucket::KeyedLimiter::<u64, _>::with_clock(quota, ManualClock::new()).unwrap();
    let region = Region::new(ALLOCATOR);
    (0..KEYS).for_each(|key| limiter.try_acquire(&key).unwrap());
    let bytes = (region.change().bytes_allocated - region.change().bytes_deallocated) as u64;
    assert!(bytes <= 29 * KEYS, "{bytes}");
}

#[cfg(feature = "keyed")]
fn a_key_under_a_plan_stays_small_through_a_restore_and_a_reload() {
    use tickbucket::{Plan, PlanLimiter};
    // As full as the tables of ten million keys are.
    const KEYS: u64 = 78_000;

    let [two, reloaded, three] =
        ["10/min; 1000/day fixed", "10/min; 500/12h fixed", "10/min; 99/h; 1000/day fixed"]
            .map(|text| text.parse::<Plan>().unwrap());
    let filled = |plans: &[&Plan], rows: &[_]| {
        let limiter = PlanLimiter::<u64, _>::with_clock(ManualClock::new());
        let region = Region::new(ALLOCATOR);
        rows.iter().for_each(|(key, row)| limiter.restore(key, row).unwrap());
        plans
            .iter()
            .for_each(|plan| (0..KEYS).for_each(|key| limiter.try_acquire(&key, plan).unwrap()));
        (
            (region.change().bytes_allocated - region.change().bytes_deallocated) as u64 / KEYS,
            limiter,
        )
    };
    let (bytes, limiter) = filled(&[&two], &[]);
    assert!(bytes < 100, "{bytes}");
    assert_eq!(allocations(|| (0..1000).for_each(|_| _ = limiter.try_acquire(&0, &two))), 0);
    let (bytes, wide) = filled(&[&three], &[]);
    assert!(bytes < 160, "{bytes}");
    assert_eq!(allocations(|| (0..9).for_each(|_| wide.try_acquire(&0, &three).unwrap())), 0);
    for (plans, rows) in [(&[][..], limiter.usage()), (&[&two, &reloaded], vec![])] {
        let (bytes, _) = filled(plans, &rows);
        assert!(bytes < 400, "{bytes} for {plans:?}");
    }
}

/// The bytes that calls allocate stand for their time, since each call copies the key's counts.
#[cfg(all(feature = "calendar", feature = "keyed"))]
fn a_key_that_comes_with_ever_new_plans_takes_no_more_memory_or_work() {
    use tickbucket::{Plan, PlanLimiter};

    let texts: [fn(u32) -> String; 3] = [
        |n| format!("{n}/h; {n}/day fixed"),
        |n| format!("10/{n}h; 10/{n}h fixed"),
        |n| format!("1M/month fixed from 2027-01-02T{:02}:{:02}", n / 60, n % 60),
    ];
    for text in texts {
        let limiter = PlanLimiter::<u64, _>::with_clock(ManualClock::new());
        let [_, (_, early_work), (late_growth, late_work)] = [1000, 1120, 1240].map(|first| {
            let region = Region::new(ALLOCATOR);
            for number in first..first + 120 {
                limiter.try_acquire(&1, &text(number).parse::<Plan>().unwrap()).unwrap();
            }
            let stats = region.change();
            (stats.bytes_allocated.saturating_sub(stats.bytes_deallocated), stats.bytes_allocated)
        });
        assert_eq!(late_growth, 0, "{}", text(1));
        assert!(late_work <= early_work * 101 / 100, "{}: {early_work}, {late_work}", text(1));
    }
}

#[test]
fn allocations_are_as_documented() {
    // The harness's own thread allocates once more, just after it has started this one.
    while allocations(|| std::thread::sleep(Duration::from_millis(100))) > 0 {}
    assert_eq!(allocations(|| drop(black_box(Box::new(0)))), 1);
    no_check_allocates();
    bare_buckets_do_not_allocate_and_a_limiter_is_no_larger_than_documented();
    passing_the_time_bound_does_not_allocate();
    #[cfg(feature = "tokio")]
    taking_stored_permits_in_a_task_does_not_allocate();
    #[cfg(feature = "keyed")]
    keys_are_found_without_allocating_and_their_memory_comes_back();
    #[cfg(all(feature = "calendar", feature = "keyed"))]
    a_key_that_comes_with_ever_new_plans_takes_no_more_memory_or_work();
    #[cfg(feature = "keyed")]
    a_u64_key_of_one_quota_takes_29_bytes();
    #[cfg(feature = "keyed")]
    a_key_under_a_plan_stays_small_through_a_restore_and_a_reload();
}
