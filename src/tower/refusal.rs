//! The response to a refused request, unless the user writes it.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};

use super::verdict::is_fault;
use crate::error::Denied;

const GRPC: &[u8] = b"application/grpc";
const GRPC_RESOURCE_EXHAUSTED: u16 = 8;
const GRPC_UNAVAILABLE: u16 = 14;

/// An empty 429, or 503 if the limiter is at fault. gRPC has statuses of its own for these.
pub(super) fn refusal<B: Default>(request: &Parts, denied: &Denied) -> Response<B> {
    let mut response = Response::new(B::default());
    let (status, grpc_status) = match is_fault(denied) {
        true => (StatusCode::SERVICE_UNAVAILABLE, GRPC_UNAVAILABLE),
        false => (StatusCode::TOO_MANY_REQUESTS, GRPC_RESOURCE_EXHAUSTED),
    };
    // gRPC is always a POST.
    let content_type = request.headers.get(CONTENT_TYPE).filter(|_| request.method == Method::POST);
    let Some(content_type) = content_type.and_then(grpc_type) else {
        *response.status_mut() = status;
        return response;
    };
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert("grpc-status", grpc_status.into());
    let cause = is_fault(denied).then(|| denied.reason().to_string().try_into().ok()).flatten();
    headers.insert("grpc-message", cause.unwrap_or(HeaderValue::from_static("rate limited")));
    // A negative value tells a client not to retry.
    let millis =
        |wait: Duration| i32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX);
    headers.insert("grpc-retry-pushback-ms", denied.retry_after().map_or(-1, millis).into());
    response
}

/// The media type, if it is gRPC's or a kind of it such as `-web` or `+json`. A client refuses a
/// reply of any other kind. Nothing else that the client wrote is sent back.
fn grpc_type(content_type: &HeaderValue) -> Option<HeaderValue> {
    let is_in_type = |byte: &u8| byte.is_ascii_alphanumeric() || b"/+-._".contains(byte);
    let media_type = content_type.as_bytes().trim_ascii().split(|byte| !is_in_type(byte)).next()?;
    let media_type = media_type.to_ascii_lowercase();
    let kind = media_type.strip_prefix(GRPC)?;
    let is_grpc = matches!(kind, [] | [b'+' | b'-', ..]);
    is_grpc.then(|| HeaderValue::from_bytes(&media_type).ok())?
}
