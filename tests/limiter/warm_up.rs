use super::*;

const MICROSECOND: Duration = Duration::from_micros(1);

#[test]
fn it_warms_up_under_load_and_cools_when_idle() {
    let (limiter, clock) = limiter("2/s warmup 4s");
    for _ in 0..2 {
        for expected in [0, 1375, 1125, 875, 625, 500, 500, 500, 500, 500] {
            assert_close(limiter.acquire().unwrap(), ms(expected), MICROSECOND);
        }
        clock.advance(ms(500) + SECOND * 4);
    }
}

#[test]
fn a_warm_up_of_next_to_nothing_still_limits() {
    for period in ["0s", "1ns", "999ns"] {
        let (limiter, clock) = limiter(&format!("5/s warmup {period}"));
        clock.advance(ms(1));
        (0..10).for_each(|_| _ = limiter.acquire_n(5).unwrap());
        assert_close(clock.elapsed(), ms(9001), MICROSECOND);
    }
}

#[test]
fn tries_with_gaps_keep_it_cold() {
    let (limiter, clock) = limiter("10/s warmup 500ms");
    let granted = (0..100).filter(|_| (limiter.try_acquire(), clock.advance(ms(120))).0.is_ok());
    assert_eq!(granted.count(), 34);
}

#[test]
fn debt_can_run_for_years_whatever_the_period() {
    for period in ["0s", "1ms", "1s", "60s"] {
        let (limiter, clock) = limiter(&format!("1000/s warmup {period}"));
        let surcharge = quota(&format!("1/s window {period} smooth")).burst() / 2.0;
        assert_eq!(delay(&limiter, 2 * 365 * 86_400_000), Duration::ZERO);
        clock.advance(YEAR);
        assert_close(delay(&limiter, 1), YEAR + Duration::from_secs_f64(surcharge), MICROSECOND);
    }
}

#[test]
fn any_idleness_leaves_it_exactly_cold() {
    for first_request in [1, 1000] {
        for idle in [SECOND * 600, SECOND * 4096, DAY, YEAR * 9, YEAR * 100] {
            let (limiter, clock) = limiter("2/s warmup 4s");
            limiter.try_acquire_n(first_request).unwrap();
            clock.advance(idle);
            assert_eq!(passes(&limiter, 5), 1);
            assert_close(delay(&limiter, 1), ms(1375), MICROSECOND);
        }
    }
}

#[test]
fn the_largest_store_is_drawn_in_one_and_a_half_periods() {
    let (limiter, _) = limiter("536870912/s warmup 1s");
    limiter.try_acquire_n(1 << 29).unwrap();
    assert_close(delay(&limiter, 1), ms(1500), MICROSECOND);
}

#[test]
fn a_debt_that_is_held_does_not_bring_an_old_pause_back() {
    let available_after = |pause| {
        let (limiter, clock) = limiter("80/s warmup 1s");
        limiter.pause_for(pause).unwrap();
        clock.advance(SECOND * 5);
        limiter.try_acquire_n(3).unwrap();
        limiter.set_quota(quota("70/s")).unwrap();
        clock.advance(ms(200));
        limiter.available()
    };
    assert_eq!([SECOND, Duration::ZERO].map(available_after), [70, 70]);
}

#[test]
fn a_debt_that_is_held_into_the_next_window_takes_nothing_from_that_window() {
    let (limiter, clock) = limiter("80/s warmup 1s");
    clock.set(ms(900));
    limiter.try_acquire_n(10).unwrap();
    limiter.set_quota(quota("50/s smooth")).unwrap();
    limiter.set_quota(quota("60/s fixed")).unwrap();
    assert_eq!(limiter.available(), 0);
    clock.set(ms(1900));
    assert_eq!(limiter.available(), 60);
}
