//! The map of keys: its cap, sweeping, other hashers, and keys that flood it.

use std::cell::Cell;
use std::hash::{BuildHasherDefault, Hasher};
use std::thread;

use tickbucket::{KeyedLimiter, PlanLimiter};

use super::plans::{plan, plans};
use super::*;

/// Gives every key the same hash.
#[derive(Default)]
struct Constant;

impl Hasher for Constant {
    fn finish(&self) -> u64 {
        7
    }

    fn write(&mut self, _: &[u8]) {}
}

fn keyed(text: &str) -> (KeyedLimiter<u64, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(quota(text), clock.clone()).unwrap(), clock)
}

#[test]
fn a_new_key_at_a_full_cap_has_nothing_available_until_a_place_is_free() {
    let ((keyed, clock), api) = (keyed("100/s"), plan("100/s"));
    let (keyed, plans) =
        (keyed.with_max_keys(1), PlanLimiter::<u64, _>::with_clock(clock.clone()).with_max_keys(1));
    keyed.try_acquire(&1).and(plans.try_acquire(&1, &api)).unwrap();
    assert_eq!([keyed.available(&1), keyed.available(&2), plans.available(&2, &api)], [99, 0, 0]);
    assert_eq!(plans.spend(&2, &api, 1).balances(), plans.balances(&2, &api));
    assert_eq!(plans.available(&2, &plan("unlimited")), u64::MAX);
    clock.advance(ms(10));
    assert_eq!([keyed.available(&2), plans.available(&2, &api)], [100; 2]);
}

#[test]
fn the_one_full_key_among_many_busy_ones_gives_up_its_place_at_once() {
    const CAP: u64 = 100_000;
    let (limiter, clock) = keyed("1/s burst 5");
    let limiter = limiter.with_max_keys(CAP as usize);
    // The second round leaves each key's noted idle time too early.
    (0..CAP).chain(1..CAP).for_each(|key| limiter.try_acquire(&key).unwrap());
    clock.advance(SECOND);
    assert_eq!(limiter.try_acquire(&CAP), Ok(()));
    assert_eq!(refusal(limiter.try_acquire(&(CAP + 1))), (Reason::TooManyKeys, Some(SECOND)));
}

#[test]
fn a_sweep_forgets_every_full_key_and_no_other() {
    let ((keyed, keyed_clock), (plans, plans_clock), api) =
        (keyed("10/s"), plans(), plan("10/s; 600/min"));
    for key in 0..3000 {
        keyed
            .try_acquire_n(&key, 1 + key % 3)
            .and(plans.try_acquire_n(&key, &api, 1 + key % 3))
            .unwrap();
    }
    keyed.pause_for(&0, SECOND).and(plans.pause_for(&0, SECOND)).unwrap();
    for (step, forgotten, left) in [(0, 0, 3000), (100, 999, 2001), (200, 2000, 1), (60_700, 1, 0)]
    {
        keyed_clock.advance(ms(step));
        plans_clock.advance(ms(step));
        assert_eq!(
            [(keyed.sweep(), keyed.len()), (plans.sweep(), plans.len())],
            [(forgotten, left); 2]
        );
    }
}

#[test]
fn another_hasher_finds_the_keys_that_were_held_even_if_all_their_hashes_are_equal() {
    let ((keyed, _), (plans, _), api) = (keyed("500/h"), plans(), plan("500/h"));
    (1..300).for_each(|key| {
        keyed.try_acquire_n(&key, key).and(plans.try_acquire_n(&key, &api, key)).unwrap()
    });
    keyed.pause_for(&0, SECOND).and(plans.pause_for(&0, SECOND)).unwrap();
    let hasher = BuildHasherDefault::<Constant>::default;
    let (keyed, plans) = (keyed.with_hasher(hasher()), plans.with_hasher(hasher()));
    for key in 0..310 {
        let left = [0, 500 - key, 500][usize::from(key > 0) + usize::from(key >= 300)];
        assert_eq!([keyed.available(&key), plans.available(&key, &api)], [left; 2]);
    }
    assert_eq!((keyed.len(), plans.len()), (300, 300));
}

/// Whether the threads meet at the lock is up to the scheduler. The loom models make sure that they do.
#[test]
fn threads_that_flood_one_key_get_exact_answers_and_leave_a_key_of_the_same_hash_alone() {
    let (limiter, clock) = keyed("1/s burst 1");
    let limiter = limiter.with_hasher(BuildHasherDefault::<Constant>::default());
    limiter.try_acquire(&1).and(limiter.charge(&2, 5)).unwrap();
    for round in 0..20 {
        let flood = || {
            let answers = (0..3000)
                .map(|call| (call % 100, limiter.try_acquire(&(1 + u64::from(call % 100 == 0)))));
            let granted = answers.filter(|(call, answer)| {
                let wait = if *call == 0 { SECOND * 5 } else { SECOND };
                answer.inspect_err(|denied| assert_eq!(denied.retry_after(), Some(wait))).is_ok()
            });
            granted.count()
        };
        let granted: usize = thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(flood)).map(|it| it.join().unwrap())
        })
        .iter()
        .sum();
        assert_eq!(granted, usize::from(round > 0));
        match round % 3 {
            0 => limiter.refund(&1, 1),
            1 => limiter.reset(&1),
            _ => _ = (clock.advance(SECOND), limiter.charge(&2, 1)),
        }
    }
}

#[test]
fn a_limiter_is_sync_for_keys_that_are_only_send() {
    fn is_sync<T: Send + Sync>(_: &T) {}
    #[derive(Clone, PartialEq, Eq)]
    struct Key(Cell<u8>);
    impl std::hash::Hash for Key {
        fn hash<H: Hasher>(&self, state: &mut H) {
            state.write_u8(self.0.get());
        }
    }
    let limiters = (KeyedLimiter::new(quota("1/h")).unwrap(), PlanLimiter::new());
    is_sync(&limiters);
    let key = Key(Cell::new(1));
    assert_eq!(
        limiters.0.try_acquire(&key).and(limiters.1.try_acquire(&key, &plan("1/h"))),
        Ok(())
    );
}

#[test]
fn no_key_needs_a_place_once_there_is_no_limit() {
    let keyed = keyed("5/h").0.with_max_keys(1);
    keyed.charge(&1, 24).unwrap();
    keyed.set_quota(Quota::unlimited()).unwrap();
    assert_eq!((keyed.try_acquire(&1), keyed.try_acquire(&2), keyed.len()), (Ok(()), Ok(()), 1));
}
