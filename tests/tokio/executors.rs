//! Waiting under other executors, although the `tokio` feature is on as well.

use std::cell::Cell;
use std::time::Instant;

use futures_util::future::{join, join_all};
use futures_util::{FutureExt, TryStreamExt, poll, stream};
use tickbucket::{Quota, RateLimiter, ThrottledStream, acquire_all_async};

use crate::ms;

async fn wait_in_every_way() {
    let (start, quota) = (Instant::now(), Quota::per_second(200).with_burst(1).with_initial(0));
    let limiter = std::sync::Arc::new(RateLimiter::new(quota));
    let mut unpolled = std::pin::pin!(limiter.acquire_async(1));
    let _may_be_due_already = poll!(&mut unpolled);
    assert!(join_all([(); 3].map(|()| limiter.acquire_async(1))).await.iter().all(Result::is_ok));
    acquire_all_async([(&limiter, 1)]).await.unwrap();
    let items = ThrottledStream::new(stream::iter([1, 2]), limiter.clone());
    assert_eq!(items.try_collect::<Vec<_>>().await, Ok(vec![1, 2]));
    // Seven permits, less what the counter and the OS clock may differ by.
    assert!(start.elapsed() >= ms(34));
}

#[test]
fn every_wait_works_under_smol_and_under_the_futures_executor() {
    smol::block_on(wait_in_every_way());
    futures_executor::block_on(wait_in_every_way());
}

#[test]
fn a_loop_of_grants_lets_other_futures_run_but_a_poll_with_no_executor_is_answered() {
    let (limiter, has_run) = (RateLimiter::new(Quota::unlimited()), Cell::new(false));
    let grants = async {
        for _ in 0..600 {
            limiter.acquire_async(1).await.unwrap();
        }
        assert!(has_run.get());
    };
    futures_executor::block_on(join(grants, async { has_run.set(true) }));
    assert!((0..2000).all(|_| limiter.acquire_async(1).now_or_never().is_some()));
}
