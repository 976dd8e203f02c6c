//! Limits for each key, on one map that is bounded and forgets keys that are full again.
//!
//! The map (`map`, `shard`, `sweeping`, `flood`) holds small entries, and a *ledger* gives them their meaning:
//! `key_ledger` for one quota, and `plan_ledger` for plans. A ledger answers the common try on the entry
//! itself. For anything else it opens the entry as an account, on which `verbs` and `waiting` work alike for
//! both limiters.

mod as_key;
mod flood;
mod hashing;
mod key_ledger;
mod ledger;
mod limiter;
mod map;
mod plan_ledger;
mod plan_limiter;
mod shard;
mod sweeping;
mod verbs;
mod waiting;

pub(crate) use as_key::AsKey;
pub use limiter::KeyedLimiter;
pub use plan_limiter::PlanLimiter;
