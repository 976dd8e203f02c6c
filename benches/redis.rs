//! Decisions a second on Redis, beside a bare `PING`, and what a plan costs beside one quota. It
//! starts its own `redis-server`.
//!
//! `cargo bench --features redis --bench redis`

#[path = "../tests/redis/server.rs"]
mod server;
mod support;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{Cmd, IntoConnectionInfo};
use support::{Run, Subject, median, paired, ratio};
use tickbucket::Plan;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tokio::runtime::{Builder, Runtime};

/// The least that any script can do to decide on the server's clock.
const BARE_SCRIPT: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) \
    redis.call('SET', KEYS[1], 'state', 'PX', '1000') return 0";

/// `tasks` callers on one thread, each waiting for an answer before it asks again.
fn subject(runtime: &Arc<Runtime>, tasks: u64, call: impl AsyncFn() + 'static) -> Subject {
    let runtime = Arc::clone(runtime);
    Box::new(move |load| {
        let (start, each) = (Instant::now(), load.calls.div_ceil(tasks).max(1));
        runtime.block_on(join_all((0..tasks).map(|_| async {
            for _ in 0..each {
                call().await;
            }
        })));
        Run { elapsed: start.elapsed(), calls_by_thread: vec![each * tasks], ..Run::default() }
    })
}

fn send(
    runtime: &Arc<Runtime>,
    tasks: u64,
    connection: &MultiplexedConnection,
    command: Cmd,
) -> Subject {
    let connection = connection.clone();
    subject(runtime, tasks, async move || {
        command.exec_async(&mut connection.clone()).await.unwrap()
    })
}

fn main() {
    let (server, mut criterion, mut table) =
        (server::Server::start(), support::criterion(), String::new());
    let runtime = Arc::new(Builder::new_current_thread().enable_all().build().unwrap());
    let info = server.url().into_connection_info().unwrap();
    let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = redis::Client::open(info).unwrap();
    // The limiter keeps its connection to itself, so this is its twin: same client, same runtime.
    let connection = runtime.block_on(client.get_multiplexed_async_connection()).unwrap();
    let mut group = criterion.benchmark_group("redis");
    let ping = |tasks| send(&runtime, tasks, &connection, redis::cmd("PING"));
    for (batch, tasks) in [(0, 1), (0, 16), (100, 1), (1000, 1)] {
        let limiter = RedisLimiter::new(&server.url(), "bench", "1e9/s".parse().unwrap()).unwrap();
        let limiter = limiter.with_batch(batch, Duration::from_secs(1));
        let mut decide =
            subject(&runtime, tasks, async move || _ = limiter.try_acquire("key").await.unwrap());
        let pairs = paired(
            &mut group,
            &format!("batch {batch}, {tasks} in flight"),
            1,
            &mut decide,
            &mut ping(tasks),
        );
        if !pairs.is_empty() {
            let thousands = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e3;
            table += &format!("| {batch} | {tasks} | {thousands:.0} | {:.2} |\n", ratio(&pairs));
        }
    }
    println!(
        "\n| Batch | Calls in flight | Thousand decisions/s | × PING |\n|--:|--:|--:|--:|\n{table}"
    );

    let mut bare = redis::cmd("EVALSHA");
    bare.arg(server.query::<String>(&["SCRIPT", "LOAD", BARE_SCRIPT])).arg(1).arg("bare");
    let mut bare = send(&runtime, 16, &connection, bare);
    let pairs = paired(&mut group, "bare script, 16 in flight", 1, &mut bare, &mut ping(16));
    if !pairs.is_empty() {
        println!("A script of only TIME, GET and SET, 16 in flight: {:.2} × PING", ratio(&pairs));
    }

    // Slow enough that the key is there at every call, and large enough that none is refused.
    let (quota, daily) = ("1000/s burst 1000000000", "1000000000/day fixed");
    let on_plan = |key: &'static str, plan: Plan, tasks| {
        let limiter = RedisPlanLimiter::new(&server.url(), "bench").unwrap();
        subject(&runtime, tasks, async move || _ = limiter.try_acquire(key, &plan).await.unwrap())
    };
    let mut table = String::new();
    for tasks in [1, 16] {
        let limiter = RedisLimiter::new(&server.url(), "bench", quota.parse().unwrap()).unwrap();
        let lone =
            subject(&runtime, tasks, async move || _ = limiter.try_acquire("lone").await.unwrap());
        let one = on_plan("one", quota.parse().unwrap(), tasks);
        let mut two = on_plan("two", format!("{quota}; {daily}").parse().unwrap(), tasks);
        for (name, mut rival) in [("RedisLimiter", lone), ("a plan of one", one)] {
            let title = format!("plan of two beside {name}, {tasks} in flight");
            let pairs = paired(&mut group, &title, 1, &mut two, &mut rival);
            if !pairs.is_empty() {
                table += &format!("| {name} | {tasks} | {:.2} |\n", 1.0 / ratio(&pairs));
            }
        }
    }
    println!("\n| Beside | Calls in flight | Cost of a plan of two |\n|---|--:|--:|\n{table}");
}
