//! A key's queue, which is made by the first waiter and goes with the last. The clock stands still
//! during each race, so a lost wake-up stays lost.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Reason;
use crate::keyed::PlanLimiter;
use crate::keyed_races::{Keyed, PAIRS, keyed};
use crate::loom_clock::LoomClock;
use crate::plan::Plan;
use crate::race::{self, on_thread, spawn};
use crate::task::{Task, granted};

type Plans = Arc<PlanLimiter<u64, LoomClock>>;

const SECOND: Duration = Duration::from_secs(1);
const SMALL: &str = "1/s burst 2; 9/day";
const LARGE: &str = "1/s burst 5; 9/day";

/// Runs `model` with 3 preemptions, off loom's first thread, whose stack is too small for these futures.
fn explore(model: impl Fn() + Copy + Send + Sync + 'static) {
    race::explore(Some(3), move || spawn(model).join().unwrap());
}

fn plan(text: &str) -> Plan {
    text.parse().unwrap()
}

/// Key 1 has spent the burst of the small plan.
fn drained() -> Plans {
    let limiter = Arc::new(PlanLimiter::with_clock(LoomClock::default()));
    limiter.try_acquire_n(&1, &plan(SMALL), 2).unwrap();
    limiter
}

fn wait_under(limiter: &Plans, text: &str, permits: u64) -> Task {
    let (limiter, plan) = (Arc::clone(limiter), plan(text));
    Task::start(async move { limiter.acquire_async(&1, &plan, permits).await })
}

fn wait(limiter: &Keyed, key: u64, permits: u64) -> Task {
    let limiter = Arc::clone(limiter);
    Task::start(async move { limiter.acquire_async(&key, permits).await })
}

#[test]
fn an_arrival_under_a_plan_misses_no_refund_and_no_reset() {
    let changes: [fn(&Plans); 2] =
        [|limiter| limiter.refund(&1, &plan(SMALL), 2), |limiter| limiter.reset(&1)];
    for change in changes {
        explore(move || {
            let limiter = drained();
            let task = on_thread(&limiter, |limiter| wait_under(limiter, SMALL, 2));
            change(&limiter);
            assert!(task.join().unwrap().is_granted());
            assert_eq!(limiter.available(&1, &plan(SMALL)), 0);
        });
    }
}

#[test]
fn a_running_waiter_follows_the_plan_of_a_refused_try_or_of_a_later_wait() {
    let upgrades: [fn(&Plans) -> Option<Task>; 2] = [
        |limiter| limiter.try_acquire_n(&1, &plan(LARGE), 5).map_or(None, |()| panic!("granted")),
        |limiter| Some(wait_under(limiter, LARGE, 5)),
    ];
    for upgrade in upgrades {
        explore(move || {
            let limiter = drained();
            let waiter = wait_under(&limiter, SMALL, 2);
            let waiter = spawn(move || waiter.polled());
            let _behind = upgrade(&limiter);
            assert!(waiter.join().unwrap().is_granted());
            assert_eq!(limiter.available(&1, &plan(LARGE)), 1);
        });
    }
}

#[test]
fn a_waiter_that_arrives_as_the_last_one_leaves_is_in_the_queue_that_is_woken() {
    explore(|| {
        let limiter = drained();
        let leaver = wait_under(&limiter, SMALL, 2);
        let newcomer = on_thread(&limiter, |limiter| wait_under(limiter, SMALL, 1));
        drop(leaver);
        let mut newcomer = newcomer.join().unwrap();
        assert!(!newcomer.is_granted());
        limiter.refund(&1, &plan(SMALL), 1);
        assert!(newcomer.is_granted());
    });
}

#[test]
fn a_key_with_a_waiter_keeps_its_place_under_the_cap() {
    for [waited_for, new] in PAIRS {
        explore(move || {
            let (limiter, clock) = keyed("1/s", 1);
            limiter.try_acquire(&waited_for).unwrap();
            let mut task = wait(&limiter, waited_for, 1);
            clock.advance(SECOND);
            let newcomer = on_thread(&limiter, move |limiter| limiter.try_acquire(&new));
            assert!(task.is_granted());
            assert_eq!(newcomer.join().unwrap().unwrap_err().reason(), Reason::TooManyKeys);
        });
    }
}

#[test]
fn a_sweep_loses_no_grant_of_a_waiter_and_forgets_the_key_of_one_that_is_dropped() {
    for is_dropped in [false, true] {
        explore(move || {
            let (limiter, clock) = keyed("1/s", 1);
            limiter.try_acquire(&1).unwrap();
            let mut task = wait(&limiter, 1, 1);
            clock.advance(SECOND);
            let sweep = on_thread(&limiter, |limiter| limiter.sweep());
            assert!(is_dropped || task.is_granted());
            drop(task);
            sweep.join().unwrap();
            limiter.sweep();
            let expected = if is_dropped { (0, 1) } else { (1, 0) };
            assert_eq!((limiter.len(), limiter.available(&1)), expected);
        });
    }
}

#[test]
fn a_sweep_leaves_a_full_key_its_queue() {
    explore(|| {
        let (limiter, clock) = keyed("1/s", 1);
        limiter.try_acquire(&1).unwrap();
        let (mut first, mut second) = (wait(&limiter, 1, 1), wait(&limiter, 1, 1));
        clock.advance(SECOND);
        let sweep = on_thread(&limiter, |limiter| limiter.sweep());
        assert_eq!(granted([&mut first, &mut second]), [true, false]);
        sweep.join().unwrap();
        limiter.refund(&1, 1);
        assert!(second.is_granted());
    });
}

#[test]
fn a_reset_wakes_a_keys_waiters_and_gives_them_one_burst() {
    explore(|| {
        let (limiter, _) = keyed("2/s", 1);
        limiter.try_acquire_n(&1, 2).unwrap();
        let (first, mut second) = (wait(&limiter, 1, 2), wait(&limiter, 1, 1));
        let first = spawn(move || first.polled());
        limiter.reset(&1);
        assert_eq!(granted([&mut second, &mut first.join().unwrap()]), [false, true]);
        assert_eq!(limiter.available(&1), 0);
    });
}

#[test]
fn a_try_on_a_key_that_races_a_claim_is_the_last_to_pass_the_waiter() {
    explore(|| {
        let (limiter, clock) = keyed("1/s burst 4", 1);
        limiter.try_acquire_n(&1, 4).unwrap();
        let waiter = wait(&limiter, 1, 4);
        clock.advance(4 * SECOND);
        limiter.try_acquire_n(&1, 2).unwrap();
        let rival = on_thread(&limiter, |limiter| limiter.try_acquire(&1).is_ok());
        let (mut waiter, rival_passed) = (waiter.polled(), rival.join().unwrap());
        assert!(limiter.try_acquire(&1).is_err());
        limiter.refund(&1, 2 + u64::from(rival_passed));
        assert_eq!((waiter.is_granted(), limiter.available(&1)), (true, 0));
    });
}
