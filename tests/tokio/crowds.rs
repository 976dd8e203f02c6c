//! Work stays linear in the number of waiters, under every verb.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::{join_all, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, poll};
use tickbucket::{
    Clock, Denied, KeyedLimiter, ManualClock, Plan, PlanLimiter, Timestamp, WaitOptions,
    acquire_all_async,
};

use super::*;

/// tokio's paused time. Every look at a bucket reads it, so its reads measure the work under a lock.
#[derive(Clone, Debug, Default)]
struct CountingClock {
    clock: TokioClock,
    reads: Arc<AtomicUsize>,
}

impl Clock for CountingClock {
    fn now(&self) -> Timestamp {
        self.reads.fetch_add(1, Relaxed);
        self.clock.now()
    }

    fn sleep_until_async(
        &self,
        deadline: Timestamp,
    ) -> Option<std::pin::Pin<Box<dyn Future<Output = ()> + Send>>> {
        self.clock.sleep_until_async(deadline)
    }
}

/// Runs a task for each of `waiters`, and returns the polls that one took on average.
async fn polls_each<F>(waiters: usize, task: impl Fn(usize) -> F) -> usize
where
    F: Future<Output = Result<(), Denied>> + Send + 'static,
{
    let polls = Polls::default();
    let tasks = (0..waiters).map(|index| tokio::spawn(polls.of(task(index))));
    assert!(try_join_all(tasks).await.unwrap().iter().all(Result::is_ok));
    polls.count().div_ceil(waiters)
}

#[tokio::test(start_paused = true)]
async fn a_verb_after_each_grant_costs_a_few_polls_and_no_more_work_in_a_longer_queue() {
    type Verb = fn(&RateLimiter<CountingClock>, usize);
    let verbs: [(&str, Verb); 6] = [
        ("raise", |limiter, index| limiter.set_rate(100.0 + index as f64 / 10.0).unwrap()),
        ("lower", |limiter, index| limiter.set_rate(100.0 - index as f64 / 200.0).unwrap()),
        ("swing", |limiter, index| limiter.set_rate([50.0, 200.0][index % 2]).unwrap()),
        ("pause", |limiter, _| limiter.pause_for(ms(5)).unwrap()),
        ("charge", |limiter, _| limiter.charge(1).unwrap()),
        ("refund", |limiter, index| limiter.refund(index as u64 % 2)),
    ];
    for (name, verb) in verbs {
        let mut reads_each = Vec::new();
        for waiters in [1000, 10_000] {
            let (clock, quota) = (CountingClock::default(), "100/s burst 1".parse().unwrap());
            let limiter = Arc::new(RateLimiter::with_clock(quota, clock.clone()));
            let polls = polls_each(waiters, |index| {
                let limiter = Arc::clone(&limiter);
                async move { limiter.acquire_async(1).await.map(|_| verb(&limiter, index)) }
            });
            let polls = polls.await;
            assert!(polls <= 15, "{name}: {polls} polls for each of {waiters}");
            reads_each.push(clock.reads.load(Relaxed) / waiters);
        }
        assert!(reads_each[1] <= reads_each[0] * 3 / 2, "{name}: {reads_each:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_on_a_key_or_a_plan_takes_a_few_polls_each() {
    for waiters in [1000, 10_000] {
        let quota = "100/s burst 1".parse().unwrap();
        let keyed = Arc::new(KeyedLimiter::with_clock(quota, TokioClock::new()).unwrap());
        let on_key = polls_each(waiters, |index| {
            let keyed = Arc::clone(&keyed);
            async move {
                keyed.acquire_async(&0, 1).await?;
                keyed.refund(&0, index as u64 % 2);
                keyed.pause_for(&0, ms(5))
            }
        });
        let plans = Arc::new(PlanLimiter::with_clock(TokioClock::new()));
        let plan: Plan = "100/s counts calls; 30k/min fixed".parse().unwrap();
        let on_plan = polls_each(waiters, |index| {
            let (plans, plan) = (Arc::clone(&plans), plan.clone());
            async move {
                let options = WaitOptions::new().with_priority((index % 3) as i8);
                plans.acquire_async_with(&0, &plan, 10, options).await?;
                plans.refund(&0, &plan, index as u64 % 5);
                plans.pause_for(&0, ms(5))
            }
        });
        let polls = [on_key.await, on_plan.await];
        assert!(polls.iter().all(|polls| *polls <= 10), "{polls:?} for each of {waiters}");
    }
}

#[tokio::test(start_paused = true)]
async fn plain_waiters_mixed_with_callers_of_several_take_a_few_polls_each() {
    for waiters in [1000, 10_000] {
        let (slow, wide) = (limiter("5/s"), limiter("100000/min fixed"));
        let polls = polls_each(waiters, |index| {
            let (slow, wide) = (Arc::clone(&slow), Arc::clone(&wide));
            async move {
                match index % 2 {
                    0 => slow.acquire_async(1).await.map(drop),
                    _ => acquire_all_async([(&slow, 1), (&wide, 1)]).await.map(drop),
                }
            }
        });
        let polls = polls.await;
        assert!(polls <= 6, "{polls} polls for each of {waiters}");
    }
}

#[tokio::test(start_paused = true)]
async fn on_the_manual_clock_a_crowd_ends_though_its_first_and_last_are_not_polled() {
    let quota = "10/s burst 1 initial 0".parse().unwrap();
    let limiter = RateLimiter::with_clock(quota, ManualClock::new());
    let mut waiters: Vec<_> = (0..200).map(|_| Box::pin(limiter.acquire_async(1))).collect();
    let mut pending = Vec::new();
    for waiter in &mut waiters {
        if poll!(waiter.as_mut()).is_pending() {
            pending.push(waiter);
        }
    }
    let (_first, _last) = (pending.remove(0), pending.pop());
    assert!(pending.len() > 64);
    let answers = tokio::time::timeout(ms(1000), join_all(pending)).await.unwrap();
    assert!(answers.iter().all(Result::is_ok));
}

/// Each poll takes 4 µs, so a task that is woken behind the whole crowd runs 20 ms later, and is late.
#[tokio::test(start_paused = true)]
async fn a_busy_executor_is_not_flooded_with_the_wake_ups_that_look_for_unpolled_waiters() {
    const WAITERS: usize = 5000;
    let (limiter, polls) = (limiter("20000/s burst 1"), Polls::default());
    let wait = |_| polls.of(tokio::task::coop::unconstrained(limiter.acquire_async(1)));
    let mut crowd: FuturesUnordered<_> = (0..WAITERS).map(wait).map(slow_to_poll).collect();
    while let Some(granted) = crowd.next().await {
        granted.unwrap();
    }
    assert!(polls.count() < WAITERS * 4, "{} polls", polls.count());
}

fn slow_to_poll<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mut future = Box::pin(future);
    std::future::poll_fn(move |context| {
        // Its first poll moves the time, and the rest only yields.
        tokio::time::advance(Duration::from_micros(4)).now_or_never();
        future.as_mut().poll(context)
    })
}
