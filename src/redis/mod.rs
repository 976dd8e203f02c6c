//! One quota or plan across many machines, on Redis or Valkey. Needs the `redis` feature.
//! Dragonfly, which runs another version of Lua, is not supported.
//!
//! ```no_run
//! use tickbucket::redis::{Fallback, RedisLimiter};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = RedisLimiter::new("redis://127.0.0.1:6379", "api", "100/s burst 20".parse()?)?
//!     .with_fallback(Fallback::Local("25/s".parse()?))?;
//!
//! match limiter.try_acquire("user-7").await {
//!     Ok(grant) if grant.is_fallback() => println!("go, though Redis did not answer"),
//!     Ok(_) => println!("go"),
//!     Err(denied) => println!("{denied}"),
//! }
//! # Ok(())
//! # }
//! ```

// A call goes from `limiter` or `plan_limiter` to `store`, which has the verbs. The store answers from
// `key_cache` if it can, and has waiters stand in a `line`. Otherwise `keyspace` names the key, `script`
// writes the command, and `link` sends it. If no reply comes, `fallback` answers.
//
// An *instance* is one limiter, of the many that may share a server. A *trip* is one round trip to the
// server. A *try* is a request that will not wait, and a *look* reads a key without changing it.
mod batch;
mod fallback;
mod grant;
mod key_cache;
mod key_state;
mod keyspace;
#[cfg(feature = "tower")]
mod layer_key;
mod limiter;
mod line;
mod link;
mod plan_limiter;
mod reply;
mod script;
mod store;
mod terms;
mod windows;

pub use fallback::Fallback;
pub use grant::Grant;
pub use limiter::RedisLimiter;
pub use plan_limiter::RedisPlanLimiter;
