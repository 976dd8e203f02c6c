//! Balances, receipts, and quotas that count calls.

use tickbucket::{Balance, KeyedLimiter};

use super::plans::{plan, plans};
use super::*;

fn remaining(balances: &[Balance]) -> Vec<u64> {
    balances.iter().map(Balance::remaining).collect()
}

#[test]
fn balances_say_what_is_left_and_owed_and_when_there_is_more() {
    let ((limiter, clock), api) =
        (plans(), plan("10/s; 12/min fixed; unlimited; 5/s smooth initial 5"));
    clock.set(SECOND * 20);
    let numbers = || -> Vec<_> {
        let balances = limiter.balances(&1, &api).into_iter();
        balances
            .map(|it| {
                (
                    it.remaining(),
                    it.debt(),
                    it.next_after().as_millis(),
                    it.full_after().as_millis(),
                )
            })
            .collect()
    };
    let unlimited = (u64::MAX, 0, 0, 0);
    assert_eq!(
        (numbers(), limiter.len()),
        (vec![(10, 0, 0, 0), (12, 0, 0, 0), unlimited, (5, 0, 0, 0)], 0)
    );
    let receipt = limiter.spend(&1, &api, 4);
    assert_eq!(
        (receipt.result(), receipt.balances(), receipt.is_fallback()),
        (Ok(()), &limiter.balances(&1, &api)[..], false)
    );
    assert_eq!(numbers(), [(6, 0, 100, 400), (8, 0, 40_000, 40_000), unlimited, (1, 0, 200, 800)]);
    limiter.settle(&1, receipt, 13).unwrap();
    assert_eq!(
        numbers(),
        [(0, 3, 400, 1300), (0, 1, 40_000, 100_000), unlimited, (0, 8, 1800, 2600)]
    );
}

#[test]
fn a_receipt_gives_back_only_what_it_paid_and_only_to_the_window_that_paid() {
    let ((limiter, clock), api) = (plans(), plan("3/day fixed; 100/week"));
    clock.set(DAY - SECOND);
    let [first, second, refused] = [1, 2, 1].map(|permits| limiter.spend(&1, &api, permits));
    assert_eq!(
        (refused.result().unwrap_err().quota_index(), remaining(refused.balances())),
        (Some(0), vec![0, 97])
    );
    limiter.settle(&1, refused, 50).unwrap();
    limiter.cancel(&1, first);
    assert_eq!(remaining(&limiter.balances(&1, &api)), [1, 98]);
    clock.set(DAY);
    limiter.try_acquire_n(&1, &api, 3).unwrap();
    limiter.settle(&1, second, 0).unwrap();
    assert_eq!(remaining(&limiter.balances(&1, &api)), [0, 97]);
}

#[test]
fn a_receipt_follows_an_upgrade_and_gives_nothing_to_another_key() {
    let ((limiter, _), free, paid) = (plans(), plan("10/day fixed"), plan("100/day fixed"));
    let receipts = [(); 2].map(|()| limiter.spend(&1, &free, 4));
    limiter.try_acquire(&1, &paid).and(limiter.try_acquire_n(&2, &free, 9)).unwrap();
    for (key, receipt) in (1..).zip(receipts) {
        limiter.cancel(&key, receipt);
    }
    assert_eq!((limiter.available(&1, &paid), limiter.available(&2, &free)), (95, 1));
}

#[test]
fn a_quota_that_counts_calls_is_charged_one_for_each_request() {
    let ((limiter, _), api) = (plans(), plan("3/min counts calls; 1000/min"));
    let left = || remaining(&limiter.balances(&1, &api));
    let [settled, cancelled, free] = [300, 200, 0].map(|cost| limiter.spend(&1, &api, cost));
    assert_eq!(left(), [1, 500]);
    limiter.settle(&1, settled, 0).and(limiter.charge(&1, &api, 50)).unwrap();
    limiter.refund(&1, &api, 10);
    limiter.cancel(&1, free);
    assert_eq!(left(), [1, 760]);
    limiter.cancel(&1, cancelled);
    assert_eq!(left(), [2, 960]);
    (0..2).for_each(|_| limiter.try_acquire_n(&1, &api, 100).unwrap());
    assert_eq!(limiter.try_acquire(&1, &api).unwrap_err().quota_index(), Some(0));
    // Each carries over only to a quota that counts the same thing.
    assert_eq!(
        remaining(&limiter.balances(&1, &plan("500/min; 500/min counts calls"))),
        [260, 497]
    );
    assert!(KeyedLimiter::<u64>::new(api.quotas()[0]).unwrap_err().to_string().contains("plan"));
}

#[test]
fn a_cancel_after_an_upgrade_gives_all_back() {
    for kind in ["", " fixed"] {
        let (limiter, _) = plans();
        let [small, large] = ["1000/day", "100k/day"].map(|text| plan(&format!("{text}{kind}")));
        let receipt = limiter.spend(&1, &small, 800);
        limiter.try_acquire_n(&1, &large, 201).unwrap();
        limiter.cancel(&1, receipt);
        assert_eq!((limiter.available(&1, &small), limiter.available(&1, &large)), (799, 99_799));
    }
}

#[test]
fn a_receipt_gives_nothing_to_another_key_limiter_or_count() {
    // The last plan is too large for a small entry, and takes another path.
    for api in ["1000/day", "1000/day fixed", "1000/h; 1000/day fixed; 1000/week"].map(plan) {
        let ((limiter, clock), (other, _)) = (plans(), plans());
        let spend = |key| limiter.spend(&key, &api, 800);
        let [for_key, for_limiter, before_reset, before_rest] = [1, 2, 3, 4].map(spend);

        limiter.try_acquire_n(&5, &api, 1000).and(other.try_acquire_n(&2, &api, 1000)).unwrap();
        limiter.cancel(&5, for_key);
        other.cancel(&2, for_limiter);
        limiter.reset(&3);
        limiter.try_acquire_n(&3, &api, 1000).unwrap();
        limiter.cancel(&3, before_reset);
        let left =
            [limiter.available(&5, &api), other.available(&2, &api), limiter.available(&3, &api)];
        assert_eq!(left, [0; 3], "{api}");

        clock.advance(DAY * 7);
        limiter.try_acquire_n(&4, &api, 1000).unwrap();
        limiter.cancel(&4, before_rest);
        assert!(limiter.balances(&4, &api).iter().all(|it| it.used() == 1000), "{api}");
    }
}

#[test]
fn used_is_the_whole_count_under_a_smaller_plan_and_in_a_pause() {
    for kind in ["", " fixed"] {
        let (limiter, _) = plans();
        let look = |key, allowance: u64| {
            let balance = limiter.balances(&key, &plan(&format!("{allowance}/week{kind}")))[0];
            (balance.used(), balance.remaining())
        };
        let large = plan(&format!("5000/week{kind}"));
        limiter
            .try_acquire_n(&1, &large, 3000)
            .and(limiter.try_acquire_n(&2, &large, 400))
            .unwrap();
        assert_eq!([5000, 1000, 0].map(|it| look(1, it)), [(3000, 2000), (3000, 0), (3000, 0)]);
        for pause in [SECOND, Duration::MAX] {
            limiter.pause_for(&2, pause).unwrap();
            assert_eq!((look(2, 5000), look(3, 5000)), ((400, 0), (0, 5000)));
        }
    }
}

#[test]
fn used_is_rounded_up_and_includes_a_debt() {
    let ((limiter, clock), api) = (plans(), plan("7/min"));
    limiter.charge(&1, &api, 14).unwrap();
    let minute = SECOND * 60;
    for (at, used) in
        [(ms(1), 14), (minute - Duration::from_nanos(2), 8), (minute, 7), (minute * 2, 0)]
    {
        clock.set(at);
        assert_eq!(limiter.balances(&1, &api)[0].used(), used, "{at:?}");
    }
}

#[test]
fn a_window_tells_its_end_whether_it_is_unused_spent_in_debt_or_paused() {
    let ((limiter, clock), api) = (plans(), plan("10/s; 20/day fixed"));
    clock.set(DAY * 3 + SECOND * 400);
    let ends =
        |balances: &[Balance]| Vec::from_iter(balances.iter().map(Balance::window_ends_after));
    let expected = [None, Some(DAY - SECOND * 400)];
    for cost in [0, 5, 5, 5] {
        assert_eq!(ends(limiter.spend(&1, &api, cost).balances()), expected);
    }
    limiter.charge(&1, &api, 100).unwrap();
    assert_eq!(ends(&limiter.balances(&1, &api)), expected);
    limiter.pause_for(&1, DAY * 9).unwrap();
    assert_eq!(ends(&limiter.balances(&1, &api)), expected);
    assert_eq!(ends(&limiter.balances(&1, &plan("unlimited; 0/day fixed"))), expected);
}

#[cfg(feature = "async")]
#[test]
fn a_wait_gives_a_receipt_that_can_be_settled() {
    let ((limiter, _), api) = (plans(), plan("60 rpm; 600 tpm"));
    let wait = |cost, max_wait| {
        let options = tickbucket::WaitOptions::new().with_max_wait(max_wait);
        futures_executor::block_on(limiter.spend_async_with(&1, &api, cost, options))
    };
    let first = wait(600, DAY);
    assert_eq!((first.result(), first.waited()), (Ok(()), Duration::ZERO));

    let refused = wait(100, SECOND);
    assert_eq!(refusal(refused.result()), (Reason::NotYet, Some(SECOND * 10)));
    assert_eq!((refused.waited(), remaining(refused.balances())), (Duration::ZERO, vec![59, 0]));
    limiter.cancel(&1, refused);
    assert_eq!(refusal(wait(601, DAY).result()).0, Reason::ExceedsBurst);

    let second = wait(100, DAY);
    assert_eq!((second.waited(), second.cost(), second.quotas()), (SECOND * 10, 100, api.quotas()));
    assert_eq!(remaining(second.balances()), [59, 0]);
    limiter.settle(&1, second, 30).unwrap();
    assert_eq!(remaining(&limiter.balances(&1, &api)), [59, 70]);
}
