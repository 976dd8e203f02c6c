//! A link to [`MockTime`] that takes paused time to cross, and can be cut.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use redis::aio::ConnectionLike;
use redis::{Cmd, Pipeline, RedisFuture, Value};
use tokio::time::sleep;

use super::mock_time::MockTime;
use super::*;

#[derive(Clone)]
pub struct MockLink {
    time: MockTime,
    each_way: Duration,
    is_cut: Arc<AtomicBool>,
}

impl MockLink {
    pub fn new(time: &MockTime, each_way: Duration) -> Self {
        Self { time: time.clone(), each_way, is_cut: Arc::default() }
    }

    pub fn limiter(&self, text: &str) -> RedisLimiter {
        RedisLimiter::from_connection(self.clone(), "test", quota(text)).unwrap()
    }

    pub async fn cut_for(&self, span: Duration) {
        self.is_cut.store(true, Relaxed);
        sleep(span).await;
        self.is_cut.store(false, Relaxed);
    }
}

impl ConnectionLike for MockLink {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async {
            sleep(self.each_way).await;
            if self.is_cut.load(Relaxed) {
                return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
            }
            let reply = self.time.req_packed_command(command).await;
            sleep(self.each_way).await;
            reply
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
