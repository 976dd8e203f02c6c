//! Readers, writers and streams that move no faster than a limiter allows.

#[cfg(feature = "async")]
mod async_credit;
#[cfg(feature = "tokio")]
mod async_io;
mod credit;
#[cfg(feature = "async")]
mod stream;

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use crate::clock::{Clock, DefaultClock};
use crate::error::Denied;
use crate::limiter::RateLimiter;
use credit::Credit;
#[cfg(feature = "async")]
pub use stream::ThrottledStream;

/// A reader or writer that takes one permit for each byte that it moves.
///
/// It is [`Read`] and [`Write`] if the inner value is. With the `tokio` feature it is also
/// `AsyncRead` and `AsyncWrite`, for an inner value that is [`Unpin`]. Several can share a limiter.
///
/// - A large buffer is split: a call moves what is stored, or what the rate earns in 100 ms.
/// - A read is paid for after the inner read and before its bytes are returned, so an idle
///   connection holds no permits.
/// - A write is paid for before the inner write. Permits for bytes that the inner writer does not
///   accept are refunded, or kept for the next call if they had to be waited for.
/// - No byte is lost or repeated on a short write, an error or a cancelled call. A write that was
///   pending is tried again with no fewer bytes, as TLS libraries require.
/// - Busy wrappers on one limiter get about equal shares, whatever the sizes of their buffers.
/// - An async call that has to wait joins the limiter's queue. Timers tick once a millisecond, so
///   the burst should hold at least what the rate earns in a few milliseconds.
/// - A quota that can grant nothing, or a clock that cannot wait, fails the call with
///   [`io::ErrorKind::QuotaExceeded`], which wraps the [`Denied`].
///
/// ```
/// use std::io;
/// use tickbucket::{RateLimiter, Throttled};
///
/// let limiter = RateLimiter::new("10MB/s".parse()?);
/// let mut reader = Throttled::new(&b"some bytes"[..], limiter);
/// assert_eq!(io::copy(&mut reader, &mut io::sink())?, 10);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A wrapper keeps hold of its limiter, so a limiter in a `static` must be in an [`Arc`] too:
///
/// ```
/// use std::io::{self, Write};
/// use std::sync::{Arc, LazyLock};
/// use tickbucket::{Quota, RateLimiter, Throttled};
///
/// static UPLOADS: LazyLock<Arc<RateLimiter>> =
///     LazyLock::new(|| Arc::new(RateLimiter::new(Quota::per_day(100))));
///
/// Throttled::new(io::sink(), Arc::clone(&UPLOADS)).write_all(b"ten bytes!")?;
/// assert_eq!(UPLOADS.available(), 90);
/// # Ok::<(), io::Error>(())
/// ```
pub struct Throttled<T, C: Clock = DefaultClock> {
    inner: T,
    /// Bytes that were read from `inner`, and are not yet paid for.
    unpaid: VecDeque<u8>,
    // One for each direction, since different tasks may be waiting on them.
    read_credit: Credit<C>,
    write_credit: Credit<C>,
    /// How many bytes the inner writer was last offered, if it asked to be called again. Otherwise 0.
    retry_bytes: u64,
}

impl<T, C: Clock> Throttled<T, C> {
    /// Throttles `inner` by a limiter of its own, or by one that is shared in an [`Arc`].
    pub fn new(inner: T, limiter: impl Into<Arc<RateLimiter<C>>>) -> Self {
        let limiter = limiter.into();
        Self {
            inner,
            unpaid: VecDeque::new(),
            read_credit: Credit::new(Arc::clone(&limiter)),
            write_credit: Credit::new(limiter),
            retry_bytes: 0,
        }
    }

    /// Waits with a priority, a tenant, or a limit on each wait. A call that would wait for longer fails with
    /// [`io::ErrorKind::QuotaExceeded`], and may be made again. Needs the `async` feature.
    #[cfg(feature = "async")]
    #[must_use]
    pub fn with_options(mut self, options: crate::WaitOptions) -> Self {
        (self.read_credit.options, self.write_credit.options) = (options, options);
        self
    }

    /// The inner reader or writer.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The inner reader or writer. Bytes moved through it directly are not throttled.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Bytes read from the inner reader that are still waiting for their permits. The next read
    /// returns them first.
    pub fn buffer(&self) -> &[u8] {
        self.unpaid.as_slices().0
    }

    /// The inner reader or writer. What is in [`buffer`](Self::buffer) is dropped.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// Pays for bytes that were just read, if that needs no wait, and says whether they are paid.
    /// Bytes that are not paid are kept in `unpaid`.
    fn pay_or_hold(&mut self, bytes: &[u8]) -> bool {
        if bytes.is_empty() {
            self.read_credit.give_back();
        }
        let is_paid = self.read_credit.try_spend(bytes.len() as u64);
        if !is_paid {
            // Clearing moves the ring back to its start, so that `buffer` finds the bytes in one slice.
            self.unpaid.clear();
            self.unpaid.extend(bytes);
        }
        is_paid
    }

    /// Fills `buffer` from the bytes that were kept, once that many are paid for.
    fn release(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_credit.spend(buffer.len() as u64);
        self.unpaid.read(buffer)
    }

    /// How many permits a write of `bytes` needs before it can go ahead, and how many it can use.
    fn write_sizes(&self, bytes: &[u8]) -> (u64, u64) {
        (self.retry_bytes.max(1).min(bytes.len() as u64), bytes.len() as u64)
    }

    /// Settles the credit after the inner writer was offered `paid_bytes`. `outcome` is `None` if the
    /// write is pending.
    fn settle_write(&mut self, paid_bytes: u64, outcome: Option<&io::Result<usize>>) {
        self.retry_bytes = 0;
        match outcome {
            Some(Ok(written)) => self.write_credit.spend(*written as u64),
            Some(Err(error))
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                self.write_credit.give_back()
            }
            _ => {
                self.retry_bytes = paid_bytes;
                self.write_credit.spend(0);
            }
        }
    }
}

impl<T: Read, C: Clock> Read for Throttled<T, C> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        if self.unpaid.is_empty() {
            let most = self.read_credit.read_size(buffer.len());
            let read = self.inner.read(&mut buffer[..most])?;
            if self.pay_or_hold(&buffer[..read]) {
                return Ok(read);
            }
        }
        let wanted = self.unpaid.len().min(buffer.len()) as u64;
        let paid = self.read_credit.pay(1, wanted).map_err(quota_exceeded)?;
        self.release(&mut buffer[..paid as usize])
    }
}

impl<T: Write, C: Clock> Write for Throttled<T, C> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (needed, wanted) = self.write_sizes(bytes);
        let paid = self.write_credit.pay(needed, wanted).map_err(quota_exceeded)?;
        let written = self.inner.write(&bytes[..paid as usize]);
        self.settle_write(paid, Some(&written));
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: fmt::Debug, C: Clock> fmt::Debug for Throttled<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttled")
            .field("inner", &self.inner)
            .field("limiter", &self.read_credit.limiter)
            .field("buffered", &self.unpaid.len())
            .finish_non_exhaustive()
    }
}

fn quota_exceeded(denied: Denied) -> io::Error {
    io::Error::new(ErrorKind::QuotaExceeded, denied)
}
