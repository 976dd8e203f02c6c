//! What each verb does to a key's counts at their edges: a window's end, a debt, and a change of plan.

use tickbucket::{Balance, Plan};

use super::plans::{Plans, plan, plans};
use super::*;

pub fn balance(limiter: &Plans, plan: &Plan) -> Balance {
    limiter.balances(&1, plan)[0]
}

/// A daily window that begins at `hour`.
pub fn daily(allowance: u64, hour: u32) -> String {
    format!("{allowance}/day fixed from 1970-01-01T{hour:02}:00")
}

#[test]
fn a_window_with_room_grants_while_the_clock_has_stepped_back() {
    let (limiter, clock) = plans();
    clock.set(HOUR);
    limiter.try_acquire(&1, &plan("5/day fixed")).unwrap();
    clock.set(HOUR - SECOND * 5);
    assert_eq!(limiter.try_acquire(&1, &plan("6/day fixed")), Ok(()));
}

#[test]
fn a_charge_leaves_the_counts_of_calls_as_they_are() {
    let eight_calendars = Vec::from_iter((1..=8).map(|hour| daily(9, hour)));
    for (used_under, charged_under) in [
        (vec!["10/min".to_owned()], "1/min"),
        (vec!["1/day fixed".to_owned()], "2/day fixed"),
        (eight_calendars, "9/day fixed"),
    ] {
        let (limiter, _) = plans();
        for calls in used_under {
            limiter.try_acquire(&1, &plan(&format!("{calls} counts calls"))).unwrap();
        }
        let before = limiter.usage();
        let api = plan(&format!("{charged_under} counts calls; unlimited"));
        assert_eq!(limiter.charge(&1, &api, 1_000_000_000), Ok(()), "{api}");
        assert_eq!(limiter.usage(), before, "{api}");
    }
}

#[test]
fn a_window_in_debt_tells_the_day_that_it_is_paid_and_holds_no_more_than_a_century() {
    let ((limiter, _), api) = (plans(), plan("3/day fixed"));
    limiter.try_acquire(&1, &api).and(limiter.charge(&1, &api, 9)).unwrap();
    assert_eq!(refusal(limiter.try_acquire(&1, &api)), (Reason::NotYet, Some(DAY * 3)));
    assert_eq!(refusal(limiter.charge(&1, &api, 3 * 40_000)), (Reason::BeyondHorizon, None));
    assert_eq!(balance(&limiter, &api).used(), 10);
}

#[test]
fn a_receipt_gives_nothing_to_a_window_that_carries_its_debt_or_was_emptied() {
    type Verb = fn(&Plans, &Plan) -> Result<(), Denied>;
    let verbs: [(Verb, u64); 3] = [
        (|_, _| Ok(()), 0),
        (|limiter, api| limiter.try_acquire(&1, api), 1),
        (|limiter, api| limiter.charge(&1, api, 1), 1),
    ];
    for (verb, taken) in verbs {
        let ((limiter, clock), api) = (plans(), plan("3/day fixed"));
        let yesterdays = limiter.spend(&1, &api, 3);
        limiter.charge(&1, &api, 2).unwrap();
        clock.set(DAY);
        verb(&limiter, &api).unwrap();
        limiter.cancel(&1, yesterdays);
        assert_eq!(balance(&limiter, &api).used(), 2 + taken);

        limiter.reset(&1);
        let refunded = limiter.spend(&1, &api, 3);
        limiter.refund(&1, &api, 3);
        verb(&limiter, &api).unwrap();
        limiter.cancel(&1, refunded);
        assert_eq!(balance(&limiter, &api).used(), taken);
    }
}

#[test]
fn a_receipt_has_the_balances_that_a_look_gives() {
    let ((limiter, clock), api) = (plans(), plan("5/min fixed; 3/h"));
    // The last two are refused, in a window that is still empty.
    for second in [0, 0, 0, 61, 61] {
        clock.set(SECOND * second);
        assert_eq!(limiter.spend(&1, &api, 1).balances(), limiter.balances(&1, &api), "{second}");
    }
}

#[test]
fn a_rate_of_zero_shows_only_what_is_used_in_its_own_period() {
    let (limiter, _) = plans();
    limiter.try_acquire_n(&1, &plan("10/week"), 4).unwrap();
    let used = ["0/week", "0/day"].map(|text| balance(&limiter, &plan(text)).used());
    assert_eq!(used, [4, 0]);
}

#[test]
fn a_larger_allowance_stays_for_its_window_and_then_only_with_a_large_debt() {
    let (large, small) = (plan("100/day fixed"), plan("10/day fixed"));
    for (used, days_later, owed_next_day) in [(5, 0, 0), (50, 0, 0), (110, 1, 20), (111, 1, 0)] {
        let (limiter, clock) = plans();
        limiter.charge(&1, &large, used).unwrap();
        clock.advance(DAY * days_later);
        limiter.charge(&1, &small, 20).unwrap();
        clock.advance(DAY);
        assert_eq!(balance(&limiter, &small).used(), owed_next_day, "{used}");
    }
}

#[test]
fn a_window_that_has_ended_is_not_one_of_a_keys_eight_calendars() {
    let ((limiter, clock), evening) = (plans(), plan(&daily(20, 20)));
    (1..=8).for_each(|hour| limiter.try_acquire(&1, &plan(&daily(20, hour))).unwrap());
    clock.set(HOUR);
    limiter.try_acquire(&1, &evening).unwrap();
    clock.set(HOUR * 8);
    assert_eq!(balance(&limiter, &evening).used(), 1);
}

#[test]
fn a_key_with_too_many_counts_loses_the_one_that_is_empty_soonest() {
    let (limiter, _) = plans();
    let hours = |index| if index == 30 { 1 } else { 2 + index };
    let each = Vec::from_iter((0..73).map(|index| plan(&format!("1/{}h", hours(index)))));
    each.iter().for_each(|api| limiter.try_acquire(&1, api).unwrap());
    let forgotten = (0..each.len()).filter(|index| limiter.available(&1, &each[*index]) == 1);
    assert_eq!(Vec::from_iter(forgotten), [30]);
}

#[test]
fn a_grant_under_a_far_higher_rate_loses_no_fraction_of_a_permit() {
    let ((limiter, clock), slow, quick) = (plans(), plan("7/min"), plan("1e12/min"));
    limiter.try_acquire_n(&1, &slow, 3).unwrap();
    clock.advance(SECOND);
    [&slow, &quick, &slow].into_iter().for_each(|api| limiter.try_acquire(&1, api).unwrap());
    let six_permits = SECOND * 60 * 6 / 7;
    let full_after = balance(&limiter, &slow).full_after();
    assert_close(full_after, six_permits - SECOND, Duration::from_micros(1));
}

#[cfg(feature = "async")]
mod waiting {
    use std::pin::Pin;

    use futures_executor::block_on;
    use futures_util::FutureExt;

    use super::*;

    /// A wait that has joined the queue.
    fn waiting<F: Future>(wait: F) -> Pin<Box<F>> {
        let mut wait = Box::pin(wait);
        assert!(wait.as_mut().now_or_never().is_none());
        wait
    }

    #[test]
    fn a_late_waiter_is_charged_as_of_its_due_time_whatever_comes_between() {
        let ((limiter, clock), api) = (plans(), plan("10/s burst 1"));
        limiter.try_acquire(&1, &api).unwrap();
        let wait = waiting(limiter.acquire_async(&1, &api, 1));
        clock.set(ms(101));
        limiter.charge(&1, &plan("5/day"), 1).and(block_on(wait)).unwrap();
        assert_eq!(balance(&limiter, &api).full_after(), ms(99));
    }

    #[test]
    fn a_waiters_grant_is_dated_back_but_not_to_before_its_window() {
        for (per_minute, full_after) in [("1/min", ms(97)), ("1/min fixed", ms(100))] {
            let (limiter, _) = plans();
            let [quick, slow] = [100, 10].map(|rate| plan(&format!("{rate}/s; {per_minute}")));
            limiter.try_acquire(&1, &quick).unwrap();
            assert_eq!(block_on(limiter.acquire_async(&1, &slow, 1)), Ok(SECOND * 60));
            assert_eq!(balance(&limiter, &slow).full_after(), full_after, "{slow}");
        }
    }

    #[test]
    fn a_wait_behind_others_counts_the_windows_that_they_fill_and_those_that_are_owed() {
        for (used, least_minutes) in [(3, 2), (9, 3)] {
            let ((limiter, _), api) = (plans(), plan("3/min fixed"));
            limiter.charge(&1, &api, used).unwrap();
            let _ahead = waiting(limiter.acquire_async(&1, &api, 3));
            let answer = limiter.acquire_async_within(&1, &api, 1, SECOND * 90).now_or_never();
            let (reason, wait) = refusal(answer.unwrap());
            assert_eq!(reason, Reason::NotYet);
            assert!(wait >= Some(SECOND * 60 * least_minutes), "{used}: {wait:?}");
        }
    }

    #[test]
    fn a_leaky_queue_is_as_long_at_another_plans_rate_and_has_room_if_it_drains_in_a_pause() {
        let ((limiter, _), leaky) = (plans(), plan("1/s leaky queue 4"));
        limiter.try_acquire_n(&1, &plan("100/s"), 50).unwrap();
        assert_eq!(refusal(block_on(limiter.acquire_async(&1, &leaky, 1))).0, Reason::QueueFull);
        limiter.pause_for(&1, SECOND * 30).unwrap();
        assert_eq!(block_on(limiter.acquire_async(&1, &leaky, 1)), Ok(SECOND * 30));
    }

    #[test]
    fn a_keyed_limiters_receipt_is_good_until_its_window_ends() {
        use tickbucket::{KeyedLimiter, Limiter, WaitOptions};

        for (cancelled_at, left) in [(DAY - SECOND, 1), (DAY, 2), (DAY + SECOND, 2)] {
            let clock = ManualClock::new();
            let keyed = KeyedLimiter::with_clock(quota("3/day fixed"), clock.clone()).unwrap();
            let receipt = block_on(keyed.spend_async(&1_u64, 2, WaitOptions::new()));
            // The pause gives the key an account of its own, which is not rolled on until it pays.
            keyed.charge(&1, 2).and(keyed.pause_for(&1, SECOND)).unwrap();
            clock.set(cancelled_at);
            block_on(keyed.cancel_async(&1, receipt)).unwrap();
            assert_eq!(keyed.available(&1), left, "{cancelled_at:?}");
        }
    }
}
