//! One suite for the local limiters and those on Redis, wherever they mean the same.

use tickbucket::{Denied, KeyedLimiter, PlanLimiter, TokioClock};
use tokio::time::{Instant, advance};

use super::mock_time::MockTime;
use super::*;
use Answer::*;
use Call::*;

#[derive(Clone, Copy, Debug)]
enum Call {
    Try(u64),
    Wait(u64),
    Charge(u64),
    Refund(u64),
    Reset,
    Available,
}

/// Times are in milliseconds, rounded up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Done,
    Waited(u64),
    Count(u64),
    /// Which of a plan's quotas refuses, and for how long.
    NotYet(usize, u64),
    Never(usize, Reason),
}

enum Subject {
    Keyed(Box<KeyedLimiter<String, TokioClock>>),
    Plans(Box<PlanLimiter<String, TokioClock>>),
    Redis(RedisLimiter),
    RedisPlans(RedisPlanLimiter),
}

fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000) as u64
}

impl Subject {
    async fn call(&self, plan: &Plan, call: Call) -> Answer {
        let (key, done) = ("k", |()| Done);
        let answer: Result<Answer, Denied> = match (self, call) {
            (Self::Keyed(it), Try(n)) => it.try_acquire_n(key, n).map(done),
            (Self::Keyed(it), Wait(n)) => it.acquire_async(key, n).await.map(millis).map(Waited),
            (Self::Keyed(it), Charge(n)) => it.charge(key, n).map(done),
            (Self::Keyed(it), Refund(n)) => {
                it.refund(key, n);
                Ok(Done)
            }
            (Self::Keyed(it), Reset) => {
                it.reset(key);
                Ok(Done)
            }
            (Self::Keyed(it), Available) => Ok(Count(it.available(key))),
            (Self::Redis(it), Try(n)) => it.try_acquire_n(key, n).await.map(|_| Done),
            (Self::Redis(it), Wait(n)) => {
                it.acquire_async(key, n).await.map(|grant| Waited(millis(grant.waited())))
            }
            (Self::Redis(it), Charge(n)) => it.charge(key, n).await.map(done),
            (Self::Redis(it), Refund(n)) => it.refund(key, n).await.map(done),
            (Self::Redis(it), Reset) => it.reset(key).await.map(done),
            (Self::Redis(it), Available) => it.available(key).await.map(Count),
            (Self::Plans(it), Try(n)) => it.try_acquire_n(key, plan, n).map(done),
            (Self::Plans(it), Charge(n)) => it.charge(key, plan, n).map(done),
            (Self::Plans(it), Refund(n)) => {
                it.refund(key, plan, n);
                Ok(Done)
            }
            (Self::Plans(it), Wait(n)) => {
                it.acquire_async(key, plan, n).await.map(millis).map(Waited)
            }
            (Self::Plans(it), Reset) => {
                it.reset(key);
                Ok(Done)
            }
            (Self::Plans(it), Available) => Ok(Count(it.available(key, plan))),
            (Self::RedisPlans(it), Try(n)) => it.try_acquire_n(key, plan, n).await.map(|_| Done),
            (Self::RedisPlans(it), Charge(n)) => it.charge(key, plan, n).await.map(done),
            (Self::RedisPlans(it), Refund(n)) => it.refund(key, plan, n).await.map(done),
            (Self::RedisPlans(it), Wait(n)) => {
                it.acquire_async(key, plan, n).await.map(|grant| Waited(millis(grant.waited())))
            }
            (Self::RedisPlans(it), Reset) => it.reset(key).await.map(done),
            (Self::RedisPlans(it), Available) => it.available(key, plan).await.map(Count),
        };
        answer.unwrap_or_else(|denied| {
            let is_plan = matches!(self, Self::Plans(_) | Self::RedisPlans(_));
            assert_eq!(denied.quota_index().is_some(), is_plan, "{denied:?}");
            let index = denied.quota_index().unwrap_or(0);
            match denied.reason() {
                Reason::NotYet => NotYet(index, millis(denied.retry_after().unwrap())),
                reason => Never(index, reason),
            }
        })
    }
}

/// Runs (milliseconds, plan, call, answer) on every limiter that can follow it.
async fn replay_plans(server: &Server, steps: &[(u64, &str, Call, Answer)]) {
    let text = steps[0].1;
    let is_lone = !text.contains(';') && steps.iter().all(|step| step.1 == text);
    for name in ["keyed", "redis", "plans", "redis plans"] {
        let (time, clock, start) = (MockTime::new(server), TokioClock::new(), Instant::now());
        let subject = match name {
            "keyed" if is_lone => {
                Subject::Keyed(Box::new(KeyedLimiter::with_clock(quota(text), clock).unwrap()))
            }
            "redis" if is_lone => Subject::Redis(time.limiter(text)),
            "plans" => Subject::Plans(Box::new(PlanLimiter::with_clock(clock))),
            "redis plans" => Subject::RedisPlans(time.plan_limiter()),
            _ => continue,
        };
        for step @ &(at, text, call, expected) in steps {
            advance(Duration::from_millis(at).saturating_sub(start.elapsed())).await;
            assert_eq!(subject.call(&plan(text), call).await, expected, "{name}: {step:?}");
        }
    }
}

async fn replay(server: &Server, text: &str, steps: &[(u64, Call, Answer)]) {
    let steps: Vec<_> = steps.iter().map(|&(at, call, answer)| (at, text, call, answer)).collect();
    replay_plans(server, &steps).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_charge_goes_into_debt_and_a_refund_or_a_reset_ends_a_refusal_at_once() {
    let server = &Server::start();
    let steps = [
        (0, Available, Count(5)),
        (0, Try(3), Done),
        (0, Charge(6), Done),
        (0, Available, Count(0)),
        (0, Try(1), NotYet(0, 5000)),
        (0, Charge(1), Done),
        (1000, Try(1), NotYet(0, 5000)),
        (1000, Refund(6), Done),
        (1000, Try(2), Done),
        (1000, Try(1), NotYet(0, 1000)),
        (1000, Reset, Done),
        (1000, Try(1), Done),
        (1000, Refund(u64::MAX), Done),
        (1000, Available, Count(5)),
        (1000, Try(6), Never(0, Reason::ExceedsBurst)),
        (1000, Charge(u64::MAX), Never(0, Reason::BeyondHorizon)),
        (1000, Try(5), Done),
    ];
    replay(server, "1/s burst 5", &steps).await;
    let past_the_queue = [(0, Charge(10), Done), (0, Try(1), NotYet(0, 10_000))];
    replay(server, "1/s leaky queue 2", &past_the_queue).await;
    let closed = [
        (0, Charge(1), Never(0, Reason::ZeroRate)),
        (0, Charge(0), Done),
        (0, Refund(1), Done),
        (0, Available, Count(0)),
    ];
    replay(server, "0/s", &closed).await;
    replay(server, "unlimited", &[(0, Charge(u64::MAX), Done), (0, Available, Count(u64::MAX))])
        .await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_fixed_window_comes_back_whole_and_later_windows_pay_its_debt() {
    let server = &Server::start();
    let steps = [
        (59_000, Try(7), Done),
        (59_000, Try(4), NotYet(0, 1000)),
        (59_999, Try(3), Done),
        (60_000, Available, Count(10)),
        (60_000, Charge(25), Done),
        (61_000, Try(5), NotYet(0, 119_000)),
        (61_000, Try(6), NotYet(0, 179_000)),
        (180_000, Available, Count(5)),
        (180_000, Refund(2), Done),
        (239_000, Available, Count(7)),
    ];
    replay(server, "10/min fixed", &steps).await;
    let steps = [
        (1000, Try(7), Done),
        (1000, Wait(4), Waited(59_000)),
        (60_000, Available, Count(6)),
        (60_000, Charge(7), Done),
        (60_000, Wait(10), Waited(120_000)),
        (180_000, Try(1), NotYet(0, 60_000)),
    ];
    replay(server, "10/min fixed", &steps).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_plan_takes_from_all_or_none_and_names_its_slowest_quota() {
    let steps = [
        (0, Try(2), Done),
        (0, Try(1), NotYet(1, 500)),
        (100, Try(1), NotYet(1, 400)),
        (100, Try(3), Never(1, Reason::ExceedsBurst)),
        (1000, Available, Count(1)),
        (1000, Try(1), Done),
        (1000, Try(2), NotYet(2, 59_000)),
        (2000, Try(2), NotYet(2, 58_000)),
        (2000, Refund(1), Done),
        (2000, Try(1), Done),
    ];
    replay(&Server::start(), "unlimited; 2/s; 3/min fixed", &steps).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_change_of_plan_carries_use_over_and_mints_nothing() {
    let (free, paid, other) = ("10/min; 5/s burst 50", "100/min", "7/h");
    let steps = [
        (0, free, Try(10), Done),
        (0, free, Try(1), NotYet(0, 6000)),
        (0, paid, Try(80), Done),
        (0, free, Try(10), NotYet(0, 54_000)),
        (0, other, Try(7), Done),
        (0, paid, Available, Count(10)),
        (30_000, free, Try(5), NotYet(0, 21_000)),
        (30_000, paid, Available, Count(60)),
        (30_000, other, Available, Count(0)),
        (30_000, free, Reset, Done),
        (30_000, other, Available, Count(7)),
    ];
    replay_plans(&Server::start(), &steps).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_key_that_tours_many_plans_finds_each_as_it_left_it() {
    let plans: Vec<_> = (1..=40).map(|minutes| format!("1/{minutes}min")).collect();
    let tour = |call, answer| plans.iter().map(move |plan| (0, plan.as_str(), call, answer));
    let steps: Vec<_> = tour(Try(1), Done).chain(tour(Available, Count(0))).collect();
    replay_plans(&Server::start(), &steps).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refusal_is_worked_out_again_after_a_grant() {
    let (server, free, paid) = (&Server::start(), "10/min", "6000/min");
    let steps = [
        (0, Try(8), Done),
        (0, Try(3), NotYet(0, 6000)),
        (0, Try(2), Done),
        (0, Try(3), NotYet(0, 18_000)),
    ];
    replay(server, free, &steps).await;
    let steps = [
        (0, free, Try(10), Done),
        (0, free, Try(1), NotYet(0, 6000)),
        (0, paid, Try(1), Done),
        (1000, free, Try(1), Done),
    ];
    replay_plans(server, &steps).await;
}
