//! The service that the layer makes. It takes permits in `call`, since `poll_ready` is not shown the request.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::BoxError;
use http::request::Parts;
use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::bill::take_ready;
use super::future::{Finish, ResponseFuture, Stage};
use super::gate::Start;
use super::headers::LimitHeaders;
use super::layer::{Outgoing, RateLimitLayer};
use super::refusal::{complete, standard};
use super::settings::Epilogue;
use crate::Denied;

/// Makes the output for a refused request.
type Refuse<R, T, E> = fn(&R, &Parts, &Denied, Option<LimitHeaders>) -> Result<T, E>;

/// The service that a [`RateLimitLayer`] makes.
pub struct RateLimit<S, R = ()> {
    inner: S,
    layer: Arc<RateLimitLayer<R>>,
}

impl<S, R> Layer<S> for RateLimitLayer<R> {
    type Service = RateLimit<S, R>;

    fn layer(&self, inner: S) -> RateLimit<S, R> {
        RateLimit { inner, layer: Arc::new(self.clone()) }
    }
}

impl<S: Clone + Send + 'static, R: Send + Sync + 'static> RateLimit<S, R> {
    #[inline(always)]
    fn serve<In: Send + 'static, T: 'static, E: 'static>(
        &mut self,
        request: Request<In>,
        refuse: Refuse<R, T, E>,
        finish: Finish<T>,
    ) -> ResponseFuture<S::Future, T, E>
    where
        S: Service<Request<In>, Response = T, Error: Into<E>, Future: Send>,
    {
        let ((request, body), mut headers) = (request.into_parts(), None);
        let stage = match self.layer.settings.start(&request, &mut headers) {
            Start::Passed(None) if headers.is_none() => {
                Stage::Called { inner: self.inner.call(Request::from_parts(request, body)) }
            }
            Start::Passed(bill) => {
                let refund = bill.map(|bill| (Arc::clone(&self.layer.settings), bill));
                let inner = self.inner.call(Request::from_parts(request, body));
                Stage::Finishing { inner, finish, epilogue: Some(Epilogue { headers, refund }) }
            }
            Start::Refused(denied) => {
                // The service's readiness may be a place under a concurrency limit, which an idle
                // connection would otherwise hold on to.
                drop(take_ready(&mut self.inner));
                let output = refuse(&self.layer.refusal, &request, &denied, headers);
                Stage::Refused { output: Some(output) }
            }
            Start::Pending(mut bill) => {
                let (mut inner, layer) = (take_ready(&mut self.inner), Arc::clone(&self.layer));
                let rest = Box::pin(async move {
                    let (settings, mut headers) = (&layer.settings, None);
                    bill.admit(&mut inner, settings.is_dry_run).await.map_err(Into::into)?;
                    let outcome = settings.conclude_bill(&request, &bill, &mut headers);
                    if let Err(denied) = outcome {
                        return refuse(&layer.refusal, &request, &denied, headers);
                    }
                    let refund = settings.gate.may_refund.then(|| (settings.clone(), bill));
                    let response = inner.call(Request::from_parts(request, body));
                    let mut response = response.await.map_err(Into::into)?;
                    finish(Epilogue { headers, refund }, &mut response);
                    Ok(response)
                });
                Stage::Waiting { rest }
            }
        };
        ResponseFuture { stage }
    }
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    Out: Default + 'static,
    In: Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Response<Out>, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let refuse: Refuse<(), _, _> =
            |(), request, denied, headers| Ok(complete(standard(request, denied), denied, headers));
        self.serve(request, refuse, Epilogue::finish)
    }
}

impl<S, R, In, Out> Service<Request<In>> for RateLimit<S, R>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    R: Fn(&Parts, &Denied) -> Response<Out> + Send + Sync + 'static,
    Out: 'static,
    In: Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Response<Out>, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let refuse: Refuse<R, _, _> =
            |own, request, denied, headers| Ok(complete(own(request, denied), denied, headers));
        self.serve(request, refuse, Epilogue::finish)
    }
}

impl<S, In> Service<Request<In>> for RateLimit<S, Outgoing>
where
    S: Service<Request<In>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future, S::Response, BoxError>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.serve(request, |_, _, denied, _| Err((*denied).into()), |_, _| {})
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, R> tonic::server::NamedService for RateLimit<S, R> {
    const NAME: &'static str = S::NAME;
}

impl<S: Clone, R> Clone for RateLimit<S, R> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: Arc::clone(&self.layer) }
    }
}

impl<S: fmt::Debug, R> fmt::Debug for RateLimit<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
