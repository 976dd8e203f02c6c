//! With no slack, every race must end as some order of its calls does on the exact model.

use std::sync::Arc;
use std::time::Duration;

use crate::limiter::try_acquire_all;
use crate::loom_clock::LoomClock;
use crate::race::Call::{self, *};
use crate::race::{Answer, Race, limiter};

const A_MOMENT: Call = Advance(Duration::from_millis(400));
/// Several wraps of every time field but that of an empty warm-up store, which wraps in 9 years.
const TWO_YEARS: Call = Advance(Duration::from_secs(2 * 365 * 86_400));
const TWENTY_YEARS: Call = Advance(Duration::from_secs(20 * 365 * 86_400));

/// After this, an old time that was not caught up reads as a day of debt under the new bound.
const ALMOST_A_WRAP: Call = Advance(Duration::from_nanos((1 << 54) - 86_400_000_000_000));

const BUCKET: &str = "1/s burst 2";
const PAY_LATER: &str = "1/s smooth burst 2";
const WARM_UP: &str = "1/s warmup 4s";

/// Each verb against each, itself included.
fn pairs(change: &'static str) -> Vec<[Call; 2]> {
    let verbs = [
        Try(1),
        Try(2),
        UpTo(2),
        Reserve(2),
        Refund(1),
        Change(change),
        Pause(Duration::from_secs(3)),
        Cancel,
    ];
    let mut pairs: Vec<_> = (0..verbs.len())
        .flat_map(|a| (a..verbs.len()).map(move |b| [verbs[a], verbs[b]]))
        .collect();
    // Only one reservation can be the last.
    pairs.pop();
    pairs
}

fn every_pair(quota: &'static str, change: &'static str, before: &[Call]) {
    for [a, b] in pairs(change) {
        // A warm-up's bound moves every second, and each move multiplies the executions.
        let max_preemptions = (quota == WARM_UP).then_some(2);
        let with_the_clock = if quota == BUCKET { 2 } else { 1 };
        Race { max_preemptions, ..Race::new(quota, before, &[&[a], &[b]]) }.assert_sequential();
        Race::new(quota, before, &[&[a], &[b], &[A_MOMENT]])
            .preempted(with_the_clock)
            .assert_sequential();
    }
}

#[test]
fn every_pair_on_a_token_bucket() {
    every_pair(BUCKET, "2/s burst 4", &[Reserve(1), A_MOMENT, A_MOMENT]);
}

#[test]
fn every_pair_paying_later() {
    every_pair(PAY_LATER, BUCKET, &[A_MOMENT, Reserve(1)]);
}

#[test]
fn every_pair_warming_up() {
    every_pair(WARM_UP, "2/s warmup 4s", &[Reserve(1), Advance(Duration::from_millis(2250))]);
}

#[test]
fn every_pair_passing_the_time_bound() {
    for (quota, change) in [(BUCKET, "2/s burst 4"), (WARM_UP, "2/s warmup 4s")] {
        // At rest a cancel has nothing to give back, and either answer to it is right.
        for [a, b] in pairs(change).into_iter().filter(|[_, b]| !matches!(b, Cancel)) {
            Race::new(quota, &[Try(1), TWO_YEARS], &[&[a], &[b]]).preempted(1).assert_sequential();
        }
    }
}

#[test]
fn a_caller_stalls_while_the_bound_is_passed_twice() {
    for quota in [BUCKET, WARM_UP] {
        Race::new(quota, &[TWO_YEARS], &[&[Try(1)], &[Try(1), TWO_YEARS, Try(1)]])
            .preempted(1)
            .assert_sequential();
    }
}

#[test]
fn a_caller_stalls_through_a_long_idle_spell() {
    Race::new(BUCKET, &[Try(2)], &[&[Try(1)], &[TWO_YEARS, Try(1)]])
        .preempted(2)
        .assert_sequential();
    Race::new(BUCKET, &[Reserve(2)], &[&[Reserve(1)], &[TWO_YEARS, Try(1)]])
        .preempted(2)
        .assert_sequential();
}

#[test]
fn an_old_word_is_never_read_under_a_new_bound() {
    for call in [Try(1), Reserve(1)] {
        Race::new(BUCKET, &[ALMOST_A_WRAP], &[&[call], &[Reserve(1)]]).assert_sequential();
        // The first caller may commit its old time just as the second is catching the word up.
        Race::new(BUCKET, &[], &[&[call], &[ALMOST_A_WRAP, Reserve(1)]])
            .preempted(2)
            .assert_sequential();
    }
}

#[test]
fn an_empty_store_wraps_and_cools() {
    Race::new(WARM_UP, &[Try(1000), TWENTY_YEARS], &[&[Try(1)], &[Reserve(1000)]])
        .preempted(2)
        .assert_sequential();
}

#[test]
fn a_charge_races_each_verb() {
    for rival in [
        Try(1),
        Reserve(2),
        Refund(1),
        Charge(1),
        Change("2/s burst 4"),
        Pause(Duration::from_secs(3)),
        Cancel,
    ] {
        Race::new(BUCKET, &[Reserve(1)], &[&[Charge(3)], &[rival]]).assert_sequential();
    }
}

#[test]
fn three_callers() {
    Race::new(BUCKET, &[], &[&[Try(1)], &[Try(1)], &[Try(1)]]).preempted(2).assert_sequential();
    Race::new(BUCKET, &[Reserve(2)], &[&[Cancel], &[Reserve(1), Cancel], &[Try(1)]])
        .preempted(2)
        .assert_sequential();
    Race::new(BUCKET, &[Try(1)], &[&[Try(1)], &[Change("2/s burst 4")], &[Available]])
        .preempted(2)
        .assert_sequential();
}

#[test]
fn three_callers_pass_the_time_bound() {
    // A reservation passes the bound as a try does, without the attempts that only add executions.
    Race::new(BUCKET, &[TWO_YEARS], &[&[Reserve(1)], &[Reserve(1)], &[Reserve(1)]])
        .preempted(1)
        .assert_sequential();
}

#[test]
fn two_changes_pass_a_stalled_check() {
    // The bucket is full throughout, so only the salt tells the first word from the third.
    let changes = [Change("1/s burst 3"), Change("1/s burst 1")];
    for call in [Try(2), Reserve(2), Available] {
        Race::new(BUCKET, &[], &[&[call], &changes]).assert_sequential();
    }
    Race::new(BUCKET, &[Try(1)], &[&[Try(2)], &changes]).assert_sequential();
}

#[test]
fn two_changes_pass_a_stalled_refusal_under_a_warm_up() {
    let changes = [Change("2/s warmup 4s"), Change(WARM_UP)];
    Race::new(WARM_UP, &[Reserve(100)], &[&[Try(1)], &changes]).preempted(1).assert_sequential();
}

#[test]
fn two_changes_pass_a_stalled_raise_of_the_bound() {
    // The last quota counts so slowly that its bound is the one the first quota started with.
    let changes = [Change("1/s burst 3"), Change("1/s burst 1073741824")];
    Race::new(BUCKET, &[TWO_YEARS], &[&[Reserve(2)], &changes]).preempted(1).assert_sequential();
}

#[test]
fn a_weak_cas_may_fail_for_no_reason() {
    for spurious_failures in 1..8 {
        for (before, preemptions) in [(&[Reserve(1)][..], 2), (&[Reserve(1), TWO_YEARS], 1)] {
            for call in [
                Try(1),
                Reserve(2),
                Refund(1),
                Change("2/s burst 4"),
                Pause(Duration::from_secs(3)),
                Cancel,
            ] {
                Race { spurious_failures, ..Race::new(BUCKET, before, &[&[call]]) }
                    .assert_sequential();
            }
            Race { spurious_failures, ..Race::new(BUCKET, before, &[&[Try(1)], &[Try(1)]]) }
                .preempted(preemptions)
                .assert_sequential();
        }
    }
}

#[test]
fn a_refund_that_races_a_cut_of_the_allowance_pays_what_was_used_beyond_it() {
    for old in ["10/day fixed", "10/day"] {
        let race = Race::new(old, &[Try(10)], &[&[Refund(3)], &[Change("5/day fixed")]]);
        Race { after: vec![Try(1)], ..race }
            .explore(|outcome| matches!(outcome[2][..], [Answer::Refused(_)]));
    }
}

#[test]
fn one_of_two_callers_of_several_limits_gets_them_all() {
    loom::model(|| {
        let clock = LoomClock::default();
        let (global, user) = (limiter("1/s burst 3", &clock), limiter("1/s burst 1", &clock));
        let spawn = || {
            let (global, user) = (Arc::clone(&global), Arc::clone(&user));
            let take = move || try_acquire_all([(&global, 1), (&user, 1)]).is_ok();
            crate::race::spawn(take)
        };
        let [first, second] = [spawn(), spawn()].map(|thread| thread.join().unwrap());
        assert_ne!(first, second);
        // The loser's permit stays spent if the winner took from that limiter after it.
        assert!(matches!((global.available(), user.available()), (1 | 2, 0)));
    });
}

/// Proof that the library's atomics are loom's: only then can a thread be stopped between calls.
#[test]
#[should_panic(expected = "Granted")]
fn looking_and_then_taking_is_caught_as_a_race() {
    use crate::race::Answer::{Count, Granted};
    Race::new("1/s burst 1", &[], &[&[Available, Try(1)], &[Try(1)]])
        .explore(|outcome| outcome[0][0] == Count(0) || matches!(outcome[0][1], Granted(..)));
}
