//! Calls that are made inside a pause, against its end and against each other.

use std::time::Duration;

use crate::race::Answer::{self, Count, Granted};
use crate::race::Call::{self, *};
use crate::race::{Outcome, Race};

const BUCKET: &str = "1/s burst 2";
const SHUT: Call = Pause(Duration::MAX);
const TEN_SECONDS: Call = Pause(Duration::from_secs(10));

fn grants(outcome: &Outcome) -> usize {
    outcome.iter().flatten().filter(|answer| matches!(answer, Granted(1.., _))).count()
}

/// When each grant is due, in order.
fn due_seconds(outcome: &Outcome) -> Vec<u64> {
    let due = |answer: &Answer| match answer {
        Granted(_, nanos) => Some(nanos / 1_000_000_000),
        _ => None,
    };
    let mut seconds: Vec<_> = outcome.iter().flatten().filter_map(due).collect();
    seconds.sort_unstable();
    seconds
}

#[test]
fn checks_that_race_a_resume_get_one_permit_and_no_burst() {
    for quota in [BUCKET, "1/s burst 8 slack 2s", "1/s smooth burst 2", "1/s warmup 4s"] {
        let race = Race::new(quota, &[SHUT], &[&[Resume], &[Try(1), Try(1)]]).preempted(3);
        Race { after: vec![Try(1), Try(1)], ..race }.explore(|outcome| grants(outcome) == 1);
    }
}

#[test]
fn a_check_that_races_a_resume_keeps_what_was_used_of_an_allowance() {
    for quota in ["4/day", "4/day fixed"] {
        let race = Race::new(quota, &[Try(1), SHUT], &[&[Resume], &[Try(2)]]);
        Race { after: vec![Available], ..race }
            .explore(|outcome| outcome[2] == [Count(if grants(outcome) == 1 { 1 } else { 3 })]);
    }
}

#[test]
fn a_check_never_slips_through_a_pause_that_is_changed_or_made_longer() {
    for quota in [BUCKET, "unlimited", "1/s warmup 4s"] {
        for change in [Change("unlimited"), Change(BUCKET), SHUT] {
            Race::new(quota, &[TEN_SECONDS], &[&[Try(1)], &[change]])
                .explore(|outcome| grants(outcome) == 0);
        }
    }
}

#[test]
fn reservations_in_a_pause_are_due_one_behind_the_other() {
    let race = Race::new(BUCKET, &[TEN_SECONDS], &[&[Reserve(1)], &[Reserve(1)]]);
    Race { after: vec![Reserve(1)], ..race }
        .explore(|outcome| due_seconds(outcome) == [10, 11, 12]);
}

#[test]
fn a_reservation_that_races_the_end_of_a_pause_is_charged_once() {
    let race = Race::new("4/day", &[TEN_SECONDS], &[&[Reserve(1)], &[Resume]]);
    Race { after: vec![Available], ..race }.explore(|outcome| outcome[2] == [Count(3)]);

    let race = Race::new(
        BUCKET,
        &[TEN_SECONDS],
        &[&[Reserve(1)], &[Advance(Duration::from_secs(10)), Reserve(1)]],
    );
    Race { after: vec![Reserve(1)], ..race.preempted(2) }
        .explore(|outcome| due_seconds(outcome) == [10, 11, 12]);
}

#[test]
fn a_reservation_in_a_pause_is_not_forgotten_by_a_longer_pause() {
    let longer = Pause(Duration::from_millis(10_001));
    let race = Race::new(BUCKET, &[TEN_SECONDS], &[&[Reserve(2)], &[longer]]);
    Race { after: vec![Reserve(2)], ..race }.explore(|outcome| due_seconds(outcome) == [11, 13]);
}
