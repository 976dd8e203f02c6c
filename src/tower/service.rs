//! The service that the layer makes. It takes permits in `call`, since `poll_ready` is not shown the request.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::request::Parts;
use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::aliases::BoxError;
use super::bill::take_ready;
use super::future::{ResponseFuture, Stage, WaitFuture};
use super::gate::Start;
use super::headers::LimitHeaders;
use super::layer::{Outgoing, RateLimitLayer};
use super::refusal;
use crate::Denied;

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

impl<S: Clone, R> RateLimit<S, R> {
    #[inline]
    fn serve<In, Out>(
        &mut self,
        request: Request<In>,
        refuse: fn(&R, &Parts, &Denied) -> Response<Out>,
    ) -> ResponseFuture<S::Future>
    where
        S: Service<Request<In>, Response = Response<Out>, Future: Send> + Send + 'static,
        R: Send + Sync + 'static,
        In: Send + 'static,
        Out: 'static,
    {
        let refuse = move |layer: &RateLimitLayer<R>,
                           request: &Parts,
                           denied,
                           headers: &mut LimitHeaders| {
            let mut response = refuse(&layer.refusal, request, &denied);
            headers.move_to(&mut response);
            refusal::complete(&mut response, &denied);
            Ok(response)
        };
        let (request, body) = request.into_parts();
        let mut headers = LimitHeaders::default();
        let stage = match self.layer.settings.start(&request, Some(&mut headers)) {
            Start::Passed(bill) => {
                let inner = self.inner.call(Request::from_parts(request, body));
                let refund = bill.map(|bill| (Arc::clone(&self.layer.settings), bill));
                return ResponseFuture { stage: Stage::Called { inner }, headers, refund };
            }
            Start::Refused(denied) => {
                // The service's readiness may be a place under a concurrency limit, which an idle
                // connection would otherwise hold on to.
                drop(take_ready(&mut self.inner));
                Stage::Refused { output: Some(refuse(&self.layer, &request, denied, &mut headers)) }
            }
            Start::Pending(mut bill) => {
                let (mut inner, layer) = (take_ready(&mut self.inner), Arc::clone(&self.layer));
                let rest = Box::pin(async move {
                    let (settings, mut headers) = (&layer.settings, LimitHeaders::default());
                    let decided =
                        settings.decide(&request, &mut bill, Some(&mut headers), &mut inner);
                    if let Err(denied) = decided.await? {
                        return refuse(&layer, &request, denied, &mut headers);
                    }
                    let response = inner.call(Request::from_parts(request, body)).await?;
                    let mut response = settings.refund_for(response, bill, &mut headers);
                    headers.move_to(&mut response);
                    Ok(response)
                });
                Stage::Waiting { rest }
            }
        };
        ResponseFuture { stage, headers, refund: None }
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
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.serve(request, |(), request, denied| refusal::standard(request, denied))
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
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.serve(request, |refusal, request, denied| refusal(request, denied))
    }
}

impl<S, In> Service<Request<In>> for RateLimit<S, Outgoing>
where
    S: Service<Request<In>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = WaitFuture<S::Future, S::Response>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, (request, body)) = (take_ready(&mut self.inner), request.into_parts());
        let stage = match self.layer.settings.start(&request, None) {
            Start::Passed(_) => {
                Stage::Called { inner: inner.call(Request::from_parts(request, body)) }
            }
            Start::Refused(denied) => Stage::Refused { output: Some(Err(denied.into())) },
            Start::Pending(mut bill) => {
                let settings = Arc::clone(&self.layer.settings);
                let rest = Box::pin(async move {
                    let decided = settings.decide(&request, &mut bill, None, &mut inner);
                    decided.await.map_err(Into::into)??;
                    inner.call(Request::from_parts(request, body)).await.map_err(Into::into)
                });
                Stage::Waiting { rest }
            }
        };
        WaitFuture { stage }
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
