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
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep, timeout};

use super::proxy::Proxy;
use super::server::eventually;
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
        // The probe goes out after 100 ms, and gets the whole deadline.
        assert!((millis(600)..=millis(620)).contains(&took), "{patience:?}: {took:?}");
        assert_eq!(attempts.load(Relaxed), 2);
        // Only a caller that is there when the silence is found hears of it.
        if patience >= millis(100) {
            assert_eq!(limiter.last_failure().unwrap(), "no answer within 500ms");
        }
    }
}

/// How long each of `count` calls took, made one after another and 10 ms apart. All must fail.
async fn times_to_fail(limiter: &RedisLimiter, count: usize) -> Vec<Duration> {
    let mut times = Vec::new();
    for _ in 0..count {
        let start = Instant::now();
        limiter.reset("k").await.unwrap_err();
        times.push(start.elapsed());
        sleep(millis(10)).await;
    }
    times
}

#[tokio::test(start_paused = true)]
async fn a_stalled_server_costs_one_deadline_however_connecting_to_it_ends() {
    for ending in ["accepted", "hangs", "times out", "fails slowly"] {
        let mock = Mock::answering_after(0);
        let server = mock.clone();
        let (limiter, _) = connected_by(move |_| {
            let server = server.clone();
            async move {
                let (after_millis, kind) = match (server.delay_millis.load(Relaxed), ending) {
                    (0, _) | (_, "accepted") => return Ok(server),
                    (_, "hangs") => (NEVER, std::io::ErrorKind::Other),
                    (_, "times out") => (300, std::io::ErrorKind::TimedOut),
                    _ => (1000, std::io::ErrorKind::HostUnreachable),
                };
                sleep(millis(after_millis)).await;
                Err(std::io::Error::from(kind).into())
            }
        });
        limiter.reset("k").await.unwrap();
        sleep(SECOND).await;
        mock.delay_millis.store(NEVER, Relaxed);
        let mut times = times_to_fail(&limiter, 500).await;
        sleep(HOUR).await;
        times.extend(times_to_fail(&limiter, 5).await);
        times.retain(|time| !time.is_zero());
        assert_eq!(times, [millis(500)], "{ending}");

        mock.delay_millis.store(0, Relaxed);
        assert!(first_answer(&limiter, SECOND, millis(2100)).await.is_some(), "{ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_under_way_end_when_the_silence_is_found() {
    let (limiter, _) = connected_by(|_| async { Ok(Mock::answering_after(NEVER)) });
    let (limiter, start) = (&limiter, Instant::now());
    let calls = (0..60).map(|index| async move {
        sleep(millis(10 * index)).await;
        limiter.reset("k").await.unwrap_err();
    });
    join_all(calls).await;
    assert_eq!(start.elapsed(), millis(600));
}

#[tokio::test(start_paused = true)]
async fn a_limiter_that_is_not_used_stops_calling_a_connector_that_fails() {
    let (limiter, attempts) = connected_by(|_| async { Err(std::io::Error::other("no").into()) });
    times_to_fail(&limiter, 100).await;
    assert_eq!(attempts.load(Relaxed), 10, "one for each rest");
    sleep(HOUR).await;
    assert_eq!(attempts.load(Relaxed), 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_stopped_or_holds_back_writes_is_sent_no_call_after_the_first() {
    for is_stopped in [true, false] {
        let server = Server::start();
        let limiter = limiter(&server, "1000/day").with_deadline(SECOND);
        time_until_granted(&limiter, "first").await;
        match is_stopped {
            true => server.signal("STOP"),
            false => server.query(&["CLIENT", "PAUSE", "60000", "WRITE"]),
        }
        let times = times_to_fail(&limiter, 250).await;
        assert_eq!(times.iter().filter(|time| **time >= SECOND).count(), 1, "{is_stopped}");
        limiter.try_acquire("k").await.unwrap_err();
        match is_stopped {
            true => server.signal("CONT"),
            false => server.query(&["CLIENT", "UNPAUSE"]),
        }
        time_until_granted(&limiter, "first").await;
        assert_eq!(limiter.available("k").await, Ok(1000));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn ten_thousand_calls_at_once_keep_the_connection_even_if_some_are_late() {
    let server = Server::start();
    let threads = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    for (runtime, is_spawned) in [(one_thread(), false), (one_thread(), true), (threads, true)] {
        let limiter = Arc::new(limiter(&server, "1000000/day").with_deadline(SECOND));
        runtime.block_on(time_until_granted(&limiter, "k"));
        let connections = || server.info::<u64>("total_connections_received");
        let before = connections();
        runtime.block_on(async {
            let calls = (0..10_000).map(|index| {
                let limiter = Arc::clone(&limiter);
                async move {
                    // The runtime is held up for longer than the deadline, with calls under way.
                    if index == 5000 {
                        std::thread::sleep(millis(1200));
                    }
                    let start = Instant::now();
                    let is_granted = limiter.try_acquire("k").await.is_ok();
                    assert!(is_granted || start.elapsed() >= SECOND, "call {index} was shut out");
                }
            });
            match is_spawned {
                true => {
                    join_all(calls.map(tokio::spawn)).await.into_iter().for_each(Result::unwrap)
                }
                false => _ = join_all(calls).await,
            }
            limiter.try_acquire("k").await.unwrap();
        });
        // The one more is the connection that asks.
        assert_eq!(
            connections(),
            before + 1,
            "{:?}, spawned: {is_spawned}",
            runtime.handle().runtime_flavor()
        );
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
        let failure = limiter.last_failure().unwrap();
        assert!(failure.starts_with("cannot connect") && failure.contains(text), "{failure}");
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
    let ((proxy, url), (node_proxy, node_url)) =
        (Proxy::to(&server).await, Proxy::to_lone_node(&node).await);
    for (limiter, proxy) in [
        (RedisLimiter::new(&url, "test", quota("1000/s")), proxy),
        (RedisLimiter::cluster(&[node_url], "test", quota("1000/s")), node_proxy),
    ] {
        let limiter = limiter.unwrap().with_deadline(millis(1500));
        time_until_granted(&limiter, "k").await;
        let connections = proxy.connections.load(Relaxed);
        proxy.silence_open_connections();
        assert!(first_answer(&limiter, millis(300), PATIENT).await.is_some());
        assert!(proxy.connections.load(Relaxed) > connections);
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

#[test]
#[ignore = "needs redis-server"]
fn a_connection_that_the_server_closed_while_it_was_idle_costs_no_call() {
    let (server, nodes, runtime) = (Server::start(), Server::cluster(), one_thread());
    let manager = runtime.block_on(Client::open(server.url()).unwrap().get_connection_manager());
    for (key, limiter) in [
        ("given", RedisLimiter::from_connection(manager.unwrap(), "test", quota("100/day"))),
        ("own", RedisLimiter::new(&server.url(), "test", quota("100/day"))),
        ("cluster", RedisLimiter::cluster(&[nodes[0].url()], "test", quota("100/day"))),
    ] {
        let limiter = limiter.unwrap().with_deadline(PATIENT);
        for (callers, runs_meanwhile) in [(1, true), (1, false), (9, true), (9, false)] {
            for server in nodes.iter().chain([&server]) {
                server.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
            }
            if runs_meanwhile {
                runtime.block_on(async { sleep(millis(50)).await });
            }
            runtime.block_on(join_all((0..callers).map(|_| limiter.try_acquire(key))));
            assert_eq!(limiter.last_failure(), None, "{key} {callers} {runs_meanwhile}");
        }
        assert_eq!(runtime.block_on(limiter.available(key)), Ok(80));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_verb_is_sent_again_after_its_reply_is_lost_and_the_next_call_goes_on() {
    let (server, node) = (Server::start(), Server::node());
    let ((proxy, url), (node_proxy, node_url)) =
        (Proxy::to(&server).await, Proxy::to_lone_node(&node).await);
    for (limiter, proxy) in [
        (RedisLimiter::new(&url, "test", quota("100/day")), proxy),
        (RedisLimiter::cluster(&[node_url], "test", quota("100/day")), node_proxy),
    ] {
        let limiter = limiter.unwrap().with_deadline(PATIENT);
        time_until_granted(&limiter, "other").await;
        limiter.charge("k", 10).await.unwrap();
        let before = limiter.failures();
        for (verb, left) in [("try", 80), ("wait", 70), ("charge", 60), ("refund", 70)] {
            proxy.cuts_next_script.store(true, Relaxed);
            let answer = match verb {
                "try" => limiter.try_acquire_n("k", 10).await.map(drop),
                "wait" => limiter.acquire_async("k", 10).await.map(drop),
                "charge" => limiter.charge("k", 10).await,
                _ => limiter.refund("k", 10).await,
            };
            assert_eq!(answer.unwrap_err().reason(), Reason::Unavailable, "{verb}");
            assert_eq!(limiter.available("k").await, Ok(left), "{verb}");
        }
        assert_eq!(limiter.failures(), before + 4);
    }
}

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
#[ignore = "needs redis-server"]
fn runtimes_that_take_turns_or_are_dropped_cost_no_call_and_leave_no_connection() {
    let (server, nodes) = (Server::start(), Server::cluster());
    let on_cluster = RedisLimiter::cluster(&[nodes[0].url()], "test", quota("100/day")).unwrap();
    for (limiter, server) in
        [(limiter(&server, "100/day"), &server), (on_cluster.with_deadline(PATIENT), &nodes[0])]
    {
        let runtimes = [one_thread(), one_thread()];
        for runtime in runtimes.iter().cycle().take(20) {
            runtime.block_on(limiter.try_acquire("k")).unwrap();
            one_thread().block_on(limiter.try_acquire("k")).unwrap();
        }
        assert_eq!(runtimes[0].block_on(limiter.available("k")), Ok(60));
        // One for each runtime that is left, and the one that asks.
        eventually(|| server.info::<u64>("connected_clients") == 3);
    }
}

#[test]
fn a_call_that_moves_to_another_runtime_keeps_its_deadline() {
    for is_first_dropped in [false, true] {
        let (limiter, _) = connected_by(|_| pending());
        let (mut first, mut call) = (Some(one_thread()), Box::pin(limiter.reset("k")));
        first
            .as_ref()
            .unwrap()
            .block_on(async { timeout(millis(1), &mut call).await })
            .unwrap_err();
        first.take_if(|_| is_first_dropped);
        let answer = one_thread().block_on(async { timeout(PATIENT, call).await });
        assert_eq!(answer.unwrap().unwrap_err().reason(), Reason::Unavailable);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_runtime_that_runs_only_during_calls_finds_the_server_again() {
    let (server, runtime) = (Server::start(), one_thread());
    let limiter = limiter(&server, "1000/s").with_deadline(millis(300));
    let is_granted = || runtime.block_on(limiter.try_acquire("k")).is_ok();
    for stands_still in [false, true] {
        eventually(is_granted);
        server.signal("STOP");
        let start = std::time::Instant::now();
        eventually(|| !is_granted() && start.elapsed() > SECOND);
        server.signal("CONT");
        if stands_still {
            std::thread::sleep(millis(300));
            // The call connects for itself, and so either is served or has waited its deadline.
            let start = std::time::Instant::now();
            assert!(is_granted() || start.elapsed() >= millis(300));
        }
    }
}
