use std::collections::VecDeque;

use super::*;

#[test]
fn a_wait_of_exactly_the_limit_is_granted_and_a_refusal_costs_nothing() {
    let (limiter, _) = limiter("10/s initial 0");
    let just_short = ms(500) - Duration::from_nanos(1);
    assert_eq!(refusal(limiter.reserve_within(5, just_short)), (Reason::NotYet, Some(ms(500))));
    assert_eq!(limiter.reserve_within(5, ms(500)).unwrap().delay(), ms(500));
}

#[test]
fn a_large_request_is_not_passed_by_small_ones() {
    let (limiter, clock) = limiter("10/s initial 0");
    assert_eq!(delay(&limiter, 10), SECOND);
    for _ in 0..10 {
        clock.advance(ms(100));
        assert_eq!(passes(&limiter, 1), 0);
    }
}

#[test]
fn cancelling_never_lets_two_callers_share_a_slot() {
    let (limiter, _) = limiter("1/s");
    let mut queue: VecDeque<_> = (0..101).map(|_| limiter.reserve(1).unwrap()).collect();
    for _ in 0..100 {
        assert!(!limiter.cancel(queue.pop_front().unwrap()));
        queue.push_back(limiter.reserve(1).unwrap());
    }
    let due_seconds: Vec<u64> =
        queue.iter().map(|reservation| reservation.delay().as_secs()).collect();
    assert_eq!(due_seconds, Vec::from_iter(100..=200));
}

#[test]
fn cancelling_the_last_reservation_restores_what_was_before() {
    for text in ["1/s burst 3", "1/s smooth", "1/s warmup 10s", "1/s leaky queue 9"] {
        for pause in [Duration::ZERO, ms(500), YEAR] {
            let [(cancelled, clock), (untouched, other_clock)] = [limiter(text), limiter(text)];
            assert_eq!(delay(&cancelled, 2), delay(&untouched, 2));
            let reservation = cancelled.reserve(3).unwrap();
            clock.advance(pause);
            other_clock.advance(pause);
            assert!(cancelled.cancel(reservation), "{text} after {pause:?}");
            assert_eq!(
                [delay(&cancelled, 3), delay(&cancelled, 1)],
                [delay(&untouched, 3), delay(&untouched, 1)]
            );
        }
    }
}

#[test]
fn a_reservation_cancels_only_where_and_while_it_stands() {
    let [(first, clock), (twin, _)] = [limiter("1/s"), limiter("1/s")];
    let (reservation, _twins) = (first.reserve(1).unwrap(), twin.reserve(1).unwrap());
    assert!(!twin.cancel(reservation));

    let reservation = first.reserve(1).unwrap();
    first.set_rate(1.0).unwrap();
    assert!(!first.cancel(reservation));

    // One turn later, the same bits stand for another time.
    clock.set(DAY);
    let reservation = first.reserve(1).unwrap();
    clock.advance(Duration::from_nanos(1 << 54));
    first.try_acquire().unwrap();
    assert!(!first.cancel(reservation));
}

#[test]
fn a_refund_fills_the_burst_and_no_more() {
    let (limiter, _) = limiter("1/s burst 5");
    limiter.try_acquire_n(4).unwrap();
    limiter.refund(2);
    assert_eq!(limiter.available(), 3);
    limiter.refund(100);
    assert_eq!(passes(&limiter, 10), 5);
}

#[test]
fn the_horizon_is_169_days_at_a_round_rate() {
    let (limiter, clock) = limiter("1/s smooth");
    assert_eq!(delay(&limiter, 169 * 86_400), Duration::ZERO);
    let (reason, retry_after) = refusal(limiter.reserve(86_400));
    assert_eq!(reason, Reason::BeyondHorizon);
    clock.advance(retry_after.unwrap());
    assert_eq!(delay(&limiter, 86_400), DAY * 169 - retry_after.unwrap());
}

#[test]
fn sleepers_move_the_manual_clock_to_the_latest_deadline() {
    let (limiter, clock) = limiter("1/s");
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| limiter.acquire().unwrap())));
    assert_eq!(clock.elapsed(), SECOND * 3);
}

#[test]
fn a_reservation_under_no_limit_can_be_cancelled_until_the_quota_changes() {
    let (limiter, clock) = limiter("unlimited");
    let [first, second] = [1, 2].map(|permits| limiter.reserve(permits).unwrap());
    clock.advance(SECOND);
    assert!(limiter.cancel(first));
    limiter.set_quota(quota("100/h")).unwrap();
    assert!(!limiter.cancel(second));
}
