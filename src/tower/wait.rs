//! The layer that waits, for requests of any type.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tower_layer::Layer;
use tower_service::Service;

use super::admission::{admit, take_ready};
use super::aliases::{BoxError, BoxFuture, FunctionOf};
use super::any_limiter::{AnyLimiter, any_limiter};
use super::backend::{Backend, Global};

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
pub struct WaitLayer<Request> {
    limiter: Arc<dyn AnyLimiter<Request>>,
    cost: Option<Arc<FunctionOf<Request, u64>>>,
    max_wait: Duration,
}

/// The service that a [`WaitLayer`] makes.
pub struct Wait<S, Request> {
    inner: S,
    layer: WaitLayer<Request>,
}

impl<Request> WaitLayer<Request> {
    /// One budget for all requests, from a [`RateLimiter`](crate::RateLimiter) or a `RedisLimiter`.
    #[must_use]
    pub fn global(limiter: impl Backend<Global>) -> Self {
        Self::keyed(limiter, |_| Global)
    }

    /// A budget for each `key(request)`. For a limiter of plans, `key` returns `(key, plan)`.
    #[must_use]
    pub fn keyed<K: Send + 'static>(
        limiter: impl Backend<K>,
        key: impl Fn(&Request) -> K + Send + Sync + 'static,
    ) -> Self {
        Self { limiter: any_limiter(limiter, key), cost: None, max_wait: Duration::MAX }
    }

    /// Takes `cost(request)` permits for each request, rather than one. A cost of 0 never waits.
    #[must_use]
    pub fn with_cost(mut self, cost: impl Fn(&Request) -> u64 + Send + Sync + 'static) -> Self {
        self.cost = Some(Arc::new(cost));
        self
    }

    /// Fails a request that would wait for longer than `max_wait`. The default is to wait any time.
    #[must_use]
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.max_wait = max_wait;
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
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let WaitLayer { limiter, cost, max_wait } = &self.layer;
        let permits = cost.as_ref().map_or(1, |cost| cost(&request));
        let (mut bill, max_wait) = (Arc::clone(limiter).bill(&request, permits), *max_wait);
        let mut inner = take_ready(&mut self.inner);
        Box::pin(async move {
            admit(&mut *bill, &mut inner, max_wait).await.map_err(Into::into)?.answer?;
            inner.call(request).await.map_err(Into::into)
        })
    }
}

impl<Request> Clone for WaitLayer<Request> {
    fn clone(&self) -> Self {
        Self {
            limiter: Arc::clone(&self.limiter),
            cost: self.cost.clone(),
            max_wait: self.max_wait,
        }
    }
}

impl<S: Clone, Request> Clone for Wait<S, Request> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<Request> fmt::Debug for WaitLayer<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitLayer").field("max_wait", &self.max_wait).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, Request> fmt::Debug for Wait<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
