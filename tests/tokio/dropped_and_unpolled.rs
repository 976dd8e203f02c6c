//! Waiters that are kept and no longer polled.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, poll, stream};
use tickbucket::{Clock, ManualClock, Quota, RateLimiter, Timestamp};
use tokio::time::{Instant, sleep};

use crate::{limiter, ms, start, timed_wait, unpolled};

#[tokio::test(start_paused = true)]
async fn the_loser_of_a_select_holds_nobody_up() {
    let (limiter, start) = (limiter("10/s burst 1 initial 0"), Instant::now());
    let mut loser = pin!(limiter.acquire_async(1));
    assert!(poll!(&mut loser).is_pending());
    assert_eq!((limiter.acquire_async(1).await, start.elapsed()), (Ok(ms(102)), ms(102)));
    // The loser has its place again, ahead of a waiter that came after it.
    let later = timed_wait(&limiter, 1).await;
    assert_eq!((loser.await, later.await), (Ok(ms(200)), 198));
}

#[tokio::test(start_paused = true)]
async fn a_buffered_stream_whose_consumer_also_waits_gets_the_whole_rate() {
    for buffered in [4, 100] {
        let (limiter, start) = (limiter("10/s burst 1 initial 0"), Instant::now());
        let mut items =
            stream::iter(0..buffered + 6).map(|_| limiter.acquire_async(1)).buffered(buffered);
        while items.next().await.is_some() {
            limiter.acquire_async(1).await.unwrap();
        }
        let least = ms(200) * (buffered as u32 + 6);
        assert!((least..least.mul_f64(1.02)).contains(&start.elapsed()), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_an_unpolled_one_follows_a_change_a_refund_and_a_drop() {
    for (change, expected_ms) in [(0, 1004), (1, 1002), (2, 1002)] {
        let limiter = limiter("1/s burst 4 initial 0");
        let (mut dropped, mut unpolled) =
            (Box::pin(limiter.acquire_async(1)), pin!(limiter.acquire_async(1)));
        assert!(poll!(&mut dropped).is_pending() && poll!(&mut unpolled).is_pending());
        let wait = timed_wait(&limiter, 1).await;
        sleep(ms(1000)).await;
        match change {
            0 => limiter.set_rate(10.0).unwrap(),
            1 => limiter.refund(1),
            _ => drop(dropped),
        }
        assert_eq!(wait.await, expected_ms, "{change}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_long_queue_a_waiter_behind_unpolled_ones_follows_every_drop() {
    // The polled ones ahead of it, the unpolled ones between, and the polled ones behind it.
    let long_run = [(0, 100, 0), (30, 100, 0)];
    let short_runs = (0..40).flat_map(|ahead| [(ahead, 1, 100), (ahead, 15, 100)]);
    for (ahead, between, behind) in short_runs.chain(long_run) {
        let limiter = limiter("10/s burst 100 initial 0");
        let mut dropped = [100, 100].map(|permits| Box::pin(limiter.acquire_async(permits)));
        let mut unpolled: Vec<_> =
            (0..between).map(|_| Box::pin(limiter.acquire_async(1))).collect();
        let join = |wait: &mut _| assert!(FutureExt::now_or_never(wait).is_none());
        dropped.iter_mut().for_each(join);
        for _ in 0..ahead {
            _ = timed_wait(&limiter, 1).await;
        }
        unpolled.iter_mut().for_each(join);
        let wait = timed_wait(&limiter, 1).await;
        for _ in 0..behind {
            _ = timed_wait(&limiter, 1).await;
        }
        for future in dropped {
            drop(future);
            sleep(ms(1)).await;
        }
        let (due, waited) = (100 * (ahead + 1), wait.await);
        assert!((due..=due + 8).contains(&waited), "{ahead}, {between}, {behind}: {waited}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_taken_for_an_unpolled_waiter() {
    let limiter = limiter("10/s initial 0");
    let mut unpolled = Box::pin(limiter.acquire_async(5));
    assert!(poll!(&mut unpolled).is_pending());
    assert_eq!(timed_wait(&limiter, 1).await.await, 502);
    assert_eq!(limiter.available(), 4);
    drop(unpolled);
    assert_eq!(limiter.available(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_runtime_is_not_made_up_for_with_a_burst() {
    let limiter = limiter("10/s burst 1 initial 0");
    let mut waits = Vec::new();
    for _ in 0..4 {
        waits.push(timed_wait(&limiter, 1).await);
    }
    tokio::time::advance(ms(1000)).await;
    assert_eq!(join_all(waits).await, [1000, 1097, 1197, 1297]);
}

#[tokio::test]
async fn on_the_manual_clock_a_crowd_gets_exact_waits_and_an_unpolled_waiter_holds_nobody_up() {
    let limiter = RateLimiter::with_clock(Quota::per_hour(1).with_initial(0), ManualClock::new());
    let waits = join_all((0..300).map(|_| limiter.acquire_async(1))).await;
    assert!(waits.into_iter().eq((1..=300).map(|hours| Ok(ms(3_600_000) * hours))));
    let mut unpolled = pin!(limiter.acquire_async(1));
    assert!(poll!(&mut unpolled).is_pending());
    assert_eq!(limiter.acquire_async(1).await, Ok(ms(3_600_002)));
}

#[tokio::test(start_paused = true)]
async fn drops_and_refunds_in_a_crowd_cost_few_polls_each() {
    for crowd in [1_000, 10_000] {
        let (limiter, began) = (limiter("1000/s burst 10 initial 0"), Instant::now());
        let mut tasks = Vec::new();
        for _ in 0..crowd {
            let limiter = Arc::clone(&limiter);
            tasks.push(
                start(async move {
                    let (mut wait, mut polls) = (pin!(limiter.acquire_async(1)), 0);
                    poll_fn(|context| {
                        polls += 1;
                        wait.as_mut().poll(context).map(|answer| answer.map(|_| polls))
                    })
                    .await
                    .unwrap()
                })
                .await,
            );
        }
        for task in tasks.iter().rev().step_by(2).take(crowd / 4) {
            task.abort();
            limiter.refund(1);
            sleep(ms(1)).await;
        }
        let polls: usize = join_all(tasks).await.into_iter().flatten().sum();
        assert!(polls <= 10 * crowd, "{polls} polls for {crowd}");
        assert_eq!(began.elapsed(), ms(crowd as u64 / 2));
    }
}

#[test]
fn the_future_is_small() {
    let limiter = RateLimiter::new(Quota::per_second(1));
    assert!(
        size_of_val(&limiter.acquire_async(1)) <= 512,
        "{}",
        size_of_val(&limiter.acquire_async(1))
    );
    #[cfg(feature = "keyed")]
    {
        let keyed = tickbucket::KeyedLimiter::<String>::new(Quota::per_second(1)).unwrap();
        assert!(
            size_of_val(&keyed.acquire_async("key", 1)) <= 512,
            "{}",
            size_of_val(&keyed.acquire_async("key", 1))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_an_unpolled_one_is_on_time_however_often_its_forecast_has_moved() {
    let limiter = limiter("10/s initial 0");
    let _first = unpolled(limiter.acquire_async(1));
    let second = timed_wait(&limiter, 1).await;
    let _last = unpolled(limiter.acquire_async(1));
    for _ in 0..12 {
        limiter.pause_for(ms(1000)).unwrap();
        tokio::time::sleep(ms(900)).await;
    }
    limiter.pause_for(ms(3_600_000)).unwrap();
    assert_eq!(second.await, 12 * 900 + 3_600_000);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_an_unpolled_one_follows_the_refusal_of_the_first() {
    let limiter = limiter("10/s burst 100 initial 0");
    let own = Arc::clone(&limiter);
    let first = start(async move { own.acquire_async_within(100, ms(10_000)).await }).await;
    let _second = unpolled(limiter.acquire_async(1));
    let third = timed_wait(&limiter, 1).await;
    tokio::time::sleep(ms(100)).await;
    // The try pushes the first waiter past its limit, which it finds out at its promised time.
    limiter.try_acquire().unwrap();
    assert!(first.await.unwrap().is_err());
    assert_eq!(third.await, 10_002);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_unpolled_waiters_are_passed_in_five_rounds() {
    let limiter = limiter("10/s burst 1 initial 0");
    let join = |_| tokio::task::coop::unconstrained(limiter.acquire_async(1));
    let _kept: Vec<_> = (0..1000).map(join).map(unpolled).collect();
    assert_eq!(timed_wait(&limiter, 1).await.await, 110);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_misses_every_turn_holds_the_others_up_for_a_second_at_most() {
    let limiter = limiter("10/s burst 1 initial 0");
    let (mut loser, mut delays) = (pin!(limiter.acquire_async(1)), Vec::new());
    for _ in 0..12 {
        assert!(poll!(&mut loser).is_pending());
        delays.push(timed_wait(&limiter, 1).await.await);
        sleep(ms(1)).await;
    }
    // Each grant is dated 3 ms back and followed by a sleep of 1 ms, so a permit is due after 96 ms.
    assert_eq!(delays[2..], [8, 16, 32, 64, 128, 256, 512, 1024, 1024, 1024].map(|it| 96 + it));
}

#[tokio::test(start_paused = true)]
async fn on_the_manual_clock_resume_reaches_a_waiter_behind_an_unpolled_one() {
    let limiter = Arc::new(RateLimiter::with_clock(Quota::per_hour(1), ManualClock::new()));
    limiter.pause_for(std::time::Duration::MAX).unwrap();
    let (_first, own) = (unpolled(limiter.acquire_async(1)), Arc::clone(&limiter));
    let second = start(async move { own.acquire_async(1).await }).await;
    sleep(ms(10)).await;
    limiter.resume();
    assert!(tokio::time::timeout(ms(10), second).await.unwrap().unwrap().is_ok());
}

/// Has no timer: a sleep asks to be polled again until its time has come.
#[derive(Clone, Debug, Default)]
struct SpinningClock(tickbucket::SystemClock);

impl Clock for SpinningClock {
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until_async(
        &self,
        deadline: Timestamp,
    ) -> Option<std::pin::Pin<Box<dyn Future<Output = ()> + Send>>> {
        let clock = self.clone();
        Some(Box::pin(poll_fn(move |context| {
            context.waker().wake_by_ref();
            if clock.now() < deadline { Poll::Pending } else { Poll::Ready(()) }
        })))
    }
}

#[test]
fn an_unpolled_waiter_is_passed_on_a_clock_whose_sleep_wakes_itself() {
    let limiter =
        RateLimiter::with_clock("1/h initial 0".parse().unwrap(), SpinningClock::default());
    let _first = unpolled(limiter.acquire_async(1));
    let second = unpolled(limiter.acquire_async(1));
    limiter.set_rate(20.0).unwrap();
    assert!(futures_executor::block_on(second).is_ok());
}

#[test]
fn an_unpolled_waiter_is_passed_after_the_runtime_that_set_the_alarm_is_gone() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let limiter = RateLimiter::new("5/s burst 1 initial 0".parse().unwrap());
    let (mut first, mut second) = (pin!(limiter.acquire_async(1)), pin!(limiter.acquire_async(1)));
    // On a busy machine a permit may be there already.
    let is_served = runtime.block_on(async {
        (&mut first).now_or_never().is_some() | (&mut second).now_or_never().is_some()
    });
    let mut third = Box::pin(limiter.acquire_async(1));
    let is_served = is_served | (&mut third).now_or_never().is_some();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(ms(50));
            drop(runtime);
        });
        assert!(is_served || futures_executor::block_on(third).is_ok());
    });
}

/// It stands still, and counts its sleeps. Each wakes its waker when it is dropped, as JavaScript's timers do.
#[derive(Clone, Debug, Default)]
struct WakesOnDrop(Arc<AtomicUsize>);

struct Farewell(Option<Waker>);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

impl Clock for WakesOnDrop {
    fn now(&self) -> Timestamp {
        Timestamp::default()
    }

    fn sleep_until_async(
        &self,
        _: Timestamp,
    ) -> Option<std::pin::Pin<Box<dyn Future<Output = ()> + Send>>> {
        // Past this, the sleeps are silent, so that a fault fails the test and does not overflow the stack.
        let (is_silent, mut farewell) = (self.0.fetch_add(1, Relaxed) > 20, Farewell(None));
        Some(Box::pin(poll_fn(move |context| {
            let Farewell(waker) = &mut farewell;
            *waker = Some(context.waker().clone()).filter(|_| !is_silent);
            Poll::Pending
        })))
    }
}

#[test]
fn an_alarm_that_is_replaced_does_not_set_off_its_successor() {
    let clock = WakesOnDrop::default();
    let limiter = RateLimiter::with_clock("1/s burst 1 initial 0".parse().unwrap(), clock.clone());
    let _kept = [(); 2].map(|()| unpolled(limiter.acquire_async(1)));
    limiter.set_rate(2.0).unwrap();
    assert_eq!(clock.0.load(Relaxed), 3, "the first waiter's sleep, and two alarms");
}
