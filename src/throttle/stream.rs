//! A stream whose items wait for their permits.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::credit::Credit;
use crate::clock::{Clock, DefaultClock};
use crate::demand::{Forecast, Load};
use crate::error::{Denied, Reason};
use crate::limiter::RateLimiter;
use crate::queue::{Limit, TaskWaiter, WaitOptions};

/// A stream that takes an item's permits before it yields the item. Needs the `async` feature.
///
/// An idle stream holds no permits, and a cost larger than the burst is paid in parts. At a rate of
/// zero the stream yields one [`Denied`], keeps the item, and then waits for another rate.
///
/// ```
/// use futures_core::Stream;
/// use tickbucket::{Denied, Quota, RateLimiter, ThrottledStream};
///
/// fn paced(lines: impl Stream<Item = String>) -> impl Stream<Item = Result<String, Denied>> {
///     let bytes = RateLimiter::new(Quota::per_second(1000));
///     ThrottledStream::new(lines, bytes).with_cost(|line| line.len() as u64)
/// }
/// ```
#[must_use = "streams do nothing unless polled"]
pub struct ThrottledStream<S: Stream, C: Clock = DefaultClock> {
    inner: Pin<Box<S>>,
    cost: Box<Cost<S::Item>>,
    /// An item that was taken from `inner` and is not yet paid for, and its cost.
    unpaid: Option<(S::Item, u64)>,
    credit: Credit<C>,
    /// After an error the stream yields once, and at a rate of zero it then waits for another rate. So a
    /// consumer that skips errors does not spin.
    must_yield: bool,
    reopening: Option<TaskWaiter<C, Reopening<C>>>,
}

/// A limit that is due as soon as the limiter's rate is not zero.
struct Reopening<C>(Arc<RateLimiter<C>>);

impl<C: Clock> Limit for Reopening<C> {
    fn forecast(&self, _: Load, _: u64) -> Result<Forecast, Denied> {
        let not_yet = self.0.quota().is_closed().then(|| Reason::NotYet.into());
        Ok(Forecast { not_yet, ..Forecast::default() })
    }
}

type Cost<Item> = dyn FnMut(&Item) -> u64 + Send + Sync;

// The inner stream is boxed, and an item is never pinned.
impl<S: Stream, C: Clock> Unpin for ThrottledStream<S, C> {}

impl<S: Stream, C: Clock> ThrottledStream<S, C> {
    /// Takes one permit an item, from a limiter of its own or one that is shared in an [`Arc`].
    pub fn new(inner: S, limiter: impl Into<Arc<RateLimiter<C>>>) -> Self {
        Self {
            inner: Box::pin(inner),
            cost: Box::new(|_| 1),
            unpaid: None,
            credit: Credit::new(limiter.into()),
            must_yield: false,
            reopening: None,
        }
    }

    /// Takes `cost(&item)` permits an item.
    pub fn with_cost(self, cost: impl FnMut(&S::Item) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost: Box::new(cost), ..self }
    }

    /// Waits with a priority, a tenant, or a limit on each wait. If a wait would be longer, the stream yields
    /// a [`Denied`] and keeps the item.
    pub fn with_options(mut self, options: WaitOptions) -> Self {
        self.credit.options = options;
        self
    }
}

impl<S: Stream, C: Clock> Stream for ThrottledStream<S, C> {
    type Item = Result<S::Item, Denied>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if std::mem::take(&mut this.must_yield) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(waiter) = &mut this.reopening {
            let _payment_gives_the_answer = ready!(waiter.poll_turn(context));
            this.reopening = None;
        }
        let cost = match &this.unpaid {
            Some((_, cost)) => *cost,
            None => {
                let Some(item) = ready!(this.inner.as_mut().poll_next(context)) else {
                    return Poll::Ready(None);
                };
                let cost = (this.cost)(&item);
                this.unpaid = Some((item, cost));
                cost
            }
        };
        ready!(this.credit.poll_pay(context, cost, cost)).inspect_err(|denied| {
            let Credit { limiter, options, .. } = &this.credit;
            let place = || limiter.place(Reopening(Arc::clone(limiter)), 1);
            this.must_yield = true;
            this.reopening = (denied.reason() == Reason::ZeroRate)
                .then(|| TaskWaiter::new(vec![place()], *options));
        })?;
        this.credit.spend(cost);
        Poll::Ready(this.unpaid.take().map(|(item, _)| Ok(item)))
    }
}

impl<S: Stream + fmt::Debug, C: Clock> fmt::Debug for ThrottledStream<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledStream").field("inner", &self.inner).finish_non_exhaustive()
    }
}
