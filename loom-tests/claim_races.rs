//! A waiter's claim against the callers that do not queue.

use std::time::Duration;

use crate::loom_clock::LoomClock;
use crate::race::{Limiter, explore, limiter, on_thread, quota, spawn};
use crate::task::{Task, wait};

const EMPTY: &str = "1/s burst 4 initial 0";

/// A waiter for 4 that is due now, and has just lost 2 of them to a try. It claims at its next poll.
fn overtaken() -> (Limiter, Task, LoomClock) {
    let clock = LoomClock::default();
    let limiter = limiter(EMPTY, &clock);
    let waiter = wait(&limiter, 4);
    clock.advance(Duration::from_secs(4));
    limiter.try_acquire_n(2).unwrap();
    (limiter, waiter, clock)
}

#[test]
fn a_try_that_races_a_claim_is_the_last_to_pass_the_waiter() {
    explore(Some(3), || {
        let (limiter, waiter, _) = overtaken();
        let rival = on_thread(&limiter, |limiter| limiter.try_acquire().is_ok());
        let (mut waiter, rival_passed) = (waiter.polled(), rival.join().unwrap());
        assert!(limiter.try_acquire().is_err() && limiter.reserve(1).is_err());
        assert_eq!(limiter.try_acquire_up_to(1), 0);

        limiter.refund(2 + u64::from(rival_passed));
        assert_eq!((waiter.is_granted(), limiter.available()), (true, 0));
        limiter.refund(1);
        assert_eq!(limiter.try_acquire(), Ok(()));
    });
}

#[test]
fn a_claim_that_is_made_during_a_change_holds_after_it() {
    explore(Some(3), || {
        let (limiter, waiter, _) = overtaken();
        let change = on_thread(&limiter, |limiter| limiter.set_rate(2.0).unwrap());
        let _waiter = waiter.polled();
        change.join().unwrap();
        assert!(limiter.try_acquire().is_err());
    });
}

#[test]
fn a_try_gets_nothing_while_a_claim_is_carried_over_a_change() {
    explore(Some(3), || {
        let (limiter, waiter, _) = overtaken();
        let _waiter = waiter.polled();
        let rival = on_thread(&limiter, |limiter| limiter.try_acquire());
        limiter.set_rate(2.0).unwrap();
        assert!(rival.join().unwrap().is_err());
    });
}

#[test]
fn a_claim_holds_while_its_waiter_runs_and_another_leaves() {
    explore(Some(3), || {
        let (limiter, waiter, _) = overtaken();
        let (waiter, behind) = (waiter.polled(), wait(&limiter, 1));
        let waiter = spawn(move || waiter.polled());
        drop(behind);
        let rival = limiter.try_acquire();
        let _waiter = waiter.join().unwrap();
        assert!(rival.is_err());
    });
}

#[test]
fn a_claim_ends_with_its_waiter_even_during_a_change() {
    explore(Some(3), || {
        let (limiter, waiter, _) = overtaken();
        let waiter = waiter.polled();
        let change = on_thread(&limiter, |limiter| limiter.set_quota(quota(EMPTY)).unwrap());
        drop(waiter);
        change.join().unwrap();
        assert_eq!(limiter.try_acquire(), Ok(()));
    });
}

#[test]
fn the_claim_of_a_waiter_that_is_no_longer_polled_runs_out() {
    explore(Some(3), || {
        let (limiter, waiter, clock) = overtaken();
        let refund = on_thread(&limiter, |limiter| limiter.refund(1));
        let _never_polled_again = waiter.polled();
        refund.join().unwrap();
        // It was due after 2 s at the latest, and late 2 ms after that.
        clock.advance(Duration::from_millis(2022));
        assert_eq!(limiter.try_acquire(), Ok(()));
    });
}
