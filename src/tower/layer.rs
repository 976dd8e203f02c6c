//! Setting a layer up.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::backend::{Backend, Global, Verdict};
use super::{BoxFuture, ClientAddress, RateLimit, headers};
use crate::error::Denied;
use crate::error::SetupError;
use crate::keyed::KeyedLimiter;
use crate::quota::{Quota, QuotaError};

/// Limits the requests that reach an HTTP service. Its clones, and all the services that they make,
/// share one budget.
///
/// A request over the limit gets an empty 429, or status 8 if it is gRPC. Responses say where the
/// client stands, in `Retry-After`, `RateLimit` and `RateLimit-Policy`.
///
/// `R` is how it refuses: in that way, by [`with_refusal`](Self::with_refusal)'s function, or as an
/// [`Outgoing`] layer.
///
/// ```
/// use tickbucket::tower::RateLimitLayer;
/// use tickbucket::{KeyedLimiter, Quota};
///
/// let by_api_key = KeyedLimiter::new(Quota::per_minute(600))?;
/// let layer = RateLimitLayer::keyed(by_api_key, |request| {
///     // A copy: a clone of the value would keep the connection's whole buffer alive.
///     request.headers.get("x-api-key").map(|key| key.as_bytes().to_vec())
/// })
/// .with_cost(|request| if request.method == "POST" { 5 } else { 1 })
/// .with_exemption(|request| request.uri.path() == "/health");
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
pub struct RateLimitLayer<R = ()> {
    pub(super) settings: Settings,
    pub(super) refusal: Arc<R>,
}

/// Marks a layer that [`RateLimitLayer::outgoing`] made.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing;

type Ask = dyn Fn(&Parts, u64, Duration) -> BoxFuture<Verdict> + Send + Sync;
type FromRequest<T> = dyn Fn(&Parts) -> T + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    ask: Arc<Ask>,
    cost: Arc<FromRequest<u64>>,
    is_exempt: Arc<FromRequest<bool>>,
    /// `None` leaves it to the kind of layer.
    max_wait: Option<Duration>,
    pub(super) quoted_name: Arc<str>,
}

impl Settings {
    /// `None` if the request is exempt.
    pub(super) fn ask(
        &self,
        request: &Parts,
        default_max_wait: Duration,
    ) -> Option<BoxFuture<Verdict>> {
        (!(self.is_exempt)(request)).then(|| {
            (self.ask)(request, (self.cost)(request), self.max_wait.unwrap_or(default_max_wait))
        })
    }
}

impl RateLimitLayer {
    /// Gives each client `quota`, by the default [`ClientAddress`].
    ///
    /// # Errors
    /// As for [`KeyedLimiter::new`].
    pub fn new(quota: Quota) -> Result<Self, QuotaError> {
        Ok(Self::per_client(KeyedLimiter::new(quota)?, ClientAddress::new()))
    }

    /// One budget for all requests, from a [`RateLimiter`](crate::RateLimiter) or a `RedisLimiter`.
    #[must_use]
    pub fn global(limiter: impl Backend<Global>) -> Self {
        Self::keyed(limiter, |_| Global)
    }

    /// A budget for each client, found as `address` says.
    #[must_use]
    pub fn per_client(limiter: impl Backend<IpAddr>, address: ClientAddress) -> Self {
        Self::keyed(limiter, move |request| address.of(request))
    }

    /// A budget for each `key(request)`.
    ///
    /// A client that may choose its key may choose a new budget, so authenticate it first.
    #[must_use]
    pub fn keyed<K: Send + 'static>(
        limiter: impl Backend<K>,
        key: impl Fn(&Parts) -> K + Send + Sync + 'static,
    ) -> Self {
        let limiter = Arc::new(limiter);
        let ask = move |request: &Parts, permits, max_wait| -> BoxFuture<Verdict> {
            let (limiter, key) = (Arc::clone(&limiter), key(request));
            Box::pin(async move { (*limiter).decide(key, permits, max_wait).await })
        };
        let settings = Settings {
            ask: Arc::new(ask),
            cost: Arc::new(|_| 1),
            is_exempt: Arc::new(|_| false),
            max_wait: None,
            quoted_name: "\"default\"".into(),
        };
        Self { settings, refusal: Arc::new(()) }
    }

    /// Answers a refused request with `refusal(request, denied)`. The limit's headers are added.
    ///
    /// ```
    /// # use tickbucket::{Quota, tower::RateLimitLayer};
    /// use axum::{http::StatusCode, response::IntoResponse};
    ///
    /// let layer = RateLimitLayer::new(Quota::per_second(5))?.with_refusal(|_, denied| {
    ///     (StatusCode::TOO_MANY_REQUESTS, denied.to_string()).into_response()
    /// });
    /// # let _: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    #[must_use]
    pub fn with_refusal<B, F>(self, refusal: F) -> RateLimitLayer<F>
    where
        F: Fn(&Parts, &Denied) -> Response<B> + Send + Sync + 'static,
    {
        RateLimitLayer { settings: self.settings, refusal: Arc::new(refusal) }
    }

    /// Makes this a layer for a client: each request waits for its turn, and responses are left as
    /// they are. Its errors are boxed, and a request that cannot be granted fails with [`Denied`].
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter, tower::RateLimitLayer};
    /// let polite = RateLimitLayer::global(RateLimiter::new(Quota::per_second(5))).outgoing();
    /// ```
    #[must_use]
    pub fn outgoing(self) -> RateLimitLayer<Outgoing> {
        RateLimitLayer { settings: self.settings, refusal: Arc::new(Outgoing) }
    }
}

impl<R> RateLimitLayer<R> {
    /// Takes `cost(request)` permits for each request, rather than one.
    #[must_use]
    pub fn with_cost(mut self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.settings.cost = Arc::new(cost);
        self
    }

    /// Lets requests for which `is_exempt` holds pass, with no charge and no headers.
    #[must_use]
    pub fn with_exemption(
        mut self,
        is_exempt: impl Fn(&Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings.is_exempt = Arc::new(is_exempt);
        self
    }

    /// Delays a request by up to `max_wait` rather than refuse it. The default is no time at all,
    /// or any time for an outgoing layer.
    #[must_use]
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.settings.max_wait = Some(max_wait);
        self
    }

    /// Names the policy in the headers, in place of `default`. Give stacked layers a name each.
    ///
    /// # Errors
    /// The name is not 1 to 64 printable ASCII characters.
    pub fn with_name(mut self, name: &str) -> Result<Self, SetupError> {
        self.settings.quoted_name = headers::quoted(name)?.into();
        Ok(self)
    }
}

impl<S, R> Layer<S> for RateLimitLayer<R> {
    type Service = RateLimit<S, R>;

    fn layer(&self, inner: S) -> RateLimit<S, R> {
        RateLimit { inner, layer: Arc::new(self.clone()) }
    }
}

impl<R> Clone for RateLimitLayer<R> {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), refusal: Arc::clone(&self.refusal) }
    }
}

impl<R> fmt::Debug for RateLimitLayer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("name", &format_args!("{}", self.settings.quoted_name))
            .field("max_wait", &self.settings.max_wait)
            .finish_non_exhaustive()
    }
}
