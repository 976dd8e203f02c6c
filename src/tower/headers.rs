//! What a response says about the limit: the `RateLimit` and `RateLimit-Policy` of the IETF draft, or the
//! user's own headers.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::decision::Decision;
use super::policy::HeaderPolicy;
use super::structured::{List, items, name_of, whole_seconds};
use crate::{Denied, Receipt};

pub(super) type WriteHeaders = dyn Fn(&Decision<'_>, &mut HeaderMap) + Send + Sync;

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The headers that a response will get, as far as each is known.
#[derive(Default)]
pub(super) struct LimitHeaders {
    policy: Option<HeaderValue>,
    balances: Option<HeaderValue>,
    /// What the user's function wrote, in place of `policy` and `balances`.
    own: Option<Box<HeaderMap>>,
}

impl LimitHeaders {
    #[inline]
    pub(super) fn set_own(&mut self, write: &WriteHeaders, decision: &Decision<'_>) {
        let mut own = HeaderMap::new();
        write(decision, &mut own);
        match own.capacity() {
            // Such a map owns no memory, so the call to drop it can be saved.
            0 => std::mem::forget(own),
            _ => self.own = Some(Box::new(own)),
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
                self.balances = balances_field(policy, denied, receipt);
            });
        }
    }

    #[inline]
    pub(super) fn move_to<B>(&mut self, response: &mut Response<B>) {
        if self.policy.is_some() || self.own.is_some() {
            self.add(response.status(), response.headers_mut());
        }
    }

    fn add(&mut self, status: StatusCode, headers: &mut HeaderMap) {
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

/// The value of `RateLimit`. `None` if the receipt has no balances.
#[inline]
fn balances_field(
    policy: &HeaderPolicy,
    denied: Option<&Denied>,
    receipt: &Receipt,
) -> Option<HeaderValue> {
    let mut list = List::default();
    for (index, (name, balance)) in policy.item_names.iter().zip(receipt.balances()).enumerate() {
        let Some(name) = name else { continue };
        let (left, until_more) = match denied {
            // The quota that refused shows nothing left until `Retry-After`, even if a cheaper request
            // would pass. The IETF draft asks that the two headers agree.
            Some(denied) if denied.quota_index().is_none_or(|cause| cause == index) => {
                (0, denied.retry_after())
            }
            _ => (balance.remaining(), Some(balance.next_after())),
        };
        let (left, seconds) = (left.into(), until_more.map(|wait| whole_seconds(wait).into()));
        list.item(name);
        // The draft's `r` and `t` are called `a` and `w` from its version 12. Both pairs are sent,
        // since a client skips parameters that it does not know.
        for [left_letter, seconds_letter] in [*b"rt", *b"aw"] {
            list.parameter(left_letter, left);
            if let Some(seconds) = seconds {
                list.parameter(seconds_letter, seconds);
            }
        }
    }
    list.finish()
}

/// The items of `list` whose names are not in the response's headers yet. A header must not name a policy
/// twice, so an item from the handler or from an inner layer stays, and this layer's is left out.
#[cold]
fn not_yet_named(list: &HeaderValue, headers: &HeaderMap) -> Option<HeaderValue> {
    let is_named = |name: &[u8]| {
        let lines =
            [RATE_LIMIT_POLICY, RATE_LIMIT].into_iter().flat_map(|field| headers.get_all(field));
        lines.flat_map(items).any(|item| name_of(item).eq_ignore_ascii_case(name))
    };
    let mut rest = List::default();
    for item in items(list).filter(|item| !is_named(name_of(item))) {
        rest.item(item);
    }
    rest.finish()
}
