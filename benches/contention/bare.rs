//! The bare buckets, and governor used in the same ways.

use std::hint::black_box;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use governor::clock::{Clock as _, QuantaClock, QuantaUpkeepClock, Reference};
use tickbucket::{AtomicBucket, Bucket, Clock, DefaultClock, PreparedQuota, Timestamp};

use crate::contenders::{Contender, Limit, governor_quota, quota, shared};
use crate::support::{Subject, cores, run};

const MANY: usize = 1_000_000;
const CHECKS_PER_TIMESTAMP: u64 = 32;

pub const OWN: Contender = ("Bucket", own);
pub const ATOMIC: Contender = ("AtomicBucket", atomic);
pub const ATOMIC_CACHED: Contender = ("AtomicBucket", atomic_cached);
pub const GOVERNOR_CACHED: Contender = ("governor", governor_cached);
pub const MANY_OWN: Contender = ("Bucket", many_own);
pub const MANY_ATOMIC: Contender = ("AtomicBucket", many_atomic);
pub const MANY_GOVERNORS: Contender = ("governor", many_governors);

/// A process can have only one. Its thread stores the time each millisecond.
static CACHED: LazyLock<QuantaUpkeepClock> = LazyLock::new(|| {
    let clock = QuantaUpkeepClock::from_interval(Duration::from_millis(1)).unwrap();
    // Until its first update it reads zero.
    std::thread::sleep(Duration::from_millis(50));
    clock
});

fn prepared(limit: Limit) -> PreparedQuota {
    quota(limit).prepare().unwrap()
}

/// A `Bucket` is not shared, so each thread has its own, and a time that moves on at each call.
fn own(limit: Limit) -> Subject {
    let (quota, mut start) = (prepared(limit), Bucket::full());
    start.try_acquire(&quota, Timestamp::default()).unwrap();
    Box::new(move |load| {
        run(load, |_| {
            let (quota, mut bucket, mut nanos) = (&quota, start, 0);
            move || {
                nanos += 1;
                black_box(&mut bucket)
                    .try_acquire(black_box(quota), Timestamp::from_nanos(black_box(nanos)))
                    .is_ok()
            }
        })
    })
}

fn atomic(limit: Limit) -> Subject {
    shared(
        (AtomicBucket::full(), Apart((prepared(limit), DefaultClock::new()))),
        |(bucket, Apart((quota, clock)))| bucket.try_acquire(quota, clock.now()).is_ok(),
    )
}

fn atomic_cached(limit: Limit) -> Subject {
    shared(
        (AtomicBucket::full(), Apart((prepared(limit), CACHED.clone(), CACHED.now()))),
        |(bucket, Apart((quota, clock, start)))| {
            bucket
                .try_acquire(
                    quota,
                    Timestamp::from_nanos(clock.now().duration_since(*start).as_u64()),
                )
                .is_ok()
        },
    )
}

/// What many buckets would share, off the cache line of the one that is written.
#[repr(align(128))]
struct Apart<T>(T);

fn governor_cached(limit: Limit) -> Subject {
    shared(
        governor::RateLimiter::direct_with_clock(governor_quota(limit), CACHED.clone()),
        |limiter| limiter.check().is_ok(),
    )
}

/// Calls `check` with a random index, and a timestamp that is read anew for each batch of checks.
fn in_random_order(
    thread: usize,
    reads_clock: bool,
    mut check: impl FnMut(usize, Timestamp) -> bool,
) -> impl FnMut() -> bool {
    let clock = DefaultClock::new();
    let (mut now, mut calls) = (clock.now(), 0_u64);
    let mut random = fastrand::Rng::with_seed(now.as_nanos() + thread as u64);
    move || {
        calls += 1;
        if reads_clock && calls.is_multiple_of(CHECKS_PER_TIMESTAMP) {
            now = clock.now();
        }
        check(random.usize(..MANY), now)
    }
}

/// Each thread has a million of its own.
fn many_own(limit: Limit) -> Subject {
    let quota = prepared(limit);
    let start = quota.bucket(DefaultClock::new().now());
    let tables: Vec<_> = (0..cores()).map(|_| Mutex::new(vec![start; MANY])).collect();
    Box::new(move |load| {
        run(load, |thread| {
            let (quota, mut buckets) = (&quota, tables[thread].lock().unwrap());
            in_random_order(thread, true, move |index, now| {
                buckets[index].try_acquire(quota, now).is_ok()
            })
        })
    })
}

fn many_atomic(limit: Limit) -> Subject {
    let quota = prepared(limit);
    let start = quota.bucket(DefaultClock::new().now());
    let buckets: Vec<_> = (0..MANY).map(|_| AtomicBucket::from(start)).collect();
    Box::new(move |load| {
        run(load, |thread| {
            in_random_order(thread, true, |index, now| {
                buckets[index].try_acquire(&quota, now).is_ok()
            })
        })
    })
}

fn many_governors(limit: Limit) -> Subject {
    let clock = QuantaClock::default();
    let limiters: Vec<_> = (0..MANY)
        .map(|_| governor::RateLimiter::direct_with_clock(governor_quota(limit), clock.clone()))
        .collect();
    Box::new(move |load| {
        run(load, |thread| {
            in_random_order(thread, false, |index, _| limiters[index].check().is_ok())
        })
    })
}
