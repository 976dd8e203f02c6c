//! What a response says about the limit: the `RateLimit` and `RateLimit-Policy` of the IETF draft, or the
//! user's own headers.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::decision::Decision;
use super::policy::HeaderPolicy;
use super::structured::{field, items, name_of};
use crate::{Denied, Receipt};

pub(super) type WriteHeaders = dyn Fn(&Decision<'_>, &mut HeaderMap) + Send + Sync;

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The headers that a response will get, as far as each is known.
#[derive(Default)]
pub(super) struct LimitHeaders {
    pub(super) policy: Option<HeaderValue>,
    balances: Option<HeaderValue>,
    /// What the user's function wrote, in place of `policy` and `balances`.
    pub(super) own: Option<Box<HeaderMap>>,
}

impl LimitHeaders {
    #[inline]
    pub(super) fn set_own(&mut self, write: &WriteHeaders, decision: &Decision<'_>) {
        let mut own = HeaderMap::new();
        write(decision, &mut own);
        if !own.is_empty() {
            self.own = Some(Box::new(own));
        }
    }

    /// A refusal that is not the client's fault says nothing of the client's limit.
    pub(super) fn set_standard(
        &mut self,
        name: &Arc<str>,
        denied: Option<&Denied>,
        receipt: &Receipt,
    ) {
        if denied.is_none_or(|denied| !denied.reason().is_fault()) {
            HeaderPolicy::with(name, receipt.quotas(), |policy| {
                self.policy = policy.field.clone();
                self.balances = policy.describe(receipt.balances(), denied);
            });
        }
    }

    pub(super) fn move_to<B>(&mut self, response: &mut Response<B>) {
        let (status, headers) = (response.status(), response.headers_mut());
        if let Some(mut own) = self.own.take() {
            headers.keys().for_each(|name| _ = own.remove(name));
            headers.extend(*own);
        }
        // A client that read "none left" on a redirect would not follow it.
        if status.is_redirection() && status != StatusCode::NOT_MODIFIED {
            return;
        }
        if headers.keys().any(|name| name == RATE_LIMIT_POLICY || name == RATE_LIMIT) {
            self.policy = self.policy.take().and_then(|list| not_yet_named(&list, headers));
            self.balances = self.balances.take().and_then(|list| not_yet_named(&list, headers));
        }
        if let Some(policy) = self.policy.take() {
            headers.append(RATE_LIMIT_POLICY, policy);
        }
        if let Some(balances) = self.balances.take() {
            headers.append(RATE_LIMIT, balances);
        }
    }
}

/// The items of `list` whose names are not in the response's headers yet. A header must not name a policy
/// twice, so an item from the handler or from an inner layer stays, and this layer's is left out.
#[cold]
fn not_yet_named(list: &HeaderValue, headers: &HeaderMap) -> Option<HeaderValue> {
    let is_named = |name: &[u8]| {
        let lines = [RATE_LIMIT_POLICY, RATE_LIMIT].into_iter().flat_map(|it| headers.get_all(it));
        lines.flat_map(items).any(|item| name_of(item).eq_ignore_ascii_case(name))
    };
    let rest: Vec<_> = items(list).filter(|item| !is_named(name_of(item))).collect();
    field(&rest.join(&b", "[..]))
}
