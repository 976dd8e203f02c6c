//! Every race on an `AtomicBucket` must end as some order of its calls does on a plain `Bucket`,
//! which is itself held to the exact model.

use std::sync::Arc;

use crate::bucket::{AtomicBucket, Bucket, PreparedQuota};
use crate::race::{explore, quota, spawn};
use crate::sync::SPURIOUS_FAILURES;
use crate::units::Timestamp;

const UNIX_NANOS: u64 = 1_800_000_000_000_000_000;

#[derive(Clone, Copy, Debug)]
enum Verb {
    Try(u64),
    Refund(u64),
    Charge(u64),
    Available,
}

/// A verb, and its timestamp in milliseconds from the start.
type Call = (Verb, u64);

fn at(millis: u64) -> Timestamp {
    Timestamp::from_nanos(UNIX_NANOS + millis * 1_000_000)
}

/// The answer as text. The two kinds of bucket have the same verbs, and no trait in common.
macro_rules! call {
    ($bucket:expr, $quota:expr, $call:expr) => {
        match $call {
            (Verb::Try(permits), millis) => {
                format!("{:?}", $bucket.try_acquire_n($quota, permits, at(millis)))
            }
            (Verb::Refund(permits), millis) => {
                format!("{:?}", $bucket.refund($quota, permits, at(millis)))
            }
            (Verb::Charge(permits), millis) => {
                format!("{:?}", $bucket.charge($quota, permits, at(millis)))
            }
            (Verb::Available, millis) => $bucket.available($quota, at(millis)).to_string(),
        }
    };
}

/// Shows the whole state, in the wait of a request that is always refused.
const LAST: Call = (Verb::Try(1), 0);

/// Adds the answers of each order in which the calls without an answer could be made.
fn orders(
    bucket: Bucket,
    quota: &PreparedQuota,
    calls: &[Call],
    answers: &[String],
    all: &mut Vec<Vec<String>>,
) {
    for index in (0..calls.len()).filter(|index| answers[*index].is_empty()) {
        let (mut bucket, mut answers) = (bucket, answers.to_vec());
        answers[index] = call!(bucket, quota, calls[index]);
        orders(bucket, quota, calls, &answers, all);
    }
    if answers.iter().all(|answer| !answer.is_empty()) {
        all.push([answers, &[call!({ bucket }, quota, LAST)]].concat());
    }
}

fn assert_sequential(
    text: &str,
    start: impl Fn(&PreparedQuota) -> Bucket,
    calls: &[Call],
    spurious_failures: u32,
) {
    let (quota, calls) = (Arc::new(quota(text).prepare().unwrap()), calls.to_vec());
    let (start, mut allowed) = (start(&quota), Vec::new());
    orders(start, &quota, &calls, &vec![String::new(); calls.len()], &mut allowed);
    explore((calls.len() > 2).then_some(2), move || {
        SPURIOUS_FAILURES.set(spurious_failures);
        let bucket = Arc::new(AtomicBucket::from(start));
        let threads: Vec<_> = (calls.iter().copied())
            .map(|call| {
                let (bucket, quota) = (Arc::clone(&bucket), Arc::clone(&quota));
                spawn(move || call!(bucket, &quota, call))
            })
            .collect();
        let mut answers: Vec<_> =
            threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        answers.push(call!(bucket, &quota, LAST));
        assert!(allowed.contains(&answers), "{calls:?} gave {answers:?}");
    });
}

#[test]
fn every_pair_of_bare_verbs_with_timestamps_in_either_order() {
    let verbs = [Verb::Try(1), Verb::Try(2), Verb::Refund(1), Verb::Charge(3), Verb::Available];
    let one_taken = |quota: &PreparedQuota| {
        let mut bucket = Bucket::full();
        bucket.try_acquire(quota, at(10_000)).unwrap();
        bucket
    };
    for text in ["1/s burst 2", "1/s smooth burst 2", "2/s fixed"] {
        for (a, b) in verbs.into_iter().flat_map(|a| verbs.map(|b| (a, b))) {
            for millis in [10_000, 9_500, 11_500] {
                assert_sequential(text, |_| Bucket::full(), &[(a, 10_000), (b, millis)], 0);
                assert_sequential(text, one_taken, &[(a, 10_000), (b, millis)], 0);
            }
        }
    }
}

#[test]
fn three_bare_callers_share_the_burst_whenever_a_weak_cas_fails() {
    for spurious_failures in 0..8 {
        let calls = [(Verb::Try(1), 10_000), (Verb::Try(1), 10_000), (Verb::Try(1), 9_999)];
        assert_sequential("1/s burst 2", |_| Bucket::full(), &calls, spurious_failures);
    }
}
