use std::sync::Arc;
use std::thread;

use tickbucket::LocalLimiter;

use super::*;

/// Handles may have 400 permits between them, in batches of 25.
const LENDING: &str = "1000/s burst 1600 slack 10s";

fn drain(local: &mut LocalLimiter<'_, ManualClock>) -> usize {
    std::iter::from_fn(|| local.try_acquire().ok()).count()
}

#[test]
fn a_handle_takes_a_batch_and_gives_back_what_is_left() {
    let (limiter, _) = limiter(LENDING);
    let mut local = limiter.local();
    assert_eq!(limiter.available(), 1600);
    local.try_acquire().unwrap();
    local.try_acquire_n(5).unwrap();
    assert_eq!(limiter.available(), 1600 - 1 - 25);
    local.try_acquire_n(21).unwrap();
    assert_eq!(limiter.available(), 1600 - 27 - 25);
    drop(local);
    assert_eq!(limiter.available(), 1600 - 27);
}

#[test]
fn a_batch_and_a_refund_bring_back_nothing_that_a_pause_took() {
    let (limiter, clock) = limiter(LENDING);
    limiter.pause_for(SECOND).unwrap();
    clock.advance(SECOND + ms(99));
    let mut local = limiter.local();
    local.try_acquire_n(4).unwrap();
    limiter.refund(50);
    assert_eq!(passes(&limiter, 200) + drain(&mut local), 100);

    clock.advance(HOUR);
    limiter.local().try_acquire().unwrap();
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    assert_eq!(limiter.available(), 1600 - 2 - 25);
}

#[test]
fn a_handle_gets_the_whole_burst_and_no_more() {
    for (text, expected) in [
        (LENDING, 1600),
        ("1000/s smooth burst 1600 initial 1600 slack 10s", 1601),
        ("5/s", 5),
        ("5/s warmup 1s", 1),
    ] {
        assert_eq!(drain(&mut limiter(text).0.local()), expected, "{text}");
    }
    let (limiter, _) = limiter(LENDING);
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    assert_eq!(refusal(local.try_acquire_n(1600)), (Reason::NotYet, Some(ms(1))));
    assert_eq!(refusal(local.try_acquire_n(u64::MAX)), (Reason::ExceedsBurst, None));
    assert_eq!(local.try_acquire_n(1599), Ok(()));
}

#[test]
fn idle_handles_strand_at_most_a_quarter_and_add_nothing_to_the_burst() {
    let (limiter, clock) = limiter(LENDING);
    let mut locals: Vec<_> = (0..100).map(|_| limiter.local()).collect();
    locals.iter_mut().for_each(|local| local.try_acquire().unwrap());
    clock.advance(YEAR);
    assert_eq!(refusal(limiter.reserve(1201)), (Reason::ExceedsBurst, None));
    assert_eq!(passes(&limiter, 2000), 1200);
    assert_eq!(locals.iter_mut().map(drain).sum::<usize>(), 400);

    drop(locals);
    clock.advance(YEAR);
    assert_eq!(limiter.try_acquire_n(1600), Ok(()));
}

#[test]
fn a_batch_spent_just_before_the_drop_is_not_earned_back_at_once() {
    let (limiter, clock) = limiter(LENDING);
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    clock.advance(DAY);
    local.try_acquire_n(20).unwrap();
    drop(local);
    assert_eq!(limiter.available(), 1580);
}

#[test]
fn a_handle_follows_a_change_or_a_pause_after_its_batch() {
    let stops: [fn(&Limiter); 2] =
        [|limiter| limiter.set_rate(0.0).unwrap(), |limiter| limiter.pause_for(DAY).unwrap()];
    for stop in stops {
        let (limiter, _) = limiter(LENDING);
        let mut local = limiter.local();
        local.try_acquire().unwrap();
        stop(&limiter);
        assert_eq!(drain(&mut local), 25);
    }
}

#[test]
fn a_batch_from_an_earlier_quota_neither_blocks_nor_feeds_a_small_one() {
    let (limiter, _) = limiter(LENDING);
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    limiter.set_quota(quota("1/s burst 3")).unwrap();
    assert_eq!(passes(&limiter, 10), 2);
    drop(local);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn a_handle_starts_batching_when_the_quota_comes_to_allow_it() {
    let (limiter, _) = limiter("1/s burst 1600");
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    limiter.set_quota(quota(LENDING)).unwrap();
    (0..65).for_each(|_| local.try_acquire().unwrap());
    assert_eq!(limiter.available(), 1600 - 66 - 25);
}

#[test]
fn threads_with_their_own_handles_share_exactly_the_burst() {
    for _ in 0..50 {
        let limiter = Arc::new(limiter(LENDING).0);
        let threads = [(); 4]
            .map(|()| limiter.local_owned())
            .map(|mut local| thread::spawn(move || drain(&mut local)));
        assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>(), 1600);
    }
}

#[test]
fn paying_later_a_handle_waits_out_a_large_request_like_anyone() {
    let (limiter, _) = limiter("1000/s smooth burst 1000 initial 1000 slack 10s");
    let mut local = limiter.local();
    local.try_acquire().unwrap();
    limiter.try_acquire_n(5000).unwrap();
    assert_eq!(refusal(local.try_acquire()), (Reason::NotYet, Some(ms(4001))));
}
