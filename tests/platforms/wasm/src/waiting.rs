use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use tickbucket::{KeyedLimiter, RateLimiter, acquire_all_async};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::{JsFuture, future_to_promise};

use crate::{assert_within_bound, now_ms, quota};

/// Starts `task` at once on JavaScript's event loop.
fn spawn(task: impl Future<Output = ()> + 'static) -> JsFuture {
    JsFuture::from(future_to_promise(async {
        task.await;
        Ok(JsValue::NULL)
    }))
}

/// The second quota's waits are shorter than JavaScript's shortest timer.
#[wasm_bindgen]
pub async fn an_async_wait_ends_and_is_never_early() {
    for quota in ["100/s burst 1", "5000/s burst 1"].map(quota) {
        let (start_ms, limiter) = (now_ms(), RateLimiter::new(quota));
        for granted in 1..=20 {
            limiter.acquire_async(1).await.unwrap();
            assert_within_bound(granted, quota, start_ms);
        }
    }
}

/// Their order is not checked: on a busy machine a task may miss its turn, and is then passed.
#[wasm_bindgen]
pub async fn waiting_tasks_are_all_served_within_the_bound() {
    let (quota, start_ms) = (quota("200/s burst 1"), now_ms());
    let (limiter, granted) = (Rc::new(RateLimiter::new(quota)), Rc::new(Cell::new(0)));
    let wait = |_| {
        let (limiter, granted) = (Rc::clone(&limiter), Rc::clone(&granted));
        spawn(async move {
            limiter.acquire_async(1).await.unwrap();
            granted.set(granted.get() + 1);
            assert_within_bound(granted.get(), quota, start_ms);
        })
    };
    for task in (1..=20).map(wait).collect::<Vec<_>>() {
        task.await.unwrap();
    }
}

/// The wait is longer than JavaScript's longest timer. One left behind would keep Node.js running.
#[wasm_bindgen]
pub async fn a_long_wait_lets_other_tasks_run_and_a_change_ends_it() {
    let limiter = Rc::new(RateLimiter::new(quota("1/1000h initial 0")));
    let (waiter, has_ended) = (Rc::clone(&limiter), Rc::new(RefCell::new(false)));
    let ended = Rc::clone(&has_ended);
    let task = spawn(async move {
        waiter.acquire_async(1).await.unwrap();
        ended.replace(true);
    });
    RateLimiter::new(quota("20/s initial 0")).acquire_async(1).await.unwrap();
    assert!(!*has_ended.borrow());
    limiter.set_quota(quota("100/s")).unwrap();
    task.await.unwrap();
}

#[wasm_bindgen]
pub async fn a_wait_that_is_dropped_or_too_long_takes_nothing() {
    let limiter = RateLimiter::new(quota("1/h burst 3 initial 2"));
    assert!(
        pin!(limiter.acquire_async(3)).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    );
    limiter.acquire_async_within(3, Duration::from_millis(10)).await.unwrap_err();
    assert_eq!(limiter.available(), 2);
}

#[wasm_bindgen]
pub async fn a_long_run_of_calls_that_need_not_wait_ends() {
    let limiter = RateLimiter::new(quota("1/h burst 5000"));
    for _ in 0..5000 {
        assert_eq!(limiter.acquire_async(1).await, Ok(Duration::ZERO));
    }
}

#[wasm_bindgen]
pub async fn a_task_can_wait_for_a_key_or_for_several_limiters() {
    let (slow, start_ms) = (quota("100/s burst 1"), now_ms());
    let keyed = KeyedLimiter::<String>::new(slow).unwrap();
    for granted in 1..=10 {
        keyed.acquire_async("key", 1).await.unwrap();
        assert_within_bound(granted, slow, start_ms);
    }
    let start_ms = now_ms();
    let (first, second) = (RateLimiter::new(quota("1000/s")), RateLimiter::new(slow));
    for granted in 1..=10 {
        acquire_all_async([(&first, 1), (&second, 1)]).await.unwrap();
        assert_within_bound(granted, slow, start_ms);
    }
}
