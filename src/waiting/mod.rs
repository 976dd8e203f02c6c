//! Reserving and queueing, written once for every kind of limiter. `docs/design.md` follows a queue
//! through an example in numbers.

// Every limiter has a queue, but without the `async` feature nobody joins it.
#![cfg_attr(not(feature = "async"), expect(dead_code))]

#[cfg(feature = "async")]
mod budget;
mod claim;
mod gains;
mod limit;
mod line;
mod options;
mod place;
mod queue;
mod reservation;
mod shared_bucket;
mod sleep;
#[cfg(feature = "async")]
mod timer;
#[cfg(feature = "async")]
mod waiter;
mod wakers;

pub(crate) use claim::BucketClaim;
pub(crate) use gains::Gains;
#[cfg(feature = "keyed")]
pub(crate) use limit::{Claim, Dating, Demand, Forecast, Load, Progress};
pub(crate) use limit::{Limit, QueuedLimit};
pub(crate) use line::Ticket;
#[cfg(feature = "async")]
pub use options::WaitOptions;
pub(crate) use queue::Queue;
pub use reservation::Reservation;
pub(crate) use shared_bucket::{QueuedBucket, SharedBucket, roll_back};
#[cfg(all(feature = "async", feature = "keyed"))]
pub(crate) use waiter::acquire;
pub(crate) use wakers::Wakers;
#[cfg(feature = "async")]
pub(crate) use {
    budget::{give_way, must_yield},
    queue::Turn,
    sleep::Outlook,
    timer::Timer,
    waiter::{Waiter, acquire_in_queue},
};
