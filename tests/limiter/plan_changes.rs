//! A change of plan mints nothing, in one process and across `usage` and `restore`.

use tickbucket::{KeyedLimiter, PlanLimiter, Timestamp, Usage};

use super::plans::{Plans, plan, plans};
use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Each row as its three stored values would rebuild it.
fn stored(rows: Vec<(u64, Usage)>) -> Vec<(u64, Usage)> {
    let rebuilt = |row: Usage| Usage::new(quota(&row.quota().to_string()), row.permits(), row.at());
    rows.into_iter().map(|(key, row)| (key, rebuilt(row).unwrap())).collect()
}

fn restarted(old: &Plans, clock: &ManualClock) -> Plans {
    let new = PlanLimiter::with_clock(clock.clone());
    stored(old.usage()).iter().for_each(|(key, row)| new.restore(key, row).unwrap());
    new
}

#[test]
fn a_key_that_goes_to_and_fro_gets_no_more_than_the_larger_plan_and_no_less_than_the_smaller() {
    let ((limiter, clock), mut random) = (plans(), fastrand::Rng::with_seed(1));
    let both = ["120/min", "100/min"].map(plan);
    let granted = (0..36_000).filter(|_| {
        clock.advance(ms(100));
        limiter.try_acquire(&1, &both[random.usize(..2)]).is_ok()
    });
    let granted = granted.count();
    assert!((6000..=7320).contains(&granted), "{granted}");
}

#[test]
fn the_example_of_the_rule_holds() {
    let ((limiter, clock), large, small) = (plans(), plan("100/min"), plan("10/min"));
    limiter.try_acquire_n(&1, &large, 90).unwrap();
    assert_eq!(refusal(limiter.try_acquire(&1, &small)).1, Some(ms(48_600)));
    clock.set(ms(48_600) - Duration::from_nanos(1));
    assert_eq!((limiter.available(&1, &small), limiter.available(&1, &large)), (0, 90));
    clock.set(ms(48_600));
    limiter.try_acquire(&1, &small).unwrap();
    // The count now drains at 10 a minute, unless the caller's rate is higher.
    clock.advance(SECOND * 6);
    assert_eq!((limiter.available(&1, &small), limiter.available(&1, &large)), (1, 100));
}

#[test]
fn a_visit_to_a_plan_that_pays_later_is_paid_for_under_the_others() {
    for text in ["5/s leaky queue 30", "4/s smooth burst 8 initial 8"] {
        let ((limiter, clock), both) = (plans(), [plan("20/s"), plan(text)]);
        let granted = (0..10_000).filter(|step| {
            clock.advance(ms(1));
            limiter.try_acquire(&1, &both[step % 2]).is_ok()
        });
        // A burst of 20, ten seconds at 20 a second, and pay-later's last request.
        let granted = granted.count();
        assert!((200..=221).contains(&granted), "{text}: {granted}");
    }
}

#[cfg(feature = "calendar")]
#[test]
fn windows_with_different_boundaries_do_not_hand_the_same_use_to_and_fro() {
    let (at_noon, at_midnight) = ("/day fixed from 1970-01-01T12:00", "/day fixed");
    let texts = [(10, at_midnight), (10, at_noon), (12, at_midnight), (12, at_noon)];
    let all = texts.map(|(allowance, rest)| plan(&format!("{allowance}{rest}")));
    for count in [2, 4] {
        let (limiter, clock) = plans();
        limiter.try_acquire_n(&1, &all[0], 10).unwrap();
        for _ in 0..24 {
            assert!(all[..count].iter().all(|plan| limiter.try_acquire_n(&1, plan, 5).is_err()));
            clock.advance(HOUR);
        }
        assert_eq!(all.each_ref().map(|plan| limiter.available(&1, plan)), [10, 10, 12, 12]);
    }
}

#[test]
fn a_refund_under_one_plan_gives_nothing_to_another() {
    let ((limiter, _), window, steady) = (plans(), plan("5/day fixed"), plan("100/day"));
    limiter.try_acquire_n(&1, &window, 5).unwrap();
    limiter.try_acquire_n(&1, &steady, 5).unwrap();
    limiter.refund(&1, &steady, 5);
    assert_eq!(limiter.available(&1, &window), 0);
}

#[test]
fn restoring_never_gives_a_key_more_than_it_had() {
    let row = |text, permits, nanos| {
        Usage::new(quota(text), permits, Timestamp::from_nanos(nanos)).unwrap()
    };
    for is_from_a_row in [false, true] {
        let (limiter, _) = plans();
        match is_from_a_row {
            true => limiter.restore(&1, &row("100/h", 90, 1)).unwrap(),
            false => limiter.try_acquire_n(&1, &plan("100/h"), 90).unwrap(),
        }
        assert_eq!(limiter.available(&1, &plan("200/h")), 110);
        limiter.restore(&1, &row("200/h", 1, 0)).unwrap();
        assert_eq!(limiter.available(&1, &plan("200/h")), 110);
    }
}

#[test]
fn a_quota_that_is_full_stays_so_through_a_restart_beside_one_that_is_not() {
    let ((limiter, clock), both) = (plans(), plan("50/s burst 20; 7/s burst 40"));
    limiter.try_acquire_n(&1, &both, 20).unwrap();
    let early = restarted(&limiter, &clock);
    clock.advance(SECOND);
    for limiter in [&limiter, &early, &restarted(&limiter, &clock)] {
        let balances = limiter.balances(&1, &both);
        assert_eq!([balances[0].remaining(), balances[1].remaining()], [20, 27]);
    }
}

#[test]
fn a_key_has_few_counts_whatever_plans_it_comes_with() {
    for (text, most) in [("{}/h", 1), ("{}/day fixed", 1), ("10/{}h", 72)] {
        let (limiter, _) = plans();
        for number in (1..3000).map(|step| step * 7 % 3001) {
            _ = limiter.try_acquire(&1, &plan(&text.replace("{}", &number.to_string())));
        }
        assert!((1..=most).contains(&limiter.usage().len()), "{text}: {}", limiter.usage().len());
    }
}

#[test]
fn a_pause_holds_through_export_and_import() {
    for (text, pause) in
        [("1000/day fixed", HOUR), ("unlimited", HOUR), ("10/s", DAY * 180), ("10/s", SECOND * 5)]
    {
        let ((old_plans, clock), own) = (plans(), plan(text));
        let keyed = || KeyedLimiter::<u64, _>::with_clock(quota(text), clock.clone()).unwrap();
        let (old_keyed, new_keyed) = (keyed(), keyed());
        old_plans.try_acquire(&1, &own).and(old_plans.pause_for(&1, pause)).unwrap();
        old_keyed.try_acquire(&1).and(old_keyed.pause_for(&1, pause)).unwrap();
        let new_plans = restarted(&old_plans, &clock);
        stored(old_keyed.usage())
            .iter()
            .rev()
            .for_each(|(key, row)| new_keyed.restore(key, row).unwrap());

        clock.advance(pause - SECOND);
        assert_eq!(
            refusal(new_plans.try_acquire(&1, &own)),
            (Reason::NotYet, Some(SECOND)),
            "{text}"
        );
        assert_eq!(refusal(new_keyed.try_acquire(&1)), (Reason::NotYet, Some(SECOND)), "{text}");
        clock.advance(SECOND);
        let left =
            [old_plans.available(&1, &own), new_plans.available(&1, &own), new_keyed.available(&1)];
        assert_eq!(left, [old_keyed.available(&1); 3], "{text}");
    }
}

#[test]
fn a_pause_holds_under_every_plan_and_ends_with_one_permit_or_a_reset() {
    let (limiter, clock) = plans();
    limiter.pause_for(&1, SECOND * 10).and(limiter.pause_for(&1, SECOND)).unwrap();
    for text in ["unlimited", "5/day fixed", "10/s; 100/day fixed"] {
        limiter.refund(&1, &plan(text), 100);
        assert_eq!(
            refusal(limiter.try_acquire(&1, &plan(text))),
            (Reason::NotYet, Some(SECOND * 10))
        );
    }
    clock.advance(SECOND * 10);
    let balances = limiter.balances(&1, &plan("10/s; 100/day fixed"));
    assert_eq!([balances[0].remaining(), balances[1].remaining()], [1, 100]);
    limiter.pause_for(&1, HOUR).unwrap();
    limiter.reset(&1);
    assert_eq!((limiter.available(&1, &plan("10/s")), limiter.len()), (10, 0));
}

#[test]
fn a_window_stays_spent_on_a_clock_that_is_behind() {
    let ((old, clock), daily) = (plans(), plan("1000/day fixed"));
    clock.set(DAY + SECOND);
    old.try_acquire_n(&1, &daily, 1000).unwrap();
    for behind in [SECOND * 3, SECOND * 60] {
        let (new, clock) = plans();
        let keyed = KeyedLimiter::<u64, _>::with_clock(daily.quotas()[0], clock.clone()).unwrap();
        clock.set(DAY + SECOND - behind);
        for (key, row) in old.usage() {
            new.restore(&key, &row).and(keyed.restore(&key, &row)).unwrap();
        }
        for (at, left) in [(DAY + SECOND * 10, 0), (DAY * 2, 1000)] {
            clock.set(at);
            assert_eq!((new.available(&1, &daily), keyed.available(&1)), (left, left));
        }
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_move_to_another_billing_date_hands_out_no_second_allowance() {
    // Day 0 is 1 January 1970.
    for (allowance, left) in [(5000, 1000), (6000, 2000), (4500, 500)] {
        let (limiter, clock) = plans();
        let moved = plan(&format!("{allowance}/month fixed from 1970-01-11"));
        clock.set(DAY * 9);
        limiter.try_acquire_n(&1, &plan("5000/month fixed"), 4000).unwrap();
        limiter.try_acquire_n(&1, &moved, 100).unwrap();
        assert_eq!(limiter.available(&1, &moved), left - 100);
        // The 100 were used in the window that ends now.
        clock.set(DAY * 10);
        limiter.try_acquire_n(&1, &moved, left).unwrap();
        assert_eq!(refusal(limiter.try_acquire(&1, &moved)), (Reason::NotYet, Some(DAY * 21)));
        clock.set(DAY * 31);
        assert_eq!(limiter.available(&1, &moved), allowance - left);
    }
}

#[test]
fn an_upgrade_leaves_one_row() {
    let limiter = PlanLimiter::<u64, _>::with_clock(ManualClock::new());
    limiter.try_acquire_n(&1, &"100/min".parse().unwrap(), 90).unwrap();
    limiter.try_acquire(&1, &"200/min".parse().unwrap()).unwrap();
    let rows: Vec<_> =
        limiter.usage().iter().map(|(_, row)| (row.quota(), row.permits())).collect();
    assert_eq!(rows, [("200/min".parse().unwrap(), 91)]);
}

#[test]
fn a_key_keeps_as_many_restored_rows_as_an_export_can_have_and_drops_the_soonest_full() {
    let limiter = PlanLimiter::<u64, _>::with_clock(ManualClock::new());
    let quota = |hours: u32| Quota::new(1, HOUR * hours).unwrap();
    for hours in 1..=100 {
        let row = Usage::new(quota(hours), 1, Timestamp::from_nanos(0));
        limiter.restore(&1, &row.unwrap()).unwrap();
    }
    let kept: Vec<Quota> = limiter.usage().iter().map(|(_, row)| row.quota()).collect();
    assert_eq!(kept, Vec::from_iter((29..=100).map(quota)));
}

#[test]
fn changes_of_rate_round_no_permit_away_and_mint_none() {
    let all =
        ["7/min burst 500", "11/min burst 500", "13/min burst 500", "0.3/min burst 500"].map(plan);
    for start_nanos in [0, 1, 123_456_789_123] {
        let (limiter, clock) = plans();
        clock.set(Duration::from_nanos(start_nanos));
        for (used, plan) in (0..500).zip(all.iter().cycle()) {
            let balance = limiter.balances(&1, plan)[0];
            assert_eq!((balance.used(), balance.remaining()), (used, 500 - used), "{plan}");
            limiter.try_acquire(&1, plan).unwrap();
        }
        assert!(all.iter().all(|plan| limiter.try_acquire(&1, plan).is_err()));
    }
}

#[test]
fn a_charge_after_a_downgrade_keeps_the_higher_rate() {
    let ((limiter, _), small) = (plans(), plan("10/min"));
    limiter.try_acquire_n(&1, &plan("100/min"), 90).and(limiter.charge(&1, &small, 10)).unwrap();
    assert_eq!(limiter.balances(&1, &small)[0].full_after(), SECOND * 60);
}

#[cfg(feature = "async")]
#[test]
fn waiters_after_a_downgrade_are_paced_at_the_lower_rate() {
    for (old, burst, new, waits) in [
        ("50/s burst 20", 1, "5/s leaky queue 30", [20_000, 200_000, 200_000]),
        ("2000/s burst 5", 5, "20/s burst 5", [500, 50_000, 50_000]),
    ] {
        let ((limiter, _), new) = (plans(), plan(new));
        limiter.try_acquire_n(&1, &plan(old), burst).unwrap();
        let wait = |_| futures_executor::block_on(limiter.acquire_async(&1, &new, 1)).unwrap();
        assert_eq!(waits.map(wait), waits.map(Duration::from_micros), "{new}");
    }
}
