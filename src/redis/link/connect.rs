//! Making a connection, with a connector that may be slow, hang or panic.
//!
//! A *connector* is a function that makes a connection, and an *attempt* is one call of it. A slow
//! attempt looks the same as one that will never end, so no single time limit suits both. Instead,
//! attempts overlap, and some get far longer than others.

use std::sync::Arc;
use std::time::Duration;

use redis::{RedisError, RedisFuture, RedisResult};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, timeout, timeout_at};

use super::connection::Connection;
use super::message::failure;

pub(super) type Connector = dyn Fn() -> RedisFuture<'static, Box<dyn Connection>> + Send + Sync;

/// Starts an attempt every `interval`, until some attempt gives a connection or an error.
pub(super) async fn connect(
    connector: Arc<Connector>,
    interval: Duration,
) -> RedisResult<Box<dyn Connection>> {
    let (mut attempts, mut number) = (JoinSet::new(), 0);
    loop {
        let (connector, limit) = (Arc::clone(&connector), time_limit(number, interval));
        // The connector is called inside the task, so that the task catches any panic.
        attempts.spawn(async move { timeout(limit, connector()).await });
        let next_start = Instant::now() + interval;
        while let Ok(Some(attempt)) = timeout_at(next_start, attempts.join_next()).await {
            if let Ok(outcome) = attempt.unwrap_or_else(|error| Ok(Err(name_panic(error)))) {
                return outcome.map_err(|error| failure(format!("cannot connect: {error}")));
            }
        }
        number += 1;
    }
}

/// The first attempt, number 0, has no limit. At an interval of 2 s the later ones get 4, 8, 4, 16,
/// 4, 8, 4, 32 s and so on. So a connector of any slowness gets its time in the end, and only one
/// attempt of each length is under way at once: at most 17 attempts after a day.
fn time_limit(number: u32, interval: Duration) -> Duration {
    match number {
        0 => Duration::MAX,
        _ => interval.saturating_mul(2).saturating_mul(1 << number.trailing_zeros()),
    }
}

fn name_panic(error: JoinError) -> RedisError {
    let Ok(panic) = error.try_into_panic() else { return failure("the runtime shut down") };
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    failure(format!("panicked: {}", text.trim()))
}
