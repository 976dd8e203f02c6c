use super::*;

#[test]
fn a_charge_goes_into_debt_under_every_policy_and_later_callers_wait_it_out() {
    for (text, wait) in [
        ("10/s", ms(2100)),
        ("10/s smooth", ms(3000)),
        ("10/s warmup 1s", ms(3500)),
        ("10/s leaky queue 2", ms(3000)),
        ("10/s fixed", ms(3000)),
    ] {
        let (limiter, clock) = limiter(text);
        assert_eq!((limiter.charge(30), clock.elapsed()), (Ok(()), Duration::ZERO));
        assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(wait)), "{text}");
        clock.advance(wait);
        assert_eq!(limiter.try_acquire(), Ok(()), "{text}");
    }
}

#[test]
fn a_debt_that_cannot_be_held_changes_nothing() {
    for text in ["10/s", "10/s warmup 1s", "10/s leaky queue 2", "10/day fixed"] {
        let (limiter, _) = limiter(text);
        assert_eq!(refusal(limiter.charge(u64::MAX)), (Reason::BeyondHorizon, None));
        assert_eq!(limiter.try_acquire(), Ok(()), "{text}");
    }
    let (limiter, _) = limiter("1/day");
    limiter.charge(100).unwrap();
    let (reason, wait) = refusal(limiter.charge(100));
    assert!(reason == Reason::BeyondHorizon && (DAY * 30..DAY * 31).contains(&wait.unwrap()));
    assert_eq!(delay(&limiter, 1), DAY * 100);
    limiter.set_rate(0.0).unwrap();
    assert_eq!((refusal(limiter.charge(1)), limiter.charge(0)), ((Reason::ZeroRate, None), Ok(())));
    limiter.set_quota(Quota::unlimited()).unwrap();
    assert_eq!(limiter.charge(u64::MAX), Ok(()));
}

#[test]
fn a_charge_drains_in_a_pause_counts_an_open_lease_and_lasts_through_a_change() {
    let (paused, _) = limiter("10/s");
    paused.pause_for(SECOND * 5).unwrap();
    paused.charge(69).unwrap();
    assert_eq!(delay(&paused, 1), SECOND * 6);

    let (leasing, _) = limiter("10/s burst 100 slack 1s");
    assert_eq!(passes(&leasing, 3), 3);
    leasing.charge(107).unwrap();
    assert_eq!(passes(&leasing, 1), 0);
    leasing.set_rate(1000.0).unwrap();
    assert_eq!(delay(&leasing, 1), ms(11));
}

#[test]
fn a_long_debt_that_is_refunded_does_not_come_back_after_a_long_rest() {
    for rest_days in (100..=170).step_by(10) {
        let (limiter, clock) = limiter("1/s");
        limiter.charge(160 * 86_400).unwrap();
        limiter.refund(u64::MAX);
        clock.advance(DAY * rest_days);
        assert_eq!(passes(&limiter, 5), 1, "{rest_days}");
    }
}

#[test]
fn a_warm_up_in_debt_still_says_that_a_request_is_too_large() {
    let (limiter, _) = limiter("1/s warmup 1s");
    limiter.charge(1).unwrap();
    assert_eq!(refusal(limiter.try_acquire_n(1 << 30)), (Reason::BeyondHorizon, None));
}
