//! What a decision costs the server: one round trip, and one key that expires once it is full.

use std::process::{Command, Stdio};
use std::{env, str};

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
    assert!((7_100..=7_201).contains(&server.query::<u64>(&["TTL", "tickbucket:test:k"])));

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
async fn a_plan_is_one_trip_and_one_key_that_lives_until_all_of_it_is_full() {
    let server = Server::start();
    let (limiter, plan) = (plan_limiter(&server), plan("1/h burst 9; 3/day; 20GB/h"));
    assert_eq!(limiter.available("k", &plan).await, Ok(3));
    assert_eq!(server.query::<u64>(&["DBSIZE"]), 0);
    for remaining in [2, 1, 0] {
        assert_eq!(limiter.try_acquire("k", &plan).await.unwrap().remaining(), Some(remaining));
    }
    for _ in 0..1000 {
        assert_eq!(limiter.try_acquire("k", &plan).await.unwrap_err().quota_index(), Some(1));
    }
    assert_eq!((server.round_trips(), server.query::<u64>(&["DBSIZE"])), (5, 1));
    assert!((86_300..=86_401).contains(&server.query::<u64>(&["TTL", "tickbucket:test:k"])));

    // On the server's own clock, a day's window ends at midnight UTC.
    limiter.try_acquire("daily", &self::plan("5/day fixed")).await.unwrap();
    let [seconds, _]: [u64; 2] = server.query(&["TIME"]);
    let end = seconds + server.query::<u64>(&["TTL", "tickbucket:test:daily"]);
    assert!((end + 5) % 86_400 <= 10, "{end}");
}
