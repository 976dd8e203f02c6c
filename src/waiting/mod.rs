//! Reserving and queueing, written once for every kind of limiter.

#[cfg(feature = "tokio")]
pub(crate) mod queue;
mod reservation;
mod shared_bucket;

pub use reservation::Reservation;
pub(crate) use shared_bucket::SharedBucket;
