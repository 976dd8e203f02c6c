use std::collections::HashMap;

use super::*;

#[test]
fn the_whole_allowance_comes_back_at_each_multiple_of_the_period_and_not_before() {
    let (limiter, clock) = limiter("1000/day fixed slack 1h");
    clock.set(DAY * 3 + HOUR * 23);
    assert_eq!(passes(&limiter, 2000), 1000);
    assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(HOUR)));
    assert_eq!(refusal(limiter.reserve(1001)), (Reason::ExceedsBurst, None));
    clock.advance(HOUR - Duration::from_nanos(1));
    assert_eq!(limiter.available(), 0);
    clock.set(DAY * 4);
    assert_eq!(std::iter::from_fn(|| limiter.local().try_acquire().ok()).count(), 1000);
    clock.set(YEAR * 100);
    assert_eq!(passes(&limiter, 2000), 1000);
    clock.set(DAY);
    assert_eq!(passes(&limiter, 1), 0);
}

#[test]
fn no_window_releases_more_than_its_allowance_whatever_is_reserved() {
    for seed in 0..200 {
        let ((limiter, clock), mut random) =
            (limiter("10/s fixed"), fastrand::Rng::with_seed(seed));
        let mut by_window = HashMap::<u64, u64>::new();
        for _ in 0..100 {
            clock.advance(ms(random.u64(..700)));
            let permits = random.u64(1..=10);
            let wait = if random.bool() {
                limiter.try_acquire_n(permits).map(|()| Duration::ZERO)
            } else {
                limiter.reserve(permits).map(|held| held.delay())
            };
            if let Ok(wait) = wait {
                assert!(wait.is_zero() || (clock.elapsed() + wait).subsec_nanos() == 0);
                *by_window.entry((clock.elapsed() + wait).as_secs()).or_default() += permits;
            }
        }
        assert!(
            by_window.len() > 20 && by_window.values().all(|released| *released <= 10),
            "{seed}"
        );
    }
}

#[test]
fn a_pause_keeps_the_allowance_and_a_change_keeps_what_is_used_and_the_period() {
    let (limiter, clock) = limiter("1000/day fixed");
    limiter.try_acquire_n(600).unwrap();
    limiter.pause_for(HOUR).unwrap();
    assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(HOUR)));
    clock.advance(HOUR);
    assert_eq!(limiter.available(), 400);
    limiter.set_rate(2000.0 / 86_400.0).unwrap();
    assert_eq!((limiter.quota(), limiter.available()), (quota("2000/day fixed"), 1400));
    limiter.set_quota(quota("10/s")).unwrap();
    limiter.set_quota(quota("640/h fixed")).unwrap();
    limiter.refund(5);
    assert_eq!((limiter.available(), delay(&limiter, 46)), (45, HOUR));
    limiter.set_rate(1e-8).unwrap();
    assert_eq!(limiter.quota(), quota("1/h fixed"));
}

#[test]
fn an_allowance_is_whole_and_has_no_burst_of_its_own() {
    let daily = Quota::fixed_window(1000, DAY).unwrap();
    assert_eq!((daily.to_string().as_str(), daily.burst()), ("1000/day fixed", 1000.0));
    assert_eq!(refusal(limiter("0/day fixed").0.try_acquire()), (Reason::ZeroRate, None));
    for (text, cause) in [
        ("2.5/s fixed", "whole number"),
        ("5/s fixed burst 2", "no burst"),
        ("5/s fixed smooth", "choose one"),
        ("unlimited fixed", "no policy"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        Quota::fixed_window(u64::MAX, YEAR).is_err()
            && Quota::fixed_window(1, Duration::ZERO).is_err()
    );
}

#[test]
fn a_change_to_the_same_window_keeps_the_rest_of_the_next() {
    let (limiter, clock) = limiter("1000/day fixed");
    limiter.charge(1001).unwrap();
    limiter.set_quota(limiter.quota()).unwrap();
    clock.advance(DAY);
    assert_eq!(limiter.available(), 999);
}

#[test]
fn a_windows_debt_holds_under_a_steady_quota_or_a_longer_window() {
    for (to, wait) in [("60/min", SECOND * 2), ("60/day fixed", DAY)] {
        let (limiter, _) = limiter("60/min fixed");
        limiter.charge(61).unwrap();
        limiter.set_quota(quota(to)).unwrap();
        assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(wait)), "{to}");
    }
}

#[test]
fn what_a_window_has_used_lasts_through_any_other_quota() {
    for between in ["0/s", "unlimited", "1000/day fixed"] {
        let (limiter, clock) = limiter("5000/day fixed");
        limiter.try_acquire_n(3000).unwrap();
        limiter.set_quota(quota(between)).unwrap();
        clock.advance(SECOND);
        limiter.set_quota(quota("5000/day fixed")).unwrap();
        assert_eq!(limiter.available(), 2000, "{between}");
    }
}

#[test]
fn a_smaller_window_owes_only_what_the_larger_one_owed() {
    let (limiter, clock) = limiter("5000/day fixed");
    limiter.charge(5001).unwrap();
    limiter.set_quota(quota("1000/day fixed")).unwrap();
    assert_eq!(limiter.available(), 0);
    clock.advance(DAY);
    assert_eq!(limiter.available(), 999);
    limiter.set_quota(quota("5000/day fixed")).unwrap();
    assert_eq!(limiter.available(), 4999);
}

#[test]
fn a_refund_after_a_cut_first_pays_for_what_was_used_beyond_it() {
    let (limiter, _) = limiter("40/h fixed");
    limiter.try_acquire_n(20).unwrap();
    limiter.set_quota(quota("8/h fixed")).unwrap();
    for (refund, available) in [(2, 0), (9, 0), (3, 2)] {
        limiter.refund(refund);
        assert_eq!(limiter.available(), available);
    }
}
