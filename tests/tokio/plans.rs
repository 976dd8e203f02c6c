//! Waiting under a plan.

use futures_util::FutureExt;
use futures_util::future::join_all;
use tickbucket::{Plan, PlanLimiter, Reason};
use tokio::time::sleep;

use super::*;

fn plans(text: &str) -> (PlanLimiter<u64, TokioClock>, Plan) {
    (PlanLimiter::with_clock(TokioClock::new()), text.parse().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_released_when_its_call_and_its_cost_are_both_there() {
    let (plans, plan) = plans("2/s counts calls; 1000/s");
    let costs = [10, 10, 10, 1000, 900];
    let waits = join_all(costs.map(|cost| plans.acquire_async(&7, &plan, cost))).await;
    // The cost of 1,000 waited for its call, and was dated 3 ms back.
    assert_eq!(waits, [0, 0, 500, 1000, 1897].map(|millis| Ok(ms(millis))));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_or_can_never_end_is_refused_at_once_and_names_its_quota() {
    let (plans, plan) = plans("10/s; 12/h");
    plans.try_acquire_n(&7, &plan, 10).unwrap();
    for (cost, reason, quota) in [(3, Reason::NotYet, 1), (11, Reason::ExceedsBurst, 0)] {
        let answer = plans.acquire_async_within(&7, &plan, cost, ms(5000)).now_or_never();
        let denied = answer.unwrap().unwrap_err();
        assert_eq!((denied.reason(), denied.quota_index()), (reason, Some(quota)));
    }
    assert_eq!(plans.acquire_async_within(&7, &plan, 2, ms(5000)).await, Ok(ms(200)));
}

#[tokio::test(start_paused = true)]
async fn waiters_follow_a_refund_a_reset_and_a_pause_at_once() {
    type Verb = fn(&PlanLimiter<u64, TokioClock>, &Plan);
    let verbs: [(Verb, u64); 3] = [
        (|plans, plan| plans.refund(&7, plan, 1), 100),
        (|plans, _| plans.reset(&7), 100),
        (|plans, _| plans.pause_for(&7, ms(5000)).unwrap(), 5100),
    ];
    for (verb, expected_millis) in verbs {
        let (plans, plan) = plans("1/s; 99/day");
        plans.try_acquire(&7, &plan).unwrap();
        let later = sleep(ms(100)).map(|()| verb(&plans, &plan));
        let (wait, ()) = tokio::join!(plans.acquire_async(&7, &plan, 1), later);
        assert_eq!(wait, Ok(ms(expected_millis)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_takes_nothing_and_leaves_no_key() {
    let (plans, plan) = plans("1/s");
    plans.try_acquire(&7, &plan).unwrap();
    assert!(plans.acquire_async(&7, &plan, 1).now_or_never().is_none());
    sleep(ms(1000)).await;
    assert_eq!((plans.available(&7, &plan), plans.sweep()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_restore_during_a_pause_gives_the_key_no_burst_at_its_end() {
    let limiter = PlanLimiter::with_clock(TokioClock::new());
    let plan: Plan = "10/s".parse().unwrap();
    limiter.try_acquire_n(&1, &plan, 3).unwrap();
    let rows = limiter.usage();
    limiter.pause_for(&1, ms(30_000)).unwrap();
    rows.iter().for_each(|(key, row)| limiter.restore(key, row).unwrap());
    tokio::time::sleep(ms(30_000)).await;
    assert_eq!(limiter.available(&1, &plan), 1);
}
