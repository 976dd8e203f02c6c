//! Refusals that skip the shard's lock, against everything that changes the flooding key.

use std::sync::Arc;
use std::time::Duration;

use crate::keyed::{KeyedLimiter, PlanLimiter};
use crate::loom_clock::LoomClock;
use crate::plan::Plan;
use crate::race::{explore, on_thread, quota, spawn};
use crate::sync::LOCKS_SEEM_CONTENDED;

type Keyed = Arc<KeyedLimiter<u64, LoomClock>>;

const SECOND: Duration = Duration::from_secs(1);

/// Has `is_refused` meet a contended lock until its key is marked and copied.
fn flood(is_refused: impl Fn() -> bool) {
    LOCKS_SEEM_CONTENDED.set(true);
    assert!((0..3).all(|_| is_refused()));
    LOCKS_SEEM_CONTENDED.set(false);
}

/// Key 1 has spent its burst of 2, and its refusals come from a copy.
fn flooded() -> (Keyed, LoomClock) {
    let clock = LoomClock::default();
    let limiter = Arc::new(KeyedLimiter::with_clock(quota("1/s burst 2"), clock.clone()).unwrap());
    limiter.try_acquire_n(&1, 2).unwrap();
    flood(|| limiter.try_acquire(&1).is_err());
    (limiter, clock)
}

/// How long a try for 2 is told to wait. It is zero for a grant.
fn wait_for_two(limiter: &Keyed) -> Duration {
    limiter
        .try_acquire_n(&1, 2)
        .map_or_else(|denied| denied.retry_after().unwrap(), |()| Duration::ZERO)
}

#[test]
fn a_flood_follows_a_refund_a_reset_a_change_a_charge_and_a_pause_at_once() {
    type Change = fn(&Keyed);
    let changes: [(Change, u32); 5] = [
        (|limiter| limiter.refund(&1, 1), 1000),
        (|limiter| _ = (limiter.reset(&1), limiter.charge(&1, 5)), 5000),
        (|limiter| limiter.set_quota(quota("4/s burst 2")).unwrap(), 500),
        (|limiter| limiter.charge(&1, 1).unwrap(), 3000),
        (|limiter| limiter.pause_for(&1, 5 * SECOND).unwrap(), 6000),
    ];
    for (change, expected_millis) in changes {
        explore(Some(2), move || {
            let (limiter, _) = flooded();
            let other = Arc::clone(&limiter);
            // It races to copy the key again, and must not leave an old copy under a new mark.
            let flooder = spawn(move || {
                LOCKS_SEEM_CONTENDED.set(true);
                (0..2).for_each(|_| _ = other.try_acquire_n(&1, 3));
                _ = other.try_acquire_n(&1, 2).map(|()| other.refund(&1, 2));
            });
            change(&limiter);
            flooder.join().unwrap();
            LOCKS_SEEM_CONTENDED.set(false);
            assert_eq!(wait_for_two(&limiter), SECOND * expected_millis / 1000);
        });
    }
}

#[test]
fn a_flood_sees_a_reset_alone_and_an_old_copy_is_not_used_under_a_new_mark() {
    explore(Some(2), || {
        let (limiter, _) = flooded();
        let other = Arc::clone(&limiter);
        let reset = spawn(move || other.reset(&1));
        let granted_meanwhile = limiter.try_acquire_n(&1, 2).is_ok();
        reset.join().unwrap();
        assert_ne!(granted_meanwhile, limiter.try_acquire_n(&1, 2).is_ok());
    });
    explore(Some(2), || {
        let (limiter, _) = flooded();
        limiter.charge(&1, 1).unwrap();
        let other = Arc::clone(&limiter);
        LOCKS_SEEM_CONTENDED.set(true);
        let marker = spawn(move || wait_for_two(&other));
        assert_eq!([wait_for_two(&limiter), marker.join().unwrap()], [3 * SECOND; 2]);
        LOCKS_SEEM_CONTENDED.set(false);
    });
}

#[test]
fn a_thread_whose_last_call_was_refused_from_a_copy_follows_a_refund_and_spares_another_key() {
    for key in [1, 2] {
        explore(Some(3), move || {
            let (limiter, _) = flooded();
            let refund = on_thread(&limiter, |limiter| limiter.refund(&1, 2));
            let granted_meanwhile = limiter.try_acquire_n(&key, 2).is_ok();
            refund.join().unwrap();
            assert!(granted_meanwhile || key == 1);
            assert_ne!(granted_meanwhile, limiter.try_acquire_n(&key, 2).is_ok());
        });
    }
}

#[test]
fn a_flood_gets_each_permit_once_and_its_wait_counts_the_grant() {
    explore(Some(2), || {
        let (limiter, clock) = flooded();
        clock.advance(SECOND);
        let other = Arc::clone(&limiter);
        let theirs = spawn(move || other.try_acquire(&1).is_ok());
        assert_ne!(limiter.try_acquire(&1).is_ok(), theirs.join().unwrap());
        assert_eq!(wait_for_two(&limiter), 2 * SECOND);
    });
}

#[test]
fn a_copy_that_is_made_just_before_a_grant_is_not_used_after_it() {
    explore(Some(2), || {
        let (limiter, clock) = flooded();
        clock.advance(SECOND);
        let other = Arc::clone(&limiter);
        let copier = spawn(move || wait_for_two(&other));
        limiter.try_acquire(&1).unwrap();
        copier.join().unwrap();
        assert_eq!(wait_for_two(&limiter), 2 * SECOND);
    });
}

#[test]
fn a_flood_of_a_key_that_is_forgotten_gets_one_burst() {
    explore(Some(2), || {
        let (limiter, clock) = flooded();
        clock.advance(2 * SECOND);
        let other = Arc::clone(&limiter);
        let sweeper = spawn(move || other.sweep());
        assert_eq!(wait_for_two(&limiter), Duration::ZERO);
        sweeper.join().unwrap();
        assert_eq!((wait_for_two(&limiter), limiter.len()), (2 * SECOND, 1));
    });
}

#[test]
fn a_flood_under_a_plan_follows_a_refund_and_leaves_another_plan_alone() {
    let model = || {
        let limiter = Arc::new(PlanLimiter::<u64, _>::with_clock(LoomClock::default()));
        let [plan, larger] = ["1/s; 9/day", "2/s"].map(|text| text.parse::<Plan>().unwrap());
        limiter.try_acquire(&1, &plan).unwrap();
        flood(|| limiter.try_acquire(&1, &plan).is_err());
        let (other, same_plan) = (Arc::clone(&limiter), plan.clone());
        let refund = spawn(move || other.refund(&1, &same_plan, 1));
        let granted_meanwhile = limiter.try_acquire(&1, &plan).is_ok();
        refund.join().unwrap();
        assert_ne!(granted_meanwhile, limiter.try_acquire(&1, &plan).is_ok());
        flood(|| limiter.try_acquire(&1, &plan).is_err());
        assert_eq!(limiter.try_acquire(&1, &larger), Ok(()));
    };
    // Loom's first thread has too small a stack for an account's verbs.
    explore(Some(2), move || spawn(model).join().unwrap());
}
