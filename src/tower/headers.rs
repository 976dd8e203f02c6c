//! What a response says about the limit.

use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::backend::Verdict;
use crate::error::SetupError;
use crate::error::{Denied, Reason};
use crate::quota::Quota;

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
/// The largest integer in a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;
const MAX_NAME_BYTES: usize = 64;
const GRPC: &str = "application/grpc";
const GRPC_RESOURCE_EXHAUSTED: u16 = 8;
const GRPC_UNAVAILABLE: u16 = 14;

/// `name` as a structured field's string.
pub(super) fn quoted(name: &str) -> Result<String, SetupError> {
    let name = name.trim();
    if name.len() > MAX_NAME_BYTES
        || name.is_empty()
        || !name.bytes().all(|byte| matches!(byte, b' '..=b'~'))
    {
        return Err(SetupError::new(format!(
            "a policy's name must be 1 to {MAX_NAME_BYTES} printable ASCII characters"
        )));
    }
    Ok(format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")))
}

/// Adds `Retry-After`, `RateLimit` and `RateLimit-Policy`, as far as each is known.
pub(super) fn describe(headers: &mut HeaderMap, quoted_name: &str, verdict: &Verdict) {
    let retry_after = verdict.answer.err().and_then(|denied| denied.retry_after());
    if let Some(wait) = retry_after {
        headers.entry(RETRY_AFTER).or_insert(whole_seconds(wait).into());
    }
    // A field must not name a policy twice. The layer further in has had its say.
    let is_named = |value| starts_with_any_case(value, quoted_name);
    if verdict.quota.is_unlimited() || headers.get_all(RATE_LIMIT_POLICY).iter().any(is_named) {
        return;
    }
    let mut append = |field, parameters: String| {
        if let Ok(value) = HeaderValue::try_from(format!("{quoted_name};{parameters}")) {
            headers.append(field, value);
        }
    };
    let (permits, window_seconds) = policy(&verdict.quota);
    append(RATE_LIMIT_POLICY, format!("q={permits};w={window_seconds}"));

    // The draft's `r` and `t` are called `a` and `w` from its version 12. Readers skip the others.
    let (left, until_more) = match verdict.answer {
        Ok(Some((left, until_more))) => (left.min(MAX_INTEGER), Some(until_more)),
        Err(denied) if !is_fault(&denied) => (0, retry_after),
        _ => return,
    };
    match until_more.map(whole_seconds) {
        Some(seconds) => append(RATE_LIMIT, format!("r={left};t={seconds};a={left};w={seconds}")),
        None => append(RATE_LIMIT, format!("r={left};a={left}")),
    }
}

/// An empty 429, or 503 if the limiter is at fault. gRPC has statuses of its own for these.
pub(super) fn refusal<B: Default>(request: &Parts, denied: &Denied) -> Response<B> {
    let mut response = Response::new(B::default());
    let is_grpc =
        request.headers.get(CONTENT_TYPE).is_some_and(|value| starts_with_any_case(value, GRPC));
    let (status, grpc_status) = match is_fault(denied) {
        true => (StatusCode::SERVICE_UNAVAILABLE, GRPC_UNAVAILABLE),
        false => (StatusCode::TOO_MANY_REQUESTS, GRPC_RESOURCE_EXHAUSTED),
    };
    if !is_grpc {
        *response.status_mut() = status;
        return response;
    }
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    headers.insert("grpc-status", grpc_status.into());
    headers.insert("grpc-message", HeaderValue::from_static("rate limited"));
    // A negative value tells a client not to retry.
    let millis =
        |wait: Duration| i32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX);
    headers.insert("grpc-retry-pushback-ms", denied.retry_after().map_or(-1, millis).into());
    response
}

fn starts_with_any_case(value: &HeaderValue, prefix: &str) -> bool {
    value
        .as_bytes()
        .get(..prefix.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

fn is_fault(denied: &Denied) -> bool {
    matches!(denied.reason(), Reason::Unavailable | Reason::UnknownFormat | Reason::DamagedState)
}

/// The rate as whole permits in whole seconds: the quota's own if it has them, and never more.
fn policy(quota: &Quota) -> (u64, u64) {
    let interval_seconds = if quota.is_closed() { 0 } else { quota.rate().recip().ceil() as u64 };
    let window_seconds = whole_seconds(quota.period).max(interval_seconds);
    // Keeps a whole number from rounding down through float error.
    let permits = (quota.rate() * window_seconds as f64).next_up().next_up();
    ((permits as u64).min(MAX_INTEGER), window_seconds)
}

/// Rounds up, so that a client that waits as told does not come back too early.
fn whole_seconds(wait: Duration) -> u64 {
    wait.as_nanos().div_ceil(1_000_000_000).min(MAX_INTEGER.into()) as u64
}
