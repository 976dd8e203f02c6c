//! Threads that block in `acquire`, on the real clocks, the manual one, and a user's own.
//!
//! A wait here is either over soon or would take an hour, so a busy machine changes no answer.

use std::io::Write;
use std::sync::mpsc::{Receiver, channel};
use std::thread::{sleep, spawn};
use std::time::Instant;

use tickbucket::{Clock, DefaultClock, ManualClock, Reason, SystemClock, Throttled, Timestamp};

use super::*;
use crate::every_limiter::{PLAIN, Subject, every_on};

/// How long a test waits for what should happen at once.
const PATIENCE: Duration = Duration::from_secs(60);

/// A user's clock that runs in real time, which the limiter cannot know.
#[derive(Clone, Debug, Default)]
struct OwnClock(SystemClock);

impl Clock for OwnClock {
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        self.0.sleep_until(deadline)
    }
}

/// Runs `test` on both limiters that can block, under each clock that runs by itself.
macro_rules! on_running_clocks {
    ($quota:expr, $test:ident) => {
        every_on($quota, DefaultClock::new).take(2).for_each($test);
        every_on($quota, SystemClock::new).take(2).for_each($test);
        every_on($quota, OwnClock::default).take(2).for_each($test);
    };
}

struct Threads(Receiver<Result<Instant, Reason>>, usize);

impl Threads {
    /// Starts `count` threads that block for `cost`, and gives them a moment to get there.
    fn block<C: Clock>(subject: &Arc<Subject<C>>, count: usize, cost: u64) -> Self {
        let (sender, answers) = channel();
        for (subject, sender) in std::iter::repeat_n((Arc::clone(subject), sender), count) {
            spawn(move || {
                let answer = subject.block(cost, Duration::MAX);
                sender.send(answer.map(|_| Instant::now()).map_err(|denied| denied.reason()))
            });
        }
        sleep(ms(30));
        Self(answers, count)
    }

    fn answers(self) -> Vec<Result<Instant, Reason>> {
        (0..self.1).map(|_| self.0.recv_timeout(PATIENCE).unwrap()).collect()
    }

    #[track_caller]
    fn assert_granted_after(self, earliest: Instant) {
        assert!(self.answers().into_iter().all(|answer| answer.unwrap() >= earliest));
    }
}

#[test]
fn no_thread_is_released_inside_a_pause() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.take(1).unwrap();
        let (threads, paused_at) = (Threads::block(&subject, 10, 1), Instant::now());
        subject.pause_for(ms(100));
        subject.change("1000/s burst 1");
        // Less what the counter and the OS clock may differ by.
        threads.assert_granted_after(paused_at + ms(99));
    }
    on_running_clocks!("1/h", test);
}

#[test]
fn threads_wait_for_resume_and_a_limit_on_the_wait_still_holds() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.pause_for(Duration::MAX);
        let threads = Threads::block(&subject, 4, 1);
        let denied = subject.block(1, ms(20)).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, None));
        let resumed_at = Instant::now();
        subject.resume();
        threads.assert_granted_after(resumed_at);
    }
    on_running_clocks!("1000/s", test);
    every_on("1000/s", ManualClock::new).take(2).for_each(test);
}

#[test]
fn threads_go_on_when_the_rate_does_or_when_permits_come_back() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.take(1000).unwrap();
        let (threads, refunded_at) = (Threads::block(&subject, 4, 250), Instant::now());
        subject.refund(1000);
        threads.assert_granted_after(refunded_at);

        subject.charge(100_000);
        let (threads, raised_at) = (Threads::block(&subject, 4, 250), Instant::now());
        subject.change("100M/s burst 1000");
        threads.assert_granted_after(raised_at);
    }
    on_running_clocks!("1000/day", test);
}

#[test]
fn a_rate_of_zero_fails_blocked_threads() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.take(1).unwrap();
        let threads = Threads::block(&subject, 4, 1);
        subject.change("0/s");
        assert_eq!(threads.answers(), [Err(Reason::ZeroRate); 4]);
    }
    on_running_clocks!("1/h", test);
}

#[test]
fn a_loop_of_tries_cannot_starve_a_thread() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.take(50).unwrap();
        let (threads, start) = (Threads::block(&subject, 1, 50), Instant::now());
        while threads.0.try_recv().is_err() {
            assert!(start.elapsed() < PATIENCE);
            _ = subject.take(1);
        }
    }
    on_running_clocks!("1000/s burst 50", test);
}

#[test]
fn a_thread_passes_an_unpolled_task_even_while_it_blocks_that_tasks_runtime() {
    fn test<C: Clock>(subject: Arc<Subject<C>>) {
        subject.pause_for(Duration::MAX);
        let _task = unpolled(subject.wait(1, PLAIN));
        let threads = Threads::block(&subject, 1, 1);
        subject.resume();
        assert!(threads.answers()[0].is_ok());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        every_on("1/h", DefaultClock::new).take(2).for_each(test);
        every_on("1/h", TokioClock::new).take(2).for_each(test);
        every_on("1/h", ManualClock::new).take(2).for_each(test);
    });
}

#[test]
fn threads_move_the_manual_clock_to_their_turns_and_not_to_their_limits() {
    for index in [0, 1].repeat(10) {
        let clock = ManualClock::new();
        let subject = every_on("1/s", || clock.clone()).nth(index).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..5).for_each(|_| _ = subject.block(1, ms(3_600_000)).unwrap()));
            }
        });
        assert_eq!(clock.elapsed(), ms(39_000));
    }
}

#[test]
fn a_blocked_writer_waits_while_its_throttle_is_shut_and_passes_no_waiter() {
    let limiter = Arc::new(RateLimiter::new("1000/day".parse().unwrap()));
    limiter.try_acquire_n(500).unwrap();
    let (large, (sender, answers)) = (unpolled(limiter.acquire_async(1000)), channel());
    let mut writer = Throttled::new(Vec::new(), Arc::clone(&limiter));
    spawn(move || sender.send(writer.write_all(b"bytes").map(|()| writer.into_inner())));
    assert!(answers.recv_timeout(ms(50)).is_err());
    limiter.pause_for(Duration::MAX).unwrap();
    drop(large);
    assert!(answers.recv_timeout(ms(50)).is_err());
    limiter.resume();
    assert_eq!(answers.recv_timeout(PATIENCE).unwrap().unwrap(), b"bytes");
}
