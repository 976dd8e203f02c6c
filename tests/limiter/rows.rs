//! Rows of usage: their marks, and how a row is merged with what a key has used already.

use tickbucket::{Plan, Timestamp, Usage};

use super::counts::{balance, daily};
use super::plans::{Plans, plan, plans};
use super::*;

fn marked(text: &str, slack_nanos: u64) -> Quota {
    quota(text).with_slack(Duration::from_nanos(slack_nanos))
}

fn restore(limiter: &Plans, quota: Quota, permits: u64, at: Duration) {
    limiter.restore(&1, &Usage::new(quota, permits, Timestamp::from(at)).unwrap()).unwrap();
}

/// Checks the quotas of the rows, and that a limiter which restores them exports the same.
#[track_caller]
fn assert_rows(limiter: &Plans, clock: &ManualClock, quotas: &[Quota]) {
    let (rows, copy) = (limiter.usage(), Plans::with_clock(clock.clone()));
    assert_eq!(Vec::from_iter(rows.iter().map(|(_, row)| row.quota())), quotas);
    rows.iter().for_each(|(key, row)| copy.restore(key, row).unwrap());
    assert_eq!(copy.usage(), rows);
}

#[test]
fn each_of_several_counts_of_one_period_is_marked_with_its_slot() {
    let (limiter, clock) = plans();
    limiter.try_acquire_n(&1, &plan("5/min; 9/min"), 3).unwrap();
    assert_rows(&limiter, &clock, &[marked("5/min", 1), marked("9/min", 2)]);
    limiter.refund(&1, &plan("5/min"), 3);
    assert_rows(&limiter, &clock, &[marked("9/min", 2)]);

    let (limiter, clock) = plans();
    limiter.try_acquire_n(&1, &plan(&daily(9, 6)), 2).unwrap();
    limiter.try_acquire_n(&1, &plan(&daily(9, 12)), 5).unwrap();
    assert_rows(&limiter, &clock, &[marked(&daily(9, 6), 1), marked(&daily(9, 12), 1)]);
}

#[test]
fn a_slack_that_looks_like_a_mark_is_replaced_by_the_true_one() {
    for (slack_nanos, in_row) in [(8, 1), (9, 9)] {
        let (limiter, clock) = plans();
        limiter.try_acquire(&1, &Plan::new([marked("5/min", slack_nanos)]).unwrap()).unwrap();
        assert_rows(&limiter, &clock, &[marked("5/min", in_row)]);
    }
}

#[test]
fn a_count_has_no_row_from_the_moment_that_it_is_empty() {
    let (limiter, clock) = plans();
    limiter.try_acquire(&1, &plan("1/s; 1/day")).unwrap();
    clock.set(SECOND);
    assert_rows(&limiter, &clock, &[quota("1/day")]);
}

#[test]
fn unmarked_rows_fill_no_more_slots_than_a_plan_has() {
    let (limiter, _) = plans();
    (1..=10).for_each(|rate| restore(&limiter, quota(&format!("{rate}/min")), 1, Duration::ZERO));
    assert_eq!(limiter.usage().len(), 8);
}

#[test]
fn a_row_with_no_permits_forgives_no_debt() {
    let ((limiter, clock), api) = (plans(), plan("3/day fixed"));
    limiter.charge(&1, &api, 5).unwrap();
    restore(&limiter, quota("100/day fixed"), 0, Duration::ZERO);
    clock.set(DAY);
    assert_eq!(balance(&limiter, &api).used(), 2);
}

#[test]
fn a_row_only_raises_a_count_and_its_receipts_stay_good() {
    for text in ["10/day", "10/day fixed"] {
        let ((limiter, _), api) = (plans(), plan(text));
        let receipt = limiter.spend(&1, &api, 4);
        for (permits, used) in [(3, 4), (7, 7)] {
            restore(&limiter, quota(text), permits, Duration::ZERO);
            assert_eq!(balance(&limiter, &api).used(), used, "{text}");
        }
        limiter.cancel(&1, receipt);
        assert_eq!(balance(&limiter, &api).used(), 3, "{text}");
    }
}

#[test]
fn a_row_of_a_higher_rate_drains_at_the_keys_rate_unless_it_raises_the_count_past_the_burst() {
    for (used, in_row, used_after_6_seconds) in [(2, 8, 7), (20, 20, 19), (2, 20, 10)] {
        let ((limiter, clock), api) = (plans(), plan("10/min"));
        limiter.charge(&1, &api, used).unwrap();
        restore(&limiter, quota("100/min"), in_row, Duration::ZERO);
        clock.set(SECOND * 6);
        assert_eq!(balance(&limiter, &api).used(), used_after_6_seconds, "{used}, {in_row}");
    }
}

#[test]
fn a_count_that_is_empty_does_not_slow_a_row_down() {
    let ((limiter, clock), api) = (plans(), plan("10/min; 10/day"));
    limiter.try_acquire(&1, &api).unwrap();
    clock.set(HOUR);
    restore(&limiter, quota("100/min"), 5, HOUR);
    clock.advance(SECOND * 3);
    assert_eq!(balance(&limiter, &api).used(), 0);
}

#[test]
fn an_unmarked_window_takes_over_what_earlier_windows_hold_the_latest_first() {
    let (limiter, clock) = plans();
    restore(&limiter, marked(&daily(20, 6), 1), 4, Duration::ZERO);
    restore(&limiter, marked(&daily(20, 12), 1), 3, Duration::ZERO);
    restore(&limiter, quota(&daily(20, 18)), 5, Duration::ZERO);
    for (hour, used) in [(0, 7), (6, 5), (12, 5), (18, 0)] {
        clock.set(HOUR * hour);
        assert_eq!(balance(&limiter, &plan(&daily(20, 18))).used(), used, "{hour}");
    }
}

#[test]
fn an_unmarked_window_includes_one_that_ends_with_it() {
    // In January 1970 Abidjan's days were those of UTC.
    let (limiter, _) = plans();
    restore(&limiter, marked("20/day fixed in Africa/Abidjan", 1), 3, Duration::ZERO);
    restore(&limiter, quota("20/day fixed"), 5, Duration::ZERO);
    assert_eq!(balance(&limiter, &plan("20/day fixed")).used(), 5);
}

#[test]
fn windows_that_are_merged_take_no_allowance_from_one_that_has_ended() {
    let ((limiter, clock), evening) = (plans(), plan(&daily(2, 20)));
    restore(&limiter, marked(&daily(1000, 1), 1), 1, Duration::ZERO);
    (2..=9).for_each(|hour| restore(&limiter, marked(&daily(2, hour), 1), 1, Duration::ZERO));
    clock.set(HOUR);
    limiter.charge(&1, &evening, 1).unwrap();
    clock.set(HOUR * 20);
    assert_eq!(balance(&limiter, &evening).used(), 7);
}

#[test]
fn a_row_with_a_small_allowance_does_not_make_an_old_debt_last_longer() {
    let ((limiter, clock), hourly) = (plans(), plan("10/h fixed"));
    limiter.charge(&1, &hourly, 23).unwrap();
    clock.set(HOUR);
    restore(&limiter, quota("5/h fixed"), 3, HOUR);
    clock.set(HOUR * 2);
    assert_eq!(balance(&limiter, &hourly).used(), 3);
}

#[test]
fn a_receipt_gives_nothing_to_a_later_window_that_a_row_has_raised() {
    let ((limiter, clock), plan) = (plans(), plan("10/min fixed"));
    let receipt = limiter.spend(&1, &plan, 5);
    limiter.charge(&1, &plan, 23).unwrap();
    clock.set(SECOND * 120);
    let row = Usage::new(plan.quotas()[0], 14, (SECOND * 120).into()).unwrap();
    limiter.restore(&1, &row).unwrap();
    limiter.cancel(&1, receipt);
    assert_eq!(limiter.balances(&1, &plan)[0].used(), 14);
}

#[test]
fn a_row_is_still_used_under_a_faster_plan_though_the_count_was_fuller() {
    let ((limiter, clock), slow) = (plans(), plan("12/min"));
    limiter.try_acquire_n(&1, &slow, 12).unwrap();
    clock.set(SECOND * 30);
    limiter.restore(&1, &Usage::new(slow.quotas()[0], 2, (SECOND * 30).into()).unwrap()).unwrap();
    assert_eq!(limiter.balances(&1, &plan("60/min"))[0].used(), 6);
}

#[test]
fn what_a_change_of_rate_rounded_off_does_not_outlive_a_pause_or_a_refund() {
    let (fast, slow) = (plan("12/s"), plan("10/s"));
    let after_both_plans = || {
        let (limiter, clock) = plans();
        limiter.try_acquire_n(&1, &fast, 12).unwrap();
        clock.set(ms(700));
        limiter.try_acquire_n(&1, &slow, 5).unwrap();
        (limiter, clock)
    };
    let (limiter, clock) = after_both_plans();
    limiter.pause_for(&1, HOUR).unwrap();
    limiter.resume(&1);
    clock.set(ms(1100));
    limiter.try_acquire_n(&1, &slow, 5).unwrap();
    assert_eq!(limiter.available(&1, &fast), 2);

    let (limiter, _) = after_both_plans();
    limiter.refund(&1, &slow, 10);
    assert_eq!(limiter.available(&1, &fast), 12);
}
