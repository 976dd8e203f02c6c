use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, str};

use futures_util::future::join_all;

use super::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_decision_is_one_trip_and_a_key_lives_until_it_is_full() {
    let server = Server::start();
    let limiter = limiter(&server, "1/h burst 1000");
    for remaining in [999, 998] {
        assert_eq!(limiter.try_acquire("k").await.unwrap().remaining(), Some(remaining));
    }
    assert_eq!(server.round_trips(), 2);
    assert!((7_100..=7_200).contains(&server.query::<u64>(&["TTL", "tickbucket:test:k"])));

    self::limiter(&server, "1000/s").try_acquire("brief").await.unwrap();
    server::eventually(|| !server.query::<bool>(&["EXISTS", "tickbucket:test:brief"]));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_processes_share_one_burst() {
    const URL: &str = "TICKBUCKET_TEST_URL";
    if let Ok(url) = env::var(URL) {
        let limiter =
            RedisLimiter::new(&url, "test", quota("10/day")).unwrap().with_deadline(PATIENT);
        return eprint!("{}", passes(&limiter, "k", 10).await);
    }
    let server = Server::start();
    let children = [(); 3].map(|()| {
        let mut this_test = Command::new(env::current_exe().unwrap());
        this_test
            .args(["--ignored", "--nocapture", "three_processes_share_one_burst"])
            .env(URL, server.url());
        this_test.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let granted = children.map(|child| {
        str::from_utf8(&child.wait_with_output().unwrap().stderr).unwrap().parse::<u64>().unwrap()
    });
    assert_eq!(granted.iter().sum::<u64>(), 10);
    // Each is refused by the server at most once, and remembers that.
    assert!((12..=13).contains(&server.round_trips()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_remembered_refusal_knows_each_size_of_request_and_ends_on_time() {
    let server = Server::start();
    let hourly = limiter(&server, "1/h burst 5");
    hourly.try_acquire_n("k", 3).await.unwrap();
    for (permits, hours) in [(4, 2), (5, 3), (3, 1)] {
        let wait = hourly.try_acquire_n("k", permits).await.unwrap_err().retry_after().unwrap();
        assert!(wait <= HOUR * hours && wait > HOUR * hours - PATIENT, "{permits}: {wait:?}");
    }
    assert_eq!(server.round_trips(), 2);
    assert_eq!((passes(&hourly, "k", 10_000).await, server.round_trips()), (2, 5));

    let quick = limiter(&server, "20/s burst 1");
    for _ in 0..5 {
        if let Err(denied) = quick.try_acquire("quick").await {
            tokio::time::sleep(denied.retry_after().unwrap()).await;
            quick.try_acquire("quick").await.unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiting_is_never_early_and_a_queue_is_bounded() {
    let (server, start) = (Server::start(), Instant::now());
    let paced = limiter(&server, "50/s burst 1");
    assert!(
        join_all([(); 11].map(|()| paced.acquire_async("k", 1))).await.iter().all(Result::is_ok)
    );
    assert!(start.elapsed() >= Duration::from_millis(199));

    let later = limiter(&server, "1/h smooth burst 0");
    assert_eq!(later.try_acquire_n("later", 3).await.unwrap().waited(), Duration::ZERO);
    let denied = later.acquire_async_within("later", 1, HOUR * 2).await.unwrap_err();
    assert!(denied.reason() == Reason::NotYet && denied.retry_after() > Some(HOUR * 3 - PATIENT));

    let leaky = limiter(&server, "1/h leaky queue 2");
    leaky.try_acquire_n("leaky", 3).await.unwrap();
    let denied = leaky.acquire_async("leaky", 1).await.unwrap_err();
    assert!(denied.reason() == Reason::QueueFull && denied.retry_after() <= Some(HOUR));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_make_few_trips_and_no_extra_grant() {
    let server = Server::start();
    let fleet = [(); 2].map(|()| limiter(&server, "1/h burst 10000").with_batch(100, HOUR));
    // Many tasks on each, all of which find the batch empty together.
    let tasks = (0..50).map(|task| passes(&fleet[task % 2], "k", 1000));
    assert_eq!(join_all(tasks).await.iter().sum::<usize>(), 10_000);
    assert!(server.round_trips() <= 102, "{}", server.round_trips());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_saturated_key_makes_a_trip_for_each_batch_earned_and_a_batch_lapses() {
    let (server, start) = (Server::start(), Instant::now());
    let saturated = limiter(&server, "5000/s burst 200").with_batch(100, HOUR);
    let granted = passes(&saturated, "k", 200_000).await;
    let earned = 200.0 + 5000.0 * start.elapsed().as_secs_f64();
    assert!(granted as f64 <= earned && server.round_trips() as f64 <= earned / 100.0 + 3.0);

    let brief = limiter(&server, "1/h burst 10").with_batch(100, Duration::from_millis(1));
    brief.try_acquire("brief").await.unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert!((1..=4).contains(&passes(&brief, "brief", 20).await));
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

#[cfg(feature = "tower")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_gateways_share_a_limit_and_say_503_without_the_server() {
    use tickbucket::tower::{ClientAddress, RateLimitLayer};
    use tower::{Layer, ServiceExt, service_fn};

    let mut server = Server::start();
    let handler = service_fn(|_| async { Ok::<_, ()>(http::Response::new(())) });
    let gateways = [(); 3].map(|()| {
        RateLimitLayer::per_client(limiter(&server, "2/day"), ClientAddress::new()).layer(handler)
    });
    for (gateway, status, standing) in
        [(0, 200, ";r=1;t=43"), (1, 200, ";r=0;t=43"), (0, 429, ";r=0;t=43")]
    {
        let response = gateways[gateway].clone().oneshot(http::Request::new(())).await.unwrap();
        assert!(
            response.status() == status
                && response.headers()["ratelimit"].to_str().unwrap().contains(standing),
            "{response:?}"
        );
    }
    let global = RateLimitLayer::global(limiter(&server, "2/day")).layer(handler);
    assert_eq!(global.oneshot(http::Request::new(())).await.unwrap().status(), 200);
    assert!(server.query::<bool>(&["EXISTS", "tickbucket:test:global"]));
    server.stop();
    let response = gateways[2].clone().oneshot(http::Request::new(())).await.unwrap();
    assert!(response.status() == 503 && response.headers()["retry-after"] == "1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_crowd_larger_than_the_batch_does_not_queue_for_a_trip_each() {
    // Each trip in turn would run into the deadline, and so into the fallback.
    for (text, cost, granted) in
        [("1/h burst 10000", 1, 1000), ("1/h burst 5000", 10, 500), ("1e6/s burst 20", 10, 2)]
    {
        let server = Server::start();
        let limiter = limiter(&server, text).with_batch(10, HOUR);
        let answers = join_all(
            (0..1000).map(|_| tokio::task::unconstrained(limiter.try_acquire_n("k", cost))),
        )
        .await;
        let passed = answers.iter().flatten().count();
        assert!(
            (granted..=granted + 2).contains(&passed) && server.round_trips() <= 3,
            "{text}: {passed} in {}",
            server.round_trips()
        );
    }
}
