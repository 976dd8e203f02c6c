//! The layer that waits, for requests of any type.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::BoxError;
use tower_layer::Layer;
use tower_service::Service;

use super::bill::take_ready;
use super::future::{ResponseFuture, Stage};
use super::gate::{Gate, Start};
use crate::{Global, Limiter, WaitOptions};

/// Makes each request wait for its turn, in front of any tower service that is `Clone`, whatever
/// its `Request`. Its clones, and all the services that they make, share one budget.
///
/// Errors are boxed, and a request that cannot be granted fails with [`Denied`](crate::Denied).
/// It waits as [`RateLimitLayer::with_max_wait`](super::RateLimitLayer::with_max_wait) describes.
///
/// ```
/// use tickbucket::tower::WaitLayer;
/// use tickbucket::{KeyedLimiter, Quota};
///
/// struct Email { domain: String }
///
/// let by_domain = KeyedLimiter::new(Quota::per_second(2))?;
/// let layer = WaitLayer::keyed(by_domain, |email: &Email| email.domain.clone());
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
#[must_use]
pub struct WaitLayer<Request> {
    gate: Gate<Request>,
}

/// The service that a [`WaitLayer`] makes.
pub struct Wait<S, Request> {
    inner: S,
    layer: WaitLayer<Request>,
}

impl<Request> WaitLayer<Request> {
    /// One budget for all requests, from a [`RateLimiter`](crate::RateLimiter) or a `RedisLimiter`.
    pub fn global(limiter: impl Limiter<Global>) -> Self {
        Self::keyed(limiter, |_| Global)
    }

    /// A budget for each `key(request)`. For a limiter of plans, `key` returns `(key, plan)`.
    pub fn keyed<K: Send + Sync + 'static>(
        limiter: impl Limiter<K>,
        key: impl Fn(&Request) -> K + Send + Sync + 'static,
    ) -> Self {
        Self { gate: Gate::new(limiter, key, true) }
    }

    /// Takes `cost(request)` permits for each request, rather than one. A cost of 0 never waits.
    pub fn with_cost(mut self, cost: impl Fn(&Request) -> u64 + Send + Sync + 'static) -> Self {
        self.gate.cost = Some(Arc::new(cost));
        self
    }

    /// Fails a request that would wait for longer than `max_wait`. The default is to wait any time.
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.gate.max_wait = Some(max_wait);
        self
    }

    /// Has each request wait with the priority and the tenant of `options(request)`. If both the options
    /// and the layer limit the wait, the shorter limit holds.
    pub fn with_wait_options(
        mut self,
        options: impl Fn(&Request) -> WaitOptions + Send + Sync + 'static,
    ) -> Self {
        self.gate.options = Some(Arc::new(options));
        self
    }
}

impl<S, Request> Layer<S> for WaitLayer<Request> {
    type Service = Wait<S, Request>;

    fn layer(&self, inner: S) -> Wait<S, Request> {
        Wait { inner, layer: self.clone() }
    }
}

impl<S, Request> Service<Request> for Wait<S, Request>
where
    S: Service<Request, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Request: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future, S::Response, BoxError>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let mut inner = take_ready(&mut self.inner);
        let stage = match self.layer.gate.start(&request, &mut |it| it.denied.is_none()) {
            Start::Passed(_) => Stage::Called { inner: inner.call(request) },
            Start::Refused(denied) => Stage::Refused { output: Some(Err(denied.into())) },
            Start::Pending(mut bill) => {
                let rest = Box::pin(async move {
                    bill.admit(&mut inner, false).await.map_err(Into::into)?;
                    bill.receipt.result()?;
                    inner.call(request).await.map_err(Into::into)
                });
                Stage::Waiting { rest }
            }
        };
        ResponseFuture { stage }
    }
}

impl<Request> Clone for WaitLayer<Request> {
    fn clone(&self) -> Self {
        Self { gate: self.gate.clone() }
    }
}

impl<S: Clone, Request> Clone for Wait<S, Request> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<Request> fmt::Debug for WaitLayer<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitLayer").field("max_wait", &self.gate.max_wait).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, Request> fmt::Debug for Wait<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
