//! Readers, writers and streams that move no faster than a limiter allows.

#[cfg(feature = "tokio")]
mod async_io;
#[cfg(feature = "tokio")]
mod payment;
#[cfg(feature = "tokio")]
mod stream;

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Clock, DefaultClock};
use crate::error::{Denied, Reason};
use crate::limiter::RateLimiter;
use crate::waiting::SharedBucket;
#[cfg(feature = "tokio")]
pub use stream::ThrottledStream;

/// A transfer asks for no more than the rate earns in this time, beyond what is stored. That keeps
/// it smooth, fair to others on the limiter, and quick to follow a change.
const INSTALMENT_SPAN: Duration = Duration::from_millis(100);

/// A reader or writer that takes one permit for each byte that it moves.
///
/// It is [`Read`] and [`Write`] if the inner value is. With the `tokio` feature it is also
/// `AsyncRead` and `AsyncWrite`, for an inner value that is [`Unpin`]. Several can share a limiter.
///
/// - A large buffer is split: a call moves what is stored, or what the rate earns in 100 ms.
/// - A read is paid for after the inner read and before its bytes are returned, so an idle
///   connection holds no permits.
/// - A write is paid for before the inner write, and what that does not accept is refunded.
/// - No byte is lost or repeated on a short write, an error or a cancelled call.
/// - An async call that has to wait spawns a task, which joins the limiter's queue. The timer wakes
///   it once an instalment, so the burst should hold a few milliseconds' worth.
/// - A quota that can grant nothing fails the call with [`io::ErrorKind::QuotaExceeded`], which
///   wraps the [`Denied`].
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
pub struct Throttled<T, C: Clock = DefaultClock> {
    inner: T,
    limiter: Arc<RateLimiter<C>>,
    /// Read from `inner`, and not yet paid for.
    unpaid: VecDeque<u8>,
    // One for each direction, since different tasks may be waiting on them.
    #[cfg(feature = "tokio")]
    read_payment: payment::Payment<C>,
    #[cfg(feature = "tokio")]
    write_payment: payment::Payment<C>,
}

impl<T, C: Clock> Throttled<T, C> {
    /// Throttles `inner` by a limiter of its own, or by one that is shared in an [`Arc`].
    pub fn new(inner: T, limiter: impl Into<Arc<RateLimiter<C>>>) -> Self {
        let limiter = limiter.into();
        Self {
            inner,
            unpaid: VecDeque::new(),
            #[cfg(feature = "tokio")]
            read_payment: payment::Payment::new(Arc::clone(&limiter)),
            #[cfg(feature = "tokio")]
            write_payment: payment::Payment::new(Arc::clone(&limiter)),
            limiter,
        }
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

    /// Keeps bytes that were just read and could not be paid for at once.
    fn hold(&mut self, bytes: &[u8]) {
        // Starts the ring again, so that it holds them in one piece.
        self.unpaid.clear();
        self.unpaid.extend(bytes);
    }

    /// Blocks until from 1 to `wanted` bytes are paid for, and returns how many.
    fn pay(&self, wanted: usize) -> io::Result<usize> {
        let clock = self.limiter.clock();
        loop {
            let permits = instalment(&self.limiter, wanted as u64);
            let Err(denied) = self.limiter.acquire_n(permits) else { return Ok(permits as usize) };
            clock.sleep(clock.ticks(), retry_after(denied, permits).map_err(quota_exceeded)?);
        }
    }
}

impl<T: Read, C: Clock> Read for Throttled<T, C> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        if self.unpaid.is_empty() {
            let most = instalment(&self.limiter, buffer.len() as u64) as usize;
            let read = self.inner.read(&mut buffer[..most])?;
            if self.limiter.acquire_n(read as u64).is_ok() {
                return Ok(read);
            }
            self.hold(&buffer[..read]);
        }
        let paid = self.pay(self.unpaid.len().min(buffer.len()))?;
        self.unpaid.read(&mut buffer[..paid])
    }
}

impl<T: Write, C: Clock> Write for Throttled<T, C> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let paid = if bytes.is_empty() { 0 } else { self.pay(bytes.len())? };
        let written = self.inner.write(&bytes[..paid]);
        self.limiter.refund(paid.saturating_sub(*written.as_ref().unwrap_or(&0)) as u64);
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
            .field("limiter", &self.limiter)
            .field("buffered", &self.unpaid.len())
            .finish_non_exhaustive()
    }
}

fn instalment<C: Clock>(limiter: &RateLimiter<C>, wanted: u64) -> u64 {
    limiter.inspect(|reading| reading.instalment(wanted, INSTALMENT_SPAN))
}

/// When to ask again after an instalment of `permits` was refused. A leaky bucket's queue may have
/// been full, or the burst may have shrunk since the instalment was sized.
fn retry_after(denied: Denied, permits: u64) -> Result<Duration, Denied> {
    let may_be_smaller = permits > 1 && denied.reason() != Reason::ZeroRate;
    denied.retry_after().or(may_be_smaller.then_some(Duration::ZERO)).ok_or(denied)
}

fn quota_exceeded(denied: Denied) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, denied)
}
