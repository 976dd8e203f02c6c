//! The service that the layer makes. It takes permits in `call`, since `poll_ready` is not shown the request.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::request::Parts;
use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::admission::take_ready;
use super::aliases::{BoxError, BoxFuture};
use super::headers::LimitHeaders;
use super::layer::{Outgoing, RateLimitLayer};
use super::refusal::refusal;
use crate::error::Denied;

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
    fn serve<In, Out>(
        &mut self,
        request: Request<In>,
        refuse: fn(&R, &Parts, &Denied) -> Response<Out>,
    ) -> BoxFuture<'static, Result<Response<Out>, S::Error>>
    where
        S: Service<Request<In>, Response = Response<Out>, Future: Send> + Send + 'static,
        R: Send + Sync + 'static,
        In: Send + 'static,
        Out: 'static,
    {
        let (request, body) = request.into_parts();
        let Some(permits) = self.layer.settings.permits_for(&request) else {
            return Box::pin(self.inner.call(Request::from_parts(request, body)));
        };
        let mut headers = LimitHeaders::default();
        let decided = self.layer.settings.decide_at_once(&request, permits, &mut headers);
        if let Some(Ok(())) = decided {
            let response = self.inner.call(Request::from_parts(request, body));
            if headers.is_empty() {
                return Box::pin(response);
            }
            return Box::pin(async move {
                let mut response = response.await;
                if let Ok(response) = &mut response {
                    headers.move_to(response);
                }
                response
            });
        }
        // The ready service is taken even for a refusal. Its readiness may be a place under a concurrency
        // limit, which an idle connection would otherwise hold on to.
        let (mut inner, layer) = (take_ready(&mut self.inner), Arc::clone(&self.layer));
        if let Some(Err(denied)) = decided {
            return Box::pin(async move {
                let mut response = refuse(&layer.refusal, &request, &denied);
                headers.move_to(&mut response);
                Ok(response)
            });
        }
        Box::pin(async move {
            let (outcome, paid) =
                layer.settings.decide(&request, permits, Some(&mut headers), &mut inner).await?;
            let response = match outcome {
                Ok(()) => inner.call(Request::from_parts(request, body)).await?,
                Err(denied) => refuse(&layer.refusal, &request, &denied),
            };
            let mut response = layer.settings.refund_for(response, paid, &mut headers);
            headers.move_to(&mut response);
            Ok(response)
        })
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
    type Future = BoxFuture<'static, Result<Response<Out>, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.serve(request, |(), request, denied| refusal(request, denied))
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
    type Future = BoxFuture<'static, Result<Response<Out>, S::Error>>;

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
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, layer) = (take_ready(&mut self.inner), Arc::clone(&self.layer));
        let (request, body) = request.into_parts();
        Box::pin(async move {
            if let Some(permits) = layer.settings.permits_for(&request) {
                let decided = layer.settings.decide(&request, permits, None, &mut inner);
                let (outcome, _paid) = decided.await.map_err(Into::into)?;
                outcome?;
            }
            inner.call(Request::from_parts(request, body)).await.map_err(Into::into)
        })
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
