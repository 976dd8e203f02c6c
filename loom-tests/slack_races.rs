//! Leases and handles. A permit may be late here, so these check what is granted in all.

use std::time::Duration;

use crate::race::Answer::{self, Granted};
use crate::race::Call::{self, *};
use crate::race::{Outcome, Race};

/// A lease is 2 permits.
const LEASING: &str = "1/s burst 8 slack 2s";
/// A batch is 2 permits, and a lease 32.
const LENDING: &str = "1/s burst 128 slack 100s";

const IDLE: Call = Advance(Duration::from_secs(1000));
const TWO_YEARS: Call = Advance(Duration::from_secs(2 * 365 * 86_400));
const DRAIN: Call = UpTo(u64::MAX);

fn granted<'a>(answers: impl IntoIterator<Item = &'a Answer>) -> u64 {
    answers
        .into_iter()
        .map(|answer| if let Granted(permits, _) = answer { *permits } else { 0 })
        .sum()
}

fn total(outcome: &Outcome) -> u64 {
    granted(outcome.iter().flatten())
}

/// Asserts what the race and a drain afterwards get between them.
fn assert_total(race: Race, expected: impl Fn(u64) -> bool + Send + Sync + 'static) {
    Race { after: vec![Local(1), Local(1), DropLocal, DRAIN], ..race }
        .explore(move |outcome| expected(total(outcome)));
}

#[test]
fn opening_spending_and_closing_a_lease_loses_and_adds_nothing() {
    let rivals: [&[Call]; 5] =
        [&[Try(1), Try(1)], &[Try(3)], &[Try(8)], &[Reserve(1)], &[Available]];
    for (before, left) in [(&[][..], 8), (&[Try(1)], 7), (&[Try(1), Try(2)], 5)] {
        for rival in rivals {
            let race = Race::new(LEASING, before, &[&[Try(1), Try(1)], rival]);
            assert_total(race, move |total| total == left);
        }
    }
}

#[test]
fn a_lease_left_open_through_an_idle_spell_adds_nothing_to_the_burst() {
    for idle in [IDLE, TWO_YEARS] {
        for rival in [Try(1), Try(3), Available] {
            assert_total(
                Race::new(LEASING, &[Try(1), idle], &[&[Try(1), Try(1)], &[rival]]),
                |total| total == 8,
            );
        }
    }
}

#[test]
fn a_lease_races_the_clock() {
    // Whatever the first thread takes after the idle spell is still missing from the burst.
    let race =
        Race::new(LEASING, &[Try(1)], &[&[IDLE, Try(1)], &[Try(3)], &[Available]]).preempted(2);
    Race { after: vec![DRAIN], ..race }.explore(|outcome| {
        let late_rival = matches!(outcome[1][0], Granted(_, due_nanos) if due_nanos > 0);
        granted(&outcome[0]) + granted(&outcome[3]) + if late_rival { 3 } else { 0 } == 8
    });
}

#[test]
fn a_lease_races_a_refund_and_a_cancel() {
    assert_total(Race::new(LEASING, &[Try(2)], &[&[Try(1), Try(1)], &[Refund(1)]]), |total| {
        total == 7
    });
    let race = Race {
        after: vec![DRAIN],
        ..Race::new(LEASING, &[Reserve(2)], &[&[Cancel], &[Try(1), Try(1)]])
    };
    race.explore(|outcome| {
        total(outcome) == if outcome[0][0] == Answer::Cancelled(true) { 8 } else { 6 }
    });
}

#[test]
fn a_lease_races_a_change() {
    assert_total(
        Race::new(LEASING, &[Try(1)], &[&[Try(1), Try(1)], &[Change("2/s burst 8 slack 1s")]]),
        |total| total == 7,
    );
}

#[test]
fn no_lease_outlives_a_pause_or_a_rate_of_zero() {
    for stop in [Pause(Duration::from_secs(5)), Change("0/s")] {
        let race = Race {
            after: vec![Try(1)],
            ..Race::new(LEASING, &[Try(1)], &[&[stop, Try(1)], &[Try(1), Try(1)]])
        };
        race.explore(|outcome| granted(&outcome[0]) + granted(&outcome[2]) == 0);
    }
}

#[test]
fn taking_a_seat_loses_and_adds_nothing() {
    let rivals: [&[Call]; 4] = [&[Local(1), DropLocal], &[Try(1), Try(1)], &[DRAIN], &[Reserve(1)]];
    for rival in rivals {
        assert_total(Race::new(LENDING, &[], &[&[Local(1)], rival]).preempted(3), |total| {
            total == 128
        });
    }
}

#[test]
fn a_batch_left_out_through_an_idle_spell_adds_nothing_to_the_burst() {
    let holders: [&[Call]; 3] =
        [&[Local(2), Local(1)], &[Local(2), DropLocal], &[Local(1), DropLocal]];
    for idle in [IDLE, TWO_YEARS] {
        for holder in holders {
            for rival in [Try(1), DRAIN] {
                assert_total(
                    Race::new(LENDING, &[Local(1), idle], &[holder, &[rival]]).preempted(3),
                    |total| total == 128,
                );
            }
        }
    }
}

#[test]
fn a_handle_races_a_refund_and_a_cancel() {
    assert_total(Race::new(LENDING, &[Local(5)], &[&[Local(3)], &[Refund(1)]]), |total| {
        total == 124
    });
    // The cancel must not bring back a state from before the handle spent its batch.
    let race =
        Race::new(LENDING, &[Local(1), IDLE, Reserve(1)], &[&[Local(2), DropLocal], &[Cancel]]);
    Race { after: vec![DRAIN], ..race }.explore(|outcome| {
        total(outcome) == 127 + u64::from(outcome[1][0] == Answer::Cancelled(true))
    });
}

#[test]
fn a_handle_follows_a_change_or_a_pause_after_one_batch() {
    for stop in [Pause(Duration::from_secs(5)), Change("0/s")] {
        let race = Race::new(LENDING, &[Local(1)], &[&[Local(3)], &[stop]]);
        let after = vec![Local(1), Local(1), Local(1), DropLocal, DRAIN];
        Race { after, ..race }.explore(|outcome| granted(&outcome[2]) <= 2);
    }
    let race = Race::new(
        LENDING,
        &[Local(1), IDLE],
        &[&[Local(3)], &[Change("2/s burst 128 slack 100s")]],
    );
    assert_total(race.preempted(3), |total| (124..=128).contains(&total));
}

/// A change of quota ends with the queue's fence. After a seat there is only that of `replace_rules`.
#[test]
fn two_changes_of_which_the_first_is_a_seat_pass_a_stalled_look() {
    Race::new(LENDING, &[UpTo(32)], &[&[Available], &[Local(1), Change(LENDING)]])
        .preempted(2)
        .explore(|outcome| matches!(outcome[0][..], [Answer::Count(90..=96)]));
}
