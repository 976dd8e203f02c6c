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

// A call goes from `limiter` or `plan_limiter` to `verbs`, on a key of the `store`. A try is answered from `memory`
// if it can be, and goes to `fetch` if not. A waiter goes to `waiting`. Then `trip` makes the call: `script` writes
// it, `link` sends it, and `script.lua` decides. The reply holds the key's `value`, which `counts` turns into an
// account. If no reply comes, `fallback` answers.
//
// An *instance* is one limiter, of the many that may share a server. A *trip* is one round trip to the
// server. A *try* is a request that will not wait, and a *look* reads a key without changing a count.
mod batch;
mod counts;
mod fallback;
mod fetch;
mod grant;
mod limiter;
mod link;
mod memory;
mod old_formats;
mod plan_limiter;
mod script;
mod store;
mod trip;
mod value;
mod verbs;
mod waiting;

pub use fallback::Fallback;
pub use grant::Grant;
pub use limiter::RedisLimiter;
pub use plan_limiter::RedisPlanLimiter;
