//! Windows follow the wall clock, whichever way it is set.

use tickbucket::{Clock, Timestamp};

use super::each_limiter::{KINDS, Kind, Subject};
use super::*;

const SECOND: Duration = Duration::from_secs(1);
const FEBRUARY: Duration = NEW_YEAR.saturating_add(DAY.saturating_mul(31));
const MONTHLY: &str = "5000/month fixed";

trait Settable: Clock {
    fn at(wall: Duration) -> Self;
    fn pass(&self, time: Duration);
    fn set_wall(&self, wall: Duration);
}

/// As on a real machine, the steady time takes no notice when the wall clock is set.
#[derive(Clone, Debug)]
struct TwoClocks {
    steady: ManualClock,
    wall: ManualClock,
}

impl Clock for TwoClocks {
    fn now(&self) -> Timestamp {
        self.steady.now()
    }

    fn wall_time(&self) -> Timestamp {
        self.wall.now()
    }
}

impl Settable for TwoClocks {
    fn at(wall: Duration) -> Self {
        Self { steady: clock_at(SECOND * 7 / 3), wall: clock_at(wall) }
    }

    fn pass(&self, time: Duration) {
        self.steady.advance(time);
        self.wall.advance(time);
    }

    /// A limiter reads the wall clock once a second, so a second passes first.
    fn set_wall(&self, wall: Duration) {
        self.steady.advance(SECOND);
        self.wall.set(wall);
    }
}

impl Settable for ManualClock {
    fn at(wall: Duration) -> Self {
        clock_at(wall)
    }

    fn pass(&self, time: Duration) {
        self.advance(time);
    }

    fn set_wall(&self, wall: Duration) {
        self.set(wall);
    }
}

fn wakes_in_the_next_month<C: Settable>(kind: Kind) {
    let clock = C::at(FEBRUARY - HOUR * 4);
    let limiter = Subject::new(kind, MONTHLY, &clock);
    limiter.take(0, 5000).unwrap();
    assert_eq!(retry_after(limiter.take(0, 1)), HOUR * 4, "{kind:?} {clock:?}");

    clock.set_wall(FEBRUARY + HOUR * 8);
    assert_eq!(limiter.take(0, 100), Ok(()), "{kind:?} {clock:?}");
    let balance = limiter.spend(0, 100).balances()[0];
    assert_eq!((balance.used(), balance.window_ends_after()), (200, Some(DAY * 28 - HOUR * 8)));
    // The use was booked to February.
    clock.pass(DAY * 27);
    assert_eq!(limiter.available(0), 4800, "{kind:?} {clock:?}");
    clock.pass(DAY);
    assert_eq!(limiter.available(0), 5000, "{kind:?} {clock:?}");
}

#[test]
fn a_window_follows_a_wall_clock_that_moves_on() {
    KINDS.into_iter().for_each(wakes_in_the_next_month::<TwoClocks>);
    KINDS.into_iter().for_each(wakes_in_the_next_month::<ManualClock>);
}

#[test]
fn a_month_ends_at_midnight_though_the_steady_clock_drifts_for_months() {
    // 100 ppm, fast and slow.
    for steady_day in [DAY + DAY / 10_000, DAY - DAY / 10_000] {
        for kind in KINDS {
            let clock = TwoClocks::at(NEW_YEAR - SECOND);
            let limiter = Subject::new(kind, MONTHLY, &clock);
            for days in [31, 28, 31, 30, 31, 30] {
                clock.pass(SECOND);
                assert_eq!(limiter.take(0, 5000), Ok(()), "{kind:?} {clock:?}");
                clock.steady.advance(steady_day * days - SECOND);
                clock.wall.advance(DAY * days - SECOND);
                assert_eq!(retry_after(limiter.take(0, 1)), SECOND, "{kind:?} {clock:?}");
            }
        }
    }
}

#[test]
fn a_steady_quota_and_a_pause_take_no_notice_of_the_wall_clock() {
    for (kind, wall) in KINDS.into_iter().flat_map(|kind| [(kind, NEW_YEAR), (kind, FEBRUARY)]) {
        let clock = TwoClocks::at(NEW_YEAR + DAY * 15);
        let [spent, paused] = [(); 2].map(|()| Subject::new(kind, "10/h", &clock));
        spent.take(0, 10).unwrap();
        paused.pause_for(0, HOUR);
        clock.set_wall(wall);
        for (mut limiter, wait) in [(spent, HOUR / 10), (paused, HOUR)] {
            limiter.sweep();
            assert_eq!(retry_after(limiter.take(0, 1)), wait - SECOND, "{kind:?}");
            if kind == Kind::Plans {
                limiter.restart(&clock);
                assert_eq!(retry_after(limiter.take(0, 1)), wait - SECOND);
            }
        }
    }
}

fn steps_back_over_the_end_of_a_month<C: Settable>(kind: Kind) {
    for (cancels, restarts) in [(true, false), (false, true), (true, true)] {
        let clock = C::at(FEBRUARY - SECOND / 2);
        let mut limiter = Subject::new(kind, MONTHLY, &clock);
        let january = limiter.spend(0, 5000);
        clock.pass(SECOND);
        january.result().and(limiter.take(0, 5000)).unwrap();

        clock.set_wall(FEBRUARY - SECOND);
        if cancels {
            limiter.cancel(0, january);
        }
        if restarts {
            limiter.restart(&clock);
        }
        let case = format!("{kind:?}, cancels {cancels}, restarts {restarts}, {clock:?}");
        assert_eq!(retry_after(limiter.take(0, 1)), DAY * 28 + SECOND, "{case}");
        clock.pass(DAY);
        assert_eq!(limiter.available(0), 0, "{case}");
        clock.pass(DAY * 28);
        assert_eq!(limiter.available(0), 5000, "{case}");
    }
}

#[test]
fn a_step_back_gives_the_new_month_nothing_by_a_cancel_or_a_restart() {
    KINDS.into_iter().for_each(steps_back_over_the_end_of_a_month::<TwoClocks>);
    KINDS.into_iter().for_each(steps_back_over_the_end_of_a_month::<ManualClock>);
}

fn is_ahead_for_a_moment<C: Settable>(kind: Kind) {
    for (text, burst) in [(MONTHLY, 5000), ("10/s", 10), ("1000/day", 1000)] {
        let clock = C::at(NEW_YEAR + DAY);
        let limiter = Subject::new(kind, text, &clock);
        let keys = if kind == Kind::Single { 0 } else { 1000 };
        (0..keys).for_each(|key| limiter.take(key, 1).unwrap());

        clock.set_wall(NEW_YEAR + DAY * 41);
        (0..keys / 2).for_each(|key| limiter.take(key, 1).unwrap());
        clock.pass(SECOND * 100);
        assert_eq!(limiter.available(keys), burst);
        limiter.sweep();

        clock.set_wall(NEW_YEAR + DAY + SECOND * 102);
        for new_key in keys..=keys * 2 {
            assert_eq!(limiter.take(new_key, burst), Ok(()), "{kind:?} {text} {clock:?}");
            let wait = retry_after(limiter.take(new_key, 1));
            assert!(wait < DAY * 30, "{kind:?} {text} {clock:?}: {wait:?}");
        }
    }
}

#[test]
fn a_clock_that_was_40_days_ahead_harms_no_key_that_was_not_used_then() {
    KINDS.into_iter().for_each(is_ahead_for_a_moment::<TwoClocks>);
    KINDS.into_iter().for_each(is_ahead_for_a_moment::<ManualClock>);
}

#[test]
fn a_held_key_that_was_not_used_while_the_clock_was_ahead_is_not_shut_out() {
    for kind in [Kind::Keyed, Kind::Plans] {
        let clock = TwoClocks::at(NEW_YEAR + DAY);
        let limiter = Subject::new(kind, MONTHLY, &clock);
        (0..1000).for_each(|key| limiter.take(key, 1000).unwrap());
        clock.set_wall(NEW_YEAR + DAY * 41);
        (1000..2000).for_each(|key| limiter.take(key, 1).unwrap());
        clock.set_wall(NEW_YEAR + DAY + SECOND * 2);
        for key in 0..1000 {
            assert_eq!(limiter.take(key, 4000), Ok(()), "{kind:?}");
        }
        clock.pass(DAY * 30);
        assert!((0..1000).all(|key| limiter.available(key) == 5000), "{kind:?}");
    }
}

#[test]
fn rows_from_before_the_steady_clock_began_have_earned_the_time_between() {
    for kind in [Kind::Keyed, Kind::Plans] {
        for (text, pause, left) in [("60/h", Duration::ZERO, 10), ("60/min", SECOND, 60)] {
            let mut limiter = Subject::new(kind, text, &TwoClocks::at(NEW_YEAR));
            limiter.take(0, 60).unwrap();
            limiter.pause_for(0, pause);
            limiter.restart(&TwoClocks::at(NEW_YEAR + HOUR / 6));
            assert_eq!(limiter.available(0), left, "{kind:?} {text}");
        }
    }
}
