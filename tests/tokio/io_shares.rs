//! What share of its quota a throttled stream gets.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use tickbucket::{Denied, RateLimiter, Reason, Throttled, ThrottledStream};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, repeat, sink};
use tokio::time::{Instant, sleep, timeout};

use crate::{Limiter, limiter, ms};

#[tokio::test(start_paused = true)]
async fn short_inner_writes_cost_no_rate() {
    for pipe_bytes in [1000, 8192, 1 << 20] {
        let ((near, mut far), start) = (duplex(pipe_bytes), Instant::now());
        tokio::spawn(async move { tokio::io::copy(&mut far, &mut sink()).await });
        let mut writer = Throttled::new(near, limiter("100MB/s burst 500kB"));
        writer.write_all(&vec![0; 20_000_000]).await.unwrap();
        assert!(
            (ms(195)..=ms(200)).contains(&start.elapsed()),
            "{pipe_bytes}: {:?}",
            start.elapsed()
        );
    }
}

/// The bytes that a reader with that buffer gets in two seconds.
async fn read_for_a_while(limiter: Limiter, buffer_bytes: usize) -> usize {
    let (mut reader, mut buffer, mut total) =
        (Throttled::new(repeat(0), limiter), vec![0; buffer_bytes], 0);
    let _never_ends = timeout(ms(2000), async {
        loop {
            total += reader.read(&mut buffer).await.unwrap();
        }
    })
    .await;
    total
}

#[tokio::test(start_paused = true)]
async fn busy_streams_share_the_whole_rate_whatever_their_buffers() {
    for buffers in
        [&[8000, 1_000_000][..], &[1_000_000, 200], &[100_000, 1_000_000], &[300], &[1_000_000]]
    {
        let limiter = limiter("10MB/s initial 0");
        let totals = join_all(buffers.iter().map(|bytes| {
            tokio::spawn(read_for_a_while(Arc::clone(&limiter), *bytes)).map(Result::unwrap)
        }))
        .await;
        let total: usize = totals.iter().sum();
        assert!((19_000_000..=20_000_000).contains(&total), "{buffers:?}: {totals:?}");
        assert!(totals.iter().all(|share| *share > total / 3), "{buffers:?}: {totals:?}");
    }
}

/// Is pending at every other call, and insists on a retry that is no shorter, as OpenSSL does.
#[derive(Default)]
struct Insistent {
    pending_bytes: Option<usize>,
}

impl AsyncWrite for Insistent {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Some(pending_bytes) = self.pending_bytes.take() else {
            self.pending_bytes = Some(bytes.len());
            tokio::spawn(sleep(ms(3)).map({
                let waker = context.waker().clone();
                |()| waker.wake()
            }));
            return Poll::Pending;
        };
        assert!(bytes.len() >= pending_bytes, "bad length");
        Poll::Ready(Ok(pending_bytes.min(16_384)))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_pending_write_is_retried_with_no_fewer_bytes_through_a_change_and_a_pause() {
    let (limiter, start) = (limiter("1MB/s"), Instant::now());
    let write = || async {
        Throttled::new(Insistent::default(), Arc::clone(&limiter))
            .write_all(&vec![0; 2_000_000])
            .await
    };
    let disturb = async {
        sleep(ms(2)).await;
        limiter.set_quota("1MB/s burst 10kB".parse().unwrap()).unwrap();
        sleep(ms(1000)).await;
        limiter.pause_for(ms(500)).unwrap();
        Ok(())
    };
    tokio::try_join!(write(), write(), disturb).unwrap();
    assert!((ms(3500)..ms(4700)).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test]
async fn an_item_that_costs_many_instalments_yields() {
    let limiter = Arc::new(RateLimiter::new("1e12/s burst 1".parse().unwrap()));
    let mut items =
        ThrottledStream::new(stream::iter([1_000_000]), limiter).with_cost(|cost| *cost);
    assert!(items.next().now_or_never().is_none());
}

#[test]
fn a_wrapper_outlives_its_runtime_and_fails_under_one_that_has_shut_down() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let limiter = Arc::new(RateLimiter::new("1/day initial 0".parse().unwrap()));
    let (mut writer, first) = (Throttled::new(sink(), Arc::clone(&limiter)), runtime());
    first.block_on(async { assert!(writer.write(b"x").now_or_never().is_none()) });
    let dead = first.handle().clone();
    drop(first);
    runtime().block_on(async { assert!(writer.write(b"x").now_or_never().is_none()) });

    let error = dead.block_on(writer.write(b"x")).unwrap_err();
    assert_eq!(error.downcast::<Denied>().unwrap().reason(), Reason::CannotWait);
}
