//! What the header fields say, and when they are left out.

use std::sync::Arc;

use super::*;

async fn answered_with(layer: &RateLimitLayer, status: u16, fields: &[(&str, &str)]) -> String {
    let start = Response::builder().status(status);
    let response = fields.iter().fold(start, |start, (name, value)| start.header(*name, *value));
    let response = response.body(()).unwrap();
    let inner = service_fn(move |_| std::future::ready(Ok::<_, Infallible>(response.clone())));
    summary(&send(&layer.layer(inner), to("/")).await)
}

#[tokio::test]
async fn a_policy_is_given_as_its_author_wrote_it() {
    let made = Quota::at_most(60, Duration::from_secs(60), 10).unwrap().to_string();
    assert_eq!(made, "at most 60/min burst 10");
    for (text, ending) in [(&*made, "q=60;w=60"), ("1000/day fixed", "q=1000;w=86400")] {
        for layer in [global(text).0, planned(text).0, per_client(text, ClientAddress::new())] {
            let found = summary(&send(&layer.layer(handler()), request("192.0.2.1", &[])).await);
            assert!(found.ends_with(ending), "{text}: {found}");
        }
    }
}

#[tokio::test]
async fn a_number_is_cut_to_the_fifteen_digits_that_a_field_may_have() {
    let found = answered_with(&global("1e15/h burst 1").0, 200, &[]).await;
    assert!(found.ends_with(";q=999999999999999;w=3600"), "{found}");
}

#[tokio::test]
async fn the_policy_follows_a_change_of_quota() {
    let one = Arc::new(RateLimiter::with_clock(quota("5/s"), ManualClock::new()));
    let each = Arc::new(KeyedLimiter::with_clock(quota("5/s"), ManualClock::new()).unwrap());
    let layers =
        [RateLimitLayer::global(Arc::clone(&one)), RateLimitLayer::keyed(Arc::clone(&each), |_| 7)];
    for permits in 5..50 {
        for layer in &layers {
            let found = answered_with(layer, 200, &[]).await;
            assert!(found.ends_with(&format!(";q={permits};w=1")), "{found}");
        }
        one.set_rate(f64::from(permits + 1)).unwrap();
        each.set_rate(f64::from(permits + 1)).unwrap();
    }
}

#[tokio::test]
async fn a_client_that_sends_only_a_in_w_is_never_refused_and_gets_the_burst_each_second() {
    for (text, expected) in [("100/s burst 5", 50), ("100/s", 1000)] {
        let (layer, clock) = global(text);
        let (service, mut served) = (layer.layer(handler()), 0);
        while clock.elapsed() < Duration::from_secs(10) {
            let response = send(&service, to("/")).await;
            assert_eq!(response.status(), 200);
            served += 1;
            if let Some((_, seconds)) =
                response.headers()["ratelimit"].to_str().unwrap().split_once(";a=0;w=")
            {
                clock.advance(Duration::from_secs(seconds.parse().unwrap()));
            }
        }
        assert_eq!(served, expected, "{text}");
    }
}

#[tokio::test]
async fn a_policy_that_the_response_already_names_is_not_named_again() {
    for (field, value, is_named) in [
        ("ratelimit-policy", "default;q=1", true),
        ("ratelimit-policy", r#""other";q=1, "default";q=1"#, true),
        ("ratelimit", r#"other;r=1 ,  default;r=1"#, true),
        ("ratelimit-policy", r#""default-2";q=1"#, false),
        ("ratelimit-policy", r#""a\", default;b";q=1"#, false),
        ("ratelimit-policy", r#"other;note="a, default;q=1""#, false),
    ] {
        let found = answered_with(&global("9/s").0, 200, &[(field, value)]).await;
        assert!(found.contains(value), "{found}");
        for ours in [r#""default";q=9;"#, r#""default";r=8;"#] {
            assert_eq!(found.contains(ours), !is_named, "{found}");
        }
    }
    let inner = [("ratelimit-policy", "default-1;q=1")];
    assert_eq!(
        answered_with(&planned("3/s; 9/s").0, 200, &inner).await,
        r#"200 |  | "default-2";r=8;t=1;a=8;w=1 | default-1;q=1, "default-2";q=9;w=1"#
    );
}

#[tokio::test]
async fn a_redirect_is_charged_and_carries_no_limits() {
    let layer = global("9/s").0;
    for status in [301, 302, 303, 307, 308] {
        assert_eq!(answered_with(&layer, status, &[]).await, format!("{status} |  |  | "));
    }
    assert!(answered_with(&layer, 304, &[]).await.contains(";r=3;"));
}

#[tokio::test]
async fn a_grpc_refusal_has_the_type_of_its_request_and_no_more_of_its_text() {
    let service = global("0/s").0.layer(handler());
    for (sent, expected) in [
        ("application/grpc", Some("application/grpc")),
        ("application/grpc+json", Some("application/grpc+json")),
        ("application/grpc-web", Some("application/grpc-web")),
        ("Application/GRPC-Web-Text+proto; a=b", Some("application/grpc-web-text+proto")),
        ("application/grpc+x,text/html", Some("application/grpc+x")),
        ("application/grpcx", None),
        ("application/json", None),
    ] {
        let with_method = |method| Request::builder().method(method).header("content-type", sent);
        assert_eq!(send(&service, with_method("GET").body(()).unwrap()).await.status(), 429);
        let response = send(&service, with_method("POST").body(()).unwrap()).await;
        let field = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(field("content-type"), expected);
        assert_eq!(field("grpc-status"), expected.and(Some("8")), "{sent}");
        assert_eq!(response.status(), expected.map_or(429, |_| 200), "{sent}");
    }
}

#[cfg(feature = "calendar")]
#[tokio::test]
async fn a_month_has_no_length_in_the_policy_and_ends_when_the_calendar_says() {
    let (layer, clock) = planned("5000/month fixed");
    clock.set(Duration::from_secs(31 * 86_400));
    let until_march = 28 * 86_400;
    assert_eq!(
        summary(&send(&layer.layer(handler()), to("/")).await),
        format!(
            r#"200 |  | "default";r=4999;t={until_march};a=4999;w={until_march} | "default";q=5000"#
        )
    );
}

#[tokio::test]
async fn headers_say_where_the_client_stands_and_round_up() {
    let (layer, clock) = global("40/min burst 2");
    let service = layer.layer(handler());
    for (advance_ms, expected) in [
        (0, r#"200 |  | "default";r=1;t=2;a=1;w=2"#),
        (0, r#"200 |  | "default";r=0;t=2;a=0;w=2"#),
        (0, r#"429 | 2 | "default";r=0;t=2;a=0;w=2"#),
        (1499, r#"429 | 1 | "default";r=0;t=1;a=0;w=1"#),
        (1, r#"200 |  | "default";r=0;t=2;a=0;w=2"#),
    ] {
        clock.advance(Duration::from_millis(advance_ms));
        let response = send(&service, Request::new(())).await;
        assert_eq!(summary(&response), format!(r#"{expected} | "default";q=40;w=60"#));
        assert_eq!(response.body().is_empty(), response.status() == 429);
    }
}

#[tokio::test]
async fn every_quota_has_a_policy_in_whole_numbers() {
    for (text, ending) in [
        ("2.5/s", "q=2;w=1"),
        ("0.25/s", "q=1;w=4"),
        ("5/100ms", "q=50;w=1"),
        ("7/day", "q=7;w=86400"),
        ("1e12/s", "q=1000000000000;w=1"),
        ("0/min", r#"429 |  | "default";r=0;a=0 | "default";q=0;w=60"#),
        ("unlimited", "200 |  |  | "),
    ] {
        let found = summary(&send(&global(text).0.layer(handler()), Request::new(())).await);
        assert!(found.ends_with(ending), "{text}: {found}");
    }
}

#[tokio::test]
async fn stacked_layers_each_name_their_policy_once_and_a_name_stays_text() {
    let named = |text, name| global(text).0.with_name(name).unwrap();
    let stack = named("3/s", "Inner")
        .layer(named("9/s", r#" a";q=1\ "#).layer(named("1/s", "inner").layer(handler())));
    let policies = summary(&send(&stack, Request::new(())).await);
    assert!(policies.ends_with(r#"| "inner";q=1;w=1, "a\";q=1\\";q=9;w=1"#), "{policies}");
    for name in ["", "a\r\nb: c", "é", &"x".repeat(65)] {
        assert!(global("1/s").0.with_name(name).unwrap_err().to_string().contains("ASCII"));
    }
}
