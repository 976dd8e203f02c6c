use std::io::{ErrorKind, Write};
use std::time::SystemTime;

use tickbucket::{Clock, DefaultClock, SystemClock, Throttled, Timestamp};

use super::*;

/// A user's clock with `now` alone.
#[derive(Clone, Debug, Default)]
struct Sleepless(ManualClock);

impl Clock for Sleepless {
    fn now(&self) -> Timestamp {
        self.0.now()
    }
}

/// One that can block, and has a slack.
#[derive(Clone, Debug, Default)]
struct Sleepy(ManualClock);

impl Clock for Sleepy {
    const DEFAULT_SLACK: Duration = SECOND;

    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        self.0.sleep_until(deadline)
    }
}

#[test]
fn now_alone_drives_every_check_and_a_wait_is_refused_with_nothing_taken() {
    let clock = Sleepless::default();
    let limiter = RateLimiter::with_clock(quota("10/s burst 1"), clock.clone());
    assert_eq!(limiter.acquire(), Ok(Duration::ZERO));
    assert_eq!(refusal(limiter.acquire()), (Reason::CannotWait, Some(ms(100))));
    assert_eq!(refusal(limiter.acquire_within(1, ms(99))), (Reason::NotYet, Some(ms(100))));
    clock.0.advance(ms(100));
    assert_eq!(limiter.available(), 1);
    let error = Throttled::new(Vec::new(), limiter).write_all(b"ab").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
}

#[test]
fn a_sleep_and_a_slack_are_the_clocks_to_give() {
    let clock = Sleepy::default();
    let limiter = RateLimiter::with_clock(quota("10/s burst 100"), clock.clone());
    limiter.try_acquire().unwrap();
    clock.0.advance(DAY);
    // Only a lease gives a permit without the clock, which is then charged later.
    limiter.try_acquire().unwrap();
    clock.0.advance(DAY);
    assert_eq!(limiter.acquire_n(100), Ok(ms(100)));
    assert_eq!(clock.0.elapsed(), DAY * 2 + ms(100));
}

#[test]
fn the_real_clocks_count_from_the_unix_epoch_and_their_windows_from_midnight() {
    fn check(clock: impl Clock) {
        let unix = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
        let limiter = RateLimiter::with_clock(quota("5/3650day fixed"), clock.clone());
        limiter.try_acquire_n(5).unwrap();
        let before = unix();
        let (wall, wait) = (clock.wall_time(), refusal(limiter.try_acquire()).1.unwrap());
        let after = unix();
        assert!((before..=after).contains(&Duration::from_nanos(wall.as_nanos())));
        let midnight = DAY * 3650 * (after.as_secs() / (86_400 * 3650) + 1) as u32;
        assert!((before - ms(10)..=after + ms(10)).contains(&(midnight - wait)), "{wait:?}");
    }
    check(SystemClock::new());
    check(DefaultClock::new());
}

#[cfg(feature = "keyed")]
#[test]
fn a_full_key_is_kept_for_the_clocks_grace() {
    let clock = Sleepless::default();
    let limiter =
        tickbucket::KeyedLimiter::<u64, _>::with_clock(quota("1/s"), clock.clone()).unwrap();
    limiter.try_acquire(&1).unwrap();
    for (elapsed, keys) in [(SECOND, 1), (SECOND * 2 - Duration::from_nanos(1), 1), (SECOND * 2, 0)]
    {
        clock.0.set(elapsed);
        assert!((0..2000).all(|_| limiter.available(&2) == 1));
        assert_eq!(limiter.len(), keys, "{elapsed:?}");
    }
}

#[cfg(feature = "async")]
#[test]
fn an_async_wait_needs_the_clocks_timer_and_leaves_the_queue_without_one() {
    let clock = Sleepy::default();
    let limiter = RateLimiter::with_clock(quota("10/s burst 1"), clock.clone());
    for _ in 0..2 {
        assert_eq!(futures_executor::block_on(limiter.acquire_async(1)), Ok(Duration::ZERO));
        let refused = futures_executor::block_on(tickbucket::acquire_all_async([(&limiter, 1)]));
        assert_eq!(refusal(refused), (Reason::CannotWait, Some(ms(100))));
        assert_eq!(
            refusal(futures_executor::block_on(limiter.acquire_async(1))),
            (Reason::CannotWait, Some(ms(100)))
        );
        clock.0.advance(ms(100));
    }
}
