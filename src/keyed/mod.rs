//! Limits for each key, on one map that is bounded and forgets keys that are full again.

mod account;
mod flood;
mod hashing;
mod key_bucket;
mod key_ledger;
mod limiter;
mod map;
mod plan_billing;
mod plan_change;
mod plan_clock;
mod plan_key;
mod plan_ledger;
mod plan_limiter;
mod plan_queue;
mod shard;
mod sweeping;
mod usage;
#[cfg(feature = "async")]
mod waiting;

pub use limiter::KeyedLimiter;
pub use plan_limiter::PlanLimiter;
pub use usage::Usage;
