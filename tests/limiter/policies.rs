use super::*;

#[test]
fn a_drained_bucket_holds_exactly_what_it_has_earned() {
    for start_nanos in [0, 1, 123_456_789] {
        let (limiter, clock) = limiter("3/s");
        clock.advance(Duration::from_nanos(start_nanos));
        assert_eq!(passes(&limiter, 10), 3);
        clock.advance(SECOND);
        assert_eq!(passes(&limiter, 10), 3);
    }
}

#[test]
fn a_rate_of_zero_refuses_for_good() {
    for text in ["0/s", "0/s burst 5", "0/s smooth", "0/s leaky queue 3", "0/s warmup 1s"] {
        let (limiter, clock) = limiter(text);
        clock.advance(YEAR);
        limiter.refund(5);
        assert_eq!(refusal(limiter.try_acquire()), (Reason::ZeroRate, None));
        assert_eq!(refusal(limiter.acquire()), (Reason::ZeroRate, None));
        assert_eq!((limiter.available(), limiter.try_acquire_up_to(5)), (0, 0));
    }
}

#[test]
fn unlimited_grants_everything() {
    let (limiter, _) = limiter("unlimited");
    assert_eq!(limiter.try_acquire_n(u64::MAX), Ok(()));
    assert_eq!(limiter.acquire_n(u64::MAX), Ok(Duration::ZERO));
    assert_eq!((limiter.try_acquire_up_to(7), limiter.available()), (7, u64::MAX));
    assert!(limiter.cancel(limiter.reserve(3).unwrap()));
}

#[test]
fn no_permits_always_pass_and_change_nothing() {
    for text in ["0/s", "1/s", "1/s smooth", "1/s leaky queue 0", "1/s warmup 1s"] {
        let (limiter, _) = limiter(text);
        let _ = limiter.try_acquire();
        let before = refusal(limiter.try_acquire());
        assert_eq!((limiter.try_acquire_n(0), limiter.acquire_n(0)), (Ok(()), Ok(Duration::ZERO)));
        assert_eq!((delay(&limiter, 0), limiter.try_acquire_up_to(0)), (Duration::ZERO, 0));
        assert_eq!(refusal(limiter.try_acquire()), before);
    }
}

#[test]
fn the_largest_arguments_do_not_overflow() {
    let reasons = [
        ("1/s", Reason::ExceedsBurst),
        ("1e12/s smooth", Reason::BeyondHorizon),
        ("1/s warmup 1s", Reason::BeyondHorizon),
        ("1/s leaky queue 3", Reason::QueueFull),
    ];
    for (text, reason) in reasons {
        let (limiter, clock) = limiter(text);
        assert_eq!(refusal(limiter.try_acquire_n(u64::MAX)), (reason, None));
        assert_eq!(refusal(limiter.acquire_within(u64::MAX, Duration::MAX)), (reason, None));
        assert!((0..3).all(|_| limiter.acquire_within(1, Duration::MAX).is_ok()));
        limiter.refund(u64::MAX);
        clock.advance(Duration::MAX);
        assert_eq!(limiter.try_acquire(), Ok(()));
    }
}

#[test]
fn the_burst_comes_on_top_of_the_rate() {
    let (limiter, clock) = limiter("60/min");
    assert_eq!(greedy(&limiter, &clock, 1, SECOND * 60 - Duration::from_nanos(1)), 119);
}

#[test]
fn at_most_holds_in_every_window_and_wastes_none() {
    for burst in [1, 2, 10, 60] {
        let clock = ManualClock::new();
        let limiter =
            RateLimiter::with_clock(Quota::at_most(60, SECOND * 60, burst).unwrap(), clock.clone());
        let times: Vec<Duration> =
            (0..300).map(|_| limiter.acquire().map(|_| clock.elapsed()).unwrap()).collect();
        assert!(
            times.windows(61).all(|window| window[60] - window[0] > SECOND * 60),
            "burst {burst}"
        );
        assert!(times[59] < SECOND * 60, "burst {burst}");
    }
}

#[test]
fn the_turn_of_a_second_brings_no_new_burst() {
    let (limiter, clock) = limiter("10/s");
    assert_eq!(passes(&limiter, 1), 1);
    clock.set(ms(999));
    assert_eq!(passes(&limiter, 9), 9);
    clock.set(SECOND);
    assert_eq!(passes(&limiter, 10), 1);
}

#[test]
fn any_idleness_leaves_exactly_the_burst() {
    let turn = Duration::from_nanos(1 << 54);
    let spells = [
        SECOND * 60,
        ms((1 << 32) + 5),
        YEAR * 10,
        YEAR * 100,
        turn - SECOND,
        turn,
        turn + SECOND,
        turn * 1024 / 2,
    ];
    for (text, expected) in [
        ("1/s burst 5", 5),
        ("1/s smooth burst 5", 6),
        ("1e12/s burst 5", 5),
        ("1/s burst 8 slack 9s", 8),
    ] {
        for idle in spells {
            let (limiter, clock) = limiter(text);
            limiter.try_acquire().unwrap();
            clock.advance(idle);
            assert_eq!(passes(&limiter, 20), expected, "{text} after {idle:?}");
        }
    }
}

#[test]
fn a_century_of_use_keeps_the_rate() {
    let (limiter, clock) = limiter("3/day initial 0");
    assert_eq!(greedy(&limiter, &clock, 3, DAY * 36_525), 3 * 36_525);
}

#[test]
fn a_slow_limiter_on_an_old_clock_starts_full() {
    let clock = ManualClock::new();
    clock.set(YEAR);
    let limiter = RateLimiter::with_clock(quota("0.0001/s burst 1"), clock);
    assert_eq!(limiter.acquire(), Ok(Duration::ZERO));
    assert_eq!(limiter.acquire(), Ok(SECOND * 10_000));
}

#[test]
fn a_request_over_the_burst_is_refused_at_once() {
    let (limiter, clock) = limiter("20/s");
    assert_eq!(refusal(limiter.acquire_n(200)), (Reason::ExceedsBurst, None));
    assert_eq!((clock.elapsed(), limiter.available()), (Duration::ZERO, 20));
}

#[test]
fn paying_later_makes_the_next_caller_wait() {
    let (limiter, _) = limiter("5/s smooth");
    assert_eq!(limiter.try_acquire_n(5000), Ok(()));
    assert_eq!(limiter.acquire(), Ok(SECOND * 1000));
}

#[test]
fn paying_later_with_no_burst_spaces_calls_evenly() {
    let (limiter, clock) = limiter("4/s smooth burst 0");
    clock.advance(DAY);
    assert_eq!([(); 3].map(|()| limiter.acquire().unwrap()), [ms(0), ms(250), ms(250)]);
}

#[test]
fn a_leaky_bucket_stores_nothing_and_bounds_its_queue() {
    let (limiter, clock) = limiter("10/s leaky queue 3");
    clock.advance(DAY);
    assert_eq!(limiter.available(), 0);
    assert_eq!([(); 4].map(|()| delay(&limiter, 1)), [ms(0), ms(100), ms(200), ms(300)]);
    assert_eq!(refusal(limiter.reserve(1)), (Reason::QueueFull, Some(ms(100))));
    assert_eq!(refusal(limiter.try_acquire()), (Reason::NotYet, Some(ms(400))));
    clock.advance(ms(100));
    assert_eq!(refusal(limiter.reserve(2)), (Reason::QueueFull, Some(ms(100))));
    assert_eq!(delay(&limiter, 1), ms(300));
}

#[test]
fn the_configured_rate_is_delivered_also_after_a_change() {
    let rates = [
        (150_000, 1),
        (600_000, 3),
        (2_000_000, 100),
        (150_000_000, 1500),
        (2_000_000_000, 65_536),
        (1_000_000_000_000, 1 << 30),
    ];
    for (rate, request) in rates {
        for settings in ["initial 0", "smooth", "warmup 0s", "leaky queue 4000000000"] {
            let (made, changed) =
                (limiter(&format!("{rate}/s {settings}")), limiter(&format!("7/s {settings}")));
            changed.0.set_rate(rate as f64).unwrap();
            for (limiter, clock) in [made, changed] {
                let granted = greedy(&limiter, &clock, request, SECOND / 10);
                assert!(
                    granted.abs_diff(rate / 10) <= request,
                    "{granted} in 0.1 s at {rate}/s {settings}"
                );
            }
        }
    }
}

#[test]
fn polling_loses_no_fraction_of_a_permit() {
    let (limiter, clock) = limiter("0.5/s initial 0");
    let granted = (0..1_333_334)
        .filter(|_| (clock.advance(Duration::from_micros(3)), limiter.try_acquire()).1.is_ok());
    assert_eq!(granted.count(), 2);
}

#[test]
fn a_rate_that_no_float_holds_is_not_short() {
    for (per_second, seconds, expected) in [(0.3, 10, 3), (1.0 / 3.0, 3, 1), (0.7, 10, 7)] {
        let clock = ManualClock::new();
        let quota = Quota::from_rate(per_second).unwrap().with_burst(10).with_initial(0);
        let limiter = RateLimiter::with_clock(quota, clock.clone());
        clock.advance(SECOND * seconds);
        assert_eq!(limiter.available(), expected);
    }
}

#[test]
fn a_clock_that_steps_back_delays_and_mints_nothing() {
    for (text, interval) in [
        ("10/s", ms(100)),
        ("10/s slack 1s", ms(100)),
        ("1e12/s burst 1000", Duration::from_nanos(1)),
    ] {
        for step in [ms(1), SECOND * 10, DAY * 200] {
            let (limiter, clock) = limiter(text);
            clock.set(YEAR);
            while limiter.try_acquire().is_ok() {}
            clock.set(YEAR - step);
            assert_eq!(
                refusal(limiter.try_acquire()),
                (Reason::NotYet, Some(step + interval)),
                "{text}"
            );
            clock.set(YEAR);
            assert_eq!(passes(&limiter, 1), 0);
        }
    }
}

#[test]
fn a_refund_while_the_clock_is_far_back_does_not_wrap_into_debt() {
    let (limiter, clock) = limiter("1/s burst 5");
    clock.set(YEAR * 10);
    limiter.try_acquire().unwrap();
    clock.set(YEAR);
    limiter.refund(u64::MAX);
    clock.set(YEAR * 10);
    assert_eq!(limiter.available(), 5);
}

#[test]
fn a_retry_passes_exactly_when_told() {
    for text in [
        "5/s burst 1",
        "3/s burst 1",
        "7/h burst 1",
        "0.3/s smooth",
        "700000000/s burst 1",
        "9/s warmup 600s",
    ] {
        let (limiter, clock) = limiter(text);
        limiter.try_acquire().unwrap();
        for _ in 0..50 {
            let wait = refusal(limiter.try_acquire()).1.unwrap();
            clock.advance(wait - Duration::from_nanos(1));
            assert!(limiter.try_acquire().is_err(), "{text}");
            clock.advance(Duration::from_nanos(1));
            assert!(limiter.try_acquire().is_ok(), "{text}");
        }
    }
}

#[test]
fn looking_takes_nothing() {
    let (limiter, _) = limiter("1/s burst 5");
    limiter.try_acquire_n(2).unwrap();
    assert!((0..100).all(|_| limiter.available() == 3));
    assert_eq!(passes(&limiter, 5), 3);
}

#[test]
fn a_short_wait_is_not_stretched() {
    let (limiter, clock) = limiter("1000/s initial 0");
    assert_eq!((limiter.acquire(), clock.elapsed()), (Ok(ms(1)), ms(1)));
}

#[test]
fn a_lease_is_a_quarter_of_the_burst_the_slack_or_255() {
    // Leased permits count as taken when the lease closes, so these are missing after any wait.
    for (text, lease) in [
        ("1/s burst 40 slack 1h", 10),
        ("1/s burst 40 slack 7s", 7),
        ("1/s burst 4000 slack 1h", 255),
        ("1/s burst 40", 0),
    ] {
        let (limiter, clock) = limiter(text);
        let burst = limiter.available();
        assert_eq!(passes(&limiter, 1 + lease), 1 + lease);
        clock.advance(DAY);
        assert_eq!(limiter.available(), burst - lease as u64, "{text}");
        clock.advance(SECOND * lease as u32);
        assert_eq!(limiter.available(), burst, "{text}");
    }
}

#[test]
fn a_refusal_closes_the_lease_so_that_its_hint_comes_true() {
    let (limiter, clock) = limiter("1/s burst 8 slack 2s");
    assert_eq!(passes(&limiter, 3), 3);
    clock.advance(DAY);
    assert_eq!(refusal(limiter.try_acquire_n(8)), (Reason::NotYet, Some(SECOND * 2)));
    clock.advance(SECOND * 2);
    assert_eq!(limiter.try_acquire_n(8), Ok(()));
}

#[test]
fn errors_and_debug_output_say_what_matters() {
    let (limiter, _) = limiter("5/s burst 1");
    let reservation = limiter.reserve(1).unwrap();
    let denied = limiter.try_acquire().unwrap_err();
    assert_eq!(denied.to_string(), "rate limited: not yet; retry after 200ms");
    assert_eq!(
        format!("{denied:?}"),
        "Denied { reason: NotYet, retry_after: Some(200ms), quota_index: None, is_fallback: false }"
    );
    assert_eq!(Err(denied), limiter.try_acquire());
    assert_ne!(Err(denied), limiter.try_acquire_n(2));
    assert_eq!(
        limiter.try_acquire_n(2).unwrap_err().to_string(),
        "rate limited: the request exceeds the burst"
    );
    assert_eq!(format!("{reservation:?}"), "Reservation { permits: 1, delay: 0ns, .. }");
    assert_eq!(
        format!("{limiter:?}"),
        "RateLimiter { quota: Quota(5/s burst 1), available: 0, clock: ManualClock(0ns), .. }"
    );
}
