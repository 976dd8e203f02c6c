//! A cluster whose nodes fail, and whose slots move.

use std::pin::pin;
use std::time::Instant;

use tokio::time::{sleep, timeout};

use super::server::eventually;
use super::*;

fn on_cluster(nodes: &[Server]) -> RedisLimiter {
    let urls: Vec<_> = nodes.iter().map(Server::url).collect();
    RedisLimiter::cluster(&urls, "test", quota("1000/day")).unwrap()
}

fn slot_of(node: &Server, key: &str) -> u16 {
    node.query(&["CLUSTER", "KEYSLOT", &format!("tickbucket:test:{key}")])
}

/// A key of each node.
fn keys_of(nodes: &[Server; 3]) -> [String; 3] {
    [0..5461, 5461..10_923, 10_923..16_384].map(|slots| {
        (0..).map(|n| format!("k{n}")).find(|key| slots.contains(&slot_of(&nodes[0], key))).unwrap()
    })
}

fn id_of(node: &Server) -> String {
    node.query(&["CLUSTER", "MYID"])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_masters_keys_work_soon_after_its_replica_is_promoted() {
    let (nodes, replica) = (Server::cluster(), Server::node());
    let (keys, replica_id) = (keys_of(&nodes), id_of(&replica));
    for node in nodes.iter().chain([&replica]) {
        node.query::<()>(&["CONFIG", "SET", "cluster-node-timeout", "1500"]);
        node.query::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    }
    nodes.iter().for_each(|node| node.meet(&replica));
    let master_id = id_of(&nodes[0]);
    let mut follow = redis::cmd("CLUSTER");
    follow.arg("REPLICATE").arg(&master_id);
    eventually(|| follow.exec(&mut replica.connection()).is_ok());
    eventually(|| {
        let knows = |node: &Server| {
            let known = node.query::<Vec<String>>(&["CLUSTER", "REPLICAS", &master_id]);
            known.concat().contains(&replica_id)
        };
        nodes.iter().all(knows) && replica.info::<String>("master_link_status") == "up"
    });
    // Each knows only of the master that will fail.
    let (brisk, patient) =
        (on_cluster(&nodes[..1]), on_cluster(&nodes[..1]).with_deadline(PATIENT));
    for key in &keys {
        time_until_granted(&brisk, key).await;
    }
    patient.try_acquire_n(&keys[0], 100).await.unwrap();
    eventually(|| {
        replica.info::<u64>("slave_repl_offset") == nodes[0].info::<u64>("master_repl_offset")
    });

    nodes[0].signal("STOP");
    let promotion = async {
        let start = Instant::now();
        while replica.info::<String>("role") != "master" {
            assert!(start.elapsed() < PATIENT);
            sleep(Duration::from_millis(20)).await;
        }
        Instant::now()
    };
    let retried = async { (time_until_granted(&brisk, &keys[0]).await, Instant::now()).1 };
    // A call that was sent to the silent master stays there, but has the next calls sent to the new one.
    let mut stuck = pin!(patient.try_acquire(&keys[0]));
    let later = async {
        loop {
            if let Ok(Ok(grant)) = timeout(SECOND, patient.try_acquire(&keys[0])).await {
                break (grant, Instant::now());
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    let (promoted, retried, (grant, waited)) = tokio::select! {
        biased;
        answer = &mut stuck => panic!("{answer:?}"),
        all = async { tokio::join!(promotion, retried, later) } => all,
    };
    assert!(retried.max(waited) - promoted < Duration::from_secs(5));
    assert!(grant.remaining() < Some(900));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_stalled_seed_fails_only_its_own_keys_and_gets_the_whole_deadline() {
    let nodes = Server::cluster();
    let keys = keys_of(&nodes);
    let patient = on_cluster(&nodes).with_deadline(Duration::from_secs(10));
    patient.try_acquire(&keys[0]).await.unwrap();
    nodes[0].signal("STOP");

    let brisk = on_cluster(&nodes).with_deadline(Duration::from_millis(1500));
    let unconnected = on_cluster(&nodes[..1]).with_deadline(PATIENT);
    let meanwhile = async {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(3) {
            let answers = tokio::join!(
                brisk.try_acquire(&keys[0]),
                brisk.try_acquire(&keys[1]),
                brisk.try_acquire(&keys[2])
            );
            assert_eq!(answers.0.unwrap_err().reason(), Reason::Unavailable);
            assert!(answers.1.is_ok() && answers.2.is_ok(), "{:?}", brisk.last_failure());
            sleep(Duration::from_millis(50)).await;
        }
        nodes[0].signal("CONT");
    };
    let (late, first, ()) =
        tokio::join!(patient.try_acquire(&keys[0]), unconnected.try_acquire(&keys[0]), meanwhile);
    assert!(late.is_ok() && first.is_ok(), "{:?}", patient.last_failure());
    time_until_granted(&brisk, &keys[0]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_plan_is_one_trip_on_a_cluster_and_follows_a_slot_that_moves() {
    let nodes = Server::cluster();
    let limiter =
        RedisPlanLimiter::cluster(&[nodes[1].url()], "test").unwrap().with_deadline(PATIENT);
    let plan = plan("9/h; 100/day");
    for key in 0..200 {
        limiter.try_acquire(format!("é{key}"), &plan).await.unwrap();
    }
    let was_redirected =
        |node: &Server| node.query::<String>(&["INFO", "errorstats"]).contains("MOVED");
    assert_eq!(nodes.iter().map(Server::round_trips).sum::<u64>(), 200);
    assert!(!nodes.iter().any(was_redirected));

    let ([key, ..], [from, to, _]) = (keys_of(&nodes), &nodes);
    let (slot, name) = (slot_of(from, &key).to_string(), format!("tickbucket:test:{key}"));
    let remaining = async || limiter.try_acquire(&key, &plan).await.unwrap().remaining().unwrap();
    assert_eq!(remaining().await, 8);
    to.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id_of(from)]);
    from.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id_of(to)]);
    to.query::<()>(&["SCRIPT", "FLUSH"]);
    from.query::<()>(&["MIGRATE", "127.0.0.1", &to.port().to_string(), &name, "0", "5000"]);
    assert_eq!(remaining().await, 7);
    for node in [to, from] {
        node.query::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &id_of(to)]);
    }
    assert_eq!((remaining().await, was_redirected(from)), (6, true));

    // Once the slots have been surveyed, the old node is left alone.
    for attempt in 0.. {
        from.query::<()>(&["CONFIG", "RESETSTAT"]);
        assert_eq!(limiter.available(&key, &plan).await, Ok(6));
        if !was_redirected(from) {
            break;
        }
        assert!(attempt < 100);
        sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(limiter.failures(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_limiter_for_one_server_that_meets_a_cluster_says_to_use_cluster() {
    let nodes = Server::cluster();
    let ([own, other, _], limiter) = (keys_of(&nodes), limiter(&nodes[0], "5/h"));
    assert_eq!(limiter.try_acquire(&other).await.unwrap_err().reason(), Reason::Unavailable);
    assert!(limiter.last_failure().unwrap().contains("make the limiter with `cluster`"));
    limiter.try_acquire(&own).await.unwrap();
}

#[test]
fn a_seed_that_is_not_an_address_is_refused_without_its_password() {
    let connect =
        |_, _| std::future::pending::<redis::RedisResult<redis::aio::ConnectionManager>>();
    let new = |seeds: &[&str]| RedisPlanLimiter::from_cluster_connector(seeds, connect, "test");
    for seed in ["host", ":6379", "host:99999", "rediss://u:secret@host:6379", "a:1,b:2"] {
        let error = new(&[seed]).unwrap_err().to_string();
        assert!(error.contains("host:port") && !error.contains("secret"), "{seed}");
    }
    assert!(new(&[]).is_err() && new(&[" host:6379\n", "[::1]:6379"]).is_ok());
}
