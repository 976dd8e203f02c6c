//! The text of `RateLimit-Policy`, which each thread writes once for each plan, and of `RateLimit`.
//!
//! A *header policy* is a plan, or a limiter's one quota, as the headers describe it. For a layer named
//! `api`, the plan `10/s; 1000/day` has the field `"api-1";q=10;w=1, "api-2";q=1000;w=86400`.

use std::cell::RefCell;
use std::sync::Arc;

use http::HeaderValue;

use super::headers::LimitHeaders;
use super::structured::{digits, field, push_item, push_parameter, quoted, whole_seconds};
use crate::{Balance, Denied, Quota, Receipt};

/// If a thread has more policies than this in use at once, their fields are written again and again. That
/// costs time, and changes no answer.
const MAX_KEPT_POLICIES: usize = 64;

thread_local! {
    /// The newest first.
    static KEPT: RefCell<Vec<HeaderPolicy>> = const { RefCell::new(Vec::new()) };
}

struct HeaderPolicy {
    /// The layer's.
    name: Arc<str>,
    quotas: Box<[Quota]>,
    /// Each quota's name, in quotes. An unlimited quota is left out of the headers, and has no name.
    item_names: Box<[Option<String>]>,
    /// The value of `RateLimit-Policy`. `None` if every quota is unlimited. Each response gets a clone, so
    /// threads that shared one value would contend for its count of references.
    field: Option<HeaderValue>,
    /// Where `RateLimit` is written, which saves each response an allocation.
    buffer: Vec<u8>,
}

/// The headers for `receipt`. `None` if there is no limit to tell of, for a refusal that is not the client's
/// fault, or if the thread is ending.
pub(super) fn headers_for(
    name: &Arc<str>,
    denied: Option<&Denied>,
    receipt: &Receipt,
) -> Option<LimitHeaders> {
    if denied.is_some_and(|denied| denied.reason().is_fault()) {
        return None;
    }
    let quotas = receipt.quotas();
    let is_wanted = |it: &HeaderPolicy| Arc::ptr_eq(&it.name, name) && it.quotas.iter().eq(quotas);
    let write = |kept: &mut Vec<HeaderPolicy>| {
        let index = kept.iter().position(is_wanted).unwrap_or_else(|| {
            kept.truncate(MAX_KEPT_POLICIES - 1);
            kept.insert(0, HeaderPolicy::new(name, quotas));
            0
        });
        let balances = kept[index].describe(receipt.balances(), denied);
        Some(LimitHeaders::Standard(kept[index].field.clone()?, balances))
    };
    KEPT.try_with(|kept| write(&mut kept.borrow_mut())).ok()?
}

impl HeaderPolicy {
    /// The value of `RateLimit`. `None` if there are no balances.
    #[inline]
    fn describe(&mut self, balances: &[Balance], denied: Option<&Denied>) -> Option<HeaderValue> {
        self.buffer.clear();
        for (index, (name, balance)) in self.item_names.iter().zip(balances).enumerate() {
            let Some(name) = name else { continue };
            let (left, until_more) = match denied {
                // The quota that refused shows nothing left until `Retry-After`, even if a cheaper request
                // would pass. The IETF draft asks that the two headers agree.
                Some(denied) if denied.quota_index().is_none_or(|cause| cause == index) => {
                    (0, denied.retry_after())
                }
                _ => (balance.remaining(), Some(balance.next_after())),
            };
            push_item(&mut self.buffer, name.as_bytes());
            let (left, seconds) =
                (digits(left), until_more.map(|wait| digits(whole_seconds(wait))));
            // The draft's `r` and `t` are called `a` and `w` from its version 12. Both pairs are sent,
            // since a client skips parameters that it does not know.
            for [left_letter, seconds_letter] in [*b"rt", *b"aw"] {
                push_parameter(&mut self.buffer, left_letter, left);
                if let Some(seconds) = seconds {
                    push_parameter(&mut self.buffer, seconds_letter, seconds);
                }
            }
        }
        field(&self.buffer)
    }

    #[cold]
    fn new(name: &Arc<str>, quotas: &[Quota]) -> Self {
        let item_name = |(number, quota): (usize, &Quota)| match quotas.len() {
            _ if quota.rate().is_infinite() => None,
            1 => Some(quoted(name)),
            _ => Some(quoted(&format!("{name}-{number}"))),
        };
        let item_names: Box<[_]> = (1..).zip(quotas).map(item_name).collect();
        let mut buffer = Vec::new();
        for (name, quota) in item_names.iter().zip(quotas) {
            let Some(name) = name else { continue };
            let (permits, window_seconds) = whole_rate(quota);
            push_item(&mut buffer, name.as_bytes());
            push_parameter(&mut buffer, b'q', digits(permits));
            if let Some(window_seconds) = window_seconds {
                push_parameter(&mut buffer, b'w', digits(window_seconds));
            }
        }
        let field = field(&buffer);
        Self { name: name.clone(), quotas: quotas.into(), item_names, field, buffer }
    }
}

/// The rate as whole permits in whole seconds, rounded down so that a client which keeps to it is not
/// refused. `40/min` is 40 in 60 s, `2.5/s` is 2 in 1 s, and `0.1/s` is 1 in 10 s. Calendar months and
/// years have no one length.
fn whole_rate(quota: &Quota) -> (u64, Option<u64>) {
    let permits = quota.permits();
    let Some(period) = quota.period() else { return (permits as u64, None) };
    let interval_seconds = if permits == 0.0 { 0.0 } else { period.as_secs_f64() / permits };
    let window_seconds = whole_seconds(period).max(interval_seconds.ceil() as u64);
    // Keeps a whole number from rounding down through float error.
    let permits = (permits * (window_seconds as f64 / period.as_secs_f64())).next_up().next_up();
    (permits as u64, Some(window_seconds))
}
