//! The script beside a `PlanLimiter`, over random runs of every verb. `SEEDS=5000` makes a longer run.

use tickbucket::{Balance, ManualClock, PlanLimiter, Receipt};
use tokio::time::advance;

use super::mock_time::{MockTime, START};
use super::*;

const QUICK: &[&str] = &[
    "10/s",
    "50/s burst 20",
    "0.3/s burst 9",
    "8/s fixed",
    "20/min",
    "100/min",
    "7.5/min",
    "30/min fixed",
    "at most 60/min burst 10",
    "40/h fixed",
    "5/s leaky queue 30",
    "4/s smooth burst 8 initial 8",
    "6/s counts calls",
    "9/min fixed counts calls",
    "12/min fixed",
    "unlimited",
];
#[cfg(feature = "calendar")]
const SLOW: &[&str] = &[
    "60/month fixed",
    "200/month fixed",
    "70/month fixed from 2027-01-11",
    "90/month fixed from 2027-01-31 in America/New_York",
    "40/day fixed",
    "50/day fixed in Europe/Berlin",
    "30/day",
    "9/day fixed counts calls",
];

/// The server counts in microseconds, and a `PlanLimiter` in nanoseconds.
fn is_same(local: Result<(), Denied>, remote: Result<(), Denied>) -> bool {
    let (Err(local), Err(remote)) = (local, remote) else { return local == remote };
    let waits = local.retry_after().zip(remote.retry_after());
    let is_near =
        waits.is_some_and(|(local, remote)| local.abs_diff(remote) <= Duration::from_micros(1));
    local == remote || is_near && local.reason() == remote.reason()
}

fn permits(balances: &[Balance]) -> Vec<[u64; 3]> {
    balances.iter().map(|it| [it.remaining(), it.used(), it.debt()]).collect()
}

/// Time moves in round steps, so that many requests come exactly when they are due.
async fn compare(quotas: &[&str], step: Duration, most_charge: u64) {
    let (server, mut refusals) = (Server::start(), 0);
    for seed in 0..std::env::var("SEEDS").map_or(25, |seeds| seeds.parse().unwrap()) {
        let random = &mut fastrand::Rng::with_seed(seed);
        let plans = [(); 3].map(|()| {
            let picks = (0..random.usize(1..=3)).map(|_| quotas[random.usize(..quotas.len())]);
            plan(&picks.collect::<Vec<_>>().join(";"))
        });
        let (time, clock) = (MockTime::new(&server), ManualClock::new());
        clock.set(START);
        let local = PlanLimiter::<String, _>::with_clock(clock.clone());
        let (mut remote, mut plan, mut history) = (time.plan_limiter(), &plans[0], String::new());
        let mut receipts = Vec::<(Receipt, Receipt)>::new();
        for _ in 0..80 {
            let idle = step * (random.u32(..400) >> random.u32(..12));
            clock.advance(idle);
            advance(idle).await;
            if random.u8(..4) == 0 {
                plan = &plans[random.usize(..3)];
            }
            // A new instance remembers nothing, so the script decides. An old one may answer from its copy.
            if random.bool() {
                remote = time.plan_limiter();
            }

            let (verb, cost) = (random.u8(..16), random.u64(1..=8));
            let (expected, answer) = match verb {
                0 => {
                    let cost = random.u64(..most_charge);
                    (local.charge("k", plan, cost), remote.charge("k", plan, cost).await)
                }
                1 => {
                    local.refund("k", plan, cost);
                    (Ok(()), remote.refund("k", plan, cost).await)
                }
                2 => (local.pause_for("k", step * 30), remote.pause_for("k", step * 30).await),
                3 => {
                    local.resume("k");
                    (Ok(()), remote.resume("k").await)
                }
                4..=6 if !receipts.is_empty() => {
                    let (ours, theirs) = receipts.swap_remove(random.usize(..receipts.len()));
                    match verb {
                        4 => {
                            local.cancel("k", ours);
                            (Ok(()), remote.cancel("k", theirs).await)
                        }
                        _ => {
                            (local.settle("k", ours, cost), remote.settle("k", theirs, cost).await)
                        }
                    }
                }
                _ => {
                    receipts
                        .push((local.spend("k", plan, cost), remote.spend("k", plan, cost).await));
                    let (ours, theirs) = receipts.last().unwrap();
                    (ours.result(), theirs.result())
                }
            };
            let balances = permits(&local.balances("k", plan));
            let at = clock.elapsed() - START;
            history +=
                &format!("{at:?}: verb {verb} of {cost} on {plan}: {expected:?} {balances:?}\n");
            assert!(is_same(expected, answer), "seed {seed}:\n{history}{answer:?}");
            let remote_balances = permits(&remote.balances("k", plan).await.unwrap());
            assert_eq!(remote_balances, balances, "seed {seed}:\n{history}");
            refusals += u32::from(answer.is_err());
        }
    }
    assert!(refusals > 100, "{refusals}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn any_run_of_calls_and_plans_gets_the_same_answers() {
    compare(QUICK, millis(50), 40).await;
}

/// A debt that outlasts the next window is left out: under another calendar the server has to guess its end.
#[cfg(feature = "calendar")]
#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn any_run_under_calendars_gets_the_same_answers() {
    compare(SLOW, HOUR / 2, 20).await;
}
