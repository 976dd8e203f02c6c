//! A connection to a real server whose scripts see tokio's paused time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, Pipeline, RedisFuture, Script, Value};
use tokio::time::Instant;

use super::*;

/// Hides the real `redis` from a script. Keys expire by the time given, as the server's do.
const PRELUDE: &str = "
local real, fake_us = redis, tonumber(table.remove(ARGV))
local redis, fake_ms, expiry = {}, math.floor(fake_us / 1000), KEYS[1] .. ' expiry'
function redis.call(verb, key, value, option, millis)
  if verb == 'TIME' then return { math.floor(fake_us / 1e6), fake_us % 1e6 } end
  if verb == 'GET' then return fake_ms <= tonumber(real.call('GET', expiry) or 1e18) and real.call(verb, key) end
  if option == 'KEEPTTL' then return real.call(verb, key, value) end
  real.call('MSET', key, value, expiry, string.format('%.0f', fake_ms + millis))
end
redis.pcall = redis.call
";
/// A midnight, so that windows start where they do on a local clock that starts at zero.
pub const START: Duration = Duration::from_secs(21_000 * 86_400);

/// It blocks, since paused time would jump to the deadline while a reply was on its way.
#[derive(Clone)]
pub struct MockTime {
    connection: Arc<Mutex<redis::Connection>>,
    start: Instant,
    /// The hash of each script with the prelude, by its hash without.
    hashes: Arc<Mutex<HashMap<Vec<u8>, Vec<u8>>>>,
}

impl MockTime {
    /// Empties the server, and starts its time.
    pub fn new(server: &Server) -> Self {
        server.query::<()>(&["FLUSHALL"]);
        let connection = Arc::new(Mutex::new(server.connection()));
        Self { connection, start: Instant::now(), hashes: Arc::default() }
    }

    pub fn limiter(&self, text: &str) -> RedisLimiter {
        RedisLimiter::from_connection(self.clone(), "test", quota(text)).unwrap()
    }

    pub fn plan_limiter(&self) -> RedisPlanLimiter {
        RedisPlanLimiter::from_connection(self.clone(), "test")
    }
}

impl ConnectionLike for MockTime {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let words: Vec<&[u8]> = (command.args_iter())
            .map(|word| if let Arg::Simple(bytes) = word { bytes } else { unreachable!() })
            .collect();
        let (mut command, now_micros) =
            (command.clone(), (START + self.start.elapsed()).as_micros() as u64);
        // A script is only ever loaded with the prelude, so its first `EVALSHA` fails and `EVAL` follows.
        match &words[..] {
            [b"EVAL", source, rest @ ..] => {
                let source = str::from_utf8(source).unwrap();
                let hash = |source: &str| Script::new(source).get_hash().as_bytes().to_vec();
                let with_prelude = format!("{PRELUDE}{source}");
                self.hashes.lock().unwrap().insert(hash(source), hash(&with_prelude));
                command = redis::cmd("EVAL");
                command.arg(with_prelude).arg(rest).arg(now_micros);
            }
            [b"EVALSHA", hash, rest @ ..] => {
                if let Some(with_prelude) = self.hashes.lock().unwrap().get(*hash) {
                    command = redis::cmd("EVALSHA");
                    command.arg(with_prelude).arg(rest).arg(now_micros);
                }
            }
            _ => {}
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
