//! `restore`, which moves the rows of a limiter in this process to Redis. `tests/stored` has the rows of 0.1.

use tickbucket::{KeyedLimiter, ManualClock, PlanLimiter, Timestamp, Usage};
use tokio::time::advance;

use super::mock_time::{MockTime, START};
use super::*;

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_limiter_moves_to_redis_with_its_balances_and_pauses_and_rows_may_come_twice() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let (local, remote) = (
        PlanLimiter::<String, _>::with_clock(clock.clone()),
        MockTime::new(&server).plan_limiter(),
    );
    clock.set(START);
    let mut plans = vec![plan("100/min; 20/min burst 200; 9/h counts calls; 500/day fixed")];
    #[cfg(feature = "calendar")]
    plans.extend(["5000/month fixed", "5000/month fixed from 2027-01-11"].map(plan));
    for (plan, permits) in plans.iter().zip([50, 2000, 500]) {
        local.try_acquire_n("k", plan, permits).unwrap();
    }
    local.pause_for("paused", HOUR).unwrap();
    local.pause_for("banned", Duration::MAX).unwrap();
    for (key, usage) in [local.usage(), local.usage()].concat() {
        remote.restore(key, &usage).await.unwrap();
    }

    for step in [SECOND * 16, HOUR, HOUR * 24 * 11, HOUR * 24 * 21] {
        for (key, plan) in ["k", "paused", "banned"]
            .into_iter()
            .flat_map(|key| plans.iter().map(move |plan| (key, plan)))
        {
            let numbers = |balances: Vec<tickbucket::Balance>| {
                Vec::from_iter(balances.iter().map(|it| (it.used(), it.remaining())))
            };
            assert_eq!(
                numbers(remote.balances(key, plan).await.unwrap()),
                numbers(local.balances(key, plan)),
                "{key}, {plan}, {step:?}"
            );
        }
        clock.advance(step);
        advance(step).await;
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_lone_quota_takes_over_a_row_of_another_period_and_a_row_never_lowers_a_count() {
    let (server, clock) = (Server::start(), ManualClock::new());
    clock.set(START);
    let local = KeyedLimiter::<String, _>::with_clock(quota("1000/h"), clock).unwrap();
    local.try_acquire_n("k", 500).unwrap();
    let (_, usage) = local.usage()[0];
    for text in ["2000/h", "2000/day", "2000/day fixed"] {
        let remote = MockTime::new(&server).limiter(text);
        for (taken, left) in [(100, 1500), (100, 1400)] {
            remote.try_acquire_n("k", taken).await.unwrap();
            remote.restore("k", &usage).await.unwrap();
            assert_eq!(remote.available("k").await, Ok(left), "{text}");
        }
        let in_seconds =
            Usage::new(usage.quota(), 5, Timestamp::from_nanos(START.as_secs())).unwrap();
        assert_eq!(
            remote.restore("k", &in_seconds).await.unwrap_err().reason(),
            Reason::NotUnixNanoseconds
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_row_above_the_burst_of_the_keys_slower_quota_drains_at_its_own_rate() {
    let (server, slow) = (Server::start(), plan("60/min burst 10"));
    let remote = MockTime::new(&server).plan_limiter();
    for (key, permits, full_after_ms) in [("within", 10, 10_000), ("above", 16, 9600)] {
        remote.try_acquire(key, &slow).await.unwrap();
        let row = Usage::new(quota("100/min burst 5"), permits, START.into()).unwrap();
        remote.restore(key, &row).await.unwrap();
        let balance = remote.balances(key, &slow).await.unwrap()[0];
        assert_eq!((balance.used(), balance.full_after().as_millis()), (permits, full_after_ms));
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_steady_debt_is_still_owed_after_the_window_that_takes_it_over() {
    let server = Server::start();
    let remote = MockTime::new(&server).limiter("100/h burst 10");
    remote.charge("k", 17).await.unwrap();
    remote.set_quota(quota("20/day fixed")).unwrap();
    remote.charge("k", 8).await.unwrap();
    advance(HOUR * 24).await;
    assert_eq!(remote.available("k").await, Ok(15));

    remote.set_quota(quota("100/h burst 10")).unwrap();
    remote.charge("large", 50).await.unwrap();
    remote.set_quota(quota("20/day fixed")).unwrap();
    remote.charge("large", 1).await.unwrap();
    advance(HOUR * 48).await;
    assert_eq!(remote.available("large").await, Ok(9));
}
