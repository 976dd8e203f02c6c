//! [`Throttled`] as tokio's reader and writer.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Throttled, quota_exceeded};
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
            let most = this.read_credit.read_size(buffer.remaining());
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(most));
            ready!(Pin::new(&mut this.inner).poll_read(context, &mut part))?;
            let read = part.filled().len();
            if this.pay_or_hold(part.filled()) {
                buffer.advance(read);
                return Poll::Ready(Ok(()));
            }
        }
        let wanted = this.unpaid.len().min(buffer.remaining()) as u64;
        let paid = ready!(this.read_credit.poll_pay(context, 1, wanted)).map_err(quota_exceeded)?;
        let read = this.release(buffer.initialize_unfilled_to(paid as usize))?;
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
        let (needed, wanted) = this.write_sizes(bytes);
        let paid =
            ready!(this.write_credit.poll_pay(context, needed, wanted)).map_err(quota_exceeded)?;
        let written = Pin::new(&mut this.inner).poll_write(context, &bytes[..paid as usize]);
        this.settle_write(
            paid,
            if let Poll::Ready(outcome) = &written { Some(outcome) } else { None },
        );
        written
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.write_credit.waiter = None;
        this.write_credit.give_back();
        Pin::new(&mut this.inner).poll_shutdown(context)
    }
}
