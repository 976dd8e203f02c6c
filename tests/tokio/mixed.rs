//! Everything at once, at random: waits, drops, futures left unpolled, tries, reservations, changes,
//! pauses, refunds and handles. `TRIALS=100000` runs more of them.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::poll;
use tickbucket::{Denied, Quota, Reason, acquire_all_async};
use tokio::time::{Instant, sleep, timeout};

use crate::{Limiter, limiter, ms, start};

/// Each earns 100 a second and holds 200, so one bound covers any sequence of them.
const BOUNDED: [&str; 3] =
    ["100/s burst 200", "100/s burst 200 slack 3s", "1000/10s burst 200 slack 50ms"];
const OTHERS: [&str; 7] = [
    "7/s burst 40",
    "900/s burst 30",
    "50/s smooth",
    "80/s warmup 1s",
    "90/s leaky queue 300",
    "60/s fixed",
    "unlimited",
];
/// What a waiter that is served late may be charged before its release.
const BACKDATING: Duration = Duration::from_millis(3);

type Wait = Pin<Box<dyn Future<Output = Result<Duration, Denied>> + Send>>;

#[derive(Default)]
struct Record {
    /// Permits, and the first and the last moment at which they can count.
    grants: Vec<(u64, Instant, Instant)>,
    /// Permits that were refunded, which are outside the bound.
    refunds: Vec<(u64, Instant)>,
    /// The single waiters that were polled throughout, by their numbers, as they were served.
    served: Vec<(Instant, usize)>,
}

fn wait(limiters: &[Limiter; 2], random: &mut fastrand::Rng) -> (Wait, u64, bool) {
    let ([main, other], permits, kind) = (limiters.clone(), random.u64(1..=30), random.u32(..6));
    let max_wait = ms(random.u64(..3000));
    let future: Wait = match kind {
        0 => Box::pin(async move { acquire_all_async([(&other, 1), (&main, permits)]).await }),
        1 => Box::pin(async move { main.acquire_async_within(permits, max_wait).await }),
        _ => Box::pin(async move { main.acquire_async(permits).await }),
    };
    (future, permits, kind > 1)
}

async fn trial(seed: u64) -> usize {
    let (mut random, is_bounded) = (fastrand::Rng::with_seed(seed), seed.is_multiple_of(2));
    let quotas = if is_bounded { &BOUNDED[..] } else { &OTHERS[..] };
    let limiters = [limiter(random.choice(quotas).unwrap()), limiter("8/s burst 2")];
    let (main, record) = (&limiters[0], Arc::new(Mutex::new(Record::default())));
    let (mut tasks, mut unpolled, mut handle) = (Vec::new(), Vec::new(), None);
    let granted = |permits, from, to| record.lock().unwrap().grants.push((permits, from, to));

    for number in 0..150 {
        let (now, permits) = (Instant::now(), random.u64(1..=30));
        match random.u32(..32) {
            0..=7 => {
                let ((future, permits, is_single), record) =
                    (wait(&limiters, &mut random), Arc::clone(&record));
                tasks.push(
                    start(async move {
                        let answer = future.await;
                        let (mut record, end) = (record.lock().unwrap(), Instant::now());
                        if answer.is_ok() {
                            record.grants.push((permits, now.max(end - BACKDATING), end));
                            record.served.extend(is_single.then_some((end, number)));
                        }
                        answer.map(drop).map_err(|denied| denied.reason())
                    })
                    .await,
                );
            }
            8..=10 => {
                let (mut future, permits, _) = wait(&limiters, &mut random);
                match poll!(&mut future) {
                    std::task::Poll::Pending => unpolled.push((future, permits, now)),
                    std::task::Poll::Ready(answer) => {
                        _ = answer.map(|_| granted(permits, now, now))
                    }
                }
            }
            11 if !unpolled.is_empty() => {
                drop(unpolled.swap_remove(random.usize(..unpolled.len())))
            }
            12 if !unpolled.is_empty() => {
                let (mut future, permits, arrival) =
                    unpolled.swap_remove(random.usize(..unpolled.len()));
                if let std::task::Poll::Ready(Ok(_)) = poll!(&mut future) {
                    granted(permits, arrival, now);
                }
            }
            13 if !tasks.is_empty() => tasks[random.usize(..tasks.len())].abort(),
            14..=16 => _ = main.try_acquire_n(permits).map(|()| granted(permits, now, now)),
            17 => {
                _ = main
                    .reserve(permits)
                    .map(|held| granted(permits, now + held.delay(), now + held.delay()))
            }
            18..=19 => {
                _ = handle
                    .get_or_insert_with(|| main.local_owned())
                    .try_acquire()
                    .map(|()| granted(1, now, now))
            }
            20 => handle = None,
            21..=22 => {
                main.set_quota(random.choice(quotas).unwrap().parse::<Quota>().unwrap()).unwrap()
            }
            23 => limiters[random.usize(..2)].pause_for(ms(random.u64(..400))).unwrap(),
            24 if seed % 4 > 1 => {
                main.refund(permits);
                record.lock().unwrap().refunds.push((permits, now));
            }
            25 => main.charge(permits).unwrap(),
            _ => sleep(ms(random.u64(..200))).await,
        }
    }

    // The unpolled futures are still held, and must not keep any of these from ending.
    for task in tasks {
        let ended =
            timeout(ms(3_600_000), task).await.unwrap_or_else(|_| panic!("seed {seed} hangs"));
        let is_expected =
            |reason| reason == Reason::NotYet || (!is_bounded && reason == Reason::QueueFull);
        assert!(
            ended.map_or_else(
                |error| error.is_cancelled(),
                |answer| answer.err().is_none_or(is_expected)
            ),
            "seed {seed}"
        );
    }
    let mut record = record.lock().unwrap();
    record.served.sort();
    assert!(record.served.is_sorted_by_key(|(_, number)| *number), "seed {seed} is out of order");
    if is_bounded {
        assert_bound(&record, seed);
    }
    record.served.len()
}

/// In any stretch of time, the grants that lie wholly inside it keep to the burst and the rate.
fn assert_bound(record: &Record, seed: u64) {
    for (_, from, _) in &record.grants {
        for (_, _, to) in record.grants.iter().filter(|(.., to)| to >= from) {
            let inside =
                record.grants.iter().filter(|(_, first, last)| first >= from && last <= to);
            let released: u64 = inside.map(|(permits, ..)| permits).sum();
            let refunded: u64 =
                record.refunds.iter().filter(|(_, at)| at <= to).map(|(permits, _)| permits).sum();
            assert!(
                released <= 200 + refunded + (*to - *from).as_millis() as u64 / 10,
                "seed {seed}: {released} in {:?}",
                *to - *from
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_live_waiter_ends_in_order_and_within_the_bound() {
    let trials = std::env::var("TRIALS").map_or(300, |text| text.trim().parse().unwrap());
    let mut served = 0;
    for seed in 0..trials {
        served += trial(seed).await as u64;
    }
    assert!(served > 10 * trials, "{served}");
}
