//! What the public verbs reach only under a race, or only at the very edge of a range.

use std::time::Duration;

use super::widths::{BUCKET_HORIZON_UNITS, MAX_WARM_UP_PERIOD_UNITS, WARM_UP_HORIZON_UNITS};
use super::{Algorithm, BucketRules, Rules, State};
use crate::units::TickLength;

const SECOND: u64 = 1_000_000_000;

fn rules(quota: &str, lent_permits: u64) -> Rules {
    Rules::new(&quota.parse().unwrap(), TickLength::NANOSECOND, Duration::ZERO, lent_permits)
}

fn rule(quota: &str, lent_permits: u64) -> BucketRules {
    let Algorithm::Bucket(rule) = rules(quota, lent_permits).algorithm else {
        panic!("{quota} is no bucket")
    };
    rule
}

/// At one permit a second, a unit is a nanosecond.
fn at_second(second: u64) -> State {
    State::at((second * SECOND).into())
}

#[test]
fn seats_share_the_slack_with_the_lease_and_are_not_refunded_into() {
    let lending = rule("1/s burst 100000 slack 575s", 30);
    assert_eq!(
        (lending.bucket.lease_permits, lending.batch_permits(1), lending.lendable_permits),
        (255, 10, 130)
    );
    assert_eq!(lending.max_request, 99_970);
    let rules = rules("1/s burst 100000 slack 575s", 30);
    assert_eq!(rules.read(at_second(40), 0).refunded(u64::MAX), at_second(30));
    assert_eq!(rule("1/s burst 10", 0).bucket.lease_permits, 0);
}

#[test]
fn the_largest_request_and_the_largest_carried_debt_end_at_the_horizon() {
    let most_seconds = BUCKET_HORIZON_UNITS / SECOND;
    let (small, large) = (rules("1/s smooth burst 0", 0), rules("1/s smooth burst 1000", 0));
    assert_eq!(large.max_request(), most_seconds - 1000);
    for (debt_seconds, fits) in [(most_seconds - 1000, true), (most_seconds - 999, false)] {
        assert_eq!(small.read(at_second(debt_seconds), 0).converted(&small, &large, 0).fits, fits);
    }
    assert_eq!(rules("1/s warmup 1s", 0).max_request(), (1 << 56) / SECOND);
    assert!(!rules("0/s", 0).keeps_count() && !rules("unlimited", 0).keeps_count());
}

#[test]
fn a_warm_up_holds_debt_itself_only_while_its_store_can_still_be_drawn() {
    let Algorithm::WarmUp(warm_up) = rules("8/s warmup 1s", 0).algorithm else {
        panic!("no warm-up")
    };
    // Eight permits are stored. All cost 1.5 s, and the four below the ramp 0.5 s.
    for (drawn, store_units) in [(0, 3 * SECOND / 2), (4 * warm_up.permit_count, SECOND / 2)] {
        assert!(warm_up.can_hold_debt(WARM_UP_HORIZON_UNITS - store_units - 9, drawn));
        assert!(!warm_up.can_hold_debt(WARM_UP_HORIZON_UNITS - store_units + 9, drawn));
    }
    // Cooling rounds to the nearest count, so that it is not short each time.
    let units_for_one = (0.75 / warm_up.cooling_count_per_unit).ceil() as u64;
    assert_eq!((warm_up.cool(10, 0), warm_up.cool(10, units_for_one)), (10, 9));
}

#[test]
fn a_measured_tick_has_its_length_and_a_round_rate_its_exact_scale() {
    let tick = TickLength::measured(Duration::from_secs(1), 4 * SECOND);
    assert_eq!(
        (tick.duration(4000), tick.ticks(Duration::from_micros(1))),
        (Duration::from_micros(1), 4000)
    );
    let scale = rules("1/s", 0).scale;
    assert_eq!((scale.whole, scale.fraction), (1, 0));
    // 3 x 333,333,334 units in a second is 1 + 2e-9 a nanosecond.
    let scale = rules("3/s", 0).scale;
    assert_eq!(
        (scale.whole, u128::from(scale.fraction)),
        (1, (2_u128 << 64).div_ceil(SECOND.into()))
    );
}

#[test]
fn the_first_tick_at_a_time_is_the_inverse_of_the_scale() {
    for quota in ["3/s", "1e12/s", "1/day burst 4e9"] {
        let scale = rules(quota, 0).scale;
        for tick in [1 << 30, 987_654_321_987, u64::MAX / 3] {
            let units = scale.at(tick).units;
            let first = scale.first_tick_at(units);
            assert!(scale.at(first).units == units && scale.at(first - 1).units < units, "{quota}");
        }
        assert_eq!(scale.first_tick_at(scale.at(u64::MAX).units + 1), u64::MAX);
    }
}

#[test]
fn a_forecast_counts_every_queued_permit() {
    let rules = rules("1e9/s", 0);
    assert_eq!(rules.read(at_second(1), 0).forecast(499, 1).wait(), Duration::from_nanos(500));
}

#[test]
fn a_waiter_is_charged_as_of_its_due_time_unless_a_lease_is_open() {
    let rules = rules("1/s burst 4 slack 1s", 0);
    let full_at = |found, since_second: u64| {
        let dated_back = Duration::from_secs(100 - since_second);
        let after = rules.read(found, 100 * SECOND).take_dated(4, dated_back).ok()?;
        Some(after.time_units / u128::from(SECOND))
    };
    assert_eq!(full_at(at_second(98), 97), Some(102));
    assert_eq!(full_at(at_second(98), 99), Some(103));
    assert_eq!(full_at(at_second(101), 97), None);
    assert_eq!(full_at(State { lease_left: Some(1), ..at_second(98) }, 97), Some(104));
    let behind_a_crowd = rules.read(at_second(0), 0).forecast(u128::MAX, 1);
    assert!(behind_a_crowd.not_yet.is_some() && behind_a_crowd.no_room.is_none());
}

#[test]
fn a_fixed_window_earns_its_average_and_owes_for_a_century() {
    let window = rules("600/min fixed", 0);
    assert_eq!(window.permits_earned_in(Duration::from_secs(3)), 30);
    assert_eq!(rule("10/day fixed", 0).horizon_units, 10 * (36_525 + 1));
}

#[cfg(feature = "keyed")]
#[test]
fn a_fixed_windows_units_are_first_reached_at_a_boundary_of_the_timestamps() {
    for (origin_nanos, second) in
        [(0, 120), (10 * SECOND, 110), ((10 * SECOND).wrapping_neg(), 130)]
    {
        let rules = rules("600/min fixed", 0).with_origin(origin_nanos);
        assert_eq!(rules.first_tick_at(601), second * SECOND);
    }
}

#[test]
fn a_charge_may_fill_the_horizon() {
    let (rules, most) = (rules("1e9/s", 0), BUCKET_HORIZON_UNITS);
    let charge = |permits| {
        rules.read(State::at(0), 0).charge(permits).map_err(|denied| denied.retry_after())
    };
    assert_eq!((charge(most), charge(most + 1)), (Ok(State::at(most.into())), Err(None)));
}

#[cfg(feature = "keyed")]
#[test]
fn a_count_that_goes_to_and_fro_between_rates_neither_grows_nor_shrinks() {
    let (slow, quick) = (rules("7/min", 0), rules("1e12/min", 0));
    let (mut state, mut fraction) = (State::at(slow.moment(12_345).units + 1_000_000_007), 0);
    let first = state;
    for _ in 0..10_000 {
        (state, fraction) = slow.restate(state, fraction, &quick, 12_345);
        (state, fraction) = quick.restate(state, fraction, &slow, 12_345);
    }
    assert_eq!(state, first);
}

#[test]
fn the_longest_warm_up_is_a_prime_number_of_units_under_a_quarter_of_the_field() {
    let mut divisors = 2..=MAX_WARM_UP_PERIOD_UNITS.isqrt();
    assert!(!divisors.any(|divisor| MAX_WARM_UP_PERIOD_UNITS.is_multiple_of(divisor)));
    assert_eq!(MAX_WARM_UP_PERIOD_UNITS.ilog2(), 29);
}

#[test]
fn a_debt_keeps_its_time_between_policies_that_pay_later() {
    let (old, new) = (rules("1/s smooth burst 0", 0), rules("2/s smooth burst 0", 0));
    let converted = old.read(at_second(105), 100 * SECOND).converted(&old, &new, 0);
    assert_eq!(converted.state, at_second(105));
}

#[cfg(feature = "keyed")]
#[test]
fn a_burst_is_restated_at_another_rate_only_while_it_is_under_half_of_the_deepest_deficit() {
    // A permit is 2³⁰ units here, so a burst of 2²⁷ is 2⁵⁷.
    let other = rules("1/1073741824ns", 0);
    let fits = |burst: u64| rules(&format!("1e6/s burst {burst}"), 0).at_rate_of(&other).is_some();
    assert_eq!([(1 << 27) - 1, 1 << 27].map(fits), [true, false]);
}

#[test]
fn a_forecast_names_no_time_under_a_pause_with_no_end() {
    let paused = Rules { resume_tick: u64::MAX, ..rules("1/s", 0) };
    let not_yet = paused.read(at_second(0), 0).forecast(0, 1).not_yet;
    assert_eq!(not_yet.map(|denied| denied.retry_after()), Some(None));
}

#[cfg(feature = "keyed")]
#[test]
fn only_a_fixed_window_has_an_end() {
    let end = |quota| rules(quota, 0).read(State::at(0), 100 * SECOND).until_window_ends();
    assert_eq!(["5/min fixed", "5/min"].map(end), [Some(Duration::from_secs(20)), None]);
}

#[cfg(feature = "calendar")]
#[test]
fn only_a_calendar_leaves_the_short_way_and_an_unused_cell_is_safe_to_divide_by() {
    let quotas = ["5/month fixed", "5/min fixed", "5/min"];
    assert_eq!(quotas.map(|quota| rules(quota, 0).has_calendar()), [true, false, false]);
    assert_eq!(super::Boundaries(0).average_nanos(), 1);
}
