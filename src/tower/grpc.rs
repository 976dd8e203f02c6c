//! As much of gRPC over HTTP as a refusal and a refund need.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

const MEDIA_TYPE: &[u8] = b"application/grpc";
pub(super) const STATUS: &str = "grpc-status";
pub(super) const RESOURCE_EXHAUSTED: u16 = 8;
pub(super) const INTERNAL: u16 = 13;
pub(super) const UNAVAILABLE: u16 = 14;

/// The HTTP status that means the same as each of gRPC's, from `OK` (0) to `UNAUTHENTICATED` (16).
const HTTP_STATUSES: [u16; 17] =
    [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];

/// The HTTP status that stands for a failed call's status. A status that is not known counts as `UNKNOWN`.
pub(super) fn http_status(response: &HeaderMap) -> Option<StatusCode> {
    let status = response.get(STATUS).filter(|status| *status != "0")?;
    let known =
        status.to_str().ok().and_then(|text| HTTP_STATUSES.get(text.parse::<usize>().ok()?));
    StatusCode::from_u16(*known.unwrap_or(&500)).ok()
}

/// The request's media type, if it is gRPC's or a kind of it such as `-web` or `+json`. A client refuses
/// a reply of any other kind. Nothing else that the client wrote is sent back.
pub(super) fn media_type(request: &Parts) -> Option<HeaderValue> {
    // gRPC is always a POST.
    let sent = (request.method == Method::POST).then(|| request.headers.get(CONTENT_TYPE))??;
    let is_in_type = |byte: &u8| byte.is_ascii_alphanumeric() || b"/+-._".contains(byte);
    let media_type = sent.as_bytes().trim_ascii().split(|byte| !is_in_type(byte)).next()?;
    let media_type = media_type.to_ascii_lowercase();
    let is_grpc = matches!(media_type.strip_prefix(MEDIA_TYPE)?, [] | [b'+' | b'-', ..]);
    is_grpc.then(|| HeaderValue::from_bytes(&media_type).ok())?
}

/// Gives a call its status. `message` is printable ASCII with no `%`, which needs no escaping.
pub(super) fn set_status(response: &mut HeaderMap, status: u16, message: &str) {
    response.insert(STATUS, status.into());
    if let Ok(message) = message.try_into() {
        response.insert("grpc-message", message);
    }
}

/// Tells the client when to retry, or with `None` that it should not.
pub(super) fn set_pushback(response: &mut HeaderMap, wait: Option<Duration>) {
    let millis =
        |wait: Duration| i32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX);
    response.insert("grpc-retry-pushback-ms", wait.map_or(-1, millis).into());
}
