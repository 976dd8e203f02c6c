//! The limiters under test, each set to the same rate and burst.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tickbucket::{Quota, RateLimiter};

use crate::support::{Subject, run};

#[derive(Clone, Copy)]
pub struct Limit {
    pub per_second: f64,
    pub burst: u32,
}

/// A name, and how to make a fresh subject with that limit.
pub type Contender = (&'static str, fn(Limit) -> Subject);

pub const GOVERNOR: Contender = ("governor", governor);
pub const PEERS: [Contender; 3] =
    [("ratelimit", ratelimit), ("better-bucket", better_bucket), ("mutex", mutex)];
pub const BARE_CAS: Contender = ("bare CAS loop", bare_cas);
pub const TSC_READ: Contender = ("TSC read", tsc_read);

/// Threads that share one `limiter`, on cache lines of its own.
pub fn shared<L: Sync + 'static>(
    limiter: L,
    check: impl Fn(&L) -> bool + Copy + Sync + 'static,
) -> Subject {
    let limiter = Box::new(CachePadded::new(limiter));
    Box::new(move |load| {
        let limiter: &L = &limiter;
        run(load, |_| move || check(black_box(limiter)))
    })
}

pub fn quota(limit: Limit) -> Quota {
    Quota::from_rate(limit.per_second).unwrap().with_burst(limit.burst)
}

pub fn tickbucket(limit: Limit) -> Subject {
    shared(RateLimiter::new(quota(limit)), |limiter| limiter.try_acquire().is_ok())
}

/// Handles outrun any rate that the others can be set to, so this one has a thousand times as much.
pub fn tickbucket_handles(limit: Limit) -> Subject {
    through_handles(
        RateLimiter::new(quota(Limit { per_second: limit.per_second * 1000.0, ..limit })),
        1,
    )
}

fn through_handles(limiter: RateLimiter, permits: u64) -> Subject {
    Box::new(move |load| {
        run(load, |_| {
            let mut local = limiter.local();
            // Makes each call read and write the batch, so that the loop cannot be folded away.
            move || black_box(&mut local).try_acquire_n(permits).is_ok()
        })
    })
}

/// Packets under a byte quota, with a burst that lasts the run.
fn bytes() -> RateLimiter {
    RateLimiter::new("10GB/s burst 4e15".parse().unwrap())
}

pub fn packets(_: Limit) -> Subject {
    shared(bytes(), |limiter| limiter.try_acquire_n(black_box(1500)).is_ok())
}

pub fn packets_through_handles(_: Limit) -> Subject {
    through_handles(bytes(), 1500)
}

pub fn with_retry_after(limit: Limit) -> Subject {
    shared(RateLimiter::new(quota(limit)), |limiter| {
        black_box(limiter.try_acquire().map_err(|denied| denied.retry_after())).is_ok()
    })
}

pub fn warming_up(limit: Limit) -> Subject {
    let quota = Quota::warming_up(limit.per_second, Duration::from_secs(86_400)).unwrap();
    shared(RateLimiter::new(quota), |limiter| limiter.try_acquire().is_ok())
}

pub fn rate_zero(limit: Limit) -> Subject {
    tickbucket(Limit { per_second: 0.0, ..limit })
}

pub fn governor_quota(limit: Limit) -> governor::Quota {
    let quota = governor::Quota::with_period(Duration::from_secs_f64(1.0 / limit.per_second));
    quota.unwrap().allow_burst(NonZeroU32::new(limit.burst).unwrap())
}

fn governor(limit: Limit) -> Subject {
    shared(governor::RateLimiter::direct(governor_quota(limit)), |limiter| limiter.check().is_ok())
}

/// The rate as a whole number of permits in a period.
fn whole_rate(limit: Limit) -> (u32, Duration) {
    match limit.per_second {
        1.0.. => (limit.per_second as u32, Duration::from_secs(1)),
        _ => (1, Duration::from_secs_f64(1.0 / limit.per_second)),
    }
}

fn ratelimit(limit: Limit) -> Subject {
    let ((permits, period), burst) = (whole_rate(limit), u64::from(limit.burst));
    let builder = ratelimit::Ratelimiter::builder(permits.into()).period(period);
    shared(builder.max_tokens(burst).initial_available(burst).build().unwrap(), |limiter| {
        limiter.try_wait().is_ok()
    })
}

fn better_bucket(limit: Limit) -> Subject {
    let (permits, period) = whole_rate(limit);
    let builder = better_bucket::Bucket::builder().refill(permits, period);
    shared(builder.capacity(limit.burst).initial(limit.burst).build().unwrap(), |bucket| {
        bucket.try_acquire(1)
    })
}

/// The textbook token bucket behind a lock, on the same clock as ours.
fn mutex(limit: Limit) -> Subject {
    let clock = quanta::Clock::new();
    let bucket = Mutex::new((f64::from(limit.burst), clock.raw()));
    shared((bucket, clock), move |(bucket, clock)| {
        let (stored, last) = &mut *bucket.lock().unwrap();
        let now = clock.raw();
        let earned = clock.delta_as_nanos(*last, now) as f64 * 1e-9 * limit.per_second;
        (*stored, *last) = ((*stored + earned).min(limit.burst.into()), now);
        let granted = *stored >= 1.0;
        *stored -= f64::from(u8::from(granted));
        granted
    })
}

fn bare_cas(_: Limit) -> Subject {
    // Relaxed: the word publishes nothing.
    shared(AtomicU64::new(u64::MAX), |word| {
        word.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    })
}

fn tsc_read(_: Limit) -> Subject {
    shared(quanta::Clock::new(), |clock| clock.raw() > 0)
}
