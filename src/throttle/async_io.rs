//! [`Throttled`] as tokio's reader and writer.

use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Throttled, instalment, quota_exceeded};
use crate::clock::Clock;

impl<T: AsyncRead + Unpin, C: Clock> AsyncRead for Throttled<T, C> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        if this.unpaid.is_empty() {
            let most = instalment(&this.limiter, buffer.remaining() as u64) as usize;
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(most));
            ready!(Pin::new(&mut this.inner).poll_read(context, &mut part))?;
            let read = part.filled().len();
            if this.limiter.try_acquire_n(read as u64).is_ok() {
                buffer.advance(read);
                return Poll::Ready(Ok(()));
            }
            this.hold(part.filled());
        }
        let wanted = this.unpaid.len().min(buffer.remaining()) as u64;
        let paid =
            ready!(this.read_payment.poll_pay(context, 1, wanted)).map_err(quota_exceeded)?;
        let read = this.unpaid.read(buffer.initialize_unfilled_to(paid as usize))?;
        this.read_payment.settle(read as u64);
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin, C: Clock> AsyncWrite for Throttled<T, C> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let wanted = bytes.len() as u64;
        let paid = ready!(this.write_payment.poll_pay(context, wanted.min(1), wanted))
            .map_err(quota_exceeded)?;
        let written = Pin::new(&mut this.inner).poll_write(context, &bytes[..paid as usize]);
        // A writer that is not ready may stay so for long, and must not sit on permits meanwhile.
        this.write_payment.settle(if let Poll::Ready(Ok(count)) = written {
            count as u64
        } else {
            0
        });
        written
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.write_payment.settle(0);
        Pin::new(&mut this.inner).poll_shutdown(context)
    }
}
