//! Decisions a second on Redis, beside a bare `PING`. It starts its own `redis-server`.
//!
//! `cargo bench --features redis --bench redis`

#[path = "../tests/redis/server.rs"]
mod server;
mod support;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use support::{Run, Subject, median, paired, ratio};
use tickbucket::redis::RedisLimiter;
use tokio::runtime::{Builder, Runtime};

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

fn main() {
    let (server, mut criterion, mut table) =
        (server::Server::start(), support::criterion(), String::new());
    let runtime = Arc::new(Builder::new_current_thread().enable_all().build().unwrap());
    let client = redis::Client::open(server.url()).unwrap();
    // The limiter keeps its connection to itself, so this is its twin: same client, same runtime.
    let connection = runtime.block_on(client.get_multiplexed_async_connection()).unwrap();
    let mut group = criterion.benchmark_group("redis");
    for (batch, tasks) in [(0, 1), (0, 16), (100, 1), (1000, 1)] {
        let limiter = RedisLimiter::new(&server.url(), "bench", "1e9/s".parse().unwrap()).unwrap();
        let (limiter, connection) =
            (limiter.with_batch(batch, Duration::from_secs(1)), connection.clone());
        let mut decide =
            subject(&runtime, tasks, async move || _ = limiter.try_acquire("key").await.unwrap());
        let mut ping = subject(&runtime, tasks, async move || {
            redis::cmd("PING").exec_async(&mut connection.clone()).await.unwrap();
        });
        let pairs = paired(
            &mut group,
            &format!("batch {batch}, {tasks} in flight"),
            1,
            &mut decide,
            &mut ping,
        );
        if !pairs.is_empty() {
            let thousands = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e3;
            table += &format!("| {batch} | {tasks} | {thousands:.0} | {:.2} |\n", ratio(&pairs));
        }
    }
    println!(
        "\n| Batch | Calls in flight | Thousand decisions/s | × PING |\n|--:|--:|--:|--:|\n{table}"
    );
}
