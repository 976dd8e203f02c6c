//! What a key's counts hold that no answer shows at once.

use std::sync::Arc;
use std::time::Duration;

use super::window::widened;
use super::{Account, Now, Usage};
use crate::plan::Plan;
use crate::units::Timestamp;

const DAY_SECONDS: u64 = 86_400;

fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

fn second(second: u64) -> Timestamp {
    Duration::from_secs(second).into()
}

fn charged(text: &str, permits: u64) -> Account {
    let mut account = Account::default();
    account.charge(&plan(text), permits, Now::at(second(0))).unwrap();
    account
}

fn restore(account: &mut Account, quota: &str, permits: u64, at: Timestamp, now: Now) -> bool {
    let row = Usage::new(quota.parse().unwrap(), permits, at).unwrap();
    account.restore(&row, &row.prepare(), now).is_ok()
}

#[test]
fn a_payment_drops_the_counts_that_are_empty() {
    let mut account = charged("10/s; 10/min fixed; 10/day", 1);
    account.charge(&plan("10/h"), 1, Now::at(second(60))).unwrap();
    let quotas = account.counts.iter().map(|count| count.quota.quota);
    assert_eq!(Vec::from_iter(quotas), plan("10/day; 10/h").quotas());
}

#[test]
fn a_debt_that_a_rows_window_can_pay_gets_the_rows_allowance() {
    const MARKED: &str = "5/day fixed slack 1ns";
    for (used, quota) in [(15, MARKED), (16, "10/day fixed")] {
        let (mut account, now) = (charged("10/day fixed", used), Now::at(second(DAY_SECONDS)));
        assert!(restore(&mut account, MARKED, 1, now.wall, now));
        let count = &account.counts[0];
        assert_eq!((count.quota.quota, count.used(now)), (quota.parse().unwrap(), used - 10));
    }
}

#[test]
fn a_row_that_raises_a_steady_count_leaves_no_fraction_of_a_unit() {
    let (mut account, now) = (charged("10/min", 1), Now::at(second(0)));
    account.counts[0].fraction = 1;
    assert!(restore(&mut account, "100/min slack 1ns", 5, now.wall, now));
    assert_eq!((account.counts[0].used(now), account.counts[0].fraction), (5, 0));
}

#[test]
fn a_row_from_the_first_months_of_1970_is_taken_for_another_unit() {
    let now = Now::at(second(1_800_000_000));
    let opens = |at| restore(&mut Account::default(), "10/s", 1, second(at), now);
    assert_eq!([9_999_999, 10_000_000].map(opens), [false, true]);
}

#[test]
fn a_pause_that_ended_a_minute_ago_is_not_restored_on_a_clock_that_has_just_begun() {
    let now = Now { wall: second(1000), ..Now::at(second(10)) };
    for (began, is_kept) in [(939, false), (940, true)] {
        let mut account = Account::default();
        assert!(restore(&mut account, "0/ns", 1_000_000_000, second(began), now));
        assert_eq!(account.resume_at.is_some(), is_kept);
    }
}

#[test]
fn a_window_shares_the_callers_quota_unless_it_needs_a_larger_allowance() {
    let (caller, now) = (plan("10/day fixed"), Now::at(second(0)));
    let shared = caller.first_term().1;
    assert_eq!([10, 11].map(|used| Arc::ptr_eq(&widened(shared, used), shared)), [true, false]);

    let mut account = charged("10/day fixed", 1);
    account.charge(&caller, 1, now).unwrap();
    assert!(Arc::ptr_eq(&account.counts[0].quota, shared));
}
