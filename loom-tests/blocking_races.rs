//! A blocked thread. A park here never times out, so loom reports a lost wake-up as a deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::sync::atomic::AtomicBool;

use crate::clock::Clock;
use crate::error::Reason;
use crate::loom_clock::LoomClock;
use crate::race::{explore, limiter, on_thread, quota};

/// The wait is a second, so the thread stands in the queue.
const SLOW: &str = "1/s burst 2 initial 0";
/// The wait is a millisecond, so the thread sleeps outside the queue and tries again.
const FAST: &str = "1000/s burst 2 initial 0";

#[test]
fn a_thread_in_the_queue_is_not_released_inside_a_pause_and_is_at_its_end() {
    explore(Some(2), || {
        let limiter = limiter(SLOW, &LoomClock::default().parking());
        let shared = (Arc::clone(&limiter), Arc::new(AtomicBool::new(false)));
        let blocked = on_thread(&shared, |(limiter, is_resumed)| {
            limiter.acquire().unwrap();
            is_resumed.fetch_or(false, Relaxed)
        });
        // Lets it park, so that this takes none of the preemptions.
        loom::thread::yield_now();
        limiter.pause_for(Duration::MAX).unwrap();
        limiter.refund(1);
        shared.1.swap(true, Relaxed);
        limiter.resume();
        assert!(blocked.join().unwrap());
    });
}

#[test]
fn a_thread_that_sleeps_outside_the_queue_is_not_released_inside_a_pause() {
    explore(Some(2), || {
        let (clock, pause) = (LoomClock::moving().parking(), Duration::from_millis(3));
        let limiter = limiter(FAST, &clock);
        let blocked = on_thread(&limiter, |limiter| limiter.acquire().unwrap());
        limiter.pause_for(pause).unwrap();
        let was_due_before_the_pause = clock.now().as_nanos() > 0;
        blocked.join().unwrap();
        // Only that thread moves the clock, so this is when it was released.
        assert!(clock.now() >= pause.into() || was_due_before_the_pause);
    });
}

#[test]
fn a_blocked_thread_follows_a_change() {
    for (change, expected) in [
        ("unlimited", Ok(())),
        ("0/s", Err(Reason::ZeroRate)),
        ("1/s burst 1", Err(Reason::ExceedsBurst)),
    ] {
        explore(Some(3), move || {
            let limiter = limiter(SLOW, &LoomClock::default().parking());
            let blocked = on_thread(&limiter, |limiter| limiter.acquire_n(2));
            limiter.set_quota(quota(change)).unwrap();
            assert_eq!(blocked.join().unwrap().map(drop).map_err(|it| it.reason()), expected);
        });
    }
}

#[test]
fn a_blocked_thread_that_leaves_wakes_the_next() {
    explore(Some(1), || {
        let limiter = limiter(SLOW, &LoomClock::default().parking());
        let block = || on_thread(&limiter, |limiter| limiter.acquire().unwrap());
        let threads = [block(), block()];
        // Lets both park, so that this takes none of the preemptions.
        loom::thread::yield_now();
        limiter.refund(2);
        threads.into_iter().for_each(|thread| _ = thread.join().unwrap());
        assert_eq!(limiter.available(), 0);
    });
}

#[cfg(feature = "keyed")]
#[test]
fn a_thread_that_blocks_on_a_key_follows_a_resume_and_a_change() {
    use crate::keyed::KeyedLimiter;

    fn keyed(text: &str) -> Arc<KeyedLimiter<u64, LoomClock>> {
        Arc::new(KeyedLimiter::with_clock(quota(text), LoomClock::default().parking()).unwrap())
    }

    explore(Some(3), || {
        let limiter = keyed("1/s burst 2");
        limiter.pause_for(&1, Duration::MAX).unwrap();
        let blocked = on_thread(&limiter, |limiter| limiter.acquire(&1));
        limiter.resume(&1);
        blocked.join().unwrap().unwrap();
        assert_eq!(limiter.available(&1), 0);
    });
    explore(Some(3), || {
        let limiter = keyed("1/s");
        limiter.try_acquire(&1).unwrap();
        let blocked = on_thread(&limiter, |limiter| limiter.acquire(&1));
        limiter.set_quota(quota("unlimited")).unwrap();
        blocked.join().unwrap().unwrap();
    });
}
