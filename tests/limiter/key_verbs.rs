use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tickbucket::{Clock, KeyedLimiter, Usage};

use super::*;

fn keyed<K: std::hash::Hash + Eq>(text: &str) -> (KeyedLimiter<K, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(quota(text), clock.clone()).unwrap(), clock)
}

/// With debts, pauses and fixed windows. Only a debt beyond the new horizon may tell them apart:
/// the limiter then refuses the change, and the trial ends.
#[test]
fn a_key_follows_changes_charges_and_pauses_as_a_limiter_does_whatever_it_owes() {
    let quotas = [
        "3/s",
        "0.3/s burst 7",
        "7/min smooth initial 7",
        "5/s leaky queue 4",
        "1e12/s burst 8",
        "9/min fixed",
        "0/s",
        "unlimited",
    ];
    let mut changes_in_debt = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (keyed, clock) = keyed::<u64>(random.choice(quotas).unwrap());
        let single = RateLimiter::with_clock(keyed.quota(), clock.clone());
        let mut has_started_empty = false;
        for step in 0..100 {
            let (permits, context) =
                (random.u64(..5), format!("seed {seed}, step {step}, {}", keyed.quota()));
            let answer = keyed.try_acquire_n(&1, permits);
            assert_eq!(
                (answer, keyed.available(&1)),
                (single.try_acquire_n(permits), single.available()),
                "{context}"
            );
            match random.u32(..12) {
                0 | 1 => assert_eq!(
                    keyed.charge(&1, permits * 9),
                    single.charge(permits * 9),
                    "{context}"
                ),
                2 => assert_eq!(
                    keyed.pause_for(&1, SECOND * permits as u32),
                    single.pause_for(SECOND * permits as u32)
                ),
                3 => _ = (keyed.refund(&1, permits * 5), single.refund(permits * 5)),
                4 | 5 => {
                    let next = quota(random.choice(quotas).unwrap());
                    // After a burst of zero a steady bucket is empty. A key's window does not count that as use.
                    let is_window = |quota: Quota| quota.to_string().contains("fixed");
                    if has_started_empty && is_window(next) {
                        break;
                    }
                    has_started_empty |= keyed.quota().burst() == 0.0 && !is_window(next);
                    keyed.set_quota(next).unwrap();
                    if single.set_quota(next).is_err() {
                        break;
                    }
                    changes_in_debt +=
                        u32::from(answer.is_err_and(|denied| denied.retry_after() > Some(SECOND)));
                }
                _ => clock.advance(Duration::from_nanos(random.u64(..1 << 36) >> random.u32(..8))),
            }
        }
    }
    assert!(changes_in_debt > 500, "{changes_in_debt}");
}

#[test]
fn a_debt_beyond_the_new_horizon_is_kept_whole() {
    let (limiter, clock) = keyed::<u64>("1/day smooth burst 0");
    limiter.charge(&1, 150).unwrap();
    limiter.set_quota(quota("1e12/s smooth burst 0")).unwrap();
    assert_close(refusal(limiter.try_acquire(&1)).1.unwrap(), DAY * 150, ms(1));
    clock.advance(DAY * 151);
    assert_eq!(limiter.try_acquire(&1), Ok(()));
}

#[test]
fn a_paused_key_keeps_its_place_and_its_pause_until_it_is_reset() {
    for text in ["5/s", "5/day fixed", "unlimited"] {
        let (limiter, clock) = keyed::<u64>(text);
        let limiter = limiter.with_max_keys(1);
        limiter.pause_for(&1, SECOND * 60).unwrap();
        clock.advance(SECOND * 59);
        limiter.refund(&1, 100);
        assert_eq!(refusal(limiter.pause_for(&2, SECOND)).0, Reason::TooManyKeys, "{text}");
        assert_eq!(refusal(limiter.try_acquire(&1)), (Reason::NotYet, Some(SECOND)), "{text}");
        limiter.reset(&1);
        assert_eq!((limiter.len(), limiter.try_acquire_n(&1, 5)), (0, Ok(())), "{text}");

        limiter.pause_for(&1, SECOND).unwrap();
        clock.advance(DAY);
        assert_eq!(limiter.pause_for(&2, SECOND), Ok(()), "{text}");
    }
}

#[test]
fn usage_survives_a_restart_under_any_quota() {
    let (old, clock) = keyed::<String>("1000/day fixed");
    old.try_acquire_n("ann", 400).unwrap();
    let [(key, used)] = &old.usage()[..] else { panic!("one key has used something") };
    assert_eq!(*used, Usage::new(old.quota(), 400, clock.now()).unwrap());
    for (text, available, wait) in
        [("1000/day fixed", 600, DAY), ("10/day fixed", 0, DAY), ("1/s", 0, SECOND * 400)]
    {
        let (new, _) = keyed::<String>(text);
        (0..2).for_each(|_| new.restore(key, used).unwrap());
        assert_eq!(
            (new.available("ann"), refusal(new.try_acquire_n("ann", available + 1)).1),
            (available, Some(wait))
        );
    }
}

#[test]
fn a_ban_holds_until_it_is_lifted_and_keeps_what_was_used() {
    for (text, left) in [("1000/day fixed", 600), ("1000/s", 1), ("unlimited", u64::MAX)] {
        let (limiter, clock) = keyed::<u64>(text);
        limiter.try_acquire_n(&1, 400).unwrap();
        limiter.pause_for(&1, Duration::MAX).unwrap();
        clock.advance(HOUR);
        limiter.sweep();
        assert_eq!(refusal(limiter.try_acquire(&1)), (Reason::NotYet, None), "{text}");
        limiter.resume(&1);
        assert_eq!(limiter.available(&1), left, "{text}");
    }
}

#[test]
fn a_window_takes_over_what_a_key_took_and_not_the_empty_start_after_a_rate_of_zero() {
    let (limiter, clock) = keyed::<u64>("0/s");
    limiter.set_quota(quota("50/s burst 20")).unwrap();
    clock.advance(ms(110));
    limiter.try_acquire(&1).and(limiter.charge(&2, 7)).unwrap();
    limiter.pause_for(&2, ms(1)).unwrap();
    assert_eq!([1, 2, 3].map(|key| limiter.available(&key)), [4, 0, 5]);
    limiter.set_quota(quota("8/day fixed")).unwrap();
    clock.advance(ms(1));
    assert_eq!([1, 2, 3].map(|key| limiter.available(&key)), [7, 1, 8]);
}

#[test]
fn what_a_keys_window_has_used_lasts_through_any_other_quota() {
    for between in ["0/s", "unlimited", "500/day fixed"] {
        let (limiter, clock) = keyed::<u64>("5000/day fixed");
        limiter.try_acquire_n(&1, 1000).and(limiter.try_acquire_n(&2, 5000)).unwrap();
        limiter.set_quota(quota(between)).unwrap();
        clock.advance(SECOND);
        limiter.sweep();
        limiter.set_quota(quota("5000/day fixed")).unwrap();
        assert_eq!([1, 2, 3].map(|key| limiter.available(&key)), [4000, 0, 5000], "{between}");
        limiter.set_quota(quota("10000/day fixed")).unwrap();
        assert_eq!(limiter.available(&2), 5000, "{between}");
    }
}

thread_local!(static FAILING: Cell<&'static str> = const { Cell::new("") });

/// A key one of whose methods can be made to panic.
#[derive(PartialEq, Eq, Hash)]
struct Brittle(u64);

impl Clone for Brittle {
    fn clone(&self) -> Self {
        assert_ne!(FAILING.replace(""), "clone");
        Self(self.0)
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        if FAILING.get() == "drop" {
            panic!("{}", FAILING.replace(""));
        }
    }
}

#[test]
fn a_key_that_panics_loses_no_place() {
    let (limiter, clock) = keyed("1/s");
    let limiter = limiter.with_max_keys(1);
    for (key, method) in [(1, "clone"), (2, "drop")] {
        FAILING.set(method);
        assert!(catch_unwind(AssertUnwindSafe(|| limiter.try_acquire(&Brittle(key)))).is_err());
        assert_eq!((limiter.len(), limiter.try_acquire(&Brittle(key))), (0, Ok(())), "{method}");
        clock.advance(SECOND);
    }
}

#[test]
fn at_the_cap_each_place_that_comes_free_is_found_at_once() {
    const CAP: u64 = 100_000;
    let (limiter, clock) = keyed::<u64>("1/s");
    let limiter = limiter.with_max_keys(CAP as usize);
    for key in 0..CAP {
        limiter.try_acquire(&key).unwrap();
        clock.advance(Duration::from_micros(1));
    }
    clock.set(SECOND);
    for key in (CAP..CAP + 10_000).step_by(2) {
        assert_eq!(limiter.try_acquire(&key), Ok(()));
        assert_eq!(refusal(limiter.try_acquire(&(key + 1))).0, Reason::TooManyKeys);
        clock.advance(Duration::from_micros(1));
    }
}

#[test]
fn usage_of_a_paused_key_is_not_lost() {
    let clock = ManualClock::new();
    let keyed =
        || KeyedLimiter::<u64, _>::with_clock(quota("1000/day fixed"), clock.clone()).unwrap();
    let (old, new) = (keyed(), keyed());
    old.try_acquire_n(&1, 1000).unwrap();
    old.pause_for(&1, DAY).unwrap();
    old.usage().iter().for_each(|(key, used)| new.restore(key, used).unwrap());
    assert_eq!(new.available(&1), 0);
}

#[cfg(feature = "async")]
#[test]
fn a_receipt_of_a_steady_quota_gives_back_to_the_window_that_took_it_over_and_to_no_later_one() {
    use futures_util::FutureExt;
    use tickbucket::{Limiter, WaitOptions};

    for (is_paused, wait_seconds, left) in [(false, 59, 2), (false, 60, 8), (true, 60, 8)] {
        let (limiter, clock) = keyed::<u64>("10/day");
        let receipt = limiter.spend_async(&1, 4, WaitOptions::new().with_max_wait(ms(0)));
        let receipt = receipt.now_or_never().unwrap();
        limiter.set_quota(quota("10/min fixed")).unwrap();
        limiter.charge(&1, 8).unwrap();
        limiter.pause_for(&1, ms(is_paused.into())).unwrap();
        clock.advance(SECOND * wait_seconds);
        limiter.cancel_async(&1, receipt).now_or_never().unwrap().unwrap();
        assert_eq!(limiter.available(&1), left, "{is_paused}, {wait_seconds}");
    }
}
