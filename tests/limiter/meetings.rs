//! Plans, where they meet another feature.

use tickbucket::{Plan, PlanLimiter};

use super::*;

#[test]
fn months_of_refusals_by_one_quota_leave_a_fast_one_full() {
    let clock = ManualClock::new();
    let limiter = PlanLimiter::<u64, _>::with_clock(clock.clone());
    let plan = Plan::new([quota("1e12/s burst 9"), quota("1/150d")]).unwrap();
    for expected in [true, false, false, false, false, true] {
        assert_eq!(limiter.try_acquire(&1, &plan).is_ok(), expected, "{clock:?}");
        clock.advance(DAY * 30);
    }
}
