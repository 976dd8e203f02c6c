//! The service. It takes its permits in `call`, since only there is the request known.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use http::request::Parts;
use http::{Request, Response};
use tower_service::Service;

use super::{BoxFuture, Outgoing, RateLimitLayer, headers};
use crate::error::Denied;

type BoxError = Box<dyn Error + Send + Sync>;

/// The service that a [`RateLimitLayer`] makes.
pub struct RateLimit<S, R = ()> {
    pub(super) inner: S,
    pub(super) layer: Arc<RateLimitLayer<R>>,
}

impl<S: Clone, R> RateLimit<S, R> {
    /// The inner service that was polled. A clone of it need not be ready.
    fn take_ready(&mut self) -> S {
        let clone = self.inner.clone();
        mem::replace(&mut self.inner, clone)
    }

    fn serve<In, Out>(
        &mut self,
        request: Request<In>,
        refuse: fn(&R, &Parts, &Denied) -> Response<Out>,
    ) -> BoxFuture<Result<Response<Out>, S::Error>>
    where
        S: Service<Request<In>, Response = Response<Out>, Future: Send> + Send + 'static,
        R: Send + Sync + 'static,
        In: Send + 'static,
        Out: 'static,
    {
        let (mut inner, layer) = (self.take_ready(), Arc::clone(&self.layer));
        let (request, body) = request.into_parts();
        Box::pin(async move {
            let Some(verdict) = layer.settings.ask(&request, Duration::ZERO) else {
                return inner.call(Request::from_parts(request, body)).await;
            };
            let verdict = verdict.await;
            let mut response = match &verdict.answer {
                Ok(_) => inner.call(Request::from_parts(request, body)).await?,
                Err(denied) => refuse(&layer.refusal, &request, denied),
            };
            headers::describe(response.headers_mut(), &layer.settings.quoted_name, &verdict);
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
    type Future = BoxFuture<Result<Response<Out>, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.serve(request, |(), request, denied| headers::refusal(request, denied))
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
    type Future = BoxFuture<Result<Response<Out>, S::Error>>;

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
    type Future = BoxFuture<Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, (request, body)) = (self.take_ready(), request.into_parts());
        let verdict = self.layer.settings.ask(&request, Duration::MAX);
        Box::pin(async move {
            if let Some(verdict) = verdict {
                verdict.await.answer?;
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
