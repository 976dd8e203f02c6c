//! The waker of a waiter that stands in several lines.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::line::Ticket;
use super::order::Queue;
use crate::clock::Clock;

/// When one line wakes the waiter, this tells the others, so that they expect it now too. If its task
/// does not run, it is then late in all of them at once.
pub(super) struct Relay<C> {
    pub(super) task: Waker,
    pub(super) ticket: Ticket,
    /// Weak, since each of them holds this waker.
    pub(super) queues: Vec<Weak<Queue<C>>>,
}

impl<C: Clock> Wake for Relay<C> {
    fn wake(self: Arc<Self>) {
        // A line gives up its waker to wake it, so each line sets this off at most once.
        self.queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.wake(self.ticket));
        self.task.wake_by_ref();
    }
}
