//! The services' future. Only a request that needs a wait or a trip has a boxed one inside.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::bill::BoxFuture;
use super::settings::Epilogue;

/// Applies an epilogue to a response. It is a pointer since only some responses are HTTP's.
pub(super) type Finish<T> = fn(Epilogue, &mut T);

pin_project! {
    /// The future of a [`RateLimit`](super::RateLimit) or a [`Wait`](super::Wait). `F` is the inner
    /// service's future, and the output is a `Result<T, E>`.
    #[allow(missing_debug_implementations)]
    pub struct ResponseFuture<F, T, E> {
        #[pin]
        pub(super) stage: Stage<F, T, E>,
    }
}

pin_project! {
    #[project = Projection]
    pub(super) enum Stage<F, T, E> {
        Called { #[pin] inner: F },
        // Called, and with something to do to the response.
        Finishing { #[pin] inner: F, finish: Finish<T>, epilogue: Option<Epilogue> },
        Refused { output: Option<Result<T, E>> },
        Waiting { rest: BoxFuture<'static, Result<T, E>> },
    }
}

impl<F: Future<Output = Result<T, Inner>>, T, Inner: Into<E>, E> Future
    for ResponseFuture<F, T, E>
{
    type Output = Result<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        match self.project().stage.project() {
            Projection::Called { inner } => inner.poll(context).map_err(Into::into),
            Projection::Finishing { inner, finish, epilogue } => {
                let mut response = ready!(inner.poll(context)).map_err(Into::into)?;
                finish(epilogue.take().expect("it has ended"), &mut response);
                Poll::Ready(Ok(response))
            }
            Projection::Refused { output } => Poll::Ready(output.take().expect("it has ended")),
            Projection::Waiting { rest } => rest.as_mut().poll(context),
        }
    }
}
