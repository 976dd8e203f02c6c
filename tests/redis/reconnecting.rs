//! The link mends itself: silent and closed connections, and connectors that are slow, hang or panic.
//!
//! The tests that are about time use a mock connection on tokio's paused clock, so they are exact.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
// Relaxed: every atomic here is a setting or a count, and publishes nothing.
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use redis::aio::ConnectionLike;
use redis::{Client, Cmd, Pipeline, RedisFuture, RedisResult, Value};
use tokio::time::{Instant, sleep, timeout};

use super::proxy::Proxy;
use super::*;

const NEVER: u64 = u64::MAX;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A connection that answers every command as a server answers `reset`.
#[derive(Clone, Default)]
struct Mock {
    delay_millis: Arc<AtomicU64>,
    commands: Arc<AtomicU64>,
}

impl Mock {
    fn answering_after(delay_millis: u64) -> Self {
        Self { delay_millis: Arc::new(delay_millis.into()), ..Self::default() }
    }
}

impl ConnectionLike for Mock {
    fn req_packed_command<'a>(&'a mut self, _: &'a Cmd) -> RedisFuture<'a, Value> {
        self.commands.fetch_add(1, Relaxed);
        Box::pin(async {
            sleep(millis(self.delay_millis.load(Relaxed))).await;
            Ok(Value::Int(1))
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        unreachable!("a single server is sent no pipeline")
    }

    fn get_db(&self) -> i64 {
        0
    }
}

/// A limiter with the default deadline of 500 ms, and a count of its attempts to connect.
/// `connect` is told how many attempts came before.
fn connected_by<F: Future<Output = RedisResult<Mock>> + Send + 'static>(
    connect: impl Fn(u64) -> F + Send + Sync + 'static,
) -> (RedisLimiter, Arc<AtomicU64>) {
    let attempts = Arc::new(AtomicU64::new(0));
    let counted = Arc::clone(&attempts);
    let connector = move || connect(counted.fetch_add(1, Relaxed));
    (RedisLimiter::from_connector(connector, "test", quota("1/s")).unwrap(), attempts)
}

/// Makes one call after another, each of which gives up after `patience`, for at most `span`.
/// Says when the first was answered.
async fn first_answer(
    limiter: &RedisLimiter,
    patience: Duration,
    span: Duration,
) -> Option<Duration> {
    let start = Instant::now();
    while start.elapsed() < span {
        if let Ok(Ok(())) = timeout(patience, limiter.reset("k")).await {
            return Some(start.elapsed());
        }
        sleep(millis(10)).await;
    }
    None
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_is_replaced_after_one_deadline_however_soon_callers_give_up() {
    for patience in [1, 100, 300, 499, 10_000].map(millis) {
        let (limiter, attempts) = connected_by(|before| async move {
            Ok(Mock::answering_after(if before == 0 { NEVER } else { 0 }))
        });
        let took = first_answer(&limiter, patience, PATIENT).await.unwrap();
        // The deadline and the rest, and a call that may have been under way at the deadline.
        let latest = millis(630) + patience.min(millis(500));
        assert!((millis(600)..=latest).contains(&took), "{patience:?}: {took:?}");
        assert_eq!(attempts.load(Relaxed), 2);
        assert!(limiter.failures() > 0);
        assert_eq!(limiter.last_failure().unwrap(), "no answer within 500ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_is_slower_than_its_callers_but_meets_the_deadline_is_kept() {
    let (limiter, attempts) = connected_by(|_| async { Ok(Mock::answering_after(450)) });
    assert_eq!(first_answer(&limiter, millis(100), PATIENT).await, None);
    sleep(HOUR).await;
    limiter.reset("k").await.unwrap();
    assert_eq!((attempts.load(Relaxed), limiter.failures()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_silence_that_was_found_long_ago_fails_no_call() {
    let (limiter, attempts) = connected_by(|before| async move {
        Ok(Mock::answering_after(if before == 0 { NEVER } else { 0 }))
    });
    timeout(millis(100), limiter.reset("k")).await.unwrap_err();
    sleep(HOUR).await;
    limiter.reset("k").await.unwrap();
    assert_eq!((attempts.load(Relaxed), limiter.failures()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_given_connection_is_sent_only_probes_while_it_is_silent() {
    let mock = Mock::answering_after(NEVER);
    let limiter = RedisLimiter::from_connection(mock.clone(), "test", quota("1/s")).unwrap();
    let flood = |span| {
        join_all((0..20).map(|_| first_answer(&limiter, millis(100), span)).collect::<Vec<_>>())
    };
    flood(millis(1000)).await;
    let before = mock.commands.load(Relaxed);
    flood(millis(10_000)).await;
    assert_eq!(mock.commands.load(Relaxed) - before, 5, "one probe every 2 s");
    assert!(limiter.failures() > 0);

    mock.delay_millis.store(0, Relaxed);
    assert!(first_answer(&limiter, millis(100), millis(2100)).await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_slow_connector_connects_even_after_attempts_that_hang() {
    for (hanging_attempts, connect_millis, latest_millis) in [
        (0, 2200, 2200),
        (0, 300_000, 300_000),
        (1, 0, 2000),
        (1, 2200, 4200),
        (100, 0, 200_000),
        // Attempt 112, at 224 s, is the first after those to get 60 s or more.
        (100, 60_000, 284_000),
    ] {
        let (limiter, _) = connected_by(move |before| async move {
            sleep(millis(if before < hanging_attempts { NEVER } else { connect_millis })).await;
            Ok(Mock::default())
        });
        let answer = first_answer(&limiter, millis(100), millis(latest_millis + 50)).await;
        assert!(answer.is_some(), "{hanging_attempts} hang, then {connect_millis} ms");
        assert_eq!(limiter.last_failure().unwrap(), "not connected within 500ms");
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_that_hang_stay_few_and_end_with_the_limiter() {
    let token = Arc::new(());
    let held = Arc::downgrade(&token);
    let (limiter, _) = connected_by(move |_| {
        let token = held.upgrade();
        async move {
            let _held = token;
            pending().await
        }
    });
    limiter.reset("k").await.unwrap_err();
    sleep(24 * HOUR).await;
    assert!((1..=17).contains(&(Arc::strong_count(&token) - 1)));
    drop(limiter);
    sleep(millis(1)).await;
    assert_eq!(Arc::strong_count(&token), 1);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_connecting_is_named_and_outlasted() {
    let (limiter, _) = connected_by(|before| {
        assert!(before != 0, "before the future");
        async move {
            assert!(before != 1, "in attempt {before}");
            Ok(Mock::default())
        }
    });
    for text in ["before the future", "in attempt 1"] {
        limiter.reset("k").await.unwrap_err();
        assert_eq!(limiter.last_failure().unwrap(), format!("cannot connect: panicked: {text}"));
        sleep(millis(100)).await;
    }
    limiter.reset("k").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failure_to_connect_that_no_caller_stayed_for_is_reported() {
    let (limiter, _) = connected_by(|_| async {
        sleep(millis(200)).await;
        Err(std::io::Error::other("no password").into())
    });
    timeout(millis(100), limiter.reset("k")).await.unwrap_err();
    sleep(millis(300)).await;
    timeout(millis(100), limiter.reset("k")).await.unwrap().unwrap_err();
    assert_eq!(limiter.last_failure().unwrap(), "cannot connect: no password");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn callers_that_give_up_early_outlast_a_silent_connection_to_a_server_or_a_cluster() {
    let (server, node) = (Server::start(), Server::node());
    let ((proxy, url), (node_proxy, node_url)) = (Proxy::to(&server).await, Proxy::to(&node).await);
    // The node names the proxy as its own address, so that the limiter does not go round the proxy.
    let (_, port) = node_url.rsplit_once(':').unwrap();
    node.query::<()>(&["CONFIG", "SET", "cluster-announce-port", port]);
    node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    for (limiter, proxy) in [
        (RedisLimiter::new(&url, "test", quota("1000/s")), proxy),
        (RedisLimiter::cluster(&[node_url], "test", quota("1000/s")), node_proxy),
    ] {
        let limiter = limiter.unwrap().with_deadline(millis(1500));
        time_until_granted(&limiter, "k").await;
        let failures = limiter.failures();
        proxy.silence_open_connections();
        assert!(first_answer(&limiter, millis(300), PATIENT).await.is_some());
        assert!(limiter.failures() > failures && limiter.last_failure().is_some());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_connection_manager_is_sent_no_more_scripts() {
    let server = Server::start();
    let (proxy, url) = Proxy::to(&server).await;
    let manager = Client::open(url).unwrap().get_connection_manager().await.unwrap();
    let limiter = RedisLimiter::from_connection(manager, "test", quota("1000/s")).unwrap();
    proxy.silence_open_connections();
    let (start, mut sent) = (Instant::now(), 0);
    while limiter.failures() == 0 {
        assert!(start.elapsed() < PATIENT);
        sent += u64::from(timeout(millis(20), limiter.try_acquire("k")).await.is_err());
    }
    for _ in 0..20 {
        join_all((0..50).map(|_| timeout(millis(20), limiter.try_acquire("k")))).await;
        sleep(millis(50)).await;
    }
    assert!(proxy.lost_scripts.load(Relaxed) <= sent + 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_refund_after_the_server_closed_an_idle_connection_is_made_once() {
    let server = Server::start();
    let manager = Client::open(server.url()).unwrap().get_connection_manager().await.unwrap();
    let given = RedisLimiter::from_connection(manager, "test", quota("100/day")).unwrap();
    for (key, limiter) in [("a", limiter(&server, "100/day")), ("b", given.with_deadline(PATIENT))]
    {
        limiter.charge(key, 50).await.unwrap();
        server.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
        // Each sleep lets the runtime look at its sockets, and the connection's task see the close.
        for _ in 0..5 {
            sleep(millis(20)).await;
        }
        limiter.refund(key, 10).await.unwrap();
        assert_eq!((limiter.available(key).await, limiter.failures()), (Ok(60), 0));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn other_keys_go_on_after_a_refund_loses_its_connection() {
    let server = Server::start();
    let (proxy, url) = Proxy::to(&server).await;
    let limiter = RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_deadline(PATIENT);
    limiter.charge("k", 50).await.unwrap();
    proxy.cuts_next_reply.store(true, Relaxed);
    limiter.refund("k", 10).await.unwrap_err();
    limiter.try_acquire("other").await.unwrap();
    assert_eq!((limiter.available("k").await, limiter.failures()), (Ok(60), 1));
}

#[test]
#[ignore = "needs redis-server"]
fn a_limiter_leaves_a_connection_whose_runtime_stands_still_or_is_gone() {
    let server = Server::start();
    let limiter = limiter(&server, "1000/s").with_deadline(millis(500));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (first, second) = (runtime(), runtime());
    first.block_on(time_until_granted(&limiter, "k"));
    let failures = limiter.failures();
    second.block_on(time_until_granted(&limiter, "k"));
    assert!(limiter.failures() > failures);
    drop(second);
    first.block_on(time_until_granted(&limiter, "k"));
}
