//! What releases 0.1.x stored still opens with its balance. `README.md` describes the fixtures.
//!
//! The values on Redis need a server: `cargo test --all-features --test stored -- --include-ignored`.

#[path = "../redis/mock_time.rs"]
mod mock_time;
#[path = "../redis/server.rs"]
mod server;

mod fixture;
mod on_redis;
mod rows;
mod text;

use server::Server;
use tickbucket::Quota;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}
