//! Limits for each key, on one map that is bounded and forgets keys that are full again.

mod account;
mod key_bucket;
mod key_ledger;
mod limiter;
mod map;
mod plan_limiter;
mod shard;
mod usage;
#[cfg(feature = "async")]
mod waiting;

pub use limiter::KeyedLimiter;
pub use plan_limiter::PlanLimiter;
pub use usage::Usage;
