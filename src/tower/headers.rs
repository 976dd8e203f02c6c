//! What a response says about the limit: `Retry-After`, and the `RateLimit` and `RateLimit-Policy` of the
//! IETF draft.

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::decision::Decision;
use super::structured::{List, items, name_of, whole_seconds};
use super::verdict::{Report, is_fault};

pub(super) type WriteHeaders = dyn Fn(&Decision<'_>, &mut HeaderMap) + Send + Sync;

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The headers that a response will get, as far as each is known.
#[derive(Default)]
pub(super) struct LimitHeaders {
    retry_after_seconds: Option<u64>,
    policy: Option<HeaderValue>,
    balances: Option<HeaderValue>,
    /// What the user's function wrote, in place of `policy` and `balances`.
    own: Option<Box<HeaderMap>>,
}

impl LimitHeaders {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self { retry_after_seconds: None, policy: None, balances: None, own: None })
    }

    #[inline]
    pub(super) fn set_own(&mut self, write: &WriteHeaders, decision: &Decision<'_>) {
        let mut own = HeaderMap::new();
        write(decision, &mut own);
        match own.capacity() {
            // Such a map owns no memory, so the call to drop it can be saved.
            0 => std::mem::forget(own),
            _ => self.own = Some(Box::new(own)),
        }
        if let Err(denied) = decision.ruling.answer {
            self.retry_after_seconds = denied.retry_after().map(whole_seconds);
        }
    }

    pub(super) fn set_standard(&mut self, Report { policy, verdict }: &Report) {
        let denied = verdict.answer.as_ref().err();
        let retry_after = denied.and_then(|denied| denied.retry_after());
        let mut list = List::default();
        for (index, name) in policy.item_names.iter().enumerate() {
            let Some(name) = name else { continue };
            let (left, until_more) = match (denied, verdict.balances.get(index)) {
                (Some(denied), _) if is_fault(denied) || denied.is_fallback() => continue,
                // The quota that refused shows nothing left until `Retry-After`, even if a cheaper request
                // would pass. The IETF draft asks that the two headers agree.
                (Some(denied), _) if denied.quota_index().is_none_or(|cause| cause == index) => {
                    (0, retry_after)
                }
                (_, Some(balance)) => (balance.remaining(), Some(balance.next_after())),
                (_, None) => continue,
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
        self.retry_after_seconds = retry_after.map(whole_seconds);
        self.policy = policy.field.clone();
        self.balances = list.finish();
    }

    #[inline]
    pub(super) fn move_to<B>(&mut self, response: &mut Response<B>) {
        self.add(response.status(), response.headers_mut());
    }

    fn add(&mut self, status: StatusCode, headers: &mut HeaderMap) {
        if let Some(mut own) = self.own.take() {
            headers.keys().for_each(|name| _ = own.remove(name));
            headers.extend(*own);
        }
        if let Some(seconds) = self.retry_after_seconds {
            headers.entry(RETRY_AFTER).or_insert(seconds.into());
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
