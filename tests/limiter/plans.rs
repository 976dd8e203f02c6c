use tickbucket::{Plan, PlanLimiter, Timestamp, Usage};

use super::*;

pub type Plans = PlanLimiter<u64, ManualClock>;

pub fn plans() -> (Plans, ManualClock) {
    let clock = ManualClock::new();
    (PlanLimiter::with_clock(clock.clone()), clock)
}

pub fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

fn drain(limiter: &Plans, plan: &Plan) -> u64 {
    std::iter::from_fn(|| limiter.try_acquire(&1, plan).ok()).take(1_000_000).count() as u64
}

#[test]
fn a_refusal_takes_from_no_quota_names_one_and_says_when_all_will_pass() {
    let ((limiter, clock), api) = (plans(), plan("10/s; 1000/day fixed"));
    assert_eq!((0..200).filter(|_| limiter.try_acquire(&1, &api).is_ok()).count(), 10);
    assert_eq!(limiter.available(&1, &plan("1000/day fixed")), 990);

    let hourly = plan("1/s; 2/h");
    for (quota_index, wait) in [(0, SECOND), (1, SECOND * 1799)] {
        limiter.try_acquire(&2, &hourly).unwrap();
        let denied = limiter.try_acquire(&2, &hourly).unwrap_err();
        assert_eq!((denied.quota_index(), denied.retry_after()), (Some(quota_index), Some(wait)));
        clock.advance(wait);
    }
    assert_eq!(limiter.try_acquire(&2, &hourly), Ok(()));
    let denied = limiter.try_acquire_n(&2, &hourly, 2).unwrap_err();
    assert_eq!((denied.reason(), denied.quota_index()), (Reason::ExceedsBurst, Some(0)));
}

/// The limiter is itself held to the exact model, so this holds each quota of a plan to it too.
#[test]
fn a_plan_answers_as_its_quotas_would_together() {
    let texts = [
        "3/s",
        "7/min fixed",
        "0.3/s burst 7",
        "5/s leaky queue 4",
        "1e12/s burst 9",
        "at most 9/min burst 4",
        "unlimited",
    ];
    for seed in 0..200 {
        let ((limiter, clock), mut random) = (plans(), fastrand::Rng::with_seed(seed));
        let quotas: Vec<_> =
            (0..random.usize(1..5)).map(|_| quota(random.choice(texts).unwrap())).collect();
        let singles: Vec<_> =
            quotas.iter().map(|quota| RateLimiter::with_clock(*quota, clock.clone())).collect();
        let plan = Plan::new(quotas).unwrap();
        for step in 0..200 {
            let (permits, context) = (random.u64(..4), format!("seed {seed}, step {step}, {plan}"));
            match random.u32(..20) {
                0..=9 => {
                    let refusals = singles.iter().filter_map(|single| {
                        single
                            .reserve_within(permits, Duration::ZERO)
                            .map(|held| single.cancel(held))
                            .err()
                    });
                    let longest =
                        refusals.max_by_key(|denied| denied.retry_after().unwrap_or(Duration::MAX));
                    let unnamed = |denied: Denied| (denied.reason(), denied.retry_after());
                    assert_eq!(
                        limiter.try_acquire_n(&1, &plan, permits).err().map(unnamed),
                        longest.map(unnamed),
                        "{context}"
                    );
                    singles
                        .iter()
                        .filter(|_| longest.is_none())
                        .for_each(|single| single.try_acquire_n(permits).unwrap());
                }
                10 => {
                    limiter.charge(&1, &plan, permits * 3).unwrap();
                    singles.iter().for_each(|single| single.charge(permits * 3).unwrap());
                }
                11 => {
                    limiter.refund(&1, &plan, permits);
                    singles.iter().for_each(|single| single.refund(permits));
                }
                12..=13 => assert_eq!(
                    Some(limiter.available(&1, &plan)),
                    singles.iter().map(RateLimiter::available).min(),
                    "{context}"
                ),
                14 => clock.advance(DAY * random.u32(..400)),
                _ => clock.advance(Duration::from_nanos(random.u64(..1 << 34) >> random.u32(..34))),
            }
        }
    }
}

#[test]
fn use_carries_over_by_period_and_a_downgrade_lasts_no_longer_than_the_old_quota_needs() {
    for (paid, free) in [
        ("100/s; 100k/day", "1000/day; 10/s"),
        ("100k/day fixed", "1000/day fixed"),
        ("1000/day burst 100k", "at most 100/day burst 10"),
    ] {
        let ((limiter, clock), paid, free) = (plans(), plan(paid), plan(free));
        limiter.try_acquire_n(&1, &free, 10).unwrap();
        assert_eq!(limiter.available(&1, &paid), paid.quotas()[0].burst() as u64 - 10);
        for _ in 0..900 {
            clock.advance(SECOND);
            limiter.try_acquire_n(&1, &paid, 100).unwrap();
        }
        let wait = refusal(limiter.try_acquire(&1, &free)).1.unwrap();
        let refilled_after = limiter.balances(&1, &paid).iter().map(|it| it.full_after()).max();
        assert!(Some(wait) <= refilled_after && limiter.available(&1, &paid) < 12_000, "{free}");
        clock.advance(wait);
        assert_eq!(limiter.try_acquire(&1, &free), Ok(()), "{free}");
    }
}

#[test]
fn going_to_another_plan_and_back_mints_nothing() {
    let daily = plan("1000/day fixed");
    for other in ["10/day fixed", "5/s", "unlimited", "0/day", "3/day; 1/s; 9/h"] {
        let (limiter, _) = plans();
        limiter.try_acquire_n(&1, &daily, 900).unwrap();
        for _ in 0..5 {
            _ = limiter.try_acquire(&1, &plan(other));
            assert_eq!(limiter.available(&1, &daily), 100, "{other}");
            assert_eq!(refusal(limiter.try_acquire_n(&1, &daily, 101)).0, Reason::NotYet);
        }
    }
}

#[test]
fn no_sequence_of_plans_gets_more_than_the_largest_burst_and_the_highest_rate() {
    let all =
        ["100/min", "10/min", "100/min burst 5; 3/s", "20/min burst 100", "60/min burst 40; 500/h"]
            .map(plan);
    for seed in 0..60 {
        let ((limiter, clock), mut random) = (plans(), fastrand::Rng::with_seed(seed));
        let reference = RateLimiter::with_clock(quota("100/min"), clock.clone());
        let mut total = 0;
        for _ in 0..200 {
            clock.advance(ms(600) * (random.u32(..128) >> random.u32(..12)));
            let granted = drain(&limiter, random.choice(&all).unwrap());
            assert_eq!(reference.try_acquire_n(granted), Ok(()), "seed {seed}");
            total += granted;
        }
        assert!(total > 500);
    }
}

#[test]
fn keys_are_capped_forgotten_and_reset_and_a_failed_charge_changes_nothing() {
    let ((limiter, clock), api) = (plans(), plan("5/s; 10/min"));
    let limiter = limiter.with_max_keys(2);
    limiter.refund(&9, &api, 1);
    assert_eq!(
        (limiter.available(&9, &api), limiter.charge(&9, &api, u64::MAX).is_err(), limiter.len()),
        (5, true, 0)
    );
    (1..=2).for_each(|key| limiter.try_acquire(&key, &api).unwrap());
    assert_eq!(limiter.charge(&1, &plan("1/s; 0/h"), 1).unwrap_err().quota_index(), Some(1));
    assert_eq!(limiter.available(&1, &api), 4);
    assert_eq!(refusal(limiter.charge(&3, &api, 1)), (Reason::TooManyKeys, Some(SECOND * 6)));
    limiter.reset(&1);
    assert_eq!((limiter.len(), drain(&limiter, &api)), (1, 5));
    clock.advance(SECOND * 6);
    assert_eq!(limiter.try_acquire(&3, &api), Ok(()));

    clock.advance(SECOND * 24);
    assert!((0..3000).all(|_| limiter.available(&1, &api) == 5) && limiter.is_empty());
    clock.set(Duration::ZERO);
    assert_eq!(drain(&limiter, &api), 0);
}

#[test]
fn usage_put_back_in_another_process_has_earned_the_time_between() {
    let ((old, clock), api) = (plans(), plan("10/min; 1000/day fixed"));
    clock.set(DAY * 20_000);
    old.charge(&1, &api, 10).unwrap();
    let usage = old.usage();
    let expected = api
        .quotas()
        .iter()
        .map(|quota| (1, Usage::new(*quota, 10, (DAY * 20_000).into()).unwrap()));
    assert_eq!(usage, expected.collect::<Vec<_>>());

    for (down_for, by_minute, by_day) in
        [(Duration::ZERO, 0, 1990), (SECOND * 30, 5, 1990), (DAY, 10, 2000)]
    {
        let (new, clock) = plans();
        clock.set(DAY * 20_000 + down_for);
        // Twice, which must be the same as once.
        usage.iter().chain(&usage).for_each(|(key, used)| new.restore(key, used).unwrap());
        assert_eq!(
            (new.available(&1, &api), new.available(&1, &plan("2000/day fixed"))),
            (by_minute, by_day)
        );
    }
    let (new, _) = plans();
    new.restore(&1, &Usage::new(quota("5/s"), u64::MAX, Timestamp::from_nanos(u64::MAX)).unwrap())
        .unwrap();
    assert_eq!(new.available(&1, &plan("5/s")), 0);
    assert!(Usage::new(quota("5/s warmup 1s"), 1, Timestamp::default()).is_err());
}

#[test]
fn a_steady_quota_and_a_window_of_one_period_count_apart() {
    let (limiter, clock) = plans();
    let fixed = plan("1000/day fixed");
    limiter.try_acquire_n(&1, &fixed, 1000).unwrap();
    limiter.try_acquire_n(&1, &plan("1000/day"), 1000).unwrap();
    clock.advance(DAY / 2);
    assert_eq!(limiter.available(&1, &fixed), 0);
}

#[test]
fn restore_carries_over_to_a_key_that_has_already_called() {
    let (limiter, _) = plans();
    let new = plan("2000/day");
    limiter.try_acquire(&1, &new).unwrap();
    limiter
        .restore(&1, &Usage::new(quota("1000/day"), 900, Timestamp::default()).unwrap())
        .unwrap();
    assert_eq!(limiter.available(&1, &new), 1100);
}

#[test]
fn each_way_of_changing_a_quota_keeps_what_the_manual_says() {
    let (from, at) = (quota("1000/h"), Timestamp::default());
    let usage = Usage::new(from, 500, at).unwrap();
    for (to, expected) in [
        ("2000/h", [1500, 1500, 1500, 1000]),
        ("100/h", [0, 0, 0, 50]),
        ("2000/day", [2000, 1500, 1500, 1000]),
    ] {
        let (plans, clock) = plans();
        plans.restore(&1, &usage).unwrap();
        let keyed = tickbucket::KeyedLimiter::<u64, _>::with_clock(quota(to), clock).unwrap();
        keyed.restore(&1, &usage).unwrap();
        let (before, after) = (from.prepare().unwrap(), quota(to).prepare().unwrap());
        let mut bucket = tickbucket::Bucket::full();
        bucket.try_acquire_n(&before, 500, at).unwrap();
        bucket.convert(&before, &after, at);
        let (single, _) = limiter("1000/h");
        single.try_acquire_n(500).unwrap();
        single.set_quota(quota(to)).unwrap();
        let left = [
            plans.available(&1, &plan(to)),
            keyed.available(&1),
            bucket.available(&after, at),
            single.available(),
        ];
        assert_eq!(left, expected, "{to}");
    }
}

#[test]
fn a_downgrade_drains_at_the_old_rate_however_late_it_comes() {
    let (limiter, clock) = plans();
    clock.set(YEAR);
    limiter.try_acquire_n(&1, &plan("1000/min"), 1000).unwrap();
    assert_eq!(
        refusal(limiter.try_acquire(&1, &plan("10/min"))),
        (Reason::NotYet, Some(ms(991 * 60)))
    );
}

#[test]
fn months_of_refusals_by_one_quota_leave_a_fast_one_full() {
    let clock = ManualClock::new();
    let limiter = PlanLimiter::<u64, _>::with_clock(clock.clone());
    let plan = Plan::new([quota("1e12/s burst 9"), quota("1/150d")]).unwrap();
    for expected in [true, false, false, false, false, true] {
        assert_eq!(limiter.try_acquire(&1, &plan).is_ok(), expected, "{clock:?}");
        clock.advance(DAY * 30);
    }
}

#[test]
fn any_quota_makes_a_plan_and_one_that_a_key_cannot_have_gets_stricter() {
    for text in ["10/s", "5/day fixed", "unlimited", "0/s", "3/s leaky queue 2", "9/h counts calls"]
    {
        assert_eq!(Plan::from(quota(text)), plan(text));
    }
    for (text, at_once, in_next_second) in [
        ("10/s initial 2", 2, 2),
        ("10/s initial 0", 1, 1),
        ("at most 10/s burst 5 initial 2", 2, 2),
        ("100/s fixed initial 5", 5, 5),
        ("10/s smooth", 1, 1),
        ("9/s warmup 1s", 1, 1),
    ] {
        let ((limiter, clock), stricter) = (plans(), Plan::from(quota(text)));
        assert_eq!(drain(&limiter, &stricter), at_once, "{stricter}");
        clock.advance(SECOND);
        assert_eq!(drain(&limiter, &stricter), in_next_second, "{stricter}");
        assert_eq!(plan(&stricter.to_string()), stricter);
    }
    let cold = Plan::from(quota("9/s warmup 1s counts calls"));
    assert!(cold.quotas()[0].rate() == 3.0 && cold.to_string().ends_with("counts calls"), "{cold}");
}

#[cfg(feature = "serde")]
#[test]
fn a_row_is_three_values_in_serde() {
    let ((old, clock), api) = (plans(), plan("10/min; 1000/day fixed"));
    clock.set(SECOND);
    old.try_acquire_n(&1, &api, 4).and(old.pause_for(&1, Duration::MAX)).unwrap();
    let json = serde_json::to_string(&old.usage()).unwrap();
    assert!(json.starts_with(r#"[[1,["10/min",4,1000000000]],[1,["1000/day fixed",4,"#), "{json}");
    assert_eq!(serde_json::from_str::<Vec<(u64, Usage)>>(&json).unwrap(), old.usage());
    for (bad, cause) in [(r#"["5/s warmup 1s",1,0]"#, "warm-up"), (r#"["5/s",1]"#, "length")] {
        let error = serde_json::from_str::<Usage>(bad).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_row_with_the_largest_debt_grants_nothing() {
    for api in ["5/s", "5/s smooth initial 5", "5/day fixed"].map(plan) {
        let (limiter, _) = plans();
        limiter.try_acquire(&1, &api).unwrap();
        let row = Usage::new(api.quotas()[0], u64::MAX, Timestamp::default()).unwrap();
        limiter.restore(&1, &row).unwrap();
        assert_eq!(drain(&limiter, &api), 0, "{api}");
    }
}

#[test]
fn a_charge_beyond_the_horizon_is_refused_after_a_faster_plan_too() {
    let (limiter, _) = plans();
    limiter.try_acquire(&1, &plan("1e9/s")).unwrap();
    for key in [1, 2] {
        let answer = limiter.charge(&key, &plan("1/s"), 1_000_000_000_000);
        assert_eq!(refusal(answer), (Reason::BeyondHorizon, None));
    }
}
