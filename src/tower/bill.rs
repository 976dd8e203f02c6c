//! The steps of a request that come after `Service::call` has returned: a wait, a trip or a refund.

use std::any::Any;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use tower_service::Service;

use crate::{Limiter, Reason, Receipt, WaitOptions};

pub(super) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// One request's limiter, key and cost, and what it has paid.
pub(super) struct Bill<P: ?Sized = dyn Payer> {
    pub(super) cost: u64,
    pub(super) options: WaitOptions,
    /// The limiter's last answer. Before the first, and after a refund, it is a grant of nothing.
    pub(super) receipt: Receipt,
    /// The sum of the request's waits.
    pub(super) waited: Duration,
    pub(super) payer: P,
}

/// A limiter and a key, with their types hidden.
pub(super) trait Payer: Send + Sync + 'static {
    fn spend(&self, cost: u64, options: WaitOptions) -> BoxFuture<'_, Receipt>;
    fn rehearse(&self, cost: u64, options: WaitOptions) -> BoxFuture<'_, Receipt>;
    fn cancel(&self, receipt: Receipt) -> BoxFuture<'_, ()>;
    /// Reads the key's balances, if that needs no trip.
    fn look(&self) -> Option<Receipt>;
    fn key(&self) -> &dyn Any;
}

/// Takes the inner service that `poll_ready` was called on, and leaves a clone. Only the original is
/// known to be ready.
pub(super) fn take_ready<S: Clone>(inner: &mut S) -> S {
    let clone = inner.clone();
    mem::replace(inner, clone)
}

impl Bill {
    /// Gets the limiter's answer, and waits if that is allowed. `inner` is ready at the start, and is
    /// ready again after a grant.
    ///
    /// A service's readiness may be a place under a concurrency limit, which other keys need. So a request
    /// drops the ready service while it waits for permits.
    ///
    /// If `inner` is busy when the permits are granted, the request gives the permits back, waits for
    /// `inner`, and starts over. Otherwise a stall of 5 s under `10/s` would end with 50 requests at once.
    /// A request starts over only once, or two requests could hand one permit to and fro for ever.
    pub(super) async fn admit<S: Service<Request> + Clone, Request>(
        &mut self,
        inner: &mut S,
        is_dry_run: bool,
    ) -> Result<(), S::Error> {
        let max_wait = self.options.max_wait();
        // A dry run that may not wait is a try, which may pass waiters as it does in process.
        if is_dry_run || max_wait.is_zero() {
            self.receipt = self.payer.rehearse(self.cost, self.options).await;
            self.waited = self.receipt.waited();
            return Ok(());
        }
        for may_start_over in [true, false] {
            self.spend(Duration::ZERO).await;
            let is_early = self.receipt.result().is_err_and(|it| it.reason() == Reason::NotYet);
            if !is_early {
                break;
            }
            drop(take_ready(inner));
            self.spend(max_wait.saturating_sub(self.waited)).await;
            if self.receipt.result().is_err()
                || poll_fn(|context| Poll::Ready(inner.poll_ready(context))).await?.is_ready()
            {
                break;
            }
            if may_start_over {
                self.cancel().await;
            }
            poll_fn(|context| inner.poll_ready(context)).await?;
        }
        Ok(())
    }

    /// Starts a refund, and reads the balances if it is done at once. A trip is left to a task, if there is
    /// a runtime to run one. The response should not wait for that trip.
    pub(super) fn refund(mut self: Box<Self>) -> Option<Receipt> {
        let mut refund = Box::pin(async move {
            self.cancel().await;
            self.payer.look()
        });
        match refund.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(receipt) => receipt,
            Poll::Pending => {
                Handle::try_current().ok()?.spawn(refund);
                None
            }
        }
    }

    async fn spend(&mut self, max_wait: Duration) {
        self.receipt = self.payer.spend(self.cost, self.options.with_max_wait(max_wait)).await;
        self.waited = self.waited.saturating_add(self.receipt.waited());
    }

    async fn cancel(&mut self) {
        self.payer.cancel(mem::replace(&mut self.receipt, Ok(()).into())).await;
    }
}

impl<K: Send + Sync + 'static, L: Limiter<K>> Payer for (Arc<L>, K) {
    fn spend(&self, cost: u64, options: WaitOptions) -> BoxFuture<'_, Receipt> {
        Box::pin(self.0.spend_async(&self.1, cost, options))
    }

    fn rehearse(&self, cost: u64, options: WaitOptions) -> BoxFuture<'_, Receipt> {
        Box::pin(self.0.rehearse_async(&self.1, cost, options))
    }

    fn cancel(&self, receipt: Receipt) -> BoxFuture<'_, ()> {
        // If this fails the permits stay spent, and a limiter on Redis counts the failure.
        Box::pin(async move { _ = self.0.cancel_async(&self.1, receipt).await })
    }

    fn look(&self) -> Option<Receipt> {
        self.0.spend_now(&self.1, 0, Duration::ZERO)
    }

    fn key(&self) -> &dyn Any {
        L::shown_key(&self.1)
    }
}
