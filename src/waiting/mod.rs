//! Reserving and queueing, written once for every kind of limiter.

#[cfg(feature = "async")]
mod budget;
mod claim;
mod entry;
mod instalment_limit;
mod queue;
mod reservation;
mod shared_bucket;
#[cfg(feature = "async")]
mod timer;
#[cfg(feature = "async")]
mod waiter;
mod wakers;

pub(crate) use instalment_limit::InstalmentLimit;
pub(crate) use queue::Queue;
pub use reservation::Reservation;
pub(crate) use shared_bucket::{QueuedBucket, SharedBucket};
pub(crate) use wakers::Wakers;
#[cfg(feature = "async")]
pub(crate) use {
    budget::Budget,
    queue::{Standing, Ticket},
    timer::Timer,
    waiter::{Held, Waiter, acquire},
};
