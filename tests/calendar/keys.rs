//! Keys under a calendar: forgetting them, saving their usage, moving their dates, and billing them.

use tickbucket::{Balance, KeyedLimiter, Plan, PlanLimiter, Reason, Timestamp, Usage};

use super::*;

pub type Plans = PlanLimiter<u8, ManualClock>;

pub fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

pub fn plans_at(unix_time: Duration) -> (Plans, ManualClock) {
    let clock = clock_at(unix_time);
    (PlanLimiter::with_clock(clock.clone()), clock)
}

/// The usage as it comes back from storage, where its quota is text.
pub fn stored(usage: &Usage) -> Usage {
    Usage::new(quota(&usage.quota().to_string()), usage.permits(), usage.at()).unwrap()
}

pub fn restarted(old: &Plans, clock: &ManualClock) -> Plans {
    let new = PlanLimiter::with_clock(clock.clone());
    old.usage().iter().for_each(|(key, usage)| new.restore(key, &stored(usage)).unwrap());
    new
}

#[test]
fn a_key_is_held_for_the_whole_of_a_month_that_is_longer_than_average() {
    let clock = clock_at(NEW_YEAR);
    let limiter = KeyedLimiter::<u32, _>::with_clock(quota("10/month fixed"), clock.clone());
    let limiter = limiter.unwrap().with_max_keys(1);
    limiter.try_acquire_n(&0, 10).unwrap();
    clock.advance(DAY * 31 - HOUR);
    assert!((1..500).all(|key| limiter.try_acquire(&key).is_err()));
    assert_eq!(retry_after(limiter.try_acquire(&0)), HOUR);
    clock.advance(HOUR * 2);
    assert!((1..5000).any(|key| limiter.try_acquire(&key).is_ok()));
}

#[test]
fn restored_usage_lasts_until_the_billing_date() {
    let text = "10/month fixed from 2027-01-31 in America/New_York";
    let (plan, clock) = (text.parse::<Plan>().unwrap(), clock_at(NEW_YEAR + DAY * 31));
    let keyed = || KeyedLimiter::<u8, _>::with_clock(quota(text), clock.clone()).unwrap();
    let plans = || PlanLimiter::<u8, _>::with_clock(clock.clone());
    let (old_keyed, old_plans) = (keyed(), plans());
    old_keyed.charge(&7, 14).unwrap();
    old_plans.charge(&7, &plan, 14).unwrap();
    let (keyed_rows, plan_rows) = (old_keyed.usage(), old_plans.usage());

    // 28 February, at midnight in New York.
    let billing_date = NEW_YEAR + DAY * 58 + HOUR * 5;
    clock.set(billing_date - HOUR);
    let (new_keyed, new_plans) = (keyed(), plans());
    keyed_rows.iter().for_each(|(key, usage)| new_keyed.restore(key, &stored(usage)).unwrap());
    plan_rows.iter().for_each(|(key, usage)| new_plans.restore(key, &stored(usage)).unwrap());
    assert_eq!((new_keyed.available(&7), new_plans.available(&7, &plan)), (0, 0));
    clock.set(billing_date);
    assert_eq!((new_keyed.available(&7), new_plans.available(&7, &plan)), (6, 6));
}

#[test]
fn a_move_to_another_zone_or_date_hands_out_no_second_allowance_even_through_a_restart() {
    // At noon UTC on 31 January, each new window ends before the old one does, at midnight.
    let noon = NEW_YEAR + DAY * 30 + HOUR * 12;
    for (old, new, new_boundary) in [
        ("10/day fixed", "10/day fixed in Asia/Tokyo", HOUR * 3),
        ("10/month fixed", "10/month fixed in Asia/Tokyo", HOUR * 3),
        ("10/month fixed", "10/month fixed from 2027-01-31T14:00", HOUR * 2),
    ] {
        for restart_at in [None, Some("before the move"), Some("after the move")] {
            let ((mut limiter, clock), case) = (plans_at(noon), (new, restart_at));
            limiter.try_acquire_n(&7, &plan(old), 6).unwrap();
            if restart_at == Some("before the move") {
                limiter = restarted(&limiter, &clock);
            }
            limiter.try_acquire(&7, &plan(new)).unwrap();
            if restart_at == Some("after the move") {
                limiter = restarted(&limiter, &clock);
            }
            clock.set(noon + new_boundary);
            assert_eq!(limiter.available(&7, &plan(new)), 4, "{case:?}");
            limiter.try_acquire_n(&7, &plan(new), 4).unwrap();
            let wait = retry_after(limiter.try_acquire(&7, &plan(new)));
            assert_eq!(wait, HOUR * 12 - new_boundary, "{case:?}");
            clock.advance(wait);
            assert_eq!(limiter.available(&7, &plan(new)), 6, "{case:?}");
        }
    }
}

#[test]
fn a_key_that_keeps_moving_its_billing_date_to_today_gets_one_allowance_in_a_month() {
    let (limiter, clock) = plans_at(NEW_YEAR);
    let mut granted = 0;
    for day in 1..=31 {
        let moved = plan(&format!("10/month fixed from 2027-01-{day}"));
        granted += (0..20).filter(|_| limiter.try_acquire(&7, &moved).is_ok()).count();
        clock.advance(DAY);
    }
    assert_eq!(granted, 10);
}

#[test]
fn calls_and_cost_by_the_month_are_saved_apart() {
    let api = plan("5/month fixed in Europe/Berlin counts calls; 900/month fixed in Europe/Berlin");
    let (old, clock) = plans_at(NEW_YEAR);
    (0..2).for_each(|_| old.try_acquire_n(&7, &api, 300).unwrap());
    let new = restarted(&old, &clock);
    let left = || new.balances(&7, &api).iter().map(Balance::remaining).collect::<Vec<_>>();
    assert_eq!(left(), [3, 300]);
    clock.advance(DAY * 31 - HOUR);
    assert_eq!(left(), [5, 900]);
}

#[test]
fn balances_follow_a_debt_across_months_of_different_lengths() {
    let ((limiter, clock), monthly) = (plans_at(NEW_YEAR), plan("10/month fixed"));
    limiter.charge(&7, &monthly, 34).unwrap();
    // 1 January, 1 February, 1 March, 1 April and 1 May.
    for (day, remaining, debt) in [(0, 0, 24), (31, 0, 14), (59, 0, 4), (90, 6, 0), (120, 10, 0)] {
        clock.set(NEW_YEAR + DAY * day);
        let balance = limiter.balances(&7, &monthly)[0];
        assert_eq!((balance.remaining(), balance.debt()), (remaining, debt), "day {day}");
        let next_day = if day < 90 { 90 } else { 120 };
        assert_eq!(balance.next_after(), DAY * (next_day - day), "day {day}");
        assert_eq!(balance.full_after(), DAY * (120 - day), "day {day}");
    }
}

#[test]
fn a_receipt_from_last_month_gives_nothing_back_and_charges_this_month() {
    let monthly = plan("10/month fixed from 2026-12-01 in Asia/Kathmandu");
    let billing_date = NEW_YEAR - HOUR * 23 / 4;
    let (limiter, clock) = plans_at(billing_date - Duration::from_nanos(1));
    let [cancelled, settled] = [4, 4].map(|cost| limiter.spend(&7, &monthly, cost));
    clock.set(billing_date);
    limiter.try_acquire_n(&7, &monthly, 5).unwrap();
    limiter.cancel(&7, cancelled);
    assert_eq!(limiter.available(&7, &monthly), 5);
    limiter.settle(&7, settled, 6).unwrap();
    assert_eq!(limiter.available(&7, &monthly), 3);
}

#[test]
fn the_old_window_gives_its_use_back_when_it_ends_whenever_the_key_calls() {
    let moved = plan("5000/month fixed from 2027-01-11");
    for (day, left) in [(10, 5000), (12, 4999), (31, 4999)] {
        let (limiter, clock) = plans_at(NEW_YEAR + DAY * 4);
        limiter.try_acquire_n(&7, &plan("5000/month fixed"), 4000).unwrap();
        clock.set(NEW_YEAR + DAY * (day - 1));
        limiter.try_acquire(&7, &moved).unwrap();
        clock.set(NEW_YEAR + DAY * 31);
        assert_eq!(limiter.available(&7, &moved), left, "a call on day {day}");
    }
}

#[test]
fn one_permit_of_overage_costs_one_permit_after_a_downgrade() {
    let ((limiter, clock), small) = (plans_at(NEW_YEAR), plan("1000/month fixed"));
    let receipt = limiter.spend(&7, &plan("1M/month fixed"), 1_000_000);
    limiter.settle(&7, receipt, 1_000_001).unwrap();
    assert_eq!(retry_after(limiter.try_acquire(&7, &small)), DAY * 31);
    assert_eq!(limiter.balances(&7, &small)[0].debt(), 1);
    clock.advance(DAY * 31);
    assert_eq!(
        [&limiter, &restarted(&limiter, &clock)].map(|it| it.available(&7, &small)),
        [999; 2]
    );
}

#[test]
fn a_new_billing_date_with_each_call_mints_nothing_and_leaves_few_counts() {
    for allowances in [&["300/month"][..], &["300/month", "900/2 months", "900/3 months"]] {
        let (limiter, clock) = plans_at(NEW_YEAR);
        let mut granted = 0;
        for minute in 0..400 {
            let date = format!("2027-01-01T{:02}:{:02}", minute / 60, minute % 60);
            let quotas = allowances.iter().map(|it| quota(&format!("{it} fixed from {date}")));
            granted += u64::from(limiter.try_acquire(&7, &Plan::new(quotas).unwrap()).is_ok());
            assert!(limiter.usage().len() <= 8 * allowances.len());
            clock.advance(HOUR / 60);
        }
        assert_eq!(granted, 300);
        clock.set(NEW_YEAR + DAY * 32);
        assert_eq!(limiter.available(&7, &plan("300/month fixed")), 300);
    }
}

#[test]
fn windows_that_are_merged_keep_the_largest_allowance() {
    let (limiter, clock) = plans_at(NEW_YEAR + DAY * 20);
    let dated = |allowance, day| plan(&format!("{allowance}/month fixed from 2027-01-{day:02}"));
    (1..=8).for_each(|day| limiter.try_acquire_n(&7, &dated(5000, day), 500).unwrap());
    limiter.charge(&7, &dated(10, 9), 1).unwrap();
    assert_eq!((limiter.usage().len(), limiter.balances(&7, &dated(10, 9))[0].used()), (1, 4001));
    clock.set(NEW_YEAR + DAY * 39);
    assert_eq!(limiter.available(&7, &dated(10, 9)), 10);
}

#[test]
fn a_row_whose_time_is_not_in_nanoseconds_is_refused() {
    let (monthly, now) = (quota("5000/month fixed"), NEW_YEAR + DAY);
    let (plans, clock) = plans_at(now);
    let keyed = KeyedLimiter::<u8, _>::with_clock(monthly, clock).unwrap();
    let restore = |time: u128| {
        let row = Usage::new(monthly, 4000, Timestamp::from_nanos(time as u64)).unwrap();
        [plans.restore(&7, &row), keyed.restore(&7, &row)].map(|it| it.map_err(|it| it.reason()))
    };
    for time in [0, now.as_secs().into(), now.as_millis(), now.as_micros()] {
        assert_eq!(restore(time), [Err(Reason::NotUnixNanoseconds); 2]);
    }
    assert_eq!(restore(now.as_nanos()), [Ok(()); 2]);
    assert_eq!((plans.available(&7, &monthly.into()), keyed.available(&7)), (1000, 1000));
}

#[test]
fn a_refund_goes_to_its_own_window_and_then_to_the_one_that_ends_last() {
    let dated = |day| plan(&format!("100/month fixed from 2027-01-0{day}"));
    for days in [[2, 3, 4], [4, 3, 2], [3, 2, 4]] {
        let (limiter, clock) = plans_at(NEW_YEAR + DAY * 20);
        days.iter().for_each(|day| limiter.try_acquire_n(&7, &dated(*day), 10).unwrap());
        limiter.refund(&7, &dated(2), 14);
        let used_on = |day: u32| {
            clock.set(NEW_YEAR + DAY * (30 + day));
            limiter.balances(&7, &dated(2))[0].used()
        };
        assert_eq!([1, 2, 3, 4].map(used_on), [16, 16, 6, 0]);
    }
}
