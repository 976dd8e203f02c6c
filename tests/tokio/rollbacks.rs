//! A future that is dropped after its permits were taken never lifts the bucket above where it would
//! be without the call, whatever else has been given back meanwhile.

use futures_util::poll;
use tickbucket::{KeyedLimiter, Plan, PlanLimiter, Usage};
use tokio::time::sleep;

use super::*;

fn keyed(quota: &str) -> KeyedLimiter<u64, TokioClock> {
    KeyedLimiter::with_clock(quota.parse().unwrap(), TokioClock::new()).unwrap()
}

/// On `10/s`, drops two uncollected grants of 5, with `taken` permits taken in between.
macro_rules! left_after_two_drops {
    ($limiter:expr, $taken:expr $(, $argument:expr)*) => {{
        let limiter = $limiter;
        limiter.try_acquire_n($($argument,)* 10).unwrap();
        let first = unpolled(limiter.acquire_async($($argument,)* 5));
        let second = unpolled(limiter.acquire_async($($argument,)* 5));
        sleep(ms(1000)).await;
        // This arrival serves both waiters, and is itself refused.
        assert!(limiter.acquire_async_within($($argument,)* 5, Duration::ZERO).await.is_err());
        drop(first);
        assert_eq!(limiter.available($($argument),*), 5);
        sleep(ms(500)).await;
        limiter.try_acquire_n($($argument,)* $taken).unwrap();
        drop(second);
        limiter.available($($argument),*)
    }};
}

#[tokio::test(start_paused = true)]
async fn a_rollback_allows_for_an_earlier_rollback_on_every_limiter() {
    let plan: Plan = "10/s".parse().unwrap();
    // Taking 5 leaves the very state that the second grant left.
    for taken in [10, 5] {
        let plans = PlanLimiter::with_clock(TokioClock::new());
        assert_eq!(left_after_two_drops!(limiter("10/s"), taken), 10 - taken);
        assert_eq!(left_after_two_drops!(keyed("10/s"), taken, &1), 10 - taken);
        assert_eq!(left_after_two_drops!(plans, taken, &1, &plan), 10 - taken);
    }
}

#[tokio::test(start_paused = true)]
async fn grants_that_are_dropped_together_all_come_back() {
    let limiter = limiter("10/s initial 0");
    let waiters = [2, 3, 4].map(|permits| unpolled(limiter.acquire_async(permits)));
    sleep(ms(900)).await;
    assert!(limiter.acquire_async_within(1, Duration::ZERO).await.is_err());
    drop(waiters);
    assert_eq!(limiter.available(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_allows_for_a_cancel() {
    let limiter = PlanLimiter::with_clock(TokioClock::new());
    let plan: Plan = "10/s".parse().unwrap();
    let receipt = limiter.spend(&1, &plan, 10);
    let waiter = unpolled(limiter.acquire_async(&1, &plan, 5));
    sleep(ms(500)).await;
    assert!(limiter.acquire_async_within(&1, &plan, 5, Duration::ZERO).await.is_err());
    limiter.cancel(&1, receipt);
    limiter.try_acquire_n(&1, &plan, 9).unwrap();
    drop(waiter);
    assert_eq!(limiter.available(&1, &plan), 1);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_does_not_undo_a_restore() {
    let limiter = keyed("10/s");
    limiter.try_acquire_n(&1, 10).unwrap();
    let waiter = unpolled(limiter.acquire_async(&1, 10));
    sleep(ms(1000)).await;
    assert!(limiter.acquire_async_within(&1, 5, Duration::ZERO).await.is_err());
    let now = limiter.usage()[0].1.at();
    limiter.restore(&1, &Usage::new(limiter.quota(), 10, now).unwrap()).unwrap();
    drop(waiter);
    assert_eq!(limiter.available(&1), 0);
}

#[tokio::test(start_paused = true)]
async fn what_a_claim_paid_under_another_quota_stays_spent() {
    let limiter = limiter("1000/s initial 0");
    let mut waiter = unpolled(limiter.acquire_async(100));
    sleep(ms(100)).await;
    limiter.try_acquire_n(100).unwrap();
    assert!(poll!(&mut waiter).is_pending());
    sleep(ms(90)).await;
    limiter.set_quota("100/h".parse().unwrap()).unwrap();
    drop(waiter);
    // Without the call the bucket would hold 9.
    assert_eq!(limiter.available(), 0);
}
