//! What a pause, a change of quota and a receipt keep, on each limiter.

use tickbucket::{KeyedLimiter, Reason};

use super::each_limiter::{KINDS, Kind, Subject};
use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn subject(kind: Kind, text: &str) -> (Subject<ManualClock>, ManualClock) {
    let clock = clock_at(NEW_YEAR);
    (Subject::new(kind, text, &clock), clock)
}

#[test]
fn resume_ends_a_pause_and_keeps_what_was_used() {
    for kind in KINDS {
        for (text, pause) in [("1000/month fixed", DAY * 90), ("1000/day", HOUR)] {
            let (mut limiter, clock) = subject(kind, text);
            limiter.take(0, 400).unwrap();
            limiter.restart(&clock);
            limiter.pause_for(0, pause);
            let balance = limiter.spend(0, 1).balances()[0];
            assert_eq!((balance.used(), balance.remaining()), (400, 0), "{kind:?} {text}");
            limiter.resume(0);
            assert_eq!(limiter.available(0), 600, "{kind:?} {text}");
        }
    }
}

#[test]
fn the_longest_pause_holds_until_resume() {
    for kind in KINDS {
        for text in ["10/s", "1000/month fixed", "unlimited"] {
            let (mut limiter, clock) = subject(kind, text);
            limiter.pause_for(0, Duration::MAX);
            clock.advance(DAY * 365 * 150);
            limiter.sweep();
            limiter.restart(&clock);
            let denied = limiter.take(0, 1).unwrap_err();
            assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, None), "{kind:?}");
            limiter.resume(0);
            assert_eq!(limiter.take(0, 1), Ok(()), "{kind:?} {text}");
        }
    }
}

#[test]
fn a_pause_leaves_a_quick_quota_one_permit_whether_the_key_was_held_swept_or_new() {
    for kind in KINDS {
        for history in ["held", "swept", "new", "restarted"] {
            let (mut limiter, clock) = subject(kind, "100/s");
            limiter.take(0, u64::from(history != "new")).unwrap();
            clock.advance(SECOND);
            if history == "swept" {
                limiter.sweep();
            }
            limiter.pause_for(0, SECOND * 30);
            clock.advance(SECOND * 30);
            match history {
                "swept" => limiter.sweep(),
                "restarted" => limiter.restart(&clock),
                _ => {}
            }
            assert_eq!(limiter.available(0), 1, "{kind:?}, {history}");
            limiter.take(0, 1).unwrap();
            clock.advance(SECOND / 2);
            assert_eq!(limiter.available(0), 50, "{kind:?}, {history}");
        }
    }
}

#[test]
fn a_window_keeps_the_permits_used_through_any_change() {
    for kind in KINDS {
        for between in ["0/s", "unlimited", "0/month fixed", "10/month fixed"] {
            let (mut limiter, clock) = subject(kind, "5000/month fixed");
            limiter.take(0, 1000).unwrap();
            limiter.set_quota(between);
            clock.advance(SECOND);
            assert_eq!(limiter.take(0, 1).is_ok(), between == "unlimited");
            limiter.sweep();
            limiter.set_quota("5000/month fixed");
            assert_eq!(limiter.available(0), 4000, "{kind:?} {between}");
            assert!(kind == Kind::Single || limiter.available(1) == 5000, "{kind:?} {between}");

            limiter.take(0, 4000).unwrap();
            limiter.set_quota("10000/month fixed");
            assert_eq!(limiter.available(0), 5000, "{kind:?} {between}");
        }
    }
}

#[test]
fn use_that_the_old_allowance_granted_is_not_owed_to_a_smaller_one() {
    for kind in KINDS {
        let (mut limiter, clock) = subject(kind, "5000/month fixed");
        limiter.take(0, 3000).unwrap();
        limiter.set_quota("1000/month fixed");
        limiter.restart(&clock);
        assert_eq!(retry_after(limiter.take(0, 1)), DAY * 31, "{kind:?}");
        clock.advance(DAY * 31);
        assert_eq!(limiter.available(0), 1000, "{kind:?}");
    }
}

#[test]
fn a_debt_is_earned_back_at_the_new_rate() {
    for kind in KINDS {
        let (mut limiter, _) = subject(kind, "1000/s");
        limiter.settle(0, limiter.spend(0, 1), 1_000_000);
        limiter.set_quota("1e8/s burst 1000");
        // The 999,000 that are owed and one more permit, at 10 ns each.
        assert_eq!(retry_after(limiter.take(0, 1)), Duration::from_nanos(9_990_010), "{kind:?}");
    }
}

#[test]
fn a_receipt_gives_nothing_to_another_key_or_limiter() {
    for kind in KINDS {
        let [(limiter, _), (other, _)] = [(); 2].map(|()| subject(kind, "1000/month fixed"));
        let receipts = [limiter.spend(0, 400), limiter.spend(0, 400)];
        let strangers = [(&other, 0), (if kind == Kind::Single { &other } else { &limiter }, 1)];
        for ((stranger, key), receipt) in strangers.into_iter().zip(receipts) {
            stranger.take(key, stranger.available(key)).unwrap();
            stranger.cancel(key, receipt);
            assert_eq!((stranger.available(key), limiter.available(0)), (0, 200), "{kind:?}");
        }
    }
}

#[test]
fn a_count_that_no_window_could_allow_still_gives_a_row_that_reads_back() {
    let limiter = KeyedLimiter::<u8, _>::with_clock(quota("5G/day"), clock_at(NEW_YEAR)).unwrap();
    limiter.try_acquire_n(&0, 5_000_000_000).unwrap();
    limiter.set_quota(quota("1000/ms fixed")).unwrap();
    let row = limiter.usage()[0].1;
    assert_eq!((keys::stored(&row), row.permits()), (row, 5_000_000_000));
}
