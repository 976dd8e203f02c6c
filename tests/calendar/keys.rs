//! Keys under a calendar: forgetting them, and saving their usage.

use tickbucket::{KeyedLimiter, Plan, PlanLimiter, Usage};

use super::*;

/// The usage as it comes back from storage, where its quota is text.
fn stored(usage: &Usage) -> Usage {
    Usage::new(quota(&usage.quota().to_string()), usage.permits(), usage.at()).unwrap()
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
