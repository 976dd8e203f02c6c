//! Where windows begin, against the table that `boundaries.py` derives with Python's zoneinfo.

use tickbucket::{Bucket, Timestamp};

use super::*;

const NANOSECOND: Duration = Duration::from_nanos(1);

/// Each row's quota, which allows 10 in a window, and the starts of its consecutive windows.
fn table() -> impl Iterator<Item = (&'static str, Vec<Duration>)> {
    include_str!("boundaries.tsv").lines().map(|line| {
        let [_covers, text, starts] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line:?} does not have three columns")
        };
        (text, starts.split(' ').map(|start| Duration::from_secs(start.parse().unwrap())).collect())
    })
}

/// Spends each window of each row through the function that `make` returns for a quota and a clock.
/// The allowance must come back at the next start, and not a nanosecond before.
fn check_table<F: FnMut(u64) -> Result<(), Denied>>(make: impl Fn(Quota, ManualClock) -> F) {
    for (text, mut starts) in table() {
        // A skipped day begins when the next day does.
        starts.dedup();
        let clock = clock_at(starts[0]);
        let mut take = make(quota(text), clock.clone());
        for (&start, &end) in starts.iter().zip(&starts[1..]) {
            clock.set(start);
            assert_eq!(take(10), Ok(()), "{text} at {start:?}");
            assert_eq!(retry_after(take(1)), end - start, "{text} at {start:?}");
            clock.set(end - NANOSECOND);
            assert_eq!(retry_after(take(1)), NANOSECOND, "{text} before {end:?}");
        }
    }
}

#[test]
fn a_rate_limiter_refills_at_each_start() {
    check_table(|quota, clock| {
        let limiter = RateLimiter::with_clock(quota, clock);
        move |permits| limiter.try_acquire_n(permits)
    });
}

#[test]
fn a_bucket_refills_at_each_start() {
    check_table(|quota, clock| {
        let (quota, mut bucket) = (quota.prepare().unwrap(), Bucket::full());
        move |permits| bucket.try_acquire_n(&quota, permits, clock.elapsed().into())
    });
}

#[cfg(feature = "keyed")]
#[test]
fn a_key_refills_at_each_start() {
    check_table(|quota, clock| {
        let limiter = tickbucket::KeyedLimiter::<u8, _>::with_clock(quota, clock).unwrap();
        move |permits| limiter.try_acquire_n(&7, permits)
    });
}

#[cfg(feature = "keyed")]
#[test]
fn a_key_on_a_plan_refills_at_each_start() {
    check_table(|quota, clock| {
        let plan = tickbucket::Plan::new([Quota::per_second(1000), quota]).unwrap();
        let limiter = tickbucket::PlanLimiter::<u8, _>::with_clock(clock);
        move |permits| limiter.try_acquire_n(&7, &plan, permits)
    });
}

#[test]
fn a_debt_ends_as_many_windows_later_as_it_has_allowances() {
    for (text, starts) in table() {
        for (windows, &end) in (1..).zip(&starts[1..]) {
            let (limiter, clock) = limiter_at(text, starts[0] + HOUR);
            limiter.charge(10 * windows).unwrap();
            assert_eq!(retry_after(limiter.try_acquire()), end - clock.elapsed(), "{text}");
            clock.set(end);
            assert_eq!(limiter.available(), 10, "{text}");
        }
    }
}

#[test]
fn each_row_is_written_as_it_was_read() {
    assert!(table().count() > 20);
    table().for_each(|(text, _)| assert_eq!(quota(text).to_string(), text));
}

#[test]
fn the_first_and_the_last_timestamps_have_a_window() {
    let extremes = [
        "1M/100years fixed from 2399-12-31T23:59:59 in Etc/GMT+12",
        "1M/36525days fixed from 1900-01-01 in Pacific/Kiritimati",
    ];
    for text in table().map(|(text, _)| text).chain(extremes) {
        let prepared = quota(text).prepare().unwrap();
        let allowance = quota(text).burst() as u64;
        for nanos in [0, 1, u64::MAX / 2, u64::MAX] {
            let (mut bucket, now) = (Bucket::full(), Timestamp::from_nanos(nanos));
            bucket.try_acquire_n(&prepared, allowance, now).unwrap();
            let wait = retry_after(bucket.try_acquire(&prepared, now));
            assert!(wait > Duration::ZERO && wait <= DAY * 36_526, "{text} at {nanos}: {wait:?}");
            if let Some(then) = nanos.checked_add(wait.as_nanos() as u64) {
                assert_eq!(bucket.available(&prepared, Timestamp::from_nanos(then - 1)), 0);
                assert_eq!(bucket.available(&prepared, Timestamp::from_nanos(then)), allowance);
            }
        }
    }
}
