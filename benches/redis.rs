//! Decisions a second on Redis, beside a bare `PING` and beside the least script that could decide. Then the rate
//! that waiters get, on one instance and on three. It starts its own `redis-server`.
//!
//! `cargo bench --features redis --bench redis`

#[path = "../tests/redis/server.rs"]
mod server;
mod support;

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{Cmd, IntoConnectionInfo};
use support::{Load, Run, Subject, median, paired, ratio};
use tickbucket::Plan;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{timeout, timeout_at};

/// The least that any script can do to decide on the server's clock.
const BARE_SCRIPT: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) \
    redis.call('SET', KEYS[1], 'state', 'PX', '1000') return 0";

/// Slow enough that the key is there at every call, and large enough that no call is refused.
const STEADY: &str = "1000/s burst 1000000000";
const DAILY: &str = "1000000000/day fixed";
/// Enough callers that the server's time, and not the round trip, is the limit.
const CROWD: u64 = 32;
/// The callers on each instance. At `40/s` that is more than can be served before they give up.
const WAITERS: usize = 32;
const PATIENCE: Duration = Duration::from_millis(300);
const WARM_UP: Duration = Duration::from_millis(200);
const WAITING_SPAN: Duration = Duration::from_secs(4);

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
    let mut table = String::new();
    for (name, mut ours) in [
        ("RedisLimiter", on_quota("lone", STEADY, CROWD)),
        ("a plan of one", on_plan("one", STEADY, CROWD)),
        ("a plan of two", on_plan("two", &plan_of_two, CROWD)),
        ("a plan of two that counts calls", on_plan("calls", &counting_calls, CROWD)),
        ("the bare script", send(&runtime, CROWD, &connection, bare.clone())),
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

    // criterion's filter chooses these rows too.
    if env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .all(|word| "waiting".contains(&word))
    {
        print_waiting(&server);
    }
}

/// One instance, on a thread of its own, whose callers wait for one permit after another. Returns the permits
/// that they get between `start` and `end`.
fn keep_waiting(
    limiter: &RedisLimiter,
    key: &str,
    patience: Duration,
    (start, end): (Instant, Instant),
) -> u64 {
    let granted = Cell::new(0);
    let keep_calling = async |_| {
        loop {
            if let Ok(grant) = timeout(patience, limiter.acquire_async(key, 1)).await {
                grant.unwrap();
                granted
                    .update(|permits| permits + u64::from((start..end).contains(&Instant::now())));
            }
        }
    };
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        _ = timeout_at(end.into(), join_all((0..WAITERS).map(keep_calling))).await
    });
    granted.get()
}

/// Runs `fleet` on `key`, and `meanwhile` from when the burst is spent. Returns each instance's permits.
fn run_fleet(
    fleet: &[RedisLimiter],
    key: &str,
    patience: Duration,
    meanwhile: impl FnOnce(),
) -> Vec<u64> {
    let start = Instant::now() + WARM_UP;
    thread::scope(|scope| {
        let run = |limiter| {
            scope.spawn(move || keep_waiting(limiter, key, patience, (start, start + WAITING_SPAN)))
        };
        let threads = Vec::from_iter(fleet.iter().map(run));
        thread::sleep(start.saturating_duration_since(Instant::now()));
        meanwhile();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn print_waiting(server: &server::Server) {
    let instance =
        |quota: &str| RedisLimiter::new(&server.url(), "waiting", quota.parse().unwrap()).unwrap();
    println!(
        "\n| Quota | Instances | Callers give up | % of the rate | Shares, % | Scripts a grant |"
    );
    println!("|---|--:|---|--:|---|--:|");
    for quota in ["40/s", "2000/s burst 10"] {
        for (instances, patience) in
            [1, 3].into_iter().flat_map(|count| [(count, None), (count, Some(PATIENCE))])
        {
            let (fleet, mut scripts) = (Vec::from_iter((0..instances).map(|_| instance(quota))), 0);
            let key = format!("{quota} {instances} {patience:?}");
            let granted = run_fleet(&fleet, &key, patience.unwrap_or(WAITING_SPAN * 2), || {
                scripts = server.round_trips()
            });
            let total = granted.iter().sum::<u64>() as f64;
            let shares = Vec::from_iter(
                granted.iter().map(|permits| format!("{:.0}", *permits as f64 / total * 100.0)),
            );
            println!(
                "| {quota} | {instances} | {} | {:.1} | {} | {:.2} |",
                patience.map_or("never".into(), |patience| format!("after {patience:?}")),
                total / fleet[0].quota().rate() / WAITING_SPAN.as_secs_f64() * 100.0,
                shares.join(" / "),
                (server.round_trips() - scripts) as f64 / total,
            );
        }
    }

    println!(
        "\n| Quota | One large request | Its wait, ms | Alone, ms | % of the rate |\n|---|--:|--:|--:|--:|"
    );
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    for (quota, permits) in [("40/s", 40), ("2000/s burst 10", 10)] {
        let (large, mut waited) = (instance(quota), None);
        let granted =
            run_fleet(&[instance(quota), instance(quota)], quota, WAITING_SPAN * 2, || {
                let grant =
                    runtime.block_on(large.acquire_async_within(quota, permits, WAITING_SPAN));
                waited = grant.ok().map(|grant| grant.waited());
            });
        let (rate, total) =
            (large.quota().rate(), granted.iter().sum::<u64>() + waited.map_or(0, |_| permits));
        println!(
            "| {quota} | {permits} | {} | {:.0} | {:.1} |",
            waited.map_or("refused".into(), |waited| waited.as_millis().to_string()),
            permits as f64 / rate * 1e3,
            total as f64 / rate / WAITING_SPAN.as_secs_f64() * 100.0,
        );
    }
}
