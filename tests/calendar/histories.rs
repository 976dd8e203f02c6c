//! Random histories of one key over several plans.

use fastrand::Rng;
use tickbucket::{Balance, KeyedLimiter, Plan, Timestamp, Usage};

use super::keys::{Plans, plan, plans_at, restarted, stored};
use super::*;

const PLANS: [&str; 12] = [
    "10/min",
    "100/min",
    "7/min burst 30; 100/min",
    "at most 40/min burst 9; 50/day fixed",
    "5/min leaky queue 9",
    "9/min smooth burst 4 initial 4; 3/min counts calls",
    "20/day fixed",
    "60/day fixed in Asia/Tokyo; 0.3/s burst 12",
    "30/day fixed from 2027-01-01T07:00; 45/day fixed",
    "90/month fixed from 2027-01-03; 12/month fixed counts calls",
    "200/month fixed",
    "unlimited",
];

fn span(random: &mut Rng) -> Duration {
    Duration::from_nanos(random.u64(..1 << 49) >> random.u32(..24))
}

/// Takes the same step on each of `limiters`.
fn step(limiters: &[&Plans], clock: &ManualClock, plan: &Plan, random: &mut Rng) {
    let (verb, cost, other, span) =
        (random.u32(..16), random.u64(..12), random.u64(..40), span(random));
    for limiter in limiters {
        match verb {
            0..=4 => _ = limiter.try_acquire_n(&7, plan, cost),
            5 => limiter.settle(&7, limiter.spend(&7, plan, cost), other).unwrap(),
            6 => limiter.cancel(&7, limiter.spend(&7, plan, cost)),
            7 => limiter.charge(&7, plan, other).unwrap(),
            8 => limiter.refund(&7, plan, cost),
            9 => limiter.pause_for(&7, span / 100).unwrap(),
            10 => limiter.resume(&7),
            _ => {}
        }
    }
    clock.advance(if verb > 10 { span } else { Duration::ZERO });
}

#[test]
fn sweeps_looks_and_refusals_change_no_answer() {
    let all = PLANS.map(plan);
    // In seed 1068, a count that is empty must not pass its fraction of a unit on to the next.
    for seed in 1000..1080 {
        let ((quiet, clock), mut random) = (plans_at(NEW_YEAR), Rng::with_seed(seed));
        let busy = Plans::with_clock(clock.clone());
        for _ in 0..60 {
            step(&[&quiet, &busy], &clock, random.choice(&all).unwrap(), &mut random);
            let plan = random.choice(&all[..4]).unwrap();
            busy.sweep();
            assert!(busy.try_acquire_n(&7, plan, busy.available(&7, plan) + 1).is_err());
            let plan = random.choice(&all).unwrap();
            let [a, b] = [&quiet, &busy].map(|limiter| limiter.balances(&7, plan));
            let permits = |it: &Balance| (it.remaining(), it.used(), it.debt());
            assert!(a.iter().map(permits).eq(b.iter().map(permits)), "seed {seed}: {a:?} {b:?}");
        }
    }
}

#[test]
fn a_refusal_is_over_exactly_when_it_says() {
    let all = PLANS.map(plan);
    for seed in 0..150 {
        let ((limiter, clock), mut random) = (plans_at(NEW_YEAR), Rng::with_seed(seed));
        for _ in 0..30 {
            step(&[&limiter], &clock, random.choice(&all).unwrap(), &mut random);
            let (plan, cost) = (random.choice(&all).unwrap(), random.u64(1..8));
            let refusal = limiter.try_acquire_n(&7, plan, cost).err();
            if let Some(wait) =
                refusal.and_then(|it| it.retry_after()).filter(|_| random.u8(..4) == 0)
            {
                let nanosecond = Duration::from_nanos(1);
                clock.advance(wait - nanosecond);
                assert_eq!(
                    retry_after(limiter.try_acquire_n(&7, plan, cost)),
                    nanosecond,
                    "seed {seed}"
                );
                clock.advance(nanosecond);
                assert_eq!(limiter.try_acquire_n(&7, plan, cost), Ok(()), "seed {seed}");
            }
        }
    }
}

#[test]
fn an_export_and_a_restore_cost_at_most_the_permit_that_a_row_rounds() {
    let all = PLANS.map(plan);
    for seed in 0..150 {
        let ((old, clock), mut random) = (plans_at(NEW_YEAR), Rng::with_seed(seed));
        for _ in 0..random.u32(..50) {
            step(&[&old], &clock, random.choice(&all).unwrap(), &mut random);
        }
        let (new, mut rows) = (restarted(&old, &clock), old.usage());
        // Once more in another order, which must change nothing.
        random.shuffle(&mut rows);
        rows.iter().for_each(|(key, row)| new.restore(key, &stored(row)).unwrap());

        for _ in 0..20 {
            let plan = random.choice(&all).unwrap();
            let both = old.balances(&7, plan).into_iter().zip(new.balances(&7, plan));
            for (old, new) in both {
                let rounded = u64::from(old.window_ends_after().is_none());
                let is_close =
                    |less: u64, more: u64| (less..=less.saturating_add(rounded)).contains(&more);
                assert!(
                    is_close(old.used(), new.used()) && is_close(new.remaining(), old.remaining()),
                    "seed {seed}, {plan}: {old:?} {new:?}"
                );
            }
            let cost = random.u64(..6);
            if new.try_acquire_n(&7, plan, cost).is_ok() {
                assert_eq!(old.try_acquire_n(&7, plan, cost), Ok(()), "seed {seed}");
            }
            clock.advance(span(&mut random));
        }
    }
}

#[test]
fn no_argument_row_or_time_causes_a_panic_or_a_balance_above_the_burst() {
    let quotas = [
        "1e12/s",
        "1e12/s burst 1",
        "1/s",
        "1/s burst 4e15",
        "1e-8/s",
        "1e-8/s burst 1e9",
        "1/s leaky queue 4e9",
        "1e12/s smooth burst 0",
        "0/s",
        "0/ns",
        "unlimited",
        "1/ns fixed",
        "1e12/s fixed",
        "1/month fixed",
        "4e15/month fixed from 2027-01-31",
        "3/month fixed in Asia/Tokyo slack 2ns",
        "0/month fixed",
        "99/99 years fixed",
    ]
    .map(quota);
    for seed in 0..150 {
        let ((plans, clock), mut random) = (plans_at(Duration::ZERO), Rng::with_seed(seed));
        let few = [(); 4].map(|()| random.choice(quotas).unwrap());
        let keyed = KeyedLimiter::<u8, _>::with_clock(few[0], clock.clone()).unwrap();
        for _ in 0..40 {
            let mut number = || (u64::MAX >> (random.u32(..22) * 3)) - random.u64(..2);
            let (permits, other) = (number(), number());
            let quota = random.choice(few).unwrap();
            let plan = Plan::new(random.choose_multiple(few, 1 + seed as usize % 3)).unwrap();
            match random.u32(..12) {
                0 => {
                    _ = (plans.try_acquire_n(&7, &plan, permits), keyed.try_acquire_n(&7, permits))
                }
                1 => _ = (plans.try_acquire(&7, &plan), keyed.try_acquire(&7)),
                2 => _ = (plans.charge(&7, &plan, permits), keyed.charge(&7, permits)),
                3 => _ = (plans.refund(&7, &plan, permits), keyed.refund(&7, permits)),
                4 => _ = plans.settle(&7, plans.spend(&7, &plan, permits % 3), other),
                5 => {
                    let pause = Duration::from_nanos(permits);
                    plans.pause_for(&7, pause).and(keyed.pause_for(&7, pause)).unwrap();
                }
                6 => _ = (plans.resume(&7), keyed.resume(&7), plans.sweep(), keyed.sweep()),
                7 => keyed.set_quota(quota).unwrap(),
                8 => clock.set(Duration::from_nanos(permits)),
                _ => {
                    let at = if random.bool() {
                        clock.elapsed().into()
                    } else {
                        Timestamp::from_nanos(other)
                    };
                    let row = Usage::new(quota, permits, at).unwrap();
                    _ = (plans.restore(&7, &row), keyed.restore(&7, &row));
                }
            }
            for (balance, quota) in plans.balances(&7, &plan).iter().zip(plan.quotas()) {
                assert!(balance.remaining() as f64 <= quota.burst(), "seed {seed}: {quota}");
            }
            assert!(keyed.available(&7) as f64 <= keyed.quota().burst(), "seed {seed}");
        }
        plans
            .usage()
            .iter()
            .chain(&keyed.usage())
            .for_each(|(_, row)| assert_eq!(stored(row), *row));
    }
}
