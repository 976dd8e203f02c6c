//! A user's own limiter behind the layers.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use tickbucket::tower::WaitLayer;
use tickbucket::{Denied, Global, Limiter, Reason, Receipt, WaitOptions};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Has only the methods that it must. It tells of a second's wait for each permit that it lacks.
#[derive(Default)]
struct Purse {
    permits: Mutex<i64>,
    outage: Option<Reason>,
    options_seen: Mutex<Vec<WaitOptions>>,
}

fn purse(permits: i64) -> Arc<Purse> {
    Arc::new(Purse { permits: permits.into(), ..Purse::default() })
}

impl Limiter<Global> for Purse {
    async fn spend_async(&self, _: &Global, cost: u64, options: WaitOptions) -> Receipt {
        self.options_seen.lock().unwrap().push(options);
        let mut permits = self.permits.lock().unwrap();
        let result = match (self.outage, cost as i64 - *permits) {
            (Some(reason), _) => Err(reason.into()),
            (None, short @ 1..) if cost > 0 => {
                Err(Denied::from(Reason::NotYet).with_retry_after(SECOND * short as u32))
            }
            _ => Ok(()),
        };
        *permits -= result.map_or(0, |()| cost as i64);
        Receipt::from(result).with_cost(cost)
    }

    async fn settle_async(&self, _: &Global, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        *self.permits.lock().unwrap() += receipt.cost() as i64 - cost as i64;
        Ok(())
    }

    async fn cancel_async(&self, key: &Global, receipt: Receipt) -> Result<(), Denied> {
        self.settle_async(key, receipt, 0).await
    }

    async fn pause_for_async(&self, _: &Global, _: Duration) -> Result<(), Denied> {
        unreachable!("a layer pauses nothing")
    }

    async fn resume_async(&self, _: &Global) -> Result<(), Denied> {
        unreachable!("a layer pauses nothing")
    }
}

#[tokio::test]
async fn a_receipt_with_no_balances_gives_no_limit_headers() {
    let service = RateLimitLayer::global(purse(3)).with_cost(|_| 2).layer(handler());
    for expected in ["200 |  |  | ", "429 | 1 |  | "] {
        assert_eq!(summary(&send(&service, to("/")).await), expected);
    }
}

#[tokio::test]
async fn a_refusal_is_a_503_if_its_reason_is_a_fault() {
    use Reason::*;
    let faults = [TooManyKeys, Unavailable, UnknownFormat, DamagedState, CannotWait];
    let excesses = [NotYet, ExceedsBurst, ZeroRate, QueueFull, BeyondHorizon, KeyTooLong];
    for (reasons, status) in [(&faults[..], 503), (&excesses[..], 429)] {
        for &reason in reasons {
            let down = || Purse { outage: Some(reason), ..Purse::default() };
            let response = send(&RateLimitLayer::global(down()).layer(handler()), to("/")).await;
            assert_eq!(summary(&response), format!("{status} |  |  | "), "{reason}");
            let paced = WaitLayer::global(down()).layer(handler()).oneshot(to("/")).await;
            assert_eq!(*paced.unwrap_err().downcast::<Denied>().unwrap(), reason.into());
        }
    }
}

#[test]
fn a_refund_gives_it_its_own_receipt_on_any_executor() {
    let purse = purse(5);
    let layer = RateLimitLayer::global(Arc::clone(&purse)).with_cost(|_| 2);
    for (is_refunded, left) in [(true, 5), (false, 3)] {
        let service = layer.clone().with_refund(move |_| is_refunded).layer(handler());
        assert_eq!(futures_executor::block_on(send(&service, to("/"))).status(), 200);
        assert_eq!(*purse.permits.lock().unwrap(), left);
    }
}

#[tokio::test]
async fn its_dry_run_charges_what_would_be_due_in_time() {
    let (purse, (sender, waits)) = (purse(1), channel());
    let layer = RateLimitLayer::global(Arc::clone(&purse)).with_max_wait(SECOND * 2);
    let layer = layer.with_dry_run(true).with_observer(move |decision| {
        assert_eq!(decision.key(), Some(&Global));
        sender.send(decision.denied().is_none().then(|| decision.waited().as_secs())).unwrap();
    });
    for _ in 0..4 {
        assert_eq!(send(&layer.layer(handler()), to("/")).await.status(), 200);
    }
    assert_eq!(Vec::from_iter(waits.try_iter()), [Some(0), Some(1), Some(2), None]);
    assert_eq!(*purse.permits.lock().unwrap(), -2);
}

#[tokio::test]
async fn it_is_given_the_requests_options_with_the_shorter_limit_on_the_wait() {
    let urgent = WaitOptions::new().with_priority(3);
    for (of_layer, of_request, expected) in [
        (None, None, 0),
        (Some(5), None, 5),
        (None, Some(2), 2),
        (Some(5), Some(2), 2),
        (Some(1), Some(2), 1),
    ] {
        let purse = purse(0);
        let options = of_request.map_or(urgent, |seconds| urgent.with_max_wait(SECOND * seconds));
        let mut layer = RateLimitLayer::global(purse.clone()).with_wait_options(move |_| options);
        if let Some(seconds) = of_layer {
            layer = layer.with_max_wait(SECOND * seconds);
        }
        send(&layer.layer(handler()), to("/")).await;
        let last = purse.options_seen.lock().unwrap().pop();
        assert_eq!(last, Some(urgent.with_max_wait(SECOND * expected)));
    }
}

/// Answers only without a future.
struct Immediate(RateLimiter<ManualClock>);

impl Limiter<Global> for Immediate {
    fn spend_now(&self, key: &Global, cost: u64, max_wait: Duration) -> Option<Receipt> {
        self.0.spend_now(key, cost, max_wait)
    }

    async fn spend_async(&self, _: &Global, _: u64, _: WaitOptions) -> Receipt {
        panic!("a request that does not wait made a future")
    }

    async fn settle_async(&self, _: &Global, _: Receipt, _: u64) -> Result<(), Denied> {
        unreachable!("a layer settles nothing")
    }

    async fn cancel_async(&self, key: &Global, receipt: Receipt) -> Result<(), Denied> {
        self.0.cancel_async(key, receipt).await
    }

    async fn pause_for_async(&self, _: &Global, _: Duration) -> Result<(), Denied> {
        unreachable!("a layer pauses nothing")
    }

    async fn resume_async(&self, _: &Global) -> Result<(), Denied> {
        unreachable!("a layer pauses nothing")
    }
}

#[tokio::test]
async fn a_request_that_does_not_wait_asks_for_no_future() {
    let limiter = || Immediate(RateLimiter::with_clock(quota("1/h"), ManualClock::new()));
    let layer = || RateLimitLayer::global(limiter());
    for (layer, statuses) in [
        (layer(), &[200, 429][..]),
        (layer().with_headers(|_, _| {}), &[200, 429]),
        (layer().with_refund(|_| true), &[200, 200]),
        (layer().with_dry_run(true), &[200, 200]),
        (layer().with_max_wait(SECOND), &[200]),
    ] {
        for status in statuses {
            assert_eq!(send(&layer.layer(handler()), to("/")).await.status(), *status);
        }
    }
    send(&layer().outgoing().layer(handler()), to("/")).await;
    send(&WaitLayer::global(limiter()).layer(handler()), to("/")).await;
}

#[test]
fn a_local_limiter_grants_a_new_key_with_no_future() {
    let (keyed, plans) = (KeyedLimiter::new(quota("1/h")).unwrap(), PlanLimiter::new());
    for is_granted in [true, false] {
        assert_eq!(keyed.spend_now(&7, 1, SECOND).is_some(), is_granted);
        assert_eq!(plans.spend_now(&(7, plan("1/h")), 1, SECOND).is_some(), is_granted);
    }
}

#[test]
fn a_refusal_that_it_makes_equals_only_one_that_holds_the_same() {
    let made = Denied::from(Reason::NotYet).with_retry_after(SECOND);
    let lone = RateLimiter::with_clock(quota("1/s"), ManualClock::new());
    assert_eq!(lone.try_acquire().and(lone.try_acquire()), Err(made));

    let (plans, plan) = (PlanLimiter::with_clock(ManualClock::new()), plan("9/s; 1/s"));
    let of_plan = plans.try_acquire(&7, &plan).and(plans.try_acquire(&7, &plan)).unwrap_err();
    assert_ne!(of_plan, made);
    assert_eq!(of_plan.with_retry_after(SECOND), of_plan);
    assert!(format!("{of_plan:?}").ends_with("quota_index: Some(1), is_fallback: false }"));
}
