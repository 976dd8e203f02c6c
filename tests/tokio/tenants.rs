//! Within a priority, tenants take turns by cost and weight.

use futures_util::future::join_all;
use futures_util::{StreamExt, poll, stream};
use tickbucket::{Reason, Throttled, ThrottledStream, WaitOptions, acquire_all_async_with};
use tokio::io::{AsyncWriteExt, sink};
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::every_limiter::{PLAIN, every};

fn tenant(tenant: u64) -> WaitOptions {
    PLAIN.with_tenant(tenant)
}

/// Runs the callers of each tenant for four seconds, and returns what each tenant got. A tenant is its
/// number of callers, its weight, and the cost of a call. A caller adds what it gets to its counter.
async fn shares<const N: usize, F: Future<Output = ()> + Send + 'static>(
    tenants: [(usize, u32, u64); N],
    caller: impl Fn(WaitOptions, u64, Arc<AtomicUsize>) -> F,
) -> [usize; N] {
    let (totals, mut tasks) = (tenants.map(|_| Arc::default()), tokio::task::JoinSet::new());
    for (index, (callers, weight, cost)) in tenants.into_iter().enumerate() {
        let options = tenant(index as u64).with_weight(weight);
        for _ in 0..callers {
            tasks.spawn(caller(options, cost, Arc::clone(&totals[index])));
        }
    }
    sleep(ms(4000)).await;
    tasks.shutdown().await;
    totals.map(|total| total.load(Relaxed))
}

#[track_caller]
fn assert_near<const N: usize>(got: [usize; N], expected: [usize; N]) {
    let is_near = |(got, expected): (&usize, usize)| got.abs_diff(expected) <= expected / 25;
    assert!(got.iter().zip(expected).all(is_near), "{got:?} is not {expected:?}");
}

#[tokio::test(start_paused = true)]
async fn shares_follow_the_weights_whatever_the_callers_and_their_costs() {
    for (tenants, expected) in [
        ([(1, 1, 5), (7, 1, 5)], [2000, 2000]),
        ([(1, 3, 5), (7, 1, 5)], [3000, 1000]),
        ([(3, 1, 2), (3, 1, 20)], [2000, 2000]),
        ([(1, 0, 20), (1, 4, 5)], [800, 3200]),
    ] {
        for subject in every("1000/s burst 20") {
            let caller = |options, cost, total: Arc<AtomicUsize>| {
                let subject = Arc::clone(&subject);
                async move {
                    while subject.wait(cost, options).await.is_ok() {
                        total.fetch_add(cost as usize, Relaxed);
                    }
                }
            };
            assert_near(shares(tenants, caller).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writers_share_by_tenant_and_weight_whatever_their_buffers() {
    for (tenants, expected) in [
        ([(1, 1, 8192), (7, 1, 8192)], [2_000_000, 2_000_000]),
        ([(1, 3, 4000), (7, 1, 500_000)], [3_000_000, 1_000_000]),
        ([(2, 1, 500), (1, 3, 500_000)], [1_000_000, 3_000_000]),
    ] {
        let link = limiter("1MB/s burst 100kB initial 0");
        let caller = |options, buffer_bytes, total: Arc<AtomicUsize>| {
            let mut writer = Throttled::new(sink(), Arc::clone(&link)).with_options(options);
            async move {
                let buffer = vec![0; buffer_bytes as usize];
                loop {
                    total.fetch_add(writer.write(&buffer).await.unwrap(), Relaxed);
                }
            }
        };
        assert_near(shares(tenants, caller).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn streams_share_by_tenant_and_weight() {
    let limiter = limiter("200/s burst 1");
    let caller = |options, _, total: Arc<AtomicUsize>| {
        let items = ThrottledStream::new(stream::repeat(()), Arc::clone(&limiter));
        items.with_options(options).for_each(move |item| {
            total.fetch_add(item.is_ok().into(), Relaxed);
            async {}
        })
    };
    assert_near(shares([(1, 3, 1), (7, 1, 1)], caller).await, [600, 200]);
}

#[tokio::test(start_paused = true)]
async fn callers_of_several_share_by_weight_though_the_lines_disagree_on_who_is_first() {
    for requests in ["1000/s", "120/s burst 1"] {
        println!("{requests}");
        let (requests, tokens) = (limiter(requests), limiter("1000/s burst 100 initial 0"));
        let caller = |options, cost, total: Arc<AtomicUsize>| {
            let (requests, tokens) = (Arc::clone(&requests), Arc::clone(&tokens));
            async move {
                loop {
                    acquire_all_async_with([(&requests, 1), (&tokens, cost)], options)
                        .await
                        .unwrap();
                    total.fetch_add(cost as usize, Relaxed);
                }
            }
        };
        assert_near(shares([(1, 3, 50), (7, 1, 5)], caller).await, [3000, 1000]);
    }
}

#[tokio::test(start_paused = true)]
async fn priority_comes_before_turns_and_one_tenants_waiters_keep_their_order() {
    for subject in every("10/s burst 2") {
        subject.take(2).unwrap();
        let urgent = tenant(1).with_priority(1);
        let requests =
            [(2, tenant(1)), (1, tenant(1)), (1, tenant(2)), (2, tenant(2)), (1, urgent)];
        let waits = join_all(requests.map(|(cost, options)| subject.wait(cost, options))).await;
        assert_eq!(waits, [400, 500, 200, 700, 100].map(|millis| Ok(ms(millis))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_tenant_is_not_refused_for_the_backlog_of_another() {
    for subject in every("10/s burst 1") {
        for _ in 0..50 {
            _ = subject.start(1, tenant(1)).await;
        }
        let within = |id| subject.wait(1, tenant(id).with_max_wait(ms(250)));
        assert_eq!(within(1).await.unwrap_err().retry_after(), Some(ms(5000)));
        assert_eq!(within(2).await, Ok(ms(200)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_pays_nothing_for_the_waits_that_it_drops() {
    for subject in every("10/s burst 1") {
        for _ in 0..20 {
            _ = subject.start(1, tenant(1)).await;
        }
        let kept = subject.start(1, tenant(2)).await;
        for _ in 0..50 {
            assert!(timeout(ms(1), subject.wait(1, tenant(2))).await.is_err());
        }
        assert_eq!(subject.wait(1, tenant(2)).await, Ok(ms(350)));
        assert_eq!(kept.await, Ok(200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_buckets_queue_counts_all_tenants_even_for_one_that_would_go_first() {
    for subject in every("10/s leaky queue 3") {
        let waits = join_all([1, 2, 3, 4].map(|id| subject.start(1, tenant(id)))).await;
        let heavy = subject.wait(1, tenant(5).with_weight(100)).await;
        assert_eq!(heavy.unwrap_err().reason(), Reason::QueueFull);
        assert_eq!(join_all(waits).await, [0, 100, 200, 300].map(Ok));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_task_is_slow_to_run_is_served_beside_quick_ones() {
    for subject in every("1000/s burst 1") {
        let mut quick = tokio::task::JoinSet::new();
        for (id, subject) in (1..9).zip(std::iter::repeat(Arc::clone(&subject))) {
            quick.spawn(async move {
                while subject.wait(1, tenant(id).with_weight(5)).await.is_ok() {}
            });
        }
        sleep(ms(10)).await;
        let (mut slow, arrival) = (Box::pin(subject.wait(1, tenant(0))), Instant::now());
        while poll!(&mut slow).is_pending() {
            assert!(arrival.elapsed() < ms(1000));
            sleep(ms(100)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_tenants_get_the_whole_rate_at_few_polls_each() {
    let (limiter, polls, arrival) = (limiter("20000/s burst 1"), Polls::default(), Instant::now());
    let caller = |id| {
        let limiter = Arc::clone(&limiter);
        tokio::spawn(polls.of(async move {
            for _ in 0..2 {
                limiter.acquire_async_with(1, tenant(id)).await.unwrap();
            }
        }))
    };
    assert!(join_all((0..10_000).map(caller)).await.iter().all(Result::is_ok));
    assert_eq!(arrival.elapsed(), ms(1000));
    assert!(polls.count() <= 3 * 20_000, "{}", polls.count());
}
