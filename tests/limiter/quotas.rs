use tickbucket::QuotaError;

use super::*;

#[track_caller]
fn assert_names(result: Result<Quota, QuotaError>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_bad_rate_is_named_with_its_range() {
    for rate in [f64::NAN, -1.0, f64::INFINITY, 1e-13, 1.1e12] {
        for result in [
            Quota::from_rate(rate),
            Quota::smooth(rate),
            Quota::leaky(rate, 1),
            Quota::warming_up(rate, SECOND),
        ] {
            assert_names(result, &["rate", &format!("{rate:?}"), "from 1e-8 to 1e12"]);
        }
    }
    assert_names(Quota::new(u64::MAX, SECOND), &["rate", "1e12"]);
}

#[test]
fn other_bad_settings_are_named_with_their_ranges() {
    let (bucket, warm_up) = (Quota::per_second(1), Quota::warming_up(1.0, SECOND).unwrap());
    assert_names(Quota::new(1, Duration::ZERO), &["period 0ns", "from 1 ns to 100 years"]);
    assert_names(Quota::at_most(1, Duration::MAX, 1), &["period", "100 years"]);
    assert_names(Quota::at_most(5, SECOND, 6), &["burst 6", "from 1 to the 5"]);
    assert_names(Quota::at_most(5, SECOND, 0), &["burst 0", "from 1 to the 5"]);
    assert_names(Quota::new(1 << 60, YEAR), &["burst", "at most 4503599627370496"]);
    assert_names(
        bucket.try_with_burst(u64::MAX),
        &["burst 18446744073709551615", "at most 4503599627370496"],
    );
    assert_names(quota("1e-8/s").try_with_burst(1 << 40), &["burst", "at most 5764607523"]);
    assert_names(bucket.with_burst_window(Duration::MAX), &["burst window", "100 years"]);
    assert_names(
        Quota::warming_up(1e6, SECOND * 600),
        &["warm-up period 600s", "at most 536.870912 s"],
    );
    assert_names(Quota::warming_up(0.0, Duration::MAX), &["warm-up period", "100 years"]);
    for factor in [f64::NAN, 0.5, f64::INFINITY] {
        assert_names(warm_up.with_cold_factor(factor), &["cold factor", "from 1 to 1000"]);
    }
    assert_names(bucket.with_cold_factor(2.0), &["needs a warm-up"]);
    assert_names(warm_up.try_with_burst(2), &["no burst"]);
}

#[test]
fn modifiers_commute() {
    for base in ["7/min", "7/s smooth", "at most 7/s burst 2", "unlimited"].map(quota) {
        assert_eq!(
            base.with_burst(3).with_initial(9).with_slack(ms(1)),
            base.with_slack(ms(1)).with_initial(9).with_burst(3)
        );
    }
    assert_eq!(limiter("1/s initial 9 burst 3").0.available(), 3);
}

#[test]
fn the_rate_and_the_burst_can_be_read_back() {
    let cases = [
        ("90/min", 1.5, 90.0),
        ("0.5/s", 0.5, 1.0),
        ("0.5/s smooth", 0.5, 0.5),
        ("2/s leaky queue 5", 2.0, 0.0),
        ("0/s burst 3", 0.0, 0.0),
    ];
    for (text, rate, burst) in
        cases.into_iter().chain([("unlimited", f64::INFINITY, f64::INFINITY)])
    {
        assert_eq!((quota(text).rate(), quota(text).burst()), (rate, burst), "{text}");
    }
}

#[test]
fn the_rate_holds_to_a_part_in_a_million_at_the_ends_of_the_range() {
    for text in [
        "1/365d",
        "1e-8/s burst 4294967295",
        "1/day burst 4294967295",
        "1e12/s burst 4503599627370496",
    ] {
        let (limiter, _) = limiter(&format!("{text} initial 0"));
        let burst = limiter.quota().burst();
        let seconds = refusal(limiter.try_acquire_n(burst as u64)).1.unwrap().as_secs_f64();
        assert!((burst / seconds / limiter.quota().rate() - 1.0).abs() < 1e-6, "{text}");
    }
}

/// The most that a greedy caller gets in a minute, once the limiter has filled.
fn busiest_minute(limiter: &Limiter, clock: &ManualClock) -> u64 {
    clock.advance(DAY);
    greedy(limiter, clock, 1, SECOND * 60)
}

#[test]
fn at_most_keeps_its_cap_under_another_burst() {
    let capped = quota("at most 60/min burst 10");
    for (burst, kept) in [(1, 1), (30, 30), (60, 60), (1000, 60)] {
        let (limiter, clock) = limiter(&capped.with_burst(burst).to_string());
        assert_eq!(limiter.quota(), Quota::at_most(60, SECOND * 60, kept).unwrap());
        assert_eq!(busiest_minute(&limiter, &clock), 60);
    }
    assert_eq!(capped.with_burst(0).with_burst(60).rate(), 0.0);
    assert_eq!(capped.try_with_burst(30), Ok(capped.with_burst(30)));
    assert_names(capped.try_with_burst(61), &["burst 61", "from 1 to the 60"]);
    assert_names(capped.with_burst_window(SECOND), &["at most", "window"]);
}

#[test]
fn a_new_rate_moves_the_cap_of_at_most() {
    let (limiter, clock) = limiter("at most 60/min burst 10");
    for (rate, cap) in [(1.0, 60), (2.0, 120), (0.0, 0), (0.5, 30)] {
        limiter.set_rate(rate).unwrap();
        assert_eq!(limiter.quota().to_string(), format!("at most {cap}/min burst 10"));
        assert_eq!(limiter.quota().to_string().parse(), Ok(limiter.quota()));
        assert_eq!(busiest_minute(&limiter, &clock), cap);
    }
    let message = limiter.set_rate(0.1).unwrap_err().to_string();
    assert!(message.contains("burst 10") && message.contains("the 6 permits"), "{message}");
    assert_eq!(limiter.quota().permits(), 30.0);
}

#[test]
fn at_most_keeps_its_cap_at_any_period() {
    let mut random = fastrand::Rng::with_seed(1);
    // The second is one whose stretched period is round.
    let awkward = [SECOND / 3, ms(999_998), ms(1), Duration::from_nanos(1)];
    let others =
        (0..1000).map(|_| Duration::from_nanos(1 + (random.u64(..1 << 50) >> random.u32(..50))));
    for period in awkward.into_iter().chain(others) {
        let capped = |cap, burst| Quota::at_most(cap, period, burst).unwrap();
        assert_eq!(capped(60, 10).with_burst(60), capped(60, 60));
        for original in [capped(60, 10), capped(0, 10), capped(60, 10).with_burst(0)] {
            assert_eq!(original.to_string().parse(), Ok(original));
        }
        let limiter = RateLimiter::with_clock(capped(60, 10), ManualClock::new());
        limiter.set_rate(120.0 / period.as_secs_f64()).unwrap();
        assert_eq!(limiter.quota(), capped(120, 10));
    }
}

#[test]
fn a_fixed_window_starts_with_its_initial_permits() {
    let daily = Quota::fixed_window(1000, DAY).unwrap();
    for (initial, left) in [(0, 0), (400, 400), (5000, 1000)] {
        let (limiter, clock) = limiter(&format!("1000/day fixed initial {initial}"));
        assert_eq!(limiter.quota(), daily.with_initial(initial));
        assert_eq!(limiter.available(), left);
        clock.advance(DAY);
        assert_eq!(limiter.available(), 1000);
    }
    let message = tickbucket::Plan::new([daily.with_initial(0)]).unwrap_err().to_string();
    assert!(message.contains("initial 1000"), "{message}");
}

#[test]
fn a_setting_that_a_policy_lacks_is_named() {
    assert_eq!(quota("1000/day fixed").with_burst(10), quota("10/day fixed"));
    for text in ["1000/day fixed", "5/s leaky queue 2", "5/s warmup 1s"] {
        assert_eq!(quota(text).with_burst(1000), quota(text));
        assert_names(quota(text).try_with_burst(10), &["no burst"]);
        assert_names(text.replacen(" ", " window 1s ", 1).parse(), &["no burst"]);
    }
    for text in ["5/s leaky queue 2", "5/s warmup 1s"] {
        assert_names(format!("{text} initial 1").parse(), &["no initial"]);
        assert_eq!(quota(text).with_initial(1), quota(text));
    }
}

#[test]
fn the_modifiers_make_constants() {
    const QUOTA: Quota = Quota::per_second(5).with_burst(3).with_initial(1).counting_calls();
    assert_eq!(QUOTA, quota("5/s burst 3 initial 1 counts calls"));
}
