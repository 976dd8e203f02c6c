//! Waiting for a rate of zero to end, which no queue does: a queue refuses its waiters then.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::RateLimiter;
use crate::clock::Clock;
use crate::waiting::Ticket;

pub(crate) struct Reopening<C: Clock> {
    limiter: Arc<RateLimiter<C>>,
    ticket: Ticket,
}

impl<C: Clock> Reopening<C> {
    pub(crate) fn new(limiter: Arc<RateLimiter<C>>) -> Self {
        Self { limiter, ticket: Ticket::next(0) }
    }

    /// Is ready once the rate is not zero. Changes are made under the same lock, so none is missed.
    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<()> {
        let mut source = self.limiter.rules_source();
        if !source.quota.is_closed() {
            return Poll::Ready(());
        }
        let _old_waker = source.change_watchers.insert(self.ticket, context.waker().clone());
        drop(source);
        Poll::Pending
    }
}

impl<C: Clock> Drop for Reopening<C> {
    fn drop(&mut self) {
        let _waker = self.limiter.rules_source().change_watchers.remove(&self.ticket);
    }
}
