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
fn a_receipt_follows_an_upgrade_and_acts_on_the_key_that_it_is_given_with() {
    let ((limiter, _), free, paid) = (plans(), plan("10/day fixed"), plan("100/day fixed"));
    let receipts = [(); 2].map(|()| limiter.spend(&1, &free, 4));
    limiter.try_acquire(&1, &paid).and(limiter.try_acquire_n(&2, &free, 9)).unwrap();
    for (key, receipt) in (1..).zip(receipts) {
        limiter.cancel(&key, receipt);
    }
    assert_eq!((limiter.available(&1, &paid), limiter.available(&2, &free)), (95, 5));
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
