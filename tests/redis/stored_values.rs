//! The names and the formats of stored values, and values that cannot be read.

use super::*;

const NAME: &str = "tickbucket:test:k";

fn stored(server: &Server) -> Vec<u8> {
    server.query(&["GET", NAME])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_verb_writes_a_quota_that_the_first_format_holds_in_that_format() {
    let server = Server::start();
    for text in ["1/h burst 10", "at most 60/h burst 10", "1/h leaky queue 9"] {
        let limiter = limiter(&server, text);
        limiter.reset("k").await.unwrap();
        limiter.try_acquire("k").await.unwrap();
        assert!(stored(&server).starts_with(b"tb1 "));
        limiter.charge("k", 3).await.unwrap();
        assert!(stored(&server).starts_with(b"tb1 "));
        limiter.refund("k", 1).await.unwrap();
        assert!(stored(&server).starts_with(b"tb1 "));
    }
    let plans = plan_limiter(&server);
    for (text, version) in [("10/h", "tb1 "), ("10/h fixed", "tb2 "), ("10/h; 20/day", "tb2 ")] {
        plans.reset("k").await.unwrap();
        plans.try_acquire("k", &plan(text)).await.unwrap();
        assert!(stored(&server).starts_with(version.as_bytes()), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quota_and_a_plan_that_holds_it_share_one_limit_during_a_rollout() {
    let server = Server::start();
    for text in ["10/h", "1/h burst 10", "at most 60/h burst 10"] {
        let (lone, plans) = (limiter(&server, text), plan_limiter(&server));
        let (plan, mut passed) = (plan(&format!("{text}; 1000/day")), 0);
        for _ in 0..10 {
            passed += passes(&lone, text, 1).await;
            passed += usize::from(plans.try_acquire(text, &plan).await.is_ok());
        }
        assert_eq!((passed, plans.failures()), (10, 0), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_value_that_cannot_be_read_fails_every_verb_and_is_left_until_a_reset() {
    let server = Server::start();
    let (limiter, plan) = (plan_limiter(&server), plan("10/h; 20/day fixed"));
    limiter.try_acquire("k", &plan).await.unwrap();
    let good = stored(&server);
    let with =
        |at: usize, number: f64| [&good[..at], &number.to_le_bytes()[..], &good[at + 8..]].concat();
    for (value, reason) in [
        (b"hello".to_vec(), Reason::DamagedState),
        (b"tb1 1 2 3".to_vec(), Reason::DamagedState),
        (b"tb1 1 nan 3 4".to_vec(), Reason::DamagedState),
        (with(4, f64::NAN), Reason::DamagedState),
        (with(22, 0.0), Reason::DamagedState),
        (with(good.len() - 8, -1.0), Reason::DamagedState),
        (good[..good.len() - 1].to_vec(), Reason::UnknownFormat),
        (b"tb3 x".to_vec(), Reason::UnknownFormat),
    ] {
        redis::cmd("SET").arg(NAME).arg(&value).exec(&mut server.connection()).unwrap();
        let refusals = [
            limiter.try_acquire("k", &plan).await.unwrap_err(),
            limiter.charge("k", &plan, 1).await.unwrap_err(),
            limiter.refund("k", &plan, 1).await.unwrap_err(),
            limiter.available("k", &plan).await.unwrap_err(),
        ];
        assert_eq!(refusals.map(|denied| denied.reason()), [reason; 4], "{value:?}");
        assert_eq!(stored(&server), value);
    }
    limiter.reset("k").await.unwrap();
    assert_eq!((limiter.available("k", &plan).await, limiter.failures()), (Ok(10), 0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn names_and_keys_are_data() {
    let server = Server::start();
    let pairs: [(&str, &[u8]); 7] = [
        ("a", b"b:c"),
        ("a:b", b"c"),
        ("a", b"{x}"),
        ("a", b"%7Bx%7D"),
        ("a", b""),
        ("a", b"\xff \r\nFLUSHALL"),
        ("{a}", b""),
    ];
    for expected in [true, false] {
        for (name, key) in pairs {
            let limiter =
                RedisLimiter::new(&format!(" {}\n", server.url()), name, quota("1/h")).unwrap();
            assert_eq!(
                limiter.with_deadline(PATIENT).try_acquire(key).await.is_ok(),
                expected,
                "{name} {key:?}"
            );
        }
    }
    assert!(server.query::<bool>(&["EXISTS", "tickbucket:a:%7Bx%7D"]));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_first_format_opens_and_anything_else_is_an_error_that_changes_nothing() {
    let server = Server::start();
    let (limiter, name) = (limiter(&server, "1/h burst 10"), "tickbucket:test:k");
    let [seconds, _]: [u64; 2] = server.query(&["TIME"]);
    // Seven permits short, as written under 24 a day.
    server.query::<()>(&["SET", name, &format!("tb1 {seconds}000000 604800000000 86400000000 24")]);
    assert_eq!(limiter.try_acquire("k").await.unwrap().remaining(), Some(2));

    let damaged = [
        "",
        "hello",
        "tb1 1 2 3",
        "tb1 1 nan 3 4",
        "tb1 1 -2 3 4",
        "tb1 1 2 0 4",
        "tb1 1 2 3 inf",
        "tb1 1 1e300 3 4",
        "tb1 99999999999999999 2 3 4",
    ];
    for (value, reason) in damaged
        .map(|value| (value, Reason::DamagedState))
        .into_iter()
        .chain([("tb2 x", Reason::UnknownFormat)])
    {
        server.query::<()>(&["SET", name, value]);
        let denied = limiter.try_acquire("k").await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (reason, None), "{value}");
        assert_eq!(server.query::<String>(&["GET", name]), value);
    }
    server.query::<()>(&["LPUSH", "tickbucket:test:list", "x"]);
    assert_eq!(
        (limiter.try_acquire("list").await.unwrap_err().reason(), limiter.failures()),
        (Reason::DamagedState, 0)
    );
}
