//! Decisions a second on Redis: beside a bare `PING`, beside the least script that could decide, and
//! for a plan beside one quota. It starts its own `redis-server`.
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
use support::{Load, Run, Subject, median, paired, ratio};
use tickbucket::Plan;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tokio::runtime::{Builder, Runtime};

/// The least that any script can do to decide on the server's clock.
const BARE_SCRIPT: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) \
    redis.call('SET', KEYS[1], 'state', 'PX', '1000') return 0";

/// The least that a script can do to keep a bucket in the format that every release reads. It never
/// refuses, and checks nothing, so no real script for that format can be as fast.
const LEAST_TEXT_SCRIPT: &str = "local time, stored = redis.call('TIME'), redis.call('GET', KEYS[1])
    local cost, rate, now, deficit = ARGV[1] + 0, ARGV[2] + 0, time[1] * 1e6 + time[2], 0
    if stored then
      local at, owed = string.match(stored, '^tb1 (%d+) (%d+) (%S+) (%S+)$')
      deficit = owed - (now - at) * rate
    end
    deficit = (deficit > 0 and deficit or 0) + cost
    local micros = #time[2] == 6 and time[2] or string.format('%06d', time[2])
    local value = 'tb1 ' .. time[1] .. micros .. ' ' .. string.format('%d', deficit) .. ' ' .. ARGV[1] .. ' ' .. ARGV[2]
    redis.call('SET', KEYS[1], value, 'PX', string.format('%d', deficit / rate / 1000 + 1))
    return deficit";

/// Slow enough that the key is there at every call, and large enough that no call is refused.
const STEADY: &str = "1000/s burst 1000000000";
const DAILY: &str = "1000000000/day fixed";
/// Enough callers that the server's time, and not the round trip, is the limit.
const CROWD: u64 = 32;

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

/// The server's own figure for the time that a script of `subject`'s takes.
fn script_micros(server: &server::Server, subject: &mut Subject) -> String {
    server.query::<()>(&["CONFIG", "RESETSTAT"]);
    subject(Load { threads: 1, calls: 30_000, times_calls: false });
    let stats: String = server.query(&["INFO", "commandstats"]);
    let line = stats.lines().find(|line| line.starts_with("cmdstat_evalsha:")).unwrap_or_default();
    line.split(',')
        .find_map(|field| field.strip_prefix("usec_per_call="))
        .unwrap_or_default()
        .into()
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

    let on_quota = |key: &'static str, quota: &str, tasks| {
        let limiter = RedisLimiter::new(&server.url(), "bench", quota.parse().unwrap()).unwrap();
        subject(&runtime, tasks, async move || _ = limiter.try_acquire(key).await.unwrap())
    };
    let on_plan = |key: &'static str, plan: &str, tasks| {
        let limiter = RedisPlanLimiter::new(&server.url(), "bench").unwrap();
        let plan: Plan = plan.parse().unwrap();
        subject(&runtime, tasks, async move || _ = limiter.try_acquire(key, &plan).await.unwrap())
    };
    let plan_of_two = format!("{STEADY}; {DAILY}");
    let counting_calls = format!("{STEADY} counts calls; {DAILY}");

    let mut bare = redis::cmd("EVALSHA");
    bare.arg(server.query::<String>(&["SCRIPT", "LOAD", BARE_SCRIPT])).arg(1).arg("bare");
    let mut least = redis::cmd("EVALSHA");
    least.arg(server.query::<String>(&["SCRIPT", "LOAD", LEAST_TEXT_SCRIPT])).arg(1).arg("least");
    // The cost, the rate and the burst of `STEADY`, as a `RedisLimiter` sends them.
    least.arg(&["1000000", "1000", "1000000000000000"]);
    let mut table = String::new();
    for (name, mut ours) in [
        ("PING", ping(CROWD)),
        ("bare script", send(&runtime, CROWD, &connection, bare.clone())),
        ("least script for the text format", send(&runtime, CROWD, &connection, least)),
        ("RedisLimiter", on_quota("lone", STEADY, CROWD)),
        // A plan of one with this quota is stored as a `RedisLimiter` stores it, but by the plan script.
        ("a plan of one, stored as text", on_plan("text", "1000000000/1000000s", CROWD)),
        ("a plan of one", on_plan("one", STEADY, CROWD)),
        ("a plan of two", on_plan("two", &plan_of_two, CROWD)),
        // This one has no short way through the plan script.
        ("a plan of two that counts calls", on_plan("calls", &counting_calls, CROWD)),
    ] {
        let mut bare = send(&runtime, CROWD, &connection, bare.clone());
        let title = format!("{name} beside the bare script, {CROWD} in flight");
        let pairs = paired(&mut group, &title, 1, &mut ours, &mut bare);
        if !pairs.is_empty() {
            let thousands = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e3;
            let micros = script_micros(&server, &mut ours);
            table += &format!("| {name} | {thousands:.0} | {:.2} | {micros} |\n", ratio(&pairs));
        }
    }
    println!(
        "\n| {CROWD} in flight | Thousand calls/s | × the bare script | µs in the script |\n|---|--:|--:|--:|\n{table}"
    );

    let mut table = String::new();
    for tasks in [1, 16] {
        let (lone, one) = (on_quota("lone", STEADY, tasks), on_plan("one", STEADY, tasks));
        let mut two = on_plan("two", &plan_of_two, tasks);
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
