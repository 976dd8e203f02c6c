//! A connection to a real server whose scripts see tokio's paused time.

use std::sync::{Arc, Mutex};

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, Pipeline, RedisFuture, Value};
use tokio::time::Instant;

use super::*;

/// Hides the real `redis` from a script. Keys expire by the time given, as the server's do.
const PRELUDE: &str = "
local real, fake_us = redis, tonumber(table.remove(ARGV))
local redis, fake_ms, expiry = {}, math.floor(fake_us / 1000), KEYS[1] .. ' expiry'
function redis.call(verb, key, value, _, millis)
  if verb == 'TIME' then return { math.floor(fake_us / 1e6), fake_us % 1e6 } end
  real.call('MSET', key, value, expiry, string.format('%.0f', fake_ms + millis))
end
function redis.pcall(verb, key)
  return fake_ms <= tonumber(real.call('GET', expiry) or 0) and real.call(verb, key)
end
";
/// A midnight, so that windows start where they do on a local clock that starts at zero.
const START_MICROS: u64 = 21_000 * 86_400 * 1_000_000;

/// It blocks, since paused time would jump to the deadline while a reply was on its way.
#[derive(Clone)]
pub struct Paused {
    connection: Arc<Mutex<redis::Connection>>,
    start: Instant,
}

impl Paused {
    /// Empties the server, and starts its time.
    pub fn new(server: &Server) -> Self {
        server.query::<()>(&["FLUSHALL"]);
        Self { connection: Arc::new(Mutex::new(server.connection())), start: Instant::now() }
    }

    pub fn limiter(&self, text: &str) -> RedisLimiter {
        RedisLimiter::from_connection(self.clone(), "test", quota(text)).unwrap()
    }

    pub fn plan_limiter(&self) -> RedisPlanLimiter {
        RedisPlanLimiter::from_connection(self.clone(), "test")
    }
}

impl ConnectionLike for Paused {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let words: Vec<&[u8]> = (command.args_iter())
            .map(|word| if let Arg::Simple(bytes) = word { bytes } else { unreachable!() })
            .collect();
        // The script is only ever loaded with the prelude, so `EVALSHA` fails and `EVAL` follows.
        let mut command = command.clone();
        if let [b"EVAL", source, rest @ ..] = &words[..] {
            command = redis::cmd("EVAL");
            command.arg([PRELUDE.as_bytes(), source].concat()).arg(rest);
            command.arg(START_MICROS + self.start.elapsed().as_micros() as u64);
        }
        let reply = command.query(&mut *self.connection.lock().unwrap());
        Box::pin(async { reply })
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
