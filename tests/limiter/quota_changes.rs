use super::*;

const POLICIES: [&str; 5] =
    ["2/s burst 6", "3/s smooth", "4/s leaky queue 500", "5/s warmup 100ms", "1/s warmup 1h"];

#[test]
fn the_past_is_not_repriced() {
    let (limiter, clock) = limiter("1/s burst 1 initial 0");
    clock.advance(ms(500));
    limiter.set_rate(1000.0).unwrap();
    assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(Duration::from_micros(500))));
}

#[test]
fn a_burst_in_permits_stays_and_any_other_follows_the_rate() {
    for (text, available) in [
        ("10/s burst 4", 4),
        ("10/s", 30),
        ("600/min", 1800),
        ("10/s window 2s", 60),
        ("unlimited", 30),
    ] {
        let (limiter, _) = limiter(text);
        limiter.set_rate(30.0).unwrap();
        assert_eq!(limiter.available(), available, "{text}");
    }
}

#[test]
fn a_debt_that_is_paid_later_keeps_its_time_under_such_a_policy_and_through_zero() {
    for (from, to) in POLICIES
        .into_iter()
        .skip(1)
        .flat_map(|from| POLICIES.into_iter().skip(1).map(move |to| (from, to)))
    {
        for through_zero in [false, true] {
            let (limiter, _) = limiter(from);
            let last_due = (0..20).map(|_| delay(&limiter, 1)).max().unwrap();
            if through_zero {
                limiter.set_quota(Quota::per_second(0)).unwrap();
                limiter.set_quota(Quota::per_minute(0)).unwrap();
            }
            limiter.set_quota(quota(to)).unwrap();
            let wait = delay(&limiter, 1);
            assert!(
                wait >= last_due && wait < last_due + SECOND * 4,
                "{from} to {to}: {wait:?} after {last_due:?}"
            );
            assert_eq!(limiter.quota(), quota(to));
        }
    }
}

#[test]
fn from_zero_is_empty_or_cold_and_from_unlimited_full_or_warm() {
    for (from, stored, second_wait) in
        [("0/s", 0, 1375), ("1/s smooth burst 0", 0, 1375), ("unlimited", 10, 500)]
    {
        let (bucket, warm_up) = (limiter(from).0, limiter(from).0);
        bucket.set_quota(quota("10/s initial 5")).unwrap();
        assert_eq!(bucket.available(), stored, "{from}");
        warm_up.set_quota(quota("2/s warmup 4s")).unwrap();
        assert_eq!(delay(&warm_up, 1), Duration::ZERO);
        assert_close(delay(&warm_up, 1), ms(second_wait), Duration::from_micros(1));
    }
}

#[test]
fn a_cold_store_in_debt_becomes_a_burst_only_once_the_debt_is_paid() {
    let (limiter, clock) = limiter("2/s warmup 4s");
    limiter.try_acquire_n(4).unwrap();
    limiter.set_quota(quota("1/s smooth burst 101")).unwrap();
    clock.advance(ms(3999));
    assert_eq!(limiter.available(), 0);
    clock.advance(ms(2));
    assert_eq!(limiter.available(), 50);
}

#[test]
fn changing_back_and_forth_mints_nothing() {
    let (limiter, _) = limiter("100/s slack 1s");
    assert_eq!(passes(&limiter, 40), 40);
    for rate in [400.0, 200.0, 3.0, 1e9, 100.0].repeat(200) {
        limiter.set_rate(rate).unwrap();
    }
    assert!((59..=60).contains(&passes(&limiter, 100)));
}

#[test]
fn a_change_that_cannot_be_made_changes_nothing() {
    let (limiter, _) = limiter("1/s smooth");
    limiter.try_acquire_n(30 * 86_400).unwrap();
    let error = limiter.set_rate(1e12).unwrap_err().to_string();
    assert_eq!(
        error,
        "a debt that now lasts 2592000s is beyond the horizon of the quota \"1000000000000/s smooth\""
    );
    assert!(limiter.set_rate(f64::NAN).is_err() && limiter.set_rate(f64::INFINITY).is_err());
    assert!(limiter.set_quota(quota("1e12/s warmup 0s")).is_err());
    assert_eq!((limiter.quota(), delay(&limiter, 1)), (quota("1/s smooth"), DAY * 30));
}

#[test]
fn debt_past_the_end_of_the_clock_is_not_forgiven() {
    let (limiter, _) = limiter("1/day smooth burst 4000000000");
    limiter.try_acquire_n(1_000_000).unwrap();
    assert!(limiter.set_rate(1e-5).is_err());
    limiter.set_quota(Quota::unlimited()).unwrap();
    assert_eq!(limiter.try_acquire(), Ok(()));
}

#[test]
fn a_pause_releases_nothing_and_then_no_burst() {
    for text in POLICIES.into_iter().chain(["1000/s slack 1s"]) {
        let (limiter, clock) = limiter(text);
        let _opens_a_lease = limiter.try_acquire();
        limiter.pause_for(DAY).unwrap();
        assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(DAY)), "{text}");
        clock.advance(DAY - Duration::from_nanos(1));
        assert_eq!((passes(&limiter, 1), limiter.available()), (0, 0));
        clock.advance(Duration::from_nanos(1));
        assert_eq!(passes(&limiter, 10), 1, "{text}");
    }
}

#[test]
fn nothing_shortens_a_pause() {
    let (limiter, clock) = limiter("10/s");
    let reservation = limiter.reserve(10).unwrap();
    limiter.pause_for(SECOND * 30).unwrap();
    assert!(!limiter.cancel(reservation));
    limiter.refund(u64::MAX);
    limiter.pause_for(SECOND).unwrap();
    for text in ["1000/s", "0/s", "unlimited"] {
        limiter.set_quota(quota(text)).unwrap();
    }
    assert_eq!((limiter.acquire(), clock.elapsed()), (Ok(SECOND * 30), SECOND * 30));
}

#[test]
fn a_pause_does_not_shorten_debt_or_count_against_a_queue() {
    let (in_debt, _) = limiter("1/s smooth");
    in_debt.try_acquire_n(100).unwrap();
    in_debt.pause_for(SECOND * 30).unwrap();
    assert_eq!(delay(&in_debt, 1), SECOND * 100);

    let (leaky, _) = limiter("1/s leaky queue 1");
    leaky.pause_for(DAY).unwrap();
    assert_eq!([delay(&leaky, 1), delay(&leaky, 1)], [DAY, DAY + SECOND]);
    assert_eq!(refusal(leaky.reserve(1)).0, Reason::QueueFull);
}

#[test]
fn a_pause_of_zero_and_a_needless_resume_change_nothing() {
    let (limiter, _) = limiter("10/s");
    assert_eq!(limiter.pause_for(Duration::ZERO), Ok(()));
    limiter.resume();
    assert_eq!(limiter.available(), 10);
}

#[test]
fn resume_ends_any_pause_and_only_a_quick_quota_loses_by_it() {
    for (text, left) in
        [("1000/day fixed", 600), ("1000/365day", 600), ("1000/min", 1), ("unlimited", u64::MAX)]
    {
        for pause in [DAY / 2, Duration::MAX] {
            let (limiter, clock) = limiter(text);
            limiter.try_acquire_n(400).unwrap();
            limiter.pause_for(pause).unwrap();
            clock.advance(HOUR);
            let wait = (pause < Duration::MAX).then(|| pause - HOUR);
            assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, wait), "{text}");
            limiter.resume();
            assert_eq!(limiter.available(), left, "{text}");
        }
    }
}

#[test]
fn resume_does_not_wait_for_a_reservation_that_was_made_in_the_pause() {
    let (limiter, _) = limiter("10/s");
    limiter.pause_for(HOUR).unwrap();
    assert_eq!([delay(&limiter, 1), delay(&limiter, 1)], [HOUR, HOUR + ms(100)]);
    limiter.resume();
    assert_eq!(passes(&limiter, 10), 1);
}

#[test]
fn a_token_buckets_debt_is_earned_back_at_the_new_rate() {
    for through_zero in [false, true] {
        let (limiter, _) = limiter("1000/s");
        limiter.charge(1_000_000).unwrap();
        if through_zero {
            limiter.set_rate(0.0).unwrap();
        }
        limiter.set_rate(1e8).unwrap();
        assert_eq!(delay(&limiter, 1), Duration::from_nanos(9_990_010));
    }
}

#[test]
fn a_quota_that_counts_calls_takes_one_for_a_request_of_any_cost() {
    let (limiter, _) = limiter("60/min slack 1h counts calls");
    limiter.try_acquire().and(limiter.try_acquire_n(800)).and(limiter.charge(5)).unwrap();
    assert_eq!(delay(&limiter, 800), Duration::ZERO);
    limiter.refund(5);
    assert_eq!(limiter.available(), 57);
}

#[test]
fn a_longer_pause_keeps_later_callers_behind_what_was_reserved_in_it() {
    let (limiter, _) = limiter("1/s burst 2");
    limiter.pause_for(SECOND * 10).unwrap();
    assert_eq!(delay(&limiter, 2), SECOND * 11);
    limiter.pause_for(ms(10_001)).unwrap();
    assert_eq!(delay(&limiter, 2), SECOND * 13);
}

#[test]
fn a_debt_does_not_grow_by_going_to_and_fro_between_policies() {
    let (limiter, _) = limiter("4/s smooth");
    limiter.try_acquire().unwrap();
    for text in ["50/s burst 20", "4/s smooth"].repeat(10) {
        limiter.set_quota(quota(text)).unwrap();
    }
    assert_eq!(delay(&limiter, 1), ms(250));
}
