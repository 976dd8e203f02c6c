//! The services' futures. Only a request that needs a wait or a trip has a boxed one inside.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Response;
use pin_project_lite::pin_project;

use super::aliases::{BoxError, BoxFuture};
use super::bill::Bill;
use super::headers::LimitHeaders;
use super::settings::LayerSettings;

pin_project! {
    #[project = Projection]
    pub(super) enum Stage<F, Output> {
        Called { #[pin] inner: F },
        Refused { output: Option<Output> },
        Waiting { rest: BoxFuture<'static, Output> },
    }
}

pin_project! {
    /// The future of a [`RateLimit`](super::RateLimit) that guards a server.
    pub struct ResponseFuture<F: Future> {
        #[pin]
        pub(super) stage: Stage<F, F::Output>,
        pub(super) headers: LimitHeaders,
        pub(super) refund: Option<(Arc<LayerSettings>, Box<Bill>)>,
    }
}

pin_project! {
    /// The future of a [`Wait`](super::Wait), or of an outgoing [`RateLimit`](super::RateLimit).
    pub struct WaitFuture<F, T> {
        #[pin]
        pub(super) stage: Stage<F, Result<T, BoxError>>,
    }
}

impl<F: Future, Output> Stage<F, Output> {
    /// `finish` makes the output from the inner service's.
    #[inline]
    fn poll(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        finish: impl FnOnce(F::Output) -> Output,
    ) -> Poll<Output> {
        Poll::Ready(match self.project() {
            Projection::Called { inner } => finish(ready!(inner.poll(context))),
            Projection::Refused { output } => output.take().expect("polled after it was ready"),
            Projection::Waiting { rest } => ready!(rest.as_mut().poll(context)),
        })
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.stage.poll(context, |mut output| {
            if let Some((settings, bill)) = this.refund.take() {
                output = output.map(|response| settings.refund_for(response, bill, this.headers));
            }
            if let Ok(response) = &mut output {
                this.headers.move_to(response);
            }
            output
        })
    }
}

impl<F: Future<Output = Result<T, E>>, T, E: Into<BoxError>> Future for WaitFuture<F, T> {
    type Output = Result<T, BoxError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().stage.poll(context, |output| output.map_err(Into::into))
    }
}

impl<F: Future> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<F, T> fmt::Debug for WaitFuture<F, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitFuture").finish_non_exhaustive()
    }
}
