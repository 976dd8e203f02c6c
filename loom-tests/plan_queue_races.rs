//! The queue in front of a plan. No timer ever ends here, so a lost wake-up stays lost.

use std::sync::Arc;

use crate::keyed::PlanLimiter;
use crate::plan::Plan;
use crate::queue::WaitOptions;
use crate::queue_races::Task;
use crate::race::{LoomClock, explore, spawn};

/// One key, which has spent its burst of 2.
#[derive(Clone)]
struct Drained(Arc<PlanLimiter<u64, LoomClock>>, Plan);

impl Drained {
    fn new() -> Self {
        let this = Self(
            Arc::new(PlanLimiter::with_clock(LoomClock::default())),
            "1/s burst 2; 9/day".parse().unwrap(),
        );
        this.0.try_acquire_n(&1, &this.1, 2).unwrap();
        this
    }

    fn wait(&self, permits: u64, priority: i8) -> Task {
        let (Self(limiter, plan), options) =
            (self.clone(), WaitOptions::new().with_priority(priority));
        Task::start(async move { limiter.acquire_async_with(&1, &plan, permits, options).await })
    }

    fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> loom::thread::JoinHandle<T> {
        let this = self.clone();
        spawn(move || work(&this))
    }

    fn refund(&self) {
        self.0.refund(&1, &self.1, 2);
    }

    fn available(&self) -> u64 {
        self.0.available(&1, &self.1)
    }
}

#[test]
fn an_arrival_under_a_plan_misses_no_refund_and_no_reset() {
    for change in [Drained::refund, |key: &Drained| key.0.reset(&1)] {
        explore(Some(3), move || {
            let key = Drained::new();
            let task = key.on_thread(|key| key.wait(2, 0));
            change(&key);
            assert_eq!((task.join().unwrap().is_granted(), key.available()), (true, 0));
        });
    }
}

#[test]
fn a_newcomer_under_a_plan_passes_a_waiter_only_by_priority() {
    explore(Some(2), || {
        let key = Drained::new();
        let mut first = key.wait(2, 0);
        let second = key.on_thread(|key| key.wait(1, 0));
        key.refund();
        assert_eq!((first.is_granted(), second.join().unwrap().is_granted()), (true, false));
    });
    explore(Some(2), || {
        let key = Drained::new();
        let [mut plain, mut urgent] = [0, 1]
            .map(|priority| key.on_thread(move |key| key.wait(2, priority)))
            .map(|thread| thread.join().unwrap());
        key.refund();
        assert_eq!((plain.is_granted(), urgent.is_granted()), (false, true));
    });
}

#[test]
fn a_drop_under_a_plan_that_races_its_grant_passes_the_permits_on() {
    explore(Some(2), || {
        let key = Drained::new();
        let (first, mut second) = (key.wait(2, 0), key.wait(1, 0));
        let dropper = spawn(move || drop(first));
        key.refund();
        dropper.join().unwrap();
        assert_eq!((second.is_granted(), key.available()), (true, 1));
    });
}
