//! A server that stops, stalls, restarts or refuses writes.

use futures_util::future::join_all;
use tickbucket::redis::Fallback;
use tokio::time::{sleep, timeout};

use super::*;

const DEADLINE: Duration = Duration::from_millis(300);

/// Calls until the server answers again.
async fn recovers(limiter: &RedisLimiter, key: &str) {
    let call_until_answered = async {
        while !limiter.try_acquire(key).await.is_ok_and(|grant| !grant.is_fallback()) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENT, call_until_answered)
        .await
        .unwrap_or_else(|_| panic!("{:?}", limiter.last_failure()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_fallback_answers_while_the_server_is_stopped_or_stalled_and_then_gives_way() {
    for (fallback, granted) in
        [(Fallback::Refuse, 0), (Fallback::Allow, 200), (Fallback::Local(quota("3/h")), 3)]
    {
        for (stalls, batch) in [(false, 0), (true, 0), (true, 10)] {
            let mut server = Server::start();
            let limiter =
                limiter(&server, "1000/h").with_deadline(DEADLINE).with_batch(batch, HOUR);
            let limiter = limiter.with_fallback(fallback).unwrap();
            recovers(&limiter, "before").await;
            let failures = limiter.failures();

            if stalls {
                server.signal("STOP")
            } else {
                server.stop()
            }
            let mut grants = Vec::new();
            for _ in 0..4 {
                let calls = join_all((0..50).map(|_| limiter.try_acquire("during")));
                grants.extend(timeout(PATIENT, calls).await.unwrap().into_iter().filter_map(
                    |answer| {
                        let reason = answer.err().map(|denied| denied.reason());
                        assert_eq!(
                            reason == Some(Reason::Unavailable),
                            fallback == Fallback::Refuse
                        );
                        answer.ok()
                    },
                ));
            }
            assert!(
                grants.iter().all(|grant| grant.is_fallback()) && limiter.last_failure().is_some()
            );
            assert_eq!((grants.len(), limiter.failures() - failures), (granted, 200));

            if stalls {
                server.signal("CONT")
            } else {
                server.restart()
            }
            recovers(&limiter, "after").await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flushed_script_or_a_restart_between_calls_fails_no_call() {
    let mut server = Server::start();
    let limiter = limiter(&server, "5/h");
    assert_eq!(passes(&limiter, "k", 2).await, 2);
    server.query::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(passes(&limiter, "k", 9).await, 3);
    server.restart();
    assert_eq!((passes(&limiter, "other", 9).await, limiter.failures()), (5, 0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_absent_at_first_or_refuses_writes_is_named_and_outlasted() {
    let mut server = Server::start();
    server.stop();
    let limiter = limiter(&server, "100/h");
    assert_eq!(limiter.try_acquire("k").await.unwrap_err().reason(), Reason::Unavailable);
    assert!(limiter.last_failure().unwrap().contains("cannot connect"));
    server.restart();
    recovers(&limiter, "k").await;

    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(limiter.try_acquire("k").await.unwrap_err().reason(), Reason::Unavailable);
    assert!(limiter.last_failure().unwrap().contains("maxmemory"));
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    recovers(&limiter, "k").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_spreads_keys_whatever_their_braces_and_outlasts_a_node() {
    let mut nodes = Server::cluster();
    let urls = nodes.each_ref().map(Server::url);
    let fleet = [&urls[..1], &urls[1..]].map(|urls| {
        RedisLimiter::cluster(urls, "test", quota("3/h")).unwrap().with_deadline(PATIENT)
    });
    for key in (0..60).map(|n| format!("{{same}}{n}")) {
        assert_eq!(passes(&fleet[0], &key, 2).await + passes(&fleet[1], &key, 2).await, 3);
    }
    assert!(nodes.iter().all(|node| node.query::<u64>(&["DBSIZE"]) >= 10));

    // The keys of the other nodes go on, even if those have to be sent the script again.
    let limiter =
        RedisLimiter::cluster(&urls, "test", quota("1000/h")).unwrap().with_deadline(DEADLINE);
    recovers(&limiter, "first").await;
    let keys = nodes.each_ref().map(|node| node.query::<String>(&["RANDOMKEY"]));
    let keys = keys
        .map(|name| name.replace("tickbucket:test:", "").replace("%7B", "{").replace("%7D", "}"));
    nodes[0].query::<()>(&["SCRIPT", "FLUSH"]);
    nodes[2].stop();
    assert_eq!(limiter.try_acquire(&keys[2]).await.unwrap_err().reason(), Reason::Unavailable);
    recovers(&limiter, &keys[0]).await;
    nodes[2].restart();
    recovers(&limiter, &keys[2]).await;
}
