//! What an observer, or a function for headers, is shown.

use std::fmt;
use std::time::Duration;

use http::request::Parts;

use super::gate::Ruling;
use crate::{Balance, Denied, Quota};

/// What a layer decided about one request, as
/// [`with_observer`](super::RateLimitLayer::with_observer) and
/// [`with_headers`](super::RateLimitLayer::with_headers) show it.
pub struct Decision<'a> {
    pub(super) request: &'a Parts,
    pub(super) policy: &'a str,
    pub(super) ruling: &'a Ruling<'a>,
    pub(super) is_dry_run: bool,
}

impl<'a> Decision<'a> {
    /// The request, without its body.
    #[must_use]
    pub fn request(&self) -> &'a Parts {
        self.request
    }

    /// The request's key, or `None` if `K` is not the key's type. The type is `IpAddr` for a layer by
    /// client, and [`Global`](crate::Global) for a global layer. Otherwise it is the type that the
    /// layer's function returns, or the first half of a `(key, plan)`.
    #[must_use]
    pub fn key<K: 'static>(&self) -> Option<&'a K> {
        self.ruling.key.downcast_ref()
    }

    /// What the request costs.
    #[must_use]
    pub fn permits(&self) -> u64 {
        self.ruling.cost
    }

    /// The layer's [name](super::RateLimitLayer::with_name).
    #[must_use]
    pub fn policy(&self) -> &'a str {
        self.policy
    }

    /// The quotas of the request's plan, or the limiter's one quota. It is empty if the limiter is your
    /// own, or is on Redis and the request had no peer address.
    pub fn quotas(&self) -> &'a [Quota] {
        self.ruling.receipt.deref().quotas()
    }

    /// What the key has left of each of the [`quotas`](Self::quotas), just after the decision. It is
    /// empty where the numbers are not known, as when a fallback or a batch answered for Redis, and
    /// for a refusal that is [not the client's fault](crate::Reason::is_fault).
    #[must_use]
    pub fn balances(&self) -> &'a [Balance] {
        match self.ruling.denied {
            Some(denied) if denied.reason().is_fault() => &[],
            _ => self.ruling.receipt.deref().balances(),
        }
    }

    /// Why the request was refused, or in a dry run would have been. `None` for a grant. Under a
    /// plan, its [`quota_index`](Denied::quota_index) is an index into [`quotas`](Self::quotas).
    #[must_use]
    pub fn denied(&self) -> Option<Denied> {
        self.ruling.denied.copied()
    }

    /// How long a granted request waited for its permits, or in a dry run would have.
    #[must_use]
    pub fn waited(&self) -> Duration {
        self.ruling.denied.map_or(self.ruling.waited, |_| Duration::ZERO)
    }

    /// Whether a fallback granted or refused the request, because Redis did not answer.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        self.ruling.receipt.is_fallback()
    }

    /// Whether the layer is on a [dry run](super::RateLimitLayer::with_dry_run), so that the request
    /// passes whatever was decided.
    #[must_use]
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}

/// Leaves out the key and the request, which may hold secrets.
impl fmt::Debug for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("policy", &self.policy)
            .field("quotas", &self.quotas())
            .field("permits", &self.permits())
            .field("denied", &self.denied())
            .field("waited", &self.waited())
            .field("is_fallback", &self.is_fallback())
            .field("is_dry_run", &self.is_dry_run)
            .finish_non_exhaustive()
    }
}
