//! The user's own connections, and logins.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use redis::cluster::ClusterClient;
use redis::{Client, TlsCertificates};

use super::server::{eventually, free_port};
use super::*;

#[path = "recipes/cluster_tls.rs"]
mod cluster_tls;
#[path = "recipes/sentinel.rs"]
mod sentinel;

const MANUAL: &str = include_str!("../../docs/redis-connections.md");

fn add_the_manuals_user(server: &Server) {
    let rule = MANUAL.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    server.query::<()>(&rule.split(' ').collect::<Vec<_>>());
}

#[test]
fn the_recipes_that_are_tested_are_the_manuals() {
    for recipe in [include_str!("recipes/sentinel.rs"), include_str!("recipes/cluster_tls.rs")] {
        assert!(MANUAL.contains(recipe), "the manual lacks this code:\n{recipe}");
    }
}

/// Makes a key and a certificate for `subject`, such as `IP:127.0.0.1`, and gives their paths.
fn certify(server: &Server, subject: &str) -> (String, String) {
    let (key, certificate) = (server.file("key.pem"), server.file("certificate.pem"));
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1".split(' '));
    openssl.args(["-subj", "/CN=test", "-addext", &format!("subjectAltName={subject}")]);
    openssl.args(["-addext", "basicConstraints=CA:FALSE", "-keyout", &key, "-out", &certificate]);
    assert!(openssl.output().unwrap().status.success());
    (key, certificate)
}

fn replica_of(master: &Server) -> Server {
    master.query::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let replica = Server::start_with(&["--replicaof", "127.0.0.1", &master.port().to_string()]);
    eventually(|| replica.info::<String>("master_link_status") == "up");
    replica
}

fn wait_for_copy(master: &Server, replica: &Server) {
    let value = |server: &Server| server.query::<Option<Vec<u8>>>(&["GET", "tickbucket:test:k"]);
    eventually(|| value(master) == value(replica));
}

/// A limiter that connects to whatever URL is in the cell.
fn following(url: &Arc<Mutex<String>>) -> RedisLimiter {
    let url = Arc::clone(url);
    let connect = move || {
        let client = Client::open(url.lock().unwrap().as_str());
        async { client?.get_multiplexed_async_connection().await }
    };
    RedisLimiter::from_connector(connect, "test", quota("10/day")).unwrap().with_deadline(PATIENT)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_manuals_sentinel_recipe_and_user_lead_to_the_new_master_when_the_old_one_goes_silent()
{
    let master = Server::start();
    let (replica, settings) = (replica_of(&master), master.file("sentinel.conf"));
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1", master.port());
    fs::write(&settings, format!("{monitor}\nsentinel down-after-milliseconds main 1500\n"))
        .unwrap();
    let sentinel = Server::start_with(&[&settings, "--sentinel"]);
    eventually(|| sentinel.info::<String>("master0").contains("slaves=1"));

    [&master, &replica].into_iter().for_each(add_the_manuals_user);
    let sentinels = vec![sentinel.url()];
    let connect = move || sentinel::connect_to_master(sentinels.clone());
    let limiter = RedisLimiter::from_connector(connect, "test", quota("1000/day")).unwrap();
    time_until_granted(&limiter, "first").await;
    limiter.try_acquire_n("k", 997).await.unwrap();
    wait_for_copy(&master, &replica);

    master.signal("STOP");
    time_until_granted(&limiter, "other").await;
    assert_eq!(replica.info::<String>("role"), "master");
    assert_eq!(passes(&limiter, "k", 9).await, 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_demoted_master_or_a_new_password_fails_no_call() {
    let old = Server::start();
    let (new, url) = (replica_of(&old), Arc::new(Mutex::new(old.url())));
    let limiter = following(&url);
    assert_eq!(passes(&limiter, "k", 2).await, 2);
    wait_for_copy(&old, &new);

    new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]);
    for password in ["first", "second"] {
        new.query::<()>(&[
            "ACL",
            "SETUSER",
            "app",
            "reset",
            "on",
            &format!(">{password}"),
            "~*",
            "+@all",
        ]);
        new.query::<()>(&["CLIENT", "KILL", "USER", "app"]);
        *url.lock().unwrap() = new.url().replace("//", &format!("//app:{password}@"));
        assert_eq!(passes(&limiter, "k", 2).await, 2);
    }
    assert_eq!((limiter.available("k").await, limiter.failures()), (Ok(4), 0));
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn tls_works_with_the_users_own_roots_and_a_stranger_is_refused() {
    let server = Server::start();
    let (key, certificate) = certify(&server, "IP:127.0.0.1");
    let port = free_port().to_string();
    for (setting, value) in [
        ("tls-key-file", key.as_str()),
        ("tls-cert-file", &certificate),
        ("tls-auth-clients", "no"),
        ("tls-port", &port),
    ] {
        server.query::<()>(&["CONFIG", "SET", setting, value]);
    }

    let url = format!("rediss://127.0.0.1:{port}");
    let roots =
        TlsCertificates { client_tls: None, root_cert: Some(fs::read(certificate).unwrap()) };
    let client = Client::build_with_tls(url.as_str(), roots).unwrap();
    let manager = client.get_connection_manager().await.unwrap();
    let trusting = RedisLimiter::from_connection(manager, "test", quota("3/h")).unwrap();
    assert_eq!(passes(&trusting.with_deadline(PATIENT), "k", 9).await, 3);

    let wary = RedisLimiter::new(&url, "test", quota("3/h")).unwrap().with_deadline(PATIENT);
    assert_eq!(wary.try_acquire("other").await.unwrap_err().reason(), Reason::Unavailable);
    assert!(wary.last_failure().unwrap().contains("certificate"), "{:?}", wary.last_failure());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_connection_manager_outlasts_a_restart_and_a_stall_meets_the_deadline() {
    let mut server = Server::start();
    let manager = Client::open(server.url()).unwrap().get_connection_manager().await.unwrap();
    let new = || RedisLimiter::from_connection(manager.clone(), "test", quota("3/h")).unwrap();
    let limiter = new().with_deadline(PATIENT);
    assert_eq!(passes(&limiter, "k", 9).await, 3);
    server.restart();
    assert_eq!((passes(&limiter, "other", 9).await, limiter.failures()), (3, 0));

    server.signal("STOP");
    let brisk = new().with_deadline(Duration::from_millis(20));
    assert_eq!(brisk.try_acquire("k").await.unwrap_err().reason(), Reason::Unavailable);
    assert_eq!(brisk.last_failure().unwrap(), "no answer within 20ms");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_manuals_acl_allows_every_verb_on_another_database_and_on_a_cluster() {
    let (single, nodes) = (Server::start(), Server::cluster());
    nodes.iter().chain([&single]).for_each(add_the_manuals_user);
    let url = |server: &Server| server.url().replace("//", "//limiter:PASSWORD@");
    let theirs =
        ClusterClient::new([url(&nodes[0])]).unwrap().get_async_connection().await.unwrap();
    for limiter in [
        RedisLimiter::new(&format!("{}/1", url(&single)), "test", quota("5/h")),
        RedisLimiter::cluster(&[url(&nodes[0])], "test", quota("5/h")),
        RedisLimiter::from_connection(theirs, "test", quota("5/h")),
    ] {
        let limiter = limiter.unwrap().with_deadline(PATIENT);
        for key in (0..12).map(|n| n.to_string()) {
            assert_eq!(passes(&limiter, &key, 2).await, 2);
            limiter.charge(&key, 2).await.unwrap();
            limiter.refund(&key, 1).await.unwrap();
            assert_eq!(limiter.available(&key).await, Ok(2));
            limiter.reset(&key).await.unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_master_that_is_cut_off_from_its_replicas_is_left_for_the_new_one() {
    let old = Server::start();
    let (new, url) = (replica_of(&old), Arc::new(Mutex::new(old.url())));
    let limiter = following(&url);
    assert_eq!(passes(&limiter, "k", 2).await, 2);
    wait_for_copy(&old, &new);

    new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.query::<()>(&["CONFIG", "SET", "min-replicas-to-write", "2"]);
    assert_eq!(limiter.try_acquire("k").await.unwrap_err().reason(), Reason::Unavailable);
    assert!(limiter.last_failure().unwrap().contains("NOREPLICAS"), "{:?}", limiter.last_failure());

    *url.lock().unwrap() = new.url();
    time_until_granted(&limiter, "k").await;
    assert_eq!(limiter.available("k").await, Ok(7));
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn the_manuals_connector_reaches_a_cluster_whose_certificates_are_for_a_name() {
    let holder = Server::start();
    let ((key, certificate), ports) =
        (certify(&holder, "DNS:nodes.test"), [(); 3].map(|()| free_port()));
    // A node announces its TLS port only if it has one from the start.
    let nodes = ports.map(|port| {
        let port = port.to_string();
        let settings = [
            ["--tls-port", &port],
            ["--tls-key-file", &key],
            ["--tls-cert-file", &certificate],
            ["--tls-ca-cert-file", &certificate],
            ["--tls-auth-clients", "no"],
            ["--tls-cluster", "yes"],
        ];
        Server::node_with(settings.as_flattened())
    });
    nodes.iter().for_each(add_the_manuals_user);
    Server::form_cluster(&nodes);

    let (roots, asked) = (fs::read(certificate).unwrap(), Arc::new(Mutex::new(BTreeSet::new())));
    let noted = Arc::clone(&asked);
    let connect = move |host: String, port| {
        noted.lock().unwrap().insert((host.clone(), port));
        cluster_tls::connect_to_node(host, port, roots.clone())
    };
    let seeds = [format!("127.0.0.1:{}", ports[0])];
    let lone = RedisLimiter::from_cluster_connector(&seeds, connect.clone(), "lone", quota("2/h"));
    let plans = RedisPlanLimiter::from_cluster_connector(&seeds, connect, "plans");
    let (lone, plans) =
        (lone.unwrap().with_deadline(PATIENT), plans.unwrap().with_deadline(PATIENT));
    for round in 0..2 {
        for key in (0..30).map(|n| format!("{round} {n}")) {
            assert_eq!(passes(&lone, &key, 3).await, 2);
            let answer = plans.try_acquire(&key, &plan("2/h; 5/day")).await;
            assert!(answer.is_ok(), "{key}: {:?}", plans.last_failure());
        }
        for node in &nodes {
            assert!(node.query::<u64>(&["DBSIZE"]) > 0);
            node.query::<()>(&["CLIENT", "KILL", "USER", "limiter"]);
        }
    }
    assert_eq!(*asked.lock().unwrap(), ports.map(|port| ("127.0.0.1".into(), port)).into());
}
