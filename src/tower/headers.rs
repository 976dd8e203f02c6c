//! What a response says about the limit: the `RateLimit` and `RateLimit-Policy` of the IETF draft, or the
//! user's own headers.

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::structured::{field, items, name_of};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The headers that a response will get.
pub(super) enum LimitHeaders {
    /// `RateLimit-Policy`, and `RateLimit` if the balances are known.
    Standard(HeaderValue, Option<HeaderValue>),
    /// What the user's function wrote.
    Own(Box<HeaderMap>),
}

impl LimitHeaders {
    pub(super) fn add_to<B>(self, response: &mut Response<B>) {
        let (status, headers) = (response.status(), response.headers_mut());
        match self {
            Self::Own(mut own) => {
                headers.keys().for_each(|name| _ = own.remove(name));
                headers.extend(*own);
            }
            // A client that read "none left" on a redirect would not follow it.
            _ if status.is_redirection() && status != StatusCode::NOT_MODIFIED => {}
            Self::Standard(policy, mut balances) => {
                let mut policy = Some(policy);
                if headers.keys().any(|name| name == RATE_LIMIT_POLICY || name == RATE_LIMIT) {
                    policy = policy.and_then(|list| not_yet_named(&list, headers));
                    balances = balances.and_then(|list| not_yet_named(&list, headers));
                }
                policy.map(|policy| headers.append(RATE_LIMIT_POLICY, policy));
                balances.map(|balances| headers.append(RATE_LIMIT, balances));
            }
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
