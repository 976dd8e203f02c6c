//! Setting a layer up.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Response, response};

use super::address::ClientAddress;
use super::decision::Decision;
use super::gate::Gate;
use super::headers::LimitHeaders;
use super::settings::LayerSettings;
use crate::{Denied, Global, KeyedLimiter, Limiter, Quota, QuotaError, SetupError, WaitOptions};

const MAX_NAME_BYTES: usize = 64;

/// Limits the requests that reach an HTTP service. Its clones, and all the services that they make,
/// share one budget.
///
/// A request over the limit gets an empty 429, or status 8 if it is gRPC. Responses say where the
/// client stands, in `Retry-After`, `RateLimit` and `RateLimit-Policy`.
///
/// `R` says how the layer refuses. It is `()` for the responses above, the function that was given to
/// [`with_refusal`](Self::with_refusal), or [`Outgoing`] for a layer that fails with an error.
///
/// ```
/// use tickbucket::tower::RateLimitLayer;
/// use tickbucket::{KeyedLimiter, Quota};
///
/// /// An outer layer has checked the API key, and put this in the request's extensions.
/// #[derive(Clone, Copy, PartialEq, Eq, Hash)]
/// struct CustomerId(u64);
///
/// let by_customer = KeyedLimiter::new(Quota::per_minute(600))?;
/// let layer = RateLimitLayer::keyed(by_customer, |request| {
///     request.extensions.get::<CustomerId>().copied() // strangers share the key `None`
/// })
/// .with_cost(|request| if request.method == "POST" { 5 } else { 1 })
/// .with_exemption(|request| request.uri.path() == "/health");
/// # Ok::<(), tickbucket::QuotaError>(())
/// ```
#[must_use]
pub struct RateLimitLayer<R = ()> {
    pub(super) settings: Arc<LayerSettings>,
    pub(super) refusal: Arc<R>,
}

/// Marks a layer that [`RateLimitLayer::outgoing`] made.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing;

impl RateLimitLayer {
    /// Gives each client `quota`, by the default [`ClientAddress`].
    ///
    /// # Errors
    /// As for [`KeyedLimiter::new`].
    pub fn new(quota: Quota) -> Result<Self, QuotaError> {
        Ok(Self::per_client(KeyedLimiter::new(quota)?, ClientAddress::new()))
    }

    /// One budget for all requests, from a [`RateLimiter`](crate::RateLimiter) or a `RedisLimiter`.
    pub fn global(limiter: impl Limiter<Global>) -> Self {
        Self::keyed(limiter, |_| Global)
    }

    /// A budget for each client, found as `address` says.
    pub fn per_client(limiter: impl Limiter<IpAddr>, address: ClientAddress) -> Self {
        Self::keyed(limiter, move |request| address.of(request))
    }

    /// A budget for each `key(request)`.
    ///
    /// A client that may choose its key may choose a new budget, so authenticate the key first.
    ///
    /// For a [`PlanLimiter`](crate::PlanLimiter) or a `RedisPlanLimiter`, `key` picks the plan too,
    /// and returns `(key, plan)`. Each of the plan's quotas is then an item in the headers.
    ///
    /// ```
    /// use tickbucket::tower::{ClientAddress, RateLimitLayer};
    /// use tickbucket::{Plan, PlanLimiter};
    ///
    /// let (plan, address): (Plan, _) = ("10/s; 1000/day fixed".parse()?, ClientAddress::new());
    /// let layer = RateLimitLayer::keyed(PlanLimiter::new(), move |request| {
    ///     (address.of(request), plan.clone())
    /// });
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    pub fn keyed<K: Send + Sync + 'static>(
        limiter: impl Limiter<K>,
        key: impl Fn(&Parts) -> K + Send + Sync + 'static,
    ) -> Self {
        let settings = Arc::new(LayerSettings {
            gate: Gate::new(limiter, key, false),
            name: "default".into(),
            is_exempt: None,
            is_refunded: None,
            observer: None,
            write_headers: None,
            is_dry_run: false,
        });
        Self { settings, refusal: Arc::new(()) }
    }

    /// Answers a refused request with `refusal(request, denied)`. The limit's headers are added. A
    /// request with no peer address gets the layer's own 500, whatever `refusal` says.
    ///
    /// ```
    /// use axum::{http::StatusCode, response::IntoResponse};
    /// use tickbucket::{Quota, tower::RateLimitLayer};
    ///
    /// let layer = RateLimitLayer::new(Quota::per_second(5))?.with_refusal(|_, denied| {
    ///     let status = match denied.reason().is_fault() {
    ///         true => StatusCode::SERVICE_UNAVAILABLE,
    ///         false => StatusCode::TOO_MANY_REQUESTS,
    ///     };
    ///     (status, denied.to_string()).into_response()
    /// });
    /// # let _: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    pub fn with_refusal<B, F>(self, refusal: F) -> RateLimitLayer<F>
    where
        F: Fn(&Parts, &Denied) -> Response<B> + Send + Sync + 'static,
    {
        RateLimitLayer { settings: self.settings, refusal: Arc::new(refusal) }
    }

    /// Makes this a layer for a client: each request waits for its turn, and responses are left as
    /// they are. Its errors are boxed, and a request that cannot be granted fails with [`Denied`].
    ///
    /// For requests that are not `http`'s, there is [`WaitLayer`](super::WaitLayer).
    ///
    /// ```
    /// # use tickbucket::{Quota, RateLimiter, tower::RateLimitLayer};
    /// let polite = RateLimitLayer::global(RateLimiter::new(Quota::per_second(5))).outgoing();
    /// ```
    pub fn outgoing(mut self) -> RateLimitLayer<Outgoing> {
        self.settings_mut().gate.is_outgoing = true;
        RateLimitLayer { settings: self.settings, refusal: Arc::new(Outgoing) }
    }
}

impl<R> RateLimitLayer<R> {
    /// Takes `cost(request)` permits for each request, rather than one.
    pub fn with_cost(mut self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.settings_mut().gate.cost = Some(Arc::new(cost));
        self
    }

    /// Lets requests for which `is_exempt` holds pass, with no charge and no headers.
    pub fn with_exemption(
        mut self,
        is_exempt: impl Fn(&Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().is_exempt = Some(Arc::new(is_exempt));
        self
    }

    /// Gives a request's permits back if `is_refunded` holds for its response.
    ///
    /// The permits are taken first, so requests in flight count. A request that ends in an error, or is
    /// dropped before its response, stays charged. Nothing goes back to a fixed window that began after
    /// the grant. An outgoing layer reads no response, and refunds nothing. On Redis the response does
    /// not wait for the refund, and the response's headers do not show the refund.
    ///
    /// A failed gRPC call is sent as an HTTP 200. `is_refunded` is shown the HTTP status that means the same
    /// as the call's, such as 500 for `INTERNAL` and 401 for `UNAUTHENTICATED`. It cannot see a failure
    /// that comes in a stream's trailers.
    ///
    /// ```
    /// # use tickbucket::tower::RateLimitLayer;
    /// let failed_logins = RateLimitLayer::new("5/15min".parse()?)?
    ///     .with_refund(|response| response.status.is_success());
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    pub fn with_refund(
        mut self,
        is_refunded: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().is_refunded = Some(Arc::new(is_refunded));
        self.settings_mut().gate.may_refund = true;
        self
    }

    /// Sends the headers that `write` adds to an empty map, in place of `RateLimit` and
    /// `RateLimit-Policy`. A refusal still gets `Retry-After`, so `|_, _| {}` sends that alone.
    ///
    /// `write` runs before the inner service, so it does not see a [refund](Self::with_refund). A header
    /// that the response already has is left as it is. `write` is not called for an exempt request, in
    /// a dry run, or by an outgoing layer.
    ///
    /// ```
    /// # use tickbucket::tower::RateLimitLayer;
    /// let layer = RateLimitLayer::new("5/s".parse()?)?.with_headers(|decision, headers| {
    ///     if let Some(balance) = decision.balances().first() {
    ///         headers.insert("x-ratelimit-remaining", balance.remaining().into());
    ///     }
    /// });
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    pub fn with_headers(
        mut self,
        write: impl Fn(&Decision<'_>, &mut HeaderMap) + Send + Sync + 'static,
    ) -> Self {
        // The map is made here, where the compiler can leave it out for a function that writes nothing.
        self.settings_mut().write_headers = Some(Arc::new(move |decision| {
            let mut headers = HeaderMap::new();
            write(decision, &mut headers);
            (!headers.is_empty()).then(|| LimitHeaders::Own(Box::new(headers)))
        }));
        self
    }

    /// Shows `observer` each decision, grant or refusal, before the request goes on. It replaces any
    /// earlier observer, runs under no lock, and is not shown exempt requests.
    ///
    /// ```
    /// # use std::net::IpAddr;
    /// # use tickbucket::tower::RateLimitLayer;
    /// let layer = RateLimitLayer::new("5/s".parse()?)?.with_observer(|decision| {
    ///     if let (Some(denied), Some(client)) = (decision.denied(), decision.key::<IpAddr>()) {
    ///         eprintln!("{client} under {}: {denied}", decision.policy());
    ///     }
    /// });
    /// # Ok::<(), tickbucket::QuotaError>(())
    /// ```
    pub fn with_observer(
        mut self,
        observer: impl Fn(&Decision<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().observer = Some(Arc::new(observer));
        self
    }

    /// In a dry run every request passes, with no delay and no headers. The limiter is charged as it
    /// would have been, and the [observer](Self::with_observer) is shown what would have happened.
    pub fn with_dry_run(mut self, is_dry_run: bool) -> Self {
        self.settings_mut().is_dry_run = is_dry_run;
        self
    }

    /// Delays a request by up to `max_wait` rather than refuse it. The default is no time at all,
    /// or any time for an outgoing layer.
    ///
    /// A key's requests are served in order. On Redis, the order holds only within one process.
    ///
    /// A request that waits does not hold the inner service ready. If the service is busy when the
    /// wait ends, the request gives its permits back, waits for the service and asks again. If the
    /// service is busy after a second wait too, the request keeps its permits.
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.settings_mut().gate.max_wait = Some(max_wait);
        self
    }

    /// Has each request wait with the priority and the tenant of `options(request)`. The options can limit
    /// the wait in place of [`with_max_wait`](Self::with_max_wait). If both do, the shorter limit holds.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Quota, RateLimiter, WaitOptions, tower::RateLimitLayer};
    /// let layer = RateLimitLayer::global(RateLimiter::new(Quota::per_second(50)))
    ///     .with_max_wait(Duration::from_secs(2))
    ///     .with_wait_options(|request| WaitOptions::new().with_priority((request.uri == "/pay").into()));
    /// ```
    pub fn with_wait_options(
        mut self,
        options: impl Fn(&Parts) -> WaitOptions + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().gate.options = Some(Arc::new(options));
        self
    }

    /// Names the policy in the headers, in place of `default`. Give stacked layers a name each.
    /// If a plan has several quotas, they are named `name-1`, `name-2` and so on.
    ///
    /// # Errors
    /// The name is not 1 to 64 printable ASCII characters.
    pub fn with_name(mut self, name: &str) -> Result<Self, SetupError> {
        let name = name.trim();
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || !name.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(SetupError::new(format!(
                "a policy's name must be 1 to {MAX_NAME_BYTES} printable ASCII characters"
            )));
        }
        self.settings_mut().name = name.into();
        Ok(self)
    }

    fn settings_mut(&mut self) -> &mut LayerSettings {
        Arc::make_mut(&mut self.settings)
    }
}

impl<R> Clone for RateLimitLayer<R> {
    fn clone(&self) -> Self {
        Self { settings: Arc::clone(&self.settings), refusal: Arc::clone(&self.refusal) }
    }
}

impl<R> fmt::Debug for RateLimitLayer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("name", &self.settings.name)
            .field("max_wait", &self.settings.gate.max_wait)
            .field("is_dry_run", &self.settings.is_dry_run)
            .finish_non_exhaustive()
    }
}
