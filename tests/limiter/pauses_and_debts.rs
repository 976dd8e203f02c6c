//! The edges of a pause, and what a change of quota makes of a pause or a debt.

use super::*;

#[test]
fn a_pause_of_over_a_century_has_no_end() {
    let century = DAY * 36_525;
    for (pause, told) in [(century, Some(century)), (century + SECOND, None)] {
        let (limiter, _) = limiter("1/s");
        limiter.pause_for(pause).unwrap();
        assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, told));
    }
}

#[test]
fn a_pause_takes_the_burst_only_of_a_quota_that_refills_within_a_minute() {
    for (text, left) in [("1/s burst 60", 1), ("1/s burst 61", 61)] {
        let (limiter, clock) = limiter(text);
        limiter.pause_for(SECOND).unwrap();
        clock.advance(SECOND);
        assert_eq!(limiter.available(), left, "{text}");
    }
}

#[test]
fn what_a_pause_took_from_the_burst_is_not_carried_to_a_slower_quota() {
    let (limiter, clock) = limiter("10/s");
    limiter.pause_for(SECOND).unwrap();
    clock.advance(SECOND);
    limiter.set_quota(quota("1000/day")).unwrap();
    assert_eq!(limiter.available(), 1000);
}

#[test]
fn a_reservation_can_be_cancelled_in_a_pause_that_ends_no_later_than_the_bucket_fills() {
    for used in [1, 10] {
        let (limiter, _) = limiter("1/s");
        limiter.charge(used).and(limiter.pause_for(SECOND)).unwrap();
        assert!(limiter.cancel(limiter.reserve(1).unwrap()), "{used}");
    }
}

#[test]
fn a_warm_up_pays_for_a_charge_during_its_pause() {
    let (limiter, _) = limiter("10/s warmup 0s");
    limiter.pause_for(SECOND * 30).and(limiter.charge(5)).unwrap();
    assert_eq!(refusal(limiter.try_acquire()).1, Some(SECOND * 30));
}

#[test]
fn a_full_bucket_is_empty_after_a_rate_of_zero() {
    let (limiter, _) = limiter("10/s");
    limiter.set_quota(quota("0/s")).and(limiter.set_quota(quota("10/s"))).unwrap();
    assert_eq!(limiter.available(), 0);
}

#[test]
fn a_debt_stays_in_permits_when_the_quota_comes_to_pay_later() {
    let (limiter, _) = limiter("10/s");
    limiter.charge(20).unwrap();
    limiter.set_quota(quota("1/s smooth")).unwrap();
    assert_eq!(delay(&limiter, 1), SECOND * 10);
}

#[test]
fn a_change_is_refused_if_its_debt_would_outlast_the_clock() {
    for (days_left, is_ok) in [(11, true), (9, false)] {
        let (limiter, clock) = limiter("10/s");
        clock.set(Duration::from_nanos(u64::MAX) - DAY * days_left);
        limiter.charge(20).unwrap();
        assert_eq!(limiter.set_quota(quota("1/day")).is_ok(), is_ok, "{days_left}");
    }
}

#[test]
fn a_reservation_gives_up_the_rest_of_a_later_window_that_it_does_not_fit_in() {
    let (limiter, _) = limiter("10/s fixed");
    let delays = [10, 7, 7, 3, 1].map(|permits| delay(&limiter, permits).as_secs());
    assert_eq!(delays, [0, 1, 2, 2, 3]);
}
