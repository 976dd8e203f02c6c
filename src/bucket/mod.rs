//! Bare buckets: the policy, the state and the time, each apart from the others.

#[cfg(target_has_atomic = "64")]
mod atomic;
mod plain;
mod prepared;

#[cfg(target_has_atomic = "64")]
pub use atomic::AtomicBucket;
pub use plain::Bucket;
pub use prepared::PreparedQuota;
