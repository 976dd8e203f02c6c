//! Waiters, while an operator changes their limit.

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use tickbucket::{Plan, PlanLimiter, Reason, Throttled, ThrottledStream, acquire_all_async_with};
use tokio::io::{AsyncWriteExt, sink};
use tokio::time::{Instant, sleep};

use super::*;
use crate::every_limiter::{PLAIN, Subject, every};

/// Spends the one permit that is stored, and starts that many waiters for one more each.
async fn queue_of(
    subject: &Arc<Subject>,
    waiters: usize,
) -> impl Future<Output = Vec<Result<u128, Reason>>> + use<> {
    subject.take(1).unwrap();
    join_all(join_all((0..waiters).map(|_| subject.start(1, PLAIN))).await)
}

#[tokio::test(start_paused = true)]
async fn a_raised_limit_reaches_a_waiter_though_the_other_callers_stay_busy() {
    for subject in every("1/s") {
        let wait = queue_of(&subject, 1).await;
        subject.change("10/s");
        for _ in 0..3000 {
            while subject.take(1).is_ok() {}
            sleep(ms(1)).await;
        }
        assert!(wait.await[0].unwrap() <= 1100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lowered_limit_slows_those_who_wait_already() {
    for subject in every("10/s burst 1") {
        let waits = queue_of(&subject, 50).await;
        subject.change("1/5s");
        let waits: Vec<_> = waits.await.into_iter().map(Result::unwrap).collect();
        assert!(waits.windows(2).all(|pair| pair[1] - pair[0] == 5000), "{waits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_without_end_holds_waiters_until_resume_and_no_burst_follows() {
    for (quota, expected) in [("10/s", [0, 100, 200]), ("unlimited", [0; 3]), ("10/day", [0; 3])] {
        for subject in every(quota) {
            subject.pause_for(Duration::MAX);
            let waits = join_all([(); 3].map(|()| subject.start(1, PLAIN))).await;
            let limited = subject.wait(1, PLAIN.with_max_wait(ms(500))).await.unwrap_err();
            assert_eq!((limited.reason(), limited.retry_after()), (Reason::NotYet, None));
            sleep(ms(999_500)).await;
            subject.resume();
            assert_eq!(join_all(waits).await, expected.map(|after| Ok(1_000_000 + after)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn resume_cuts_a_pause_short_and_a_change_does_not() {
    for subject in every("10/s burst 1") {
        let waits = queue_of(&subject, 2).await;
        subject.pause_for(ms(60_000));
        for quota in ["unlimited", "20/s burst 1"] {
            sleep(ms(1000)).await;
            subject.change(quota);
        }
        subject.resume();
        assert_eq!(waits.await, [Ok(2000), Ok(2050)]);
    }
}

#[tokio::test(start_paused = true)]
async fn resume_keeps_what_a_window_has_used() {
    for subject in every("1000/day fixed") {
        subject.take(400).unwrap();
        subject.pause_for(Duration::MAX);
        let (fits, rest) = (subject.start(600, PLAIN).await, subject.start(1, PLAIN).await);
        sleep(ms(5000)).await;
        subject.resume();
        assert_eq!((fits.await, rest.await), (Ok(5000), Ok(86_400_000)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_larger_allowance_releases_a_waiter_for_the_next_window() {
    for subject in every("5000/day fixed") {
        subject.take(5000).unwrap();
        let wait = subject.start(1000, PLAIN).await;
        sleep(ms(1000)).await;
        subject.change("10000/day fixed");
        assert_eq!((wait.await, subject.available()), (Ok(1000), 4000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_debt_is_earned_back_at_the_new_rate() {
    for subject in every("1000/s") {
        subject.charge(1_000_000);
        let wait = subject.start(1, PLAIN).await;
        subject.change("100M/s");
        assert!(wait.await.unwrap() <= 11);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_of_zero_fails_every_waiter_even_in_a_pause_and_behind_an_unpolled_one() {
    for subject in every("1/s") {
        subject.pause_for(Duration::MAX);
        let (_first, arrival) = (unpolled(subject.wait(1, PLAIN)), Instant::now());
        let waits = join_all([(); 20].map(|()| subject.start(1, PLAIN))).await;
        subject.change("0/s");
        assert_eq!(join_all(waits).await, [Err(Reason::ZeroRate); 20]);
        assert!(arrival.elapsed() <= ms(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_too_large_for_the_new_limit_fails_and_the_next_goes_on() {
    for subject in every("10/s") {
        subject.take(10).unwrap();
        let (large, small) = (subject.start(10, PLAIN).await, subject.start(1, PLAIN).await);
        subject.change("10/s burst 5");
        assert_eq!(large.await, Err(Reason::ExceedsBurst));
        assert!(small.await.unwrap() <= 600);
    }
}

#[tokio::test(start_paused = true)]
async fn a_receipt_names_the_plan_that_answered() {
    let plans = PlanLimiter::<u64, _>::with_clock(TokioClock::new());
    let (old, new): (Plan, Plan) = ("10/s".parse().unwrap(), "99/h; 5/s".parse().unwrap());
    plans.try_acquire_n(&0, &old, 10).unwrap();
    let wait = |cost| plans.spend_async_with(&0, &old, cost, PLAIN);
    let change = sleep(ms(10)).map(|()| plans.try_acquire(&0, &new));
    let (large, small, refused) = tokio::join!(wait(10), wait(1), change);
    assert!(refused.is_err() && small.result().is_ok() && small.waited() > ms(10));
    let denied = large.result().unwrap_err();
    assert_eq!((denied.reason(), denied.quota_index()), (Reason::ExceedsBurst, Some(1)));
    assert_eq!([large.quotas(), small.quotas()], [new.quotas(); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_new_wait_moves_the_keys_waiters_to_its_plan_and_stands_behind_them() {
    let plans = PlanLimiter::<u64, _>::with_clock(TokioClock::new());
    let [old, new] = ["1/s", "10/s burst 1"].map(|text| text.parse::<Plan>().unwrap());
    let waits = join_all([&old, &old, &old, &new].map(|plan| plans.acquire_async(&0, plan, 1)));
    assert_eq!(waits.await, [0, 100, 200, 300].map(|millis| Ok(ms(millis))));
}

#[tokio::test(start_paused = true)]
async fn a_caller_of_several_waits_for_a_resume_without_holding_up_its_other_limiter() {
    let (shut, open) = (limiter("10/s"), limiter("1/s"));
    shut.pause_for(Duration::MAX).unwrap();
    let both = |options| acquire_all_async_with([(&shut, 1), (&open, 1)], options);
    let operator = async {
        assert_eq!(both(PLAIN.with_max_wait(ms(700))).await.unwrap_err().retry_after(), None);
        assert_eq!(open.acquire_async(1).await, Ok(ms(0)));
        shut.resume();
    };
    assert_eq!(tokio::join!(both(PLAIN), operator).0, Ok(ms(1700)));
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_is_shut_waits_or_fails_at_its_limit_and_loses_no_byte() {
    let (limiter, arrival) = (limiter("1000/s"), Instant::now());
    limiter.pause_for(Duration::MAX).unwrap();
    let writer = Throttled::new(Vec::new(), Arc::clone(&limiter));
    let mut limited = writer.with_options(PLAIN.with_max_wait(ms(300)));
    let operator = async {
        let error = limited.write(&[1; 50]).await.unwrap_err();
        assert_eq!((error.kind(), arrival.elapsed()), (std::io::ErrorKind::QuotaExceeded, ms(300)));
        limiter.resume();
        limited.write_all(&[1; 50]).await
    };
    let mut patient = Throttled::new(sink(), Arc::clone(&limiter));
    tokio::try_join!(patient.write_all(&[0; 51]), operator).unwrap();
    assert_eq!((limited.into_inner(), arrival.elapsed()), (vec![1; 50], ms(400)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_at_a_rate_of_zero_waits_no_longer_than_its_limit() {
    let (items, arrival) =
        (ThrottledStream::new(stream::iter([1]), limiter("0/s")), Instant::now());
    let refusals = items.with_options(PLAIN.with_max_wait(ms(300))).take(3);
    let seen = refusals.map(|item| (item.unwrap_err().reason(), arrival.elapsed()));
    assert_eq!(seen.collect::<Vec<_>>().await, [0, 300, 600].map(|at| (Reason::ZeroRate, ms(at))));
}
