//! An operator changes a key's limit while it is in use. The numbers are those of a limiter in process.

use futures_util::future::{join, join_all};
use tokio::time::{advance, sleep};

use super::mock_time::MockTime;
use super::*;

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_raised_limit_reaches_a_waiter_though_the_other_callers_stay_busy() {
    let server = Server::start();
    let (limiter, slow, quick) = (MockTime::new(&server).plan_limiter(), plan("1/s"), plan("10/s"));
    limiter.try_acquire("k", &slow).await.unwrap();
    let keep_trying = async {
        for _ in 0..200 {
            sleep(millis(10)).await;
            while limiter.try_acquire("k", &quick).await.is_ok() {}
        }
    };
    let ((end, reason), ()) = join(timed(limiter.acquire_async("k", &slow, 1)), keep_trying).await;
    assert!(end <= 1100 && reason.is_none(), "{end}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_lowered_limit_slows_fifty_who_wait_already() {
    let server = Server::start();
    let (limiter, quick) = (MockTime::new(&server).plan_limiter(), plan("10/s burst 1"));
    limiter.try_acquire("k", &quick).await.unwrap();
    let waits = join_all((0..50).map(|_| timed(limiter.acquire_async("k", &quick, 1))));
    let slow_down = async {
        sleep(millis(1)).await;
        // The period is new to the key, so its count starts full.
        limiter.try_acquire("k", &plan("1/5s")).await.unwrap();
    };
    let (ends, ()) = join(waits, slow_down).await;
    assert_eq!(ends, Vec::from_iter((1..=50).map(|turn| (turn * 5000 + 1, None))));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn waiters_follow_a_new_rate_out_of_a_debt_and_fail_at_a_rate_of_zero() {
    let server = Server::start();
    for (rate, expected) in [(1e8, (11, None)), (0.0, (1, Some(Reason::ZeroRate)))] {
        let limiter = MockTime::new(&server).limiter("1000/s burst 1000");
        limiter.charge("k", 1_000_000).await.unwrap();
        let change = async {
            sleep(millis(1)).await;
            limiter.set_rate(rate).unwrap();
        };
        let waits = join_all([(); 3].map(|()| timed(limiter.acquire_async("k", 1))));
        for (end, reason) in join(waits, change).await.0 {
            assert!(end <= expected.0 && reason == expected.1, "{rate}: {end} {reason:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_pause_leaves_a_quick_quota_one_permit_whether_the_key_was_held_expired_or_new() {
    let server = Server::start();
    for (taken, idle) in [(1, millis(10)), (1, HOUR), (0, HOUR)] {
        let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("100/s"));
        limiter.try_acquire_n("k", &plan, taken).await.unwrap();
        advance(idle).await;
        limiter.pause_for("k", SECOND * 30).await.unwrap();
        advance(SECOND * 30).await;
        assert_eq!(limiter.available("k", &plan).await, Ok(1), "{taken}, {idle:?}");
    }
}

#[cfg(feature = "calendar")]
#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_month_keeps_the_permits_used_through_any_change() {
    let server = Server::start();
    for between in ["0/s", "unlimited", "0/month fixed", "10/month fixed"] {
        let limiter = MockTime::new(&server).limiter("5000/month fixed");
        limiter.try_acquire_n("k", 1000).await.unwrap();
        limiter.set_quota(quota(between)).unwrap();
        advance(SECOND).await;
        assert_eq!(limiter.try_acquire("k").await.is_ok(), between == "unlimited");
        limiter.set_quota(quota("5000/month fixed")).unwrap();
        let left = [limiter.available("k").await, limiter.available("new").await];
        assert_eq!(left, [Ok(4000), Ok(5000)], "{between}");

        limiter.try_acquire_n("k", 4000).await.unwrap();
        limiter.set_quota(quota("10000/month fixed")).unwrap();
        assert_eq!(limiter.available("k").await, Ok(5000), "{between}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_downgrade_shuts_a_key_out_until_the_old_rate_has_made_room() {
    let server = Server::start();
    let (limiter, small) = (MockTime::new(&server).plan_limiter(), plan("10/min"));
    limiter.try_acquire_n("k", &plan("100/min"), 90).await.unwrap();
    assert_eq!(timed(limiter.acquire_async("k", &small, 1)).await, (48_600, None));
    assert_eq!(timed(limiter.acquire_async("k", &small, 1)).await, (6000, None));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn retry_after_is_true_after_a_fraction_of_a_permit_has_gone_to_another_period_and_back() {
    let server = Server::start();
    let limiter = super::mock_time::MockTime::new(&server).limiter("12/day");
    limiter.try_acquire_n("k", 12).await.unwrap();
    tokio::time::advance(HOUR * 12 + millis(6)).await;
    limiter.try_acquire("k").await.unwrap();
    limiter.set_quota(quota("2000/s burst 5")).unwrap();
    limiter.acquire_async("k", 2).await.unwrap();
    limiter.set_quota(quota("12/day")).unwrap();
    limiter.try_acquire_n("k", 7).await.unwrap();
    let wait = limiter.try_acquire_n("k", 4).await.unwrap_err().retry_after().unwrap();
    assert_eq!(wait, HOUR * 8 - millis(6));
    tokio::time::advance(wait).await;
    limiter.try_acquire_n("k", 4).await.unwrap();
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_refusal_reads_the_whole_fraction_of_a_count_of_another_period() {
    let server = Server::start();
    let limiter = super::mock_time::MockTime::new(&server).limiter("12/day");
    limiter.try_acquire_n("k", 4).await.unwrap();
    tokio::time::advance(millis(18)).await;
    limiter.try_acquire_n("k", 5).await.unwrap();
    limiter.set_quota(quota("50/s burst 20")).unwrap();
    limiter.refund("k", 1).await.unwrap();
    limiter.set_quota(quota("12/day")).unwrap();
    let wait = limiter.try_acquire_n("k", 5).await.unwrap_err().retry_after();
    assert_eq!(wait, Some(HOUR * 2 - millis(18)));
}
