//! Several quotas in one layer.

use std::sync::Arc;

use super::*;

#[tokio::test]
async fn refused_requests_are_not_charged_to_the_day() {
    let service = planned("1000/day; 10/s").0.layer(handler());
    let mut served = 0;
    for _ in 0..200 {
        served += u32::from(send(&service, to("/")).await.status() == 200);
    }
    assert_eq!(served, 10);
    assert_eq!(
        summary(&send(&service, to("/")).await),
        "429 | 1 | \"default-1\";r=990;t=87;a=990;w=87, \"default-2\";r=0;t=1;a=0;w=1 \
        | \"default-1\";q=1000;w=86400, \"default-2\";q=10;w=1"
    );
}

#[tokio::test]
async fn retry_after_is_when_every_quota_will_pass() {
    for text in ["2/h; 1/s", "1/s; 2/h"] {
        let (layer, clock) = planned(text);
        let service = layer.layer(handler());
        for (at_seconds, expected) in [
            (0, "200 |  |"),
            (1, "200 |  |"),
            (1, "429 | 1799 |"),
            (1799, "429 | 1 |"),
            (1800, "200 |  |"),
        ] {
            clock.set(Duration::from_secs(at_seconds));
            let found = summary(&send(&service, to("/")).await);
            assert!(found.starts_with(expected), "{text} at {at_seconds} s: {found}");
        }
    }
}

#[tokio::test]
async fn the_request_picks_its_key_and_its_plan() {
    let limiter = Arc::new(PlanLimiter::with_clock(ManualClock::new()));
    let (free, paid) = (plan("2/day fixed"), plan("5/day fixed"));
    let layer = RateLimitLayer::keyed(Arc::clone(&limiter), move |request| {
        let plan = if request.uri.query() == Some("paid") { &paid } else { &free };
        (request.uri.path().to_owned(), plan.clone())
    });
    let service = layer.layer(handler());
    for (uri, status, left, allowance) in [
        ("/a", 200, 1, 2),
        ("/a", 200, 0, 2),
        ("/a", 429, 0, 2),
        ("/b?paid", 200, 4, 5),
        ("/a?paid", 200, 2, 5),
        ("/a", 429, 0, 2),
    ] {
        let found = summary(&send(&service, to(uri)).await);
        let fields =
            format!(r#"r={left};t=86400;a={left};w=86400 | "default";q={allowance};w=86400"#);
        assert!(
            found.starts_with(&status.to_string()) && found.ends_with(&fields),
            "{uri}: {found}"
        );
    }
    assert_eq!(limiter.len(), 2);
}

#[tokio::test]
async fn each_of_many_plans_is_described_as_itself() {
    let layer = RateLimitLayer::keyed(PlanLimiter::with_clock(ManualClock::new()), |request| {
        let text = &request.uri.path()[1..];
        (text.to_owned(), plan(text))
    });
    let service = layer.layer(handler());
    for permits in (1..300).chain(1..300) {
        let found = summary(&send(&service, to(&format!("/{permits}/h"))).await);
        assert!(found.ends_with(&format!(";q={permits};w=3600")), "{found}");
    }
}

#[tokio::test]
async fn items_are_numbered_after_the_name_and_an_unlimited_quota_has_none() {
    let layer = planned("3/s; unlimited; 9/min").0.with_name("a\", b").unwrap();
    let found = summary(&send(&layer.layer(handler()), to("/")).await);
    assert_eq!(
        found,
        r#"200 |  | "a\", b-1";r=2;t=1;a=2;w=1, "a\", b-3";r=8;t=7;a=8;w=7 | "a\", b-1";q=3;w=1, "a\", b-3";q=9;w=60"#
    );
}
