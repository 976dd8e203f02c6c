//! Instances of release 0.1.1 and of this release on one key. The folder `released` holds that
//! release's scripts, which are called here as its limiters called them.

use super::mock_time::MockTime;
use super::*;

const NAME: &str = "tickbucket:test:k";
const CENTURY_MICROS: f64 = 36_525.0 * 86_400e6;
const GRANTED: u64 = 0;
const UNKNOWN_FORMAT: u64 = 3;

/// A quota as the released `plan.lua` is given it.
fn released_terms(quota: &Quota) -> Vec<u8> {
    let (text, period) = (quota.to_string(), quota.period().unwrap());
    let stretched = period + period / 1_000_000 + Duration::from_nanos(2);
    let refill = if text.starts_with("at most") { stretched } else { period };
    let micros = |span: Duration| span.as_nanos() as f64 / 1000.0;
    let permits = (quota.rate() * refill.as_secs_f64()).round();
    let (policy, cost, rate) = match text.ends_with("fixed") {
        true => (2, 1.0, permits / micros(period)),
        false => {
            (u8::from(text.contains("smooth") || text.contains("leaky")), micros(refill), permits)
        }
    };
    let queue = text.split_once("queue ").map(|(_, queue)| queue.parse::<f64>().unwrap());
    let horizon = queue.map_or(rate * CENTURY_MICROS, |queue| (queue + 1.0) * cost);
    let numbers = [micros(period), cost, rate, quota.burst() * cost, horizon];
    [&[policy], numbers.map(f64::to_le_bytes).as_flattened()].concat()
}

/// The verdict of the released `RedisPlanLimiter` on `verb` for one permit, and what each quota has left.
async fn released_plan(time: &MockTime, plan: &Plan, verb: &str) -> (u64, Vec<u64>) {
    let terms: Vec<u8> = plan.quotas().iter().flat_map(released_terms).collect();
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("released/plan.lua")).arg(1).arg(NAME).arg(terms).arg(verb).arg(1);
    let reply: Vec<u64> = command.query_async(&mut time.clone()).await.unwrap();
    (reply[0], reply.iter().skip(3).step_by(2).copied().collect())
}

/// The verdict of the released `RedisLimiter` on a try for one permit of `10/h`.
async fn released_lone(time: &MockTime) -> u64 {
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("released/decide.lua")).arg(1).arg(NAME);
    command.arg(&[3600e6, 10.0, 36_000e6, 3600e6, 10.0 * CENTURY_MICROS]).arg(1);
    command.query_async::<Vec<u64>>(&mut time.clone()).await.unwrap()[0]
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn both_releases_share_one_limit() {
    let server = Server::start();
    for (old, new, expected) in [
        ("10/h", "10/h", 10),
        ("1/h burst 10", "1/h burst 10", 10),
        ("20/h; 10/day fixed", "20/h; 10/day fixed", 10),
        ("10/day fixed; 99/s", "16/day fixed; 50/min", 16),
        ("16/h", "10/h", 16),
    ] {
        let (time, mut granted) = (MockTime::new(&server), 0);
        let limiter = time.plan_limiter();
        for _ in 0..20 {
            let (verdict, _) = released_plan(&time, &plan(old), "take").await;
            assert!(verdict < UNKNOWN_FORMAT);
            granted += u32::from(verdict == GRANTED)
                + u32::from(limiter.try_acquire("k", &plan(new)).await.is_ok());
        }
        assert_eq!(granted, expected, "{old} beside {new}");
    }
    let (time, mut granted) = (MockTime::new(&server), 0);
    let limiter = time.limiter("10/h");
    for _ in 0..10 {
        granted +=
            usize::from(released_lone(&time).await == GRANTED) + passes(&limiter, "k", 1).await;
    }
    assert_eq!(granted, 10);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_released_value_with_more_buckets_than_are_now_kept_opens_with_the_same_use() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let plans: Vec<_> = (1..=300).map(|hours| plan(&format!("5/{hours}h"))).collect();
    for plan in &plans {
        released_plan(&time, plan, "take").await;
    }
    let limiter = time.plan_limiter();
    for plan in plans.iter().step_by(23) {
        assert_eq!(limiter.available("k", plan).await, Ok(4));
    }
    limiter.try_acquire("k", &plans[0]).await.unwrap();
    assert_eq!(released_plan(&time, &plans[0], "look").await, (GRANTED, vec![3]));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_released_script_refuses_a_paused_key_and_reads_it_again_afterwards() {
    let server = Server::start();
    let (time, plan) = (MockTime::new(&server), plan("10/day fixed; 9/s"));
    let limiter = time.plan_limiter();
    limiter.try_acquire("k", &plan).await.unwrap();
    limiter.pause_for("k", HOUR).await.unwrap();
    assert_eq!(released_plan(&time, &plan, "take").await.0, UNKNOWN_FORMAT);
    tokio::time::advance(HOUR + SECOND).await;
    limiter.try_acquire("k", &plan).await.unwrap();
    assert_eq!(released_plan(&time, &plan, "take").await, (GRANTED, vec![7, 7]));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn each_release_finds_the_same_use_in_whatever_the_other_has_stored() {
    // No two windows share a period. A remembered one would bind the other, in this release only.
    const QUOTAS: [&str; 9] = [
        "3/min",
        "7/min",
        "2/min burst 9",
        "at most 9/min burst 4",
        "5/min fixed",
        "6/h fixed",
        "4/h",
        "1/s leaky queue 5",
        "1/s smooth burst 3 initial 3",
    ];
    let server = Server::start();
    for seed in 0..12 {
        let (time, mut random) = (MockTime::new(&server), fastrand::Rng::with_seed(seed));
        let plans = [1, 2, 3].map(|count| plan(&random.choose_multiple(QUOTAS, count).join(";")));
        for step in 0..40 {
            // A new instance remembers no refusal, so each of its calls moves the key to its plan.
            let (limiter, plan) = (time.plan_limiter(), random.choice(&plans).unwrap());
            match random.choice(["take", "take", "charge", "refund", "upgraded"]).unwrap() {
                "upgraded" => _ = limiter.try_acquire("k", plan).await,
                verb => assert!(released_plan(&time, plan, verb).await.0 < UNKNOWN_FORMAT),
            }
            tokio::time::advance(Duration::from_millis(random.u64(..8000))).await;
            let balances = limiter.balances("k", plan).await.unwrap();
            let remaining = balances.iter().map(|balance| balance.remaining()).collect();
            let released = released_plan(&time, plan, "look").await;
            assert_eq!(released, (GRANTED, remaining), "seed {seed}, step {step}: {plan}");
        }
    }
}
