//! The response to a refused request.

use std::any::Any;
use std::time::Duration;

use axum::body::Body;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Response, StatusCode};

use super::grpc;
use super::headers::LimitHeaders;
use super::structured::whole_seconds;
use crate::{Denied, Reason};

/// An operator may mend a fault at any time, so a client is not told to stay away for longer than this.
/// At the cap on keys under a monthly quota, the next free place can be a month away.
const MAX_WAIT_FOR_FAULT: Duration = Duration::from_secs(60);
const ERROR: HeaderName = HeaderName::from_static("ratelimit-error");

/// An empty 429, or 503 if the client is not at fault. gRPC has statuses of its own for these.
pub(super) fn standard<B: Default>(request: &Parts, denied: &Denied) -> Response<B> {
    let (mut response, is_fault) = (Response::new(B::default()), denied.reason().is_fault());
    let Some(media_type) = grpc::media_type(request) else {
        *response.status_mut() =
            if is_fault { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::TOO_MANY_REQUESTS };
        return response;
    };
    let (headers, wait) = (response.headers_mut(), wait_to_tell(denied));
    headers.insert(CONTENT_TYPE, media_type);
    match is_fault {
        true => grpc::set_status(headers, grpc::UNAVAILABLE, &denied.reason().to_string()),
        false => grpc::set_status(headers, grpc::RESOURCE_EXHAUSTED, "rate limited"),
    }
    if wait.is_some() || !is_fault {
        grpc::set_pushback(headers, wait);
    }
    response
}

/// Adds what every refusal has, whether it is the standard one or the user's.
pub(super) fn complete<B: 'static>(
    mut response: Response<B>,
    denied: &Denied,
    headers: Option<LimitHeaders>,
) -> Response<B> {
    if let Some(headers) = headers {
        headers.add_to(&mut response);
    }
    if let Some(wait) = wait_to_tell(denied) {
        response.headers_mut().entry(RETRY_AFTER).or_insert(whole_seconds(wait).into());
    }
    if denied.reason() == Reason::NoPeerAddress {
        explain_setup(&mut response, denied.reason().to_string());
    }
    response
}

fn wait_to_tell(denied: &Denied) -> Option<Duration> {
    denied.retry_after().filter(|wait| !denied.reason().is_fault() || *wait <= MAX_WAIT_FOR_FAULT)
}

/// Turns a refusal into a 500 that says how the server was set up wrongly.
///
/// No bound on `B` could give it text, since tonic's body cannot be made from any. So the text goes in
/// the body where that is of a known type, and otherwise in a header.
#[cold]
fn explain_setup<B: 'static>(response: &mut Response<B>, text: String) {
    if response.headers().contains_key(grpc::STATUS) {
        return grpc::set_status(response.headers_mut(), grpc::INTERNAL, &text);
    }
    *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    let body: &mut dyn Any = response.body_mut();
    if let Some(body) = body.downcast_mut::<Body>() {
        *body = text.into();
    } else if let Some(body) = body.downcast_mut::<String>() {
        *body = text;
    } else {
        return response.headers_mut().extend(text.try_into().map(|text| (ERROR, text)));
    }
    response.headers_mut().remove(CONTENT_LENGTH);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
}
