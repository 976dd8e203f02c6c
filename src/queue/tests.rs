//! Single steps of a waiter, on a limit and a clock that do only what a test says.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::clock::{Clock, ManualClock, Private, Sleep};
use crate::demand::{Forecast, Load};
use crate::error::{Denied, Reason};
use crate::queue::{Limit, Place, Queue, TaskWaiter, WaitOptions, Waiter, block};
use crate::units::Timestamp;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const PLAIN: WaitOptions = WaitOptions::new();

/// A limit that says to wait a second for each permit that it lacks.
#[derive(Default)]
struct Stock {
    permits: Mutex<i128>,
    is_window: bool,
    stale_after: Option<Duration>,
}

impl Stock {
    fn set(&self, permits: i128) {
        *self.permits.lock().unwrap() = permits;
    }
}

impl Limit for Stock {
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied> {
        let lacking = ahead.permits as i128 + i128::from(cost) - *self.permits.lock().unwrap();
        let wait = SECOND * lacking.max(0) as u32;
        Ok(Forecast {
            not_yet: (lacking > 0).then(|| Denied::new(Reason::NotYet, Some(wait))),
            no_room: None,
            window_wait: if self.is_window { wait } else { Duration::ZERO },
            stale_after: self.stale_after,
        })
    }
}

/// A clock that notes each sleep's deadline. No async sleep ends.
#[derive(Clone, Debug, Default)]
struct Still {
    time: ManualClock,
    deadlines: Arc<Mutex<Vec<Timestamp>>>,
    is_real: bool,
    /// The time jumps to this while a sleep until then is being set up.
    jumps_to: Option<Timestamp>,
}

impl Clock for Still {
    fn now(&self) -> Timestamp {
        self.time.now()
    }

    fn sleep_until(&self, deadline: Timestamp) -> bool {
        self.deadlines.lock().unwrap().extend(Some(deadline).filter(|it| *it > self.now()));
        true
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        self.deadlines.lock().unwrap().push(deadline);
        if self.jumps_to == Some(deadline) {
            self.time.set(Duration::from_nanos(deadline.as_nanos()));
            return Some(Box::pin(async {}));
        }
        Some(Box::pin(pending()))
    }

    fn runs_in_real_time(&self, _: Private) -> bool {
        self.is_real
    }
}

struct Scene<C> {
    queue: Arc<Queue<C>>,
    stock: Stock,
}

#[derive(Debug, PartialEq)]
enum Does {
    Sleep,
    Take,
    Refresh,
}

impl<C: Clock> Scene<C> {
    fn new(clock: &C, stock: Stock) -> Self {
        Self { queue: Queue::new(clock.clone()), stock }
    }

    fn places(&self, cost: u64) -> Vec<Place<C, &Stock>> {
        vec![Place::new(Arc::clone(&self.queue), &self.stock, cost)]
    }

    /// A waiter that has made its first step.
    #[track_caller]
    fn arrive(&self, cost: u64, options: WaitOptions, does: Does) -> TaskWaiter<C, &Stock> {
        let mut waiter = TaskWaiter::new(self.places(cost), options);
        assert_eq!(step(&mut waiter), does);
        waiter
    }
}

fn step<C: Clock>(waiter: &mut TaskWaiter<C, &Stock>) -> Does {
    match waiter.poll_turn(&mut Context::from_waker(Waker::noop())).map(Result::unwrap) {
        Poll::Pending => Does::Sleep,
        Poll::Ready(Some(_)) => Does::Take,
        Poll::Ready(None) => Does::Refresh,
    }
}

#[test]
fn on_a_copy_with_enough_for_all_only_a_new_waiter_or_one_at_its_deadline_goes_out_of_turn() {
    let clock = Still::default();
    let scene = Scene::new(&clock, Stock { stale_after: Some(HOUR), ..Stock::default() });
    let _first = scene.arrive(100, PLAIN.with_weight(1000), Does::Sleep);
    let mut second = scene.arrive(1, PLAIN.with_tenant(1).with_max_wait(SECOND * 10), Does::Sleep);
    scene.stock.set(102);
    scene.arrive(1, PLAIN, Does::Take);
    assert_eq!(step(&mut second), Does::Sleep);
    clock.time.set(SECOND * 10);
    assert_eq!(step(&mut second), Does::Take);
}

#[test]
fn only_the_first_waiter_has_a_stale_copy_made_again() {
    let stock = Stock { stale_after: Some(Duration::ZERO), ..Stock::default() };
    let scene = Scene::new(&Still::default(), stock);
    let _first = scene.arrive(1, PLAIN, Does::Refresh);
    scene.arrive(1, PLAIN, Does::Sleep);
}

#[test]
fn a_waiter_that_comes_back_from_its_turn_does_not_pay_for_another() {
    let scene = Scene::new(&Still::default(), Stock::default());
    scene.stock.set(10);
    let mut refused = scene.arrive(10, PLAIN, Does::Take);
    let _other = scene.arrive(15, PLAIN.with_tenant(1), Does::Sleep);
    refused.waiter.leave(true);
    assert_eq!(step(&mut refused), Does::Take);
}

#[test]
fn a_refusal_in_its_turn_that_no_wait_can_mend_ends_the_wait() {
    let (clock, full) = (Still::default(), Denied::from(Reason::QueueFull));
    let scene = Scene::new(&clock, Stock::default());
    scene.stock.set(1);
    let refuse_once = || {
        let mut answer = Err(full);
        move |_| std::mem::replace(&mut answer, Ok(()))
    };
    let context = &mut Context::from_waker(Waker::noop());
    let polled = TaskWaiter::new(scene.places(1), PLAIN).poll_take(context, refuse_once());
    assert_eq!(polled, Poll::Ready(Err(full)));
    let join = |_| Ok(Waiter::new(scene.places(1), PLAIN));
    assert_eq!(block(&clock, HOUR, true, refuse_once(), join), Err(full));
}

#[test]
fn a_claim_that_a_refund_has_cut_short_stays_short_while_its_waiter_runs() {
    let clock = Still::default();
    let scene = Scene::new(&clock, Stock::default());
    let mut waiter = scene.arrive(1, PLAIN, Does::Sleep);
    clock.time.set(SECOND);
    scene.stock.set(-4);
    assert_eq!(step(&mut waiter), Does::Sleep);
    assert_eq!(scene.queue.claim.until(), Duration::from_millis(6022).into());
    scene.stock.set(1);
    scene.queue.wake_first(1);
    assert_eq!(step(&mut waiter), Does::Take);
    assert_eq!(scene.queue.claim.until(), Duration::from_millis(1022).into());
}

#[test]
fn only_a_wait_for_a_window_on_a_real_clock_looks_again_each_second() {
    for (is_real, is_window, seconds) in [(true, true, 1), (true, false, 60), (false, true, 60)] {
        let clock = Still { is_real, ..Still::default() };
        let scene = Scene::new(&clock, Stock { is_window, ..Stock::default() });
        scene.arrive(60, PLAIN, Does::Sleep);
        assert_eq!(*clock.deadlines.lock().unwrap(), [Timestamp::from(SECOND * seconds)]);
    }
}

#[test]
fn a_waiter_that_becomes_late_while_the_alarm_is_set_is_passed_at_once() {
    let clock = Still { jumps_to: Some(Duration::from_millis(1002).into()), ..Still::default() };
    let scene = Scene::new(&clock, Stock::default());
    let _unpolled = scene.arrive(1, PLAIN, Does::Sleep);
    let _second = scene.arrive(1, PLAIN, Does::Sleep);
    assert_eq!(scene.queue.waiters(), 1);
}

#[test]
fn nobody_moves_the_manual_clock_while_the_first_waiter_runs() {
    let clock = ManualClock::new();
    let scene = Scene::new(&clock, Stock::default());
    scene.stock.set(1);
    let _running = scene.arrive(1, PLAIN, Does::Take);
    let mut second = scene.arrive(1, PLAIN.with_max_wait(HOUR), Does::Sleep);
    assert!((0..5).all(|_| step(&mut second) == Does::Sleep));
    assert_eq!(clock.elapsed(), Duration::ZERO);
}

#[test]
fn a_thread_behind_the_first_waiter_leaves_a_clock_of_the_users_own_alone() {
    let clock = Still::default();
    let scene = Scene::new(&clock, Stock::default());
    scene.stock.set(1);
    let running = scene.arrive(1, PLAIN, Does::Take);
    std::thread::scope(|scope| {
        let join = |max_wait| Ok(Waiter::new(scene.places(1), PLAIN.with_max_wait(max_wait)));
        let thread =
            scope.spawn(move || block(&clock, HOUR, true, |_| Ok(()), join).map(|_| clock));
        std::thread::sleep(Duration::from_millis(50));
        drop(running);
        assert_eq!(*thread.join().unwrap().unwrap().deadlines.lock().unwrap(), []);
    });
}

#[test]
fn a_waiter_in_two_lines_steps_out_of_one_whose_limit_comes_to_spare_its_cost() {
    let clock = Still::default();
    let [slow, quick] = [(); 2].map(|()| Scene::new(&clock, Stock::default()));
    let places = slow.places(10).into_iter().chain(quick.places(8)).collect();
    let mut waiter = TaskWaiter::new(places, PLAIN);
    assert_eq!((step(&mut waiter), quick.queue.waiters()), (Does::Sleep, 1));
    slow.stock.set(5);
    quick.stock.set(16);
    assert_eq!((step(&mut waiter), quick.queue.waiters()), (Does::Sleep, 0));
}
