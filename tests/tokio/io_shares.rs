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

use crate::{Limiter, Polls, limiter, ms};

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

/// The bytes that `writer` takes in that time.
async fn write_for(millis: u64, mut writer: impl AsyncWrite + Unpin, buffer_bytes: usize) -> usize {
    let (buffer, mut total) = (vec![0; buffer_bytes], 0);
    let _never_ends = timeout(ms(millis), async {
        loop {
            total += writer.write(&buffer).await.unwrap();
        }
    })
    .await;
    total
}

fn least_and_most(shares: Vec<Result<usize, tokio::task::JoinError>>) -> (usize, usize) {
    let shares = || shares.iter().map(|share| *share.as_ref().unwrap());
    (shares().min().unwrap(), shares().max().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_thousand_writers_on_a_leaky_bucket_share_it_at_few_polls() {
    for text in ["1MB/s smooth", "1MB/s leaky queue 100000"] {
        let (limiter, polls) = (limiter(text), Polls::default());
        let writer = |_| write_for(3000, Throttled::new(sink(), Arc::clone(&limiter)), 1000);
        let shares = join_all((0..1000).map(writer).map(|it| tokio::spawn(polls.of(it)))).await;
        let (least, most) = least_and_most(shares);
        assert!(least >= 3000 && most <= 4000, "{text}: {least} to {most}");
        assert!(polls.count() < 8000, "{text}: {}", polls.count());
    }
}

#[tokio::test(start_paused = true)]
async fn slow_transfers_with_limits_of_their_own_get_equal_shares_of_a_common_one() {
    for is_own_inner in [true, false] {
        let common = limiter("11200/s initial 0");
        let transfer = |index: usize| {
            let own = limiter(&format!("{}/s initial 0", 450 + 30 * index * index));
            let common = Arc::clone(&common);
            let (inner, outer) = if is_own_inner { (own, common) } else { (common, own) };
            let mut writer = Throttled::new(Throttled::new(sink(), inner), outer);
            tokio::spawn(async move {
                write_for(5000, &mut writer, 8192).await;
                write_for(30_000, writer, 8192).await
            })
        };
        let (least, most) = least_and_most(join_all((0..28).map(transfer)).await);
        assert!(least / 30 >= 370 && most / 30 <= 430, "{least} to {most} in 30 s");
    }
}

#[tokio::test]
async fn polling_a_waiting_writer_spawns_no_task() {
    let next_task_id = || tokio::spawn(async {}).id().to_string().parse::<u64>().unwrap();
    let mut writer = Throttled::new(sink(), RateLimiter::new("1/h initial 0".parse().unwrap()));
    assert!(writer.write(b"x").now_or_never().is_none());
    // The ids are the whole process's, so one quiet moment among many is enough.
    let mut is_quiet = || {
        let before = next_task_id();
        writer.write(b"x").now_or_never().is_none() && next_task_id() == before + 1
    };
    assert!((0..1000).any(|_| is_quiet()));
}

#[tokio::test(start_paused = true)]
async fn what_a_short_write_left_does_not_go_to_a_later_window() {
    let limiter = limiter("100/s fixed");
    limiter.try_acquire_n(100).unwrap();
    let (near, _far) = duplex(10);
    let mut writer = Throttled::new(near, Arc::clone(&limiter));
    sleep(ms(500)).await;
    assert_eq!(writer.write(&[0; 100]).await.unwrap(), 10);
    sleep(ms(1000)).await;
    limiter.try_acquire_n(100).unwrap();
    drop(writer);
    assert_eq!(limiter.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn at_a_rate_of_zero_a_stream_yields_one_error_and_waits_for_a_rate() {
    let (limiter, start) = (limiter("0/s"), Instant::now());
    let items = ThrottledStream::new(stream::iter([1, 2]), Arc::clone(&limiter));
    let seen = items.map(|item| (item.map_err(|denied| denied.reason()), start.elapsed()));
    let reopen = sleep(ms(700)).map(|()| limiter.set_quota("unlimited".parse().unwrap()).unwrap());
    let (seen, ()) = tokio::join!(seen.take(9).collect::<Vec<_>>(), reopen);
    assert_eq!(seen, [(Err(Reason::ZeroRate), ms(0)), (Ok(1), ms(700)), (Ok(2), ms(700))]);
}
