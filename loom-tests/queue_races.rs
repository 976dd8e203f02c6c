//! The queue's order, its wake-ups and its alarm. No model lets a waiter's own timer make up for a lost
//! wake-up: the clock moves by milliseconds at most, and the permits come from refunds.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use crate::limiter::acquire_all_async;
use crate::loom_clock::LoomClock;
use crate::queue::WaitOptions;
use crate::race::{Limiter, explore, limiter, on_thread, quota, spawn};
use crate::task::{Task, granted, wait, wait_with};

const EMPTY: &str = "1/s burst 2 initial 0";
/// How long after it is woken a task is late.
const PATIENCE: Duration = Duration::from_millis(2);

#[test]
fn an_arrival_misses_no_refund_and_no_change() {
    let changes: [fn(&Limiter); 2] =
        [|limiter| limiter.refund(2), |limiter| limiter.set_quota(quota("unlimited")).unwrap()];
    for change in changes {
        explore(Some(3), move || {
            let limiter = limiter(EMPTY, &LoomClock::default());
            let task = on_thread(&limiter, |limiter| wait(limiter, 2));
            change(&limiter);
            assert!(task.join().unwrap().is_granted());
        });
    }
}

#[test]
fn an_arrival_misses_no_resume_and_no_cancel() {
    explore(Some(3), || {
        let limiter = limiter("1/s burst 2", &LoomClock::default());
        limiter.pause_for(Duration::MAX).unwrap();
        let task = on_thread(&limiter, |limiter| wait(limiter, 1));
        limiter.resume();
        assert!(task.join().unwrap().is_granted());
    });
    explore(Some(3), || {
        let limiter = limiter("1/s burst 2", &LoomClock::default());
        let reservation = limiter.reserve(2).unwrap();
        let task = on_thread(&limiter, |limiter| wait(limiter, 1));
        assert!(limiter.cancel(reservation));
        assert!(task.join().unwrap().is_granted());
    });
}

#[test]
fn a_newcomer_never_passes_a_waiter() {
    explore(Some(3), || {
        let limiter = limiter(EMPTY, &LoomClock::default());
        let mut first = wait(&limiter, 2);
        let second = on_thread(&limiter, |limiter| wait(limiter, 1));
        limiter.refund(2);
        assert_eq!(granted([&mut second.join().unwrap(), &mut first]), [false, true]);
        assert_eq!(limiter.available(), 0);
    });
}

#[test]
fn a_higher_priority_goes_first_and_then_wakes_the_waiter_that_it_passed() {
    explore(Some(3), || {
        let limiter = limiter(EMPTY, &LoomClock::default());
        let options = WaitOptions::new().with_priority(1);
        let urgent = on_thread(&limiter, move |limiter| wait_with(limiter, 1, options));
        let (mut plain, mut urgent) = (wait(&limiter, 1), urgent.join().unwrap());
        limiter.refund(1);
        assert_eq!(granted([&mut plain, &mut urgent]), [false, true]);
        limiter.refund(1);
        assert!(plain.is_granted());
    });
}

#[test]
fn a_waiter_that_is_first_again_hears_of_a_refund_that_came_while_it_was_not() {
    explore(Some(3), || {
        let limiter = limiter(EMPTY, &LoomClock::default());
        let mut plain = wait(&limiter, 1);
        let urgent = wait_with(&limiter, 2, WaitOptions::new().with_priority(1));
        let dropper = spawn(move || drop(urgent));
        limiter.refund(1);
        dropper.join().unwrap();
        assert!(plain.is_granted());
    });
}

#[test]
fn a_dropped_waiter_passes_its_wake_up_on() {
    explore(Some(3), || {
        let limiter = limiter(EMPTY, &LoomClock::default());
        let (first, mut second) = (wait(&limiter, 2), wait(&limiter, 1));
        let dropper = spawn(move || drop(first));
        limiter.refund(2);
        dropper.join().unwrap();
        assert_eq!((second.is_granted(), limiter.available()), (true, 1));
    });
    explore(Some(3), || {
        let limiter = limiter("1/s burst 2 initial 1", &LoomClock::default());
        let first = wait(&limiter, 2);
        let second = on_thread(&limiter, |limiter| wait(limiter, 1));
        drop(first);
        assert!(second.join().unwrap().is_granted());
    });
}

#[test]
fn the_alarm_is_set_for_the_earlier_of_two_times() {
    // The arrival sets it for when the first waiter is due, and the refund for 2 ms from now.
    explore(Some(3), || {
        let clock = LoomClock::default();
        let limiter = limiter(EMPTY, &clock);
        let _never_polled = wait(&limiter, 1);
        let second = on_thread(&limiter, |limiter| wait(limiter, 1));
        limiter.refund(1);
        let mut second = second.join().unwrap();
        assert!(!second.is_granted());
        clock.advance(PATIENCE);
        assert!(second.is_granted());
    });
}

#[test]
fn the_alarm_rings_though_its_time_comes_while_it_is_being_set() {
    explore(Some(3), || {
        let clock = LoomClock::moving();
        let limiter = limiter(EMPTY, &clock);
        let _never_polled = wait(&limiter, 1);
        limiter.refund(1);
        let second = on_thread(&limiter, |limiter| wait(limiter, 1));
        clock.advance(PATIENCE);
        assert!(second.join().unwrap().is_granted());
    });
}

#[test]
fn the_alarm_is_set_again_while_it_rings() {
    // The ring for the first waiter wakes the second, which is not polled either.
    explore(Some(3), || {
        let clock = LoomClock::moving();
        let limiter = limiter(EMPTY, &clock);
        let _never_polled = [wait(&limiter, 1), wait(&limiter, 1)];
        limiter.refund(1);
        let third = on_thread(&limiter, |limiter| wait(limiter, 1));
        clock.advance(PATIENCE);
        let mut third = third.join().unwrap();
        assert!(!third.is_granted());
        clock.advance(PATIENCE);
        assert!(third.is_granted());
    });
}

#[test]
fn the_alarm_races_the_poll_of_a_late_waiter_which_keeps_its_place() {
    explore(Some(3), || {
        let clock = LoomClock::moving();
        let limiter = limiter(EMPTY, &clock);
        let (first, mut second) = (wait(&limiter, 2), wait(&limiter, 1));
        limiter.refund(1);
        let first = spawn(move || first.polled());
        clock.advance(PATIENCE);
        let mut first = first.join().unwrap();
        assert_eq!(granted([&mut first, &mut second]), [false, false]);
        limiter.refund(1);
        assert_eq!(granted([&mut second, &mut first]), [false, true]);
        limiter.refund(1);
        assert!(second.is_granted());
    });
}

/// Takes each of the limiter's locks when it is woken and when it is dropped.
struct CallsBack(Limiter);

impl Wake for CallsBack {
    fn wake(self: Arc<Self>) {}
}

impl Drop for CallsBack {
    fn drop(&mut self) {
        self.0.set_rate(1.0).unwrap();
    }
}

#[test]
fn no_waker_is_woken_or_dropped_under_a_lock() {
    let events: [fn(&Limiter); 4] = [
        |limiter| limiter.refund(1),
        |limiter| limiter.set_rate(2.0).unwrap(),
        |limiter| limiter.pause_for(PATIENCE).unwrap(),
        |_| (),
    ];
    for event in events {
        explore(None, move || {
            let limiter = limiter(EMPTY, &LoomClock::default());
            // The second has no timer, so the queue has the only clone of its waker.
            let first = wait(&limiter, 2);
            let mut second = Box::pin(limiter.acquire_async(1));
            let mut poll = || {
                let waker = Waker::from(Arc::new(CallsBack(Arc::clone(&limiter))));
                assert!(second.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            };
            poll();
            poll();
            drop(first);
            poll();
            event(&limiter);
        });
    }
}

#[test]
fn callers_of_two_limiters_in_opposite_orders_never_block_each_other() {
    explore(Some(2), || {
        let clock = LoomClock::default();
        let (a, b) = (limiter(EMPTY, &clock), limiter(EMPTY, &clock));
        let threads = [(&a, &b), (&b, &a)].map(|(first, second)| {
            let (first, second) = (Arc::clone(first), Arc::clone(second));
            spawn(move || {
                Task::start(async move { acquire_all_async([(&first, 1), (&second, 1)]).await })
            })
        });
        let mut tasks = threads.map(|thread| thread.join().unwrap());
        for expected in [1, 2] {
            a.refund(1);
            b.refund(1);
            assert_eq!(granted(tasks.each_mut()).into_iter().filter(|it| *it).count(), expected);
            assert_eq!((a.available(), b.available()), (0, 0));
        }
    });
}
