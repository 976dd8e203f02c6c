//! The verbs of a `RateLimiter` under a calendar.

use std::thread;
use std::time::SystemTime;

use tickbucket::{Bucket, Reason};

use super::*;

#[test]
fn waits_fill_one_month_after_another() {
    let (limiter, _) = limiter_at("10/month fixed", NEW_YEAR);
    let delays = [10, 6, 6, 4].map(|permits| limiter.reserve(permits).unwrap().delay());
    assert_eq!(delays, [0, 31, 59, 59].map(|days| DAY * days));
    assert_eq!(limiter.try_acquire_n(11).unwrap_err().reason(), Reason::ExceedsBurst);
    assert_eq!(limiter.charge(20_000).unwrap_err().reason(), Reason::BeyondHorizon);
}

#[test]
fn set_rate_changes_the_allowance_and_keeps_the_boundaries() {
    let (limiter, _) = limiter_at("100/month fixed from 2027-01-15 in Asia/Tokyo", NEW_YEAR);
    let rate = limiter.quota().rate();
    for (factor, allowance) in [(2.0, 200), (0.0, 0), (1.0, 100)] {
        limiter.set_rate(rate * factor).unwrap();
        let expected = format!("{allowance}/month fixed from 2027-01-15 in Asia/Tokyo");
        assert_eq!(limiter.quota(), quota(&expected));
    }
    limiter.try_acquire_n(100).unwrap();
    assert_eq!(retry_after(limiter.try_acquire()), DAY * 14 - HOUR * 9);
}

#[test]
fn set_quota_keeps_the_permits_used_between_calendars_and_other_policies() {
    let (limiter, _) = limiter_at("100/month fixed", NEW_YEAR + DAY * 3);
    limiter.try_acquire_n(75).unwrap();
    for (text, left) in [
        ("200/month fixed from 2027-01-03", 125),
        ("100/min", 25),
        ("80/day fixed", 5),
        ("76/day fixed in America/New_York", 1),
    ] {
        limiter.set_quota(quota(text)).unwrap();
        assert_eq!(limiter.available(), left, "{text}");
    }
    assert_eq!(retry_after(limiter.try_acquire_n(2)), HOUR * 5);
}

#[test]
fn a_debt_that_spans_months_outlasts_a_change_of_quota() {
    let (limiter, clock) = limiter_at("10/month fixed", NEW_YEAR);
    limiter.charge(34).unwrap();
    limiter.set_quota(quota("15/month fixed")).unwrap();
    assert_eq!(retry_after(limiter.try_acquire()), DAY * 59);
    clock.advance(DAY * 59);
    assert_eq!(limiter.available(), 11);
}

#[test]
fn a_pause_keeps_what_is_left_or_ends_in_a_new_month() {
    let (limiter, clock) = limiter_at("10/month fixed", NEW_YEAR);
    limiter.try_acquire_n(7).unwrap();
    for (days, left) in [(30, 3), (2, 10)] {
        limiter.pause_for(DAY * days).unwrap();
        assert_eq!(retry_after(limiter.try_acquire()), DAY * days);
        clock.advance(DAY * days);
        assert_eq!(limiter.available(), left);
    }
}

#[test]
fn a_clock_that_steps_back_over_a_boundary_mints_nothing() {
    let (limiter, clock) = limiter_at("10/month fixed", NEW_YEAR);
    limiter.try_acquire_n(10).unwrap();
    clock.set(NEW_YEAR - HOUR);
    assert_eq!(retry_after(limiter.try_acquire()), DAY * 31 + HOUR);
}

#[test]
fn a_bucket_takes_its_use_to_another_billing_date() {
    let [first, tenth] = ["10/month fixed", "20/month fixed from 2027-01-10"]
        .map(|text| quota(text).prepare().unwrap());
    let (mut bucket, now) = (Bucket::full(), NEW_YEAR.into());
    bucket.try_acquire_n(&first, 7, now).unwrap();
    bucket.convert(&first, &tenth, now);
    assert_eq!(retry_after(bucket.try_acquire_n(&tenth, 14, now)), DAY * 9);
    assert_eq!(bucket.available(&tenth, now), 13);
}

#[test]
fn checks_that_race_changes_of_calendar_share_one_allowance() {
    let texts = ["1024/month fixed", "1024/day fixed", "1024/week fixed in Asia/Kathmandu"];
    let (limiter, _) = limiter_at(texts[0], NEW_YEAR);
    let check = || (0..3000).filter(|_| limiter.try_acquire().is_ok()).count();
    let granted = thread::scope(|scope| {
        let checkers = [scope.spawn(check), scope.spawn(check)];
        let quotas = texts.map(quota).into_iter().cycle();
        quotas.take(3000).for_each(|quota| limiter.set_quota(quota).unwrap());
        checkers.map(|checker| checker.join().unwrap())
    });
    assert_eq!(granted.iter().sum::<usize>(), 1024);
}

#[test]
fn the_default_clock_counts_as_unix_time() {
    let limiter = RateLimiter::new(quota("1/day fixed in Asia/Kathmandu"));
    limiter.charge(2).unwrap();
    let end = SystemTime::UNIX_EPOCH.elapsed().unwrap() + retry_after(limiter.try_acquire());
    // Midnight in Kathmandu is 18:15 UTC.
    assert!((end.as_secs() % DAY.as_secs()).abs_diff(18 * 3600 + 15 * 60) < 30, "{end:?}");
}
