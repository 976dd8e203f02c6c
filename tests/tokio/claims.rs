//! A claim keeps the callers that do not queue from starving a waiter, and ends when it should.

use futures_util::poll;
use tickbucket::{Reason, acquire_all_async};
use tokio::time::sleep;

use super::*;
use crate::every_limiter::{PLAIN, every};

#[tokio::test(start_paused = true)]
async fn tries_pass_a_waiter_until_its_promised_time_and_are_then_told_when_it_is_due() {
    for subject in every("10/s") {
        subject.take(10).unwrap();
        let wait = subject.start(5, PLAIN).await;
        sleep(ms(450)).await;
        subject.take(4).unwrap();
        sleep(ms(250)).await;
        let denied = subject.take(1).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::NotYet, Some(ms(200))));
        // The claim has charged nothing, and a charge passes it.
        assert_eq!(subject.available(), 3);
        subject.charge(1);
        assert_eq!(wait.await, Ok(1000));
        sleep(ms(100)).await;
        subject.take(1).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_becomes_first_claims_at_the_time_that_it_was_promised() {
    for subject in every("10/s") {
        subject.take(10).unwrap();
        let (_first, second) = (subject.start(1, PLAIN).await, subject.start(10, PLAIN).await);
        subject.charge(5);
        sleep(ms(1150)).await;
        assert_eq!((subject.available(), subject.take(1).is_err()), (5, true));
        assert_eq!(second.await, Ok(1600));
    }
}

#[tokio::test(start_paused = true)]
async fn a_poll_behind_the_first_waiter_does_not_bring_a_claim_nearer() {
    for subject in every("1/min burst 5") {
        subject.take(5).unwrap();
        let first = subject.start(5, PLAIN.with_priority(1)).await;
        let mut second = Box::pin(subject.wait(4, PLAIN));
        assert!(poll!(&mut second).is_pending());
        subject.change("600/min burst 5");
        assert!(poll!(&mut second).is_pending());
        subject.charge(5);
        assert_eq!(first.await, Ok(1000));
        assert!(poll!(&mut second).is_pending());
        sleep(ms(100)).await;
        assert_eq!(subject.take(1), Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_ends_when_its_waiter_is_dropped_or_20_ms_after_it_is_late() {
    for is_dropped in [true, false] {
        for subject in every("10/s") {
            subject.take(10).unwrap();
            let mut waiter = unpolled(subject.wait(5, PLAIN));
            sleep(ms(500)).await;
            subject.take(4).unwrap();
            assert!(poll!(&mut waiter).is_pending() && subject.take(1).is_err());
            if is_dropped {
                drop(waiter);
            } else {
                sleep(ms(421)).await;
                assert!(subject.take(1).is_err());
                sleep(ms(1)).await;
                // Waking a waiter that is late does not renew its claim.
                subject.refund(1);
            }
            subject.take(1).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_claim_of_an_unpolled_waiter_does_not_outlast_a_refund_or_a_resume() {
    // Higher priorities stand ahead of it, and are not polled either.
    for (is_paused, ahead) in [(false, 0), (true, 0), (false, 2)] {
        for subject in every("100/day") {
            subject.take(100).unwrap();
            let mut waiter = unpolled(subject.wait(50, PLAIN));
            sleep(ms(43_200_000)).await;
            subject.take(49).unwrap();
            assert!(poll!(&mut waiter).is_pending() && subject.take(1).is_err());
            if is_paused {
                subject.pause_for(Duration::MAX);
                assert!(poll!(&mut waiter).is_pending());
            }
            let urgent = |_| unpolled(subject.wait(50, PLAIN.with_priority(1)));
            let _ahead: Vec<_> = (0..ahead).map(urgent).collect();
            subject.resume();
            subject.refund(1);
            sleep(ms(30)).await;
            assert_eq!(subject.take(1), Ok(()), "{is_paused}, {ahead}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_claim_of_a_waiter_that_has_lost_the_front_runs_out() {
    for subject in every("10/s") {
        subject.take(10).unwrap();
        let _overdue = subject.start(1, PLAIN).await;
        subject.pause_for(ms(3_600_000));
        sleep(ms(200)).await;
        let urgent = subject.start(5, PLAIN.with_priority(1)).await;
        subject.resume();
        sleep(ms(22)).await;
        subject.take(1).unwrap();
        assert_eq!(urgent.await, Ok(500));
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_leaves_the_present_window_to_tries_and_holds_them_back_from_the_next() {
    for subject in every("10/s fixed") {
        subject.take(5).unwrap();
        let mut waiter = unpolled(subject.wait(10, PLAIN));
        sleep(ms(1000)).await;
        subject.take(1).unwrap();
        assert!(poll!(&mut waiter).is_pending());
        subject.take(9).unwrap();
        sleep(ms(1000)).await;
        assert!(subject.take(1).is_err());
        assert_eq!(waiter.await, Ok(ms(2000)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_is_slow_to_run_is_not_starved_by_tries() {
    for subject in every("100/s burst 1") {
        subject.take(1).unwrap();
        let (mut waiter, mut polls) = (Box::pin(subject.wait(1, PLAIN)), 0);
        while poll!(&mut waiter).is_pending() {
            polls += 1;
            assert!(polls < 10);
            for _ in 0..200 {
                sleep(ms(1)).await;
                _ = subject.take(1);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_reservations_is_refused_under_a_claim() {
    let limiter = limiter("10/s initial 0");
    let wait = timed_wait(&limiter, 1).await;
    let mut granted = Vec::new();
    sleep(ms(10)).await;
    for _ in 0..5 {
        granted.push(limiter.reserve(2).is_ok());
        sleep(ms(50)).await;
    }
    assert_eq!((granted, wait.await), (vec![true, true, false, false, false], 500));
    assert!(limiter.reserve(2).is_ok());
}

#[tokio::test(start_paused = true)]
async fn under_a_claim_a_handle_spends_its_batch_and_gets_no_other_and_no_lease_opens() {
    let limiter = limiter("1000/s burst 6400 slack 10s");
    let mut handle = limiter.local_owned();
    handle.try_acquire().unwrap();
    limiter.try_acquire_n(limiter.available()).unwrap();
    let wait = timed_wait(&limiter, 3000).await;
    limiter.charge(2000).unwrap();
    sleep(ms(4000)).await;
    let stored = limiter.available();
    let from_batch = (0..1000).filter(|_| handle.try_acquire().is_ok()).count();
    assert!((1..=100).contains(&from_batch) && limiter.try_acquire().is_err(), "{from_batch}");
    assert_eq!((limiter.available(), limiter.try_acquire_up_to(1)), (stored, 0));
    assert!(stored > 1000 && wait.await <= 5000);
}

#[tokio::test(start_paused = true)]
async fn a_caller_of_several_claims_only_from_the_time_that_it_was_promised() {
    let (scarce, slow) = (limiter("1/h burst 5 initial 3"), limiter("1/s initial 0"));
    let mut both = unpolled(acquire_all_async([(&scarce, 2), (&slow, 1)]));
    assert_eq!(scarce.try_acquire(), Ok(()));
    slow.charge(1).unwrap();
    sleep(ms(1000)).await;
    assert!(poll!(&mut both).is_pending() && scarce.try_acquire().is_err());
    assert_eq!(both.await, Ok(ms(2000)));
}

#[tokio::test(start_paused = true)]
async fn tries_on_both_limiters_cannot_starve_a_caller_of_several() {
    let (a, b) = (limiter("10/s initial 0"), limiter("7/s initial 0"));
    let (own_a, own_b) = (Arc::clone(&a), Arc::clone(&b));
    let both = start(async move { acquire_all_async([(&own_a, 3), (&own_b, 5)]).await }).await;
    for _ in 0..500 {
        sleep(ms(10)).await;
        _ = (a.try_acquire(), b.try_acquire());
    }
    assert!(both.await.unwrap().unwrap() < ms(3000));
}
