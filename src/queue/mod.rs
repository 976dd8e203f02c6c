//! The queue in front of a limit, for tasks and threads alike.
//!
//! The queue only keeps order: by priority, then by turns between tenants, then by arrival. It holds no
//! permits, so a dropped wait has nothing to give back. The first waiter asks the limit when its permits
//! are due, sleeps until then, and takes them itself by an ordinary try. The others set no timer but
//! their `max_wait`. A waiter is woken when it becomes first, and the first is woken whenever the limit
//! changes. A waiter that is not first may go only if the limit has enough for everyone in the queue.
//!
//! Two things could hold the first waiter up. Its task may have stopped polling it. So a task is *late*
//! 2 ms after it is woken or due, and the queue's one timer, the *alarm*, then takes it out of the line.
//! A late waiter has its place again when it is next polled, and each missed turn doubles its patience. Or
//! callers that do not queue may keep taking its permits. So a first waiter that is past its promised time
//! makes a *claim*, which refuses those callers until the waiter leaves, or until 20 ms after it is late.

#[cfg(feature = "async")]
mod alarm;
#[cfg(feature = "async")]
mod budget;
mod line;
mod options;
mod order;
mod relay;
#[cfg(feature = "async")]
mod task;
mod thread;
mod waiter;

#[cfg(feature = "async")]
pub(crate) use budget::{give_way, must_yield};
pub use options::WaitOptions;
pub(crate) use order::Queue;
#[cfg(feature = "async")]
pub(crate) use task::TaskWaiter;
pub(crate) use thread::block;
pub(crate) use waiter::{Limit, Place, Waiter};
