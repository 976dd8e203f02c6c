use tickbucket::{KeyedLimiter, Plan, PlanLimiter};
use wasm_bindgen::prelude::*;

use crate::{assert_cannot_wait, assert_within_bound, now_ms, quota};

#[wasm_bindgen]
pub fn each_key_has_its_own_bucket() {
    let limiter = KeyedLimiter::<u32>::new(quota("1/h burst 2")).unwrap();
    for is_granted in [true, true, false] {
        assert!((0..5000).all(|key| limiter.try_acquire(&key).is_ok() == is_granted));
    }
    assert_eq!(limiter.len(), 5000);
}

#[wasm_bindgen]
pub fn a_key_refills_within_the_bound() {
    let (quota, start_ms, mut granted) = (quota("1000/s burst 10"), now_ms(), 0);
    let limiter = KeyedLimiter::<String>::new(quota).unwrap();
    while granted < 100 {
        granted += u64::from(limiter.try_acquire("key").is_ok());
        assert_within_bound(granted, quota, start_ms);
    }
}

#[wasm_bindgen]
pub fn a_blocking_wait_for_a_key_is_refused_and_takes_nothing() {
    let limiter = KeyedLimiter::<String>::new(quota("1/h burst 3")).unwrap();
    limiter.acquire("key").unwrap();
    assert_cannot_wait(limiter.acquire_n("key", 3));
    assert_eq!(limiter.available("key"), 2);
}

#[wasm_bindgen]
pub fn a_plan_holds_a_key_to_its_tightest_quota() {
    let (limiter, plan) = (PlanLimiter::<u32>::new(), "100/s; 3/day".parse::<Plan>().unwrap());
    assert_eq!((0..10).filter(|_| limiter.try_acquire(&7, &plan).is_ok()).count(), 3);
}
