//! Instances of release 0.1.1 and of this release on one key. The folder `released` holds that
//! release's scripts, which are called here as its limiters called them.

use super::paused::Paused;
use super::*;

const NAME: &str = "tickbucket:test:k";
const CENTURY_MICROS: f64 = 36_525.0 * 86_400e6;
const GRANTED: u64 = 0;
const UNKNOWN_FORMAT: u64 = 3;

/// The verdict of the released `RedisPlanLimiter` on `verb` for one permit, and what each quota has left.
async fn released_plan(paused: &Paused, plan: &Plan, verb: &str) -> (u64, Vec<u64>) {
    let mut terms = Vec::new();
    for quota in plan.quotas() {
        let period = quota.period().unwrap().as_micros() as f64;
        let permits = (quota.rate() * period / 1e6).round();
        let (policy, cost, rate) = match quota.to_string().ends_with("fixed") {
            true => (2, 1.0, permits / period),
            false => (0, period, permits),
        };
        terms.push(policy);
        terms.extend(
            [period, cost, rate, quota.burst() * cost, rate * CENTURY_MICROS]
                .map(f64::to_le_bytes)
                .concat(),
        );
    }
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("released/plan.lua")).arg(1).arg(NAME).arg(terms).arg(verb).arg(1);
    let reply: Vec<u64> = command.query_async(&mut paused.clone()).await.unwrap();
    (reply[0], reply.iter().skip(3).step_by(2).copied().collect())
}

/// The verdict of the released `RedisLimiter` on a try for one permit of `10/h`.
async fn released_lone(paused: &Paused) -> u64 {
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("released/decide.lua")).arg(1).arg(NAME);
    command.arg(&[3600e6, 10.0, 36_000e6, 3600e6, 10.0 * CENTURY_MICROS]).arg(1);
    command.query_async::<Vec<u64>>(&mut paused.clone()).await.unwrap()[0]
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
        let (paused, mut granted) = (Paused::new(&server), 0);
        let limiter = paused.plan_limiter();
        for _ in 0..20 {
            let (verdict, _) = released_plan(&paused, &plan(old), "take").await;
            assert!(verdict < UNKNOWN_FORMAT);
            granted += u32::from(verdict == GRANTED)
                + u32::from(limiter.try_acquire("k", &plan(new)).await.is_ok());
        }
        assert_eq!(granted, expected, "{old} beside {new}");
    }
    let (paused, mut granted) = (Paused::new(&server), 0);
    let limiter = paused.limiter("10/h");
    for _ in 0..10 {
        granted +=
            usize::from(released_lone(&paused).await == GRANTED) + passes(&limiter, "k", 1).await;
    }
    assert_eq!(granted, 10);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_released_value_with_more_buckets_than_are_now_kept_opens_with_the_same_use() {
    let server = Server::start();
    let paused = Paused::new(&server);
    let plans: Vec<_> = (1..=300).map(|hours| plan(&format!("5/{hours}h"))).collect();
    for plan in &plans {
        released_plan(&paused, plan, "take").await;
    }
    let limiter = paused.plan_limiter();
    for plan in plans.iter().step_by(23) {
        assert_eq!(limiter.available("k", plan).await, Ok(4));
    }
    limiter.try_acquire("k", &plans[0]).await.unwrap();
    assert_eq!(released_plan(&paused, &plans[0], "look").await, (GRANTED, vec![3]));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_released_script_refuses_a_paused_key_and_reads_it_again_afterwards() {
    let server = Server::start();
    let (paused, plan) = (Paused::new(&server), plan("10/day fixed; 9/s"));
    let limiter = paused.plan_limiter();
    limiter.try_acquire("k", &plan).await.unwrap();
    limiter.pause_for("k", HOUR).await.unwrap();
    assert_eq!(released_plan(&paused, &plan, "take").await.0, UNKNOWN_FORMAT);
    tokio::time::advance(HOUR + SECOND).await;
    limiter.try_acquire("k", &plan).await.unwrap();
    assert_eq!(released_plan(&paused, &plan, "take").await, (GRANTED, vec![7, 7]));
}
