//! Headers that the user writes from a decision's balances.

use std::collections::hash_map::DefaultHasher;
use std::hash::BuildHasherDefault;

use http::HeaderMap;
use tickbucket::tower::Decision;

use super::*;

fn with_balances(decision: &Decision<'_>, headers: &mut HeaderMap) {
    for balance in decision.balances() {
        headers.append("left", balance.remaining().into());
        headers.append("full-in", balance.full_after().as_secs().into());
    }
}

/// The status, and every header.
fn all_of<B>(response: &Response<B>) -> String {
    let line = |(name, value)| format!(" {name}={}", http::HeaderValue::to_str(value).unwrap());
    let mut lines: Vec<_> = response.headers().iter().map(line).collect();
    lines.sort();
    format!("{}{}", response.status().as_u16(), lines.concat())
}

/// Each local limiter, on each of the two paths by which a layer decides.
fn layers(text: &str) -> impl Iterator<Item = RateLimitLayer> {
    [Duration::ZERO, Duration::from_millis(1)].into_iter().flat_map(move |max_wait| {
        let keyed = KeyedLimiter::with_clock(quota(text), ManualClock::new()).unwrap();
        let keyed = keyed.with_hasher(BuildHasherDefault::<DefaultHasher>::default());
        [global(text).0, RateLimitLayer::keyed(keyed, |_| ()), planned(text).0]
            .map(|layer| layer.with_max_wait(max_wait))
    })
}

#[tokio::test]
async fn own_headers_replace_the_standard_ones_and_retry_after_stays() {
    for layer in layers("5/5h") {
        let service = layer.with_cost(|_| 2).with_headers(with_balances).layer(handler());
        for expected in [
            "200 full-in=7200 left=3",
            "200 full-in=14400 left=1",
            "429 full-in=14400 left=1 retry-after=3600",
        ] {
            assert_eq!(all_of(&send(&service, to("/")).await), expected);
        }
    }
}

#[tokio::test]
async fn a_function_that_writes_nothing_leaves_only_retry_after() {
    for layer in layers("1/h") {
        let service = layer.with_headers(|_, _| {}).layer(handler());
        for expected in ["200", "429 retry-after=3600"] {
            assert_eq!(all_of(&send(&service, to("/")).await), expected);
        }
    }
}

#[tokio::test]
async fn balances_are_there_for_a_function_that_first_asks_at_a_refusal() {
    let layer = planned("1/h; 9/day fixed").0.with_headers(|decision, headers| {
        if decision.denied().is_some() {
            with_balances(decision, headers);
        }
    });
    let refused = "429 full-in=3600 full-in=86400 left=0 left=8 retry-after=3600";
    for expected in ["200", refused, refused] {
        assert_eq!(all_of(&send(&layer.layer(handler()), to("/")).await), expected);
    }
}

#[tokio::test]
async fn own_headers_do_not_see_a_refund_and_leave_the_handlers_own() {
    let inner = service_fn(|_| async { Response::builder().header("full-in", "mine").body(()) });
    for layer in layers("2/h") {
        let service = layer.with_refund(|_| true).with_headers(with_balances).layer(inner);
        for _ in 0..3 {
            assert_eq!(all_of(&send(&service, to("/")).await), "200 full-in=mine left=1");
        }
    }
}

#[tokio::test]
async fn a_dry_run_and_an_exempt_request_get_no_own_headers() {
    let layer = || global("1/h").0.with_headers(|_, _| panic!("nobody would be sent these"));
    for layer in [layer().with_dry_run(true), layer().with_exemption(|_| true)] {
        for _ in 0..2 {
            assert_eq!(all_of(&send(&layer.layer(handler()), to("/")).await), "200");
        }
    }
    assert!(layer().outgoing().layer(handler()).oneshot(to("/")).await.is_ok());
}
