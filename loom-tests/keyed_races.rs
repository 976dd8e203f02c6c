//! The map of keys: its count, its cap, and forgetting keys while they are in use.

use std::sync::Arc;
use std::time::Duration;

use crate::keyed::{KeyedLimiter, PlanLimiter};
use crate::loom_clock::LoomClock;
use crate::plan::Plan;
use crate::race::{explore, on_thread, quota, spawn};

pub type Keyed = Arc<KeyedLimiter<u64, LoomClock>>;

pub fn keyed(text: &str, max_keys: usize) -> (Keyed, LoomClock) {
    let clock = LoomClock::default();
    (
        Arc::new(
            KeyedLimiter::with_clock(quota(text), clock.clone()).unwrap().with_max_keys(max_keys),
        ),
        clock,
    )
}

/// Has a thread for each of `keys` try for one permit, and returns which were granted.
fn race<const N: usize>(limiter: &Keyed, keys: [u64; N]) -> [bool; N] {
    let threads = keys.map(|key| {
        let limiter = Arc::clone(limiter);
        spawn(move || limiter.try_acquire(&key).is_ok())
    });
    threads.map(|thread| thread.join().unwrap())
}

/// With two shards, these pairs include keys that share one and keys that do not.
pub const PAIRS: [[u64; 2]; 3] = [[1, 2], [1, 3], [2, 3]];

#[test]
fn a_new_key_is_added_once() {
    explore(None, || {
        let (limiter, _) = keyed("1/s", 10);
        let [a, b] = race(&limiter, [1, 1]);
        assert_eq!((a != b, limiter.len()), (true, 1));
    });
}

#[test]
fn newcomers_never_pass_the_cap() {
    for keys in PAIRS {
        explore(None, move || {
            let (limiter, _) = keyed("1/s", 1);
            let [a, b] = race(&limiter, keys);
            assert_eq!((a != b, limiter.len(), limiter.usage().len()), (true, 1, 1));
        });
    }
}

#[test]
fn a_key_that_is_forgotten_as_it_is_used_loses_no_debit_and_no_place() {
    for [old, new] in PAIRS {
        explore(Some(3), move || {
            let (limiter, clock) = keyed("1/s", 1);
            limiter.try_acquire(&old).unwrap();
            clock.advance(Duration::from_secs(1));
            let [a, b] = race(&limiter, [old, new]);
            assert_eq!((a != b, limiter.len()), (true, 1));
            assert!(limiter.try_acquire(&old).is_err() && limiter.try_acquire(&new).is_err());
        });
    }
}

#[test]
fn a_change_of_quota_or_a_reset_loses_no_debit_of_another_key() {
    for [a, b] in PAIRS {
        explore(Some(3), move || {
            let (limiter, _) = keyed("4/s", 2);
            limiter.try_acquire(&b).unwrap();
            let changer = Arc::clone(&limiter);
            let change =
                spawn(move || (changer.set_quota(quota("8/s burst 4")), changer.reset(&b)));
            limiter.try_acquire_n(&a, 3).unwrap();
            change.join().unwrap().0.unwrap();
            assert_eq!((limiter.available(&a), limiter.available(&b), limiter.len()), (1, 4, 1));
        });
    }
}

#[test]
fn two_plans_at_once_mint_nothing() {
    explore(None, || {
        let limiter = Arc::new(PlanLimiter::<u64, _>::with_clock(LoomClock::default()));
        let threads = ["2/s; 9/day", "3/s"].map(|text| {
            let (limiter, plan) = (Arc::clone(&limiter), text.parse::<Plan>().unwrap());
            spawn(move || limiter.try_acquire_n(&1, &plan, 2).is_ok())
        });
        let [a, b] = threads.map(|thread| thread.join().unwrap());
        assert_ne!(a, b);
    });
}

#[test]
fn a_row_that_is_restored_during_a_change_of_period_still_counts() {
    explore(Some(2), || {
        let (saved, _) = keyed("4/min", 1);
        saved.try_acquire_n(&1, 3).unwrap();
        let ((limiter, _), (_, row)) = (keyed("4/min", 1), saved.usage().remove(0));
        let change = on_thread(&limiter, |limiter| limiter.set_quota(quota("4/h")).unwrap());
        limiter.restore(&1, &row).unwrap();
        change.join().unwrap();
        assert_eq!(limiter.available(&1), 1);
    });
}
