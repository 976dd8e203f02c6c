//! The queue of async waiters. No timer ever ends here, so a lost wake-up stays lost.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::error::Denied;
use crate::limiter::{RateLimiter, acquire_all_async};
use crate::race::{LoomClock, explore, quota, spawn};

type Limiter = Arc<RateLimiter<LoomClock>>;
type Answer = Result<Duration, Denied>;

const SECOND_NANOS: u64 = 1_000_000_000;

/// A future that has been polled once, and is polled again only if it has been woken.
pub struct Task {
    future: Pin<Box<dyn Future<Output = Answer> + Send>>,
    is_woken: Arc<Flag>,
    answer: Option<Answer>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Task {
    pub fn start(future: impl Future<Output = Answer> + Send + 'static) -> Self {
        let mut task =
            Self { future: Box::pin(future), is_woken: Arc::new(Flag(true.into())), answer: None };
        task.poll_if_woken();
        task
    }

    pub fn is_granted(&mut self) -> bool {
        while self.poll_if_woken() {}
        self.answer.is_some_and(|answer| answer.is_ok())
    }

    fn poll_if_woken(&mut self) -> bool {
        let is_due = self.answer.is_none() && self.is_woken.0.swap(false, Relaxed);
        let waker = Waker::from(Arc::clone(&self.is_woken));
        if is_due
            && let Poll::Ready(answer) = self.future.as_mut().poll(&mut Context::from_waker(&waker))
        {
            self.answer = Some(answer);
        }
        is_due
    }
}

fn limiter(text: &str, clock: &LoomClock) -> Limiter {
    Arc::new(RateLimiter::with_clock(quota(text), clock.clone()))
}

fn wait(limiter: &Limiter, permits: u64) -> Task {
    let limiter = Arc::clone(limiter);
    Task::start(async move { limiter.acquire_async(permits).await })
}

fn on_thread<T: Send + 'static>(
    limiter: &Limiter,
    work: impl FnOnce(&Limiter) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let limiter = Arc::clone(limiter);
    spawn(move || work(&limiter))
}

#[test]
fn an_arrival_misses_no_refund_and_no_change() {
    let changes: [fn(&Limiter); 2] =
        [|limiter| limiter.refund(2), |limiter| limiter.set_quota(quota("unlimited")).unwrap()];
    for change in changes {
        explore(Some(3), move || {
            let limiter = limiter("1/s burst 2 initial 0", &LoomClock::default());
            let (task, change) =
                (on_thread(&limiter, |limiter| wait(limiter, 2)), on_thread(&limiter, change));
            change.join().unwrap();
            assert!(task.join().unwrap().is_granted());
        });
    }
}

#[test]
fn a_newcomer_never_passes_a_waiter() {
    explore(Some(2), || {
        let limiter = limiter("1/s burst 3 initial 0", &LoomClock::default());
        let mut first = wait(&limiter, 2);
        let (second, refund) = (
            on_thread(&limiter, |limiter| wait(limiter, 1)),
            on_thread(&limiter, |limiter| limiter.refund(2)),
        );
        refund.join().unwrap();
        let mut second = second.join().unwrap();
        assert_eq!(
            (first.is_granted(), second.is_granted(), limiter.available()),
            (true, false, 0)
        );
    });
}

#[test]
fn a_drop_that_races_its_grant_passes_the_permits_on() {
    explore(Some(2), || {
        let limiter = limiter("1/s burst 2 initial 0", &LoomClock::default());
        let (first, mut second) = (wait(&limiter, 2), wait(&limiter, 1));
        let threads =
            [spawn(move || drop(first)), on_thread(&limiter, |limiter| limiter.refund(2))];
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((second.is_granted(), limiter.available()), (true, 1));
    });
}

#[test]
fn a_try_gets_nothing_while_a_claim_is_lifted_for_a_change() {
    explore(Some(2), || {
        let clock = LoomClock::default();
        let limiter = limiter("1/s burst 4 initial 0", &clock);
        let mut waiter = wait(&limiter, 4);
        clock.advance(4 * SECOND_NANOS);
        limiter.try_acquire_n(2).unwrap();
        // Any look at the queue finds the waiter overtaken, and claims its permits.
        drop(wait(&limiter, 1));
        let change = on_thread(&limiter, |limiter| limiter.set_rate(2.0).unwrap());
        assert!(on_thread(&limiter, |limiter| limiter.try_acquire()).join().unwrap().is_err());
        change.join().unwrap();
        clock.advance(SECOND_NANOS);
        drop(wait(&limiter, 1));
        assert_eq!((waiter.is_granted(), limiter.available()), (true, 0));
    });
}

#[test]
fn a_handle_takes_no_seat_out_of_a_waiters_request() {
    explore(Some(2), || {
        let limiter = limiter("1/s burst 128 initial 64 slack 100s", &LoomClock::default());
        let mut waiter = wait(&limiter, 128);
        let handle = on_thread(&limiter, |limiter| {
            let mut local = limiter.local_owned();
            local.try_acquire().map(|()| local)
        });
        limiter.refund(1);
        let _local = handle.join().unwrap().unwrap();
        limiter.refund(128);
        assert!(waiter.is_granted());
    });
}

#[test]
fn callers_of_two_limiters_in_opposite_orders_never_block_each_other() {
    explore(Some(1), || {
        let clock = LoomClock::default();
        let (a, b) =
            (limiter("1/s burst 2 initial 0", &clock), limiter("1/s burst 2 initial 0", &clock));
        let threads = [(&a, &b), (&b, &a)].map(|(first, second)| {
            let (first, second) = (Arc::clone(first), Arc::clone(second));
            spawn(move || {
                Task::start(async move { acquire_all_async([(&first, 1), (&second, 1)]).await })
            })
        });
        let mut tasks = threads.map(|thread| thread.join().unwrap());
        for granted in [1, 2] {
            a.refund(1);
            b.refund(1);
            tasks.iter_mut().for_each(|task| _ = task.is_granted());
            assert_eq!(
                tasks.iter_mut().filter_map(|task| task.is_granted().then_some(())).count(),
                granted
            );
            assert_eq!((a.available(), b.available()), (0, 0));
        }
    });
}
