use std::thread;

use tickbucket::KeyedLimiter;

use super::*;

type Keyed = KeyedLimiter<u64, ManualClock>;

fn keyed(text: &str) -> (Keyed, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(quota(text), clock.clone()).unwrap(), clock)
}

fn passes(limiter: &Keyed, keys: impl IntoIterator<Item = u64>) -> usize {
    keys.into_iter().filter(|key| limiter.try_acquire(key).is_ok()).count()
}

/// The limiter is itself held to the exact model, so this holds each key to it too.
#[test]
fn each_key_answers_as_a_limiter_of_its_own_would() {
    let quotas = [
        "3/s",
        "0.3/s burst 7",
        "7/min smooth initial 7",
        "5/s leaky queue 4",
        "1e12/s burst 1000",
        "2GB/s",
        "0/s",
        "unlimited",
    ];
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let first = random.choice(quotas).unwrap();
        let (keyed, clock) = keyed(first);
        let singles = [(); 3].map(|()| RateLimiter::with_clock(quota(first), clock.clone()));
        for step in 0..300 {
            let key = random.u64(..3);
            let (single, permits) =
                (&singles[key as usize], random.u64(..4) << (random.u32(..8) / 7 * 29));
            let context = format!("seed {seed}, step {step}, {}", keyed.quota());
            match random.u32(..40) {
                0..=17 => assert_eq!(
                    keyed.try_acquire_n(&key, permits),
                    single.try_acquire_n(permits),
                    "{context}"
                ),
                18..=23 => assert_eq!(keyed.available(&key), single.available(), "{context}"),
                24..=26 => {
                    let (now, max_wait) = (clock.elapsed(), ms(random.u64(..5000)));
                    let expected =
                        single.reserve_within(permits, max_wait).map(|held| held.delay());
                    assert_eq!(
                        keyed.acquire_within(&key, permits, max_wait),
                        expected,
                        "{context}"
                    );
                    assert_eq!(clock.elapsed(), now + expected.unwrap_or_default());
                }
                27..=28 => {
                    keyed.refund(&key, permits);
                    single.refund(permits);
                }
                29 => {
                    let next = quota(random.choice(quotas).unwrap());
                    if singles.iter().all(|single| {
                        single.reserve_within(1, SECOND).map_or_else(
                            |denied| denied.retry_after().is_none(),
                            |held| single.cancel(held),
                        )
                    }) {
                        keyed.set_quota(next).unwrap();
                        // Only a single limiter refuses a change, for a debt beyond the new horizon.
                        if singles.iter().any(|single| single.set_quota(next).is_err()) {
                            break;
                        }
                    }
                }
                30 => clock.advance(YEAR * random.u32(..10)),
                _ => clock.advance(Duration::from_nanos(random.u64(..1 << 31) >> random.u32(..32))),
            }
        }
    }
}

#[test]
fn a_quota_that_does_not_start_full_is_refused() {
    let (limiter, _) = keyed("5/s");
    for (text, cause) in
        [("5/s warmup 1s", "warm-up"), ("5/s smooth", "initial 5"), ("5/s initial 4", "initial 5")]
    {
        let error = KeyedLimiter::<u64>::new(quota(text)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!((limiter.set_quota(quota(text)), limiter.quota()), (Err(error), quota("5/s")));
    }
}

#[test]
fn a_flood_neither_passes_the_cap_nor_frees_or_locks_out_a_held_key() {
    let (limiter, clock) = keyed("1/s burst 2");
    let limiter = limiter.with_max_keys(10_000);
    let (spent, held) = (u64::MAX, u64::MAX - 1);
    assert_eq!(passes(&limiter, [spent, spent, held]), 3);
    assert_eq!((passes(&limiter, 0..100_000), limiter.len()), (9_998, 10_000));
    assert_eq!(refusal(limiter.try_acquire(&1_000_000)), (Reason::TooManyKeys, Some(SECOND)));
    assert_eq!((passes(&limiter, [spent]), passes(&limiter, [held, held])), (0, 1));

    clock.advance(SECOND);
    assert_eq!((passes(&limiter, 1_000_000..1_020_000), limiter.len()), (9_998, 10_000));
    assert_eq!(passes(&limiter, [spent; 3]), 1);
    assert_eq!(refusal(limiter.with_max_keys(0).try_acquire(&0)), (Reason::TooManyKeys, None));
}

#[test]
fn a_newcomer_finds_the_one_full_key() {
    let (limiter, clock) = keyed("1/s burst 2");
    let limiter = limiter.with_max_keys(5000);
    assert_eq!(passes(&limiter, (0..5000).chain(1..5000)), 9999);
    clock.advance(SECOND);
    assert_eq!(passes(&limiter, [5000; 10]), 2);
}

#[test]
fn calls_on_one_key_clear_all_the_others_a_few_at_a_time() {
    for (keys, calls) in [(3, 1100), (300, 1100), (200_000, 3000)] {
        let (limiter, clock) = keyed("1/s");
        assert_eq!(passes(&limiter, 0..keys), keys as usize);
        clock.advance(SECOND);
        for _ in 0..calls {
            let before = limiter.len();
            _ = limiter.try_acquire(&0);
            assert!(before <= limiter.len() + 256);
        }
        assert_eq!(limiter.len(), 1, "{keys}");
    }
}

#[test]
fn looking_refunding_and_being_refused_add_no_key() {
    let (limiter, _) = keyed("5/s");
    limiter.refund(&1, 3);
    assert_eq!((limiter.available(&1), limiter.try_acquire_n(&2, 0)), (5, Ok(())));
    assert_eq!(refusal(limiter.try_acquire_n(&3, u64::MAX)), (Reason::ExceedsBurst, None));
    limiter.set_quota(Quota::unlimited()).unwrap();
    assert!(passes(&limiter, 0..10) == 10 && limiter.is_empty());
}

#[test]
fn a_forgotten_key_gets_no_burst_from_a_clock_that_steps_back() {
    let (limiter, clock) = keyed("5/s");
    assert_eq!(passes(&limiter, [1; 6]), 5);
    clock.advance(SECOND);
    while !limiter.is_empty() {
        assert_eq!(limiter.available(&1), 5);
    }
    clock.set(Duration::ZERO);
    assert_eq!(refusal(limiter.try_acquire(&1)), (Reason::NotYet, Some(ms(200))));
}

#[test]
fn debt_lasts_through_a_rate_of_zero() {
    let (limiter, _) = keyed("1/s smooth burst 0");
    limiter.try_acquire_n(&1, 100).unwrap();
    limiter.set_rate(0.0).unwrap();
    limiter.set_rate(5.0).unwrap();
    assert_eq!((limiter.acquire(&2), limiter.acquire(&1)), (Ok(Duration::ZERO), Ok(SECOND * 100)));
}

#[test]
fn removal_racing_grants_loses_no_debit() {
    let (limiter, clock) = keyed("2/s");
    for _ in 0..100 {
        // Every key is full, so each is being forgotten just as it is being taken from.
        clock.advance(SECOND);
        let granted: usize = thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| passes(&limiter, 0..1000)));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!((granted, limiter.len()), (2000, 1000));
    }
}
