//! Blocked threads on a clock that only the test moves, so that each release has an exact time.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Instant;

use tickbucket::{Clock, ManualClock, Timestamp};

use super::*;
use crate::every_limiter::{Subject, every_on};

/// How long a test waits for what should happen at once.
const PATIENCE: Duration = Duration::from_secs(60);

/// Unlike the manual clock's own sleep, this one waits for someone else to move the time.
#[derive(Clone, Debug, Default)]
struct Stepped {
    time: ManualClock,
    latest_deadline: Arc<Mutex<Timestamp>>,
}

impl Clock for Stepped {
    fn now(&self) -> Timestamp {
        self.time.now()
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        let mut latest = self.latest_deadline.lock().unwrap();
        *latest = deadline.max(*latest);
        drop(latest);
        while self.now() < deadline {
            sleep(ms(1));
        }
        true
    }
}

struct Threads {
    clock: Stepped,
    handles: Vec<JoinHandle<()>>,
    release_times: Receiver<Duration>,
}

impl Threads {
    /// Starts `count` threads that block for `cost`, and gives them a moment to get there.
    fn block(subject: &Arc<Subject<Stepped>>, clock: &Stepped, count: usize, cost: u64) -> Self {
        let (sender, release_times) = channel();
        let block = |_| {
            let (subject, time, sender) = (Arc::clone(subject), clock.time.clone(), sender.clone());
            spawn(move || {
                subject.block(cost, Duration::MAX).unwrap();
                sender.send(time.elapsed()).unwrap();
            })
        };
        let handles = (0..count).map(block).collect();
        sleep(ms(30));
        Self { clock: clock.clone(), handles, release_times }
    }

    /// Moves the time once a thread is asleep, or all have gone. A step between a thread's look at the limit
    /// and its look at the clock is a stall, by which it may be late.
    fn step_to(&self, time: Duration) {
        let start = Instant::now();
        while *self.clock.latest_deadline.lock().unwrap() <= self.clock.now()
            && !self.handles.iter().all(JoinHandle::is_finished)
        {
            assert!(start.elapsed() < PATIENCE, "no thread sleeps");
            sleep(ms(1));
        }
        self.clock.time.set(time);
    }

    #[track_caller]
    fn release_none_until(&self, millis: u64) {
        while self.clock.time.elapsed() < ms(millis) {
            self.step_to(ms(millis).min(self.clock.time.elapsed() + ms(100)));
            assert_eq!(self.release_times.recv_timeout(ms(2)).ok(), None);
        }
    }

    #[track_caller]
    fn release_one_at(&self, millis: u64) {
        self.step_to(ms(millis));
        assert_eq!(self.release_times.recv_timeout(PATIENCE), Ok(ms(millis)));
    }
}

/// Both limiters that can block, each with a clock of its own.
fn subjects(quota: &str) -> [(Arc<Subject<Stepped>>, Stepped); 2] {
    [0, 1].map(|index| {
        let clock = Stepped::default();
        let subject = every_on(quota, || clock.clone()).nth(index).unwrap();
        (subject, clock)
    })
}

#[test]
fn ten_threads_sit_out_a_pause_and_then_go_one_at_a_time() {
    for (subject, clock) in subjects("10/s burst 1") {
        subject.take(1).unwrap();
        let threads = Threads::block(&subject, &clock, 10, 1);
        threads.release_none_until(50);
        subject.pause_for(ms(2000));
        for due_millis in (2050..).step_by(100).take(10) {
            threads.release_none_until(due_millis - 1);
            threads.release_one_at(due_millis);
        }
    }
}

#[test]
fn threads_that_block_during_a_dip_go_on_within_10_ms_of_the_rate() {
    for (subject, clock) in subjects("100k/s burst 100") {
        subject.take(100).unwrap();
        subject.change("10/s burst 100");
        let threads = Threads::block(&subject, &clock, 8, 100);
        threads.release_none_until(2000);
        subject.change("100k/s burst 100");
        // Were they to keep the times of the dip, the first would go at 10 s, and the last at 80 s.
        (2010..).step_by(10).take(8).for_each(|millis| {
            threads.step_to(ms(millis));
            assert!(threads.release_times.recv_timeout(PATIENCE).unwrap() <= ms(millis));
        });
    }
}
