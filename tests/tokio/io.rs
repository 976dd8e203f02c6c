use std::io::ErrorKind;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use tickbucket::{Reason, Throttled, ThrottledStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex, repeat, sink};
use tokio::time::{Instant, sleep, timeout};

use crate::{limiter, ms};

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[tokio::test(start_paused = true)]
async fn a_reader_and_a_writer_share_one_limit_under_every_policy() {
    for quota in
        ["1000/s burst 70 initial 0", "1000/s smooth", "1000/s leaky queue 30", "1000/s warmup 0s"]
    {
        let (limiter, start, bytes) = (limiter(quota), Instant::now(), pattern(5000));
        let (mut reader, mut read) = (Throttled::new(&bytes[..], Arc::clone(&limiter)), Vec::new());
        let mut writer = Throttled::new(Vec::new(), limiter);
        tokio::try_join!(reader.read_to_end(&mut read), writer.write_all(&bytes)).unwrap();
        assert!(read == bytes && writer.into_inner() == bytes);
        assert!(
            (ms(9900)..=ms(10_000)).contains(&start.elapsed()),
            "{quota}: {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_calls_lose_and_repeat_no_byte() {
    let (bytes, start) = (pattern(3000), Instant::now());
    let (near, far) = duplex(37);
    let mut writer = Throttled::new(near, limiter("2000/s initial 0"));
    let mut reader = Throttled::new(far, limiter("1000/s initial 0"));
    let (mut written, mut read, mut buffer) = (0, Vec::new(), [0; 64]);
    for turn in 0.. {
        if let Ok(count) = timeout(ms(3), writer.write(&bytes[written..])).await {
            written += count.unwrap();
        }
        if let Ok(count) = timeout(ms(3), reader.read(&mut buffer[..1 + turn % 64])).await {
            read.extend_from_slice(&buffer[..count.unwrap()]);
        }
        assert!(read.len() as u128 <= start.elapsed().as_millis());
        if read.len() >= bytes.len() {
            break;
        }
    }
    assert_eq!(read, bytes);
}

#[tokio::test(start_paused = true)]
async fn only_bytes_that_move_are_charged() {
    let limiter = limiter("1000/day");
    let (near, far) = duplex(10);
    let (mut near, mut far) =
        (Throttled::new(near, Arc::clone(&limiter)), Throttled::new(far, Arc::clone(&limiter)));
    assert!(far.read(&mut [0; 100]).now_or_never().is_none());
    assert_eq!(near.write(&[0; 100]).await.unwrap(), 10);
    assert!(near.write(&[0; 100]).now_or_never().is_none());
    assert_eq!(far.read(&mut [0; 100]).await.unwrap(), 10);
    drop(far);
    assert_eq!(near.write(&[0; 100]).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(limiter.available(), 980);
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_dropped_while_it_waits_leaves_no_debt() {
    let limiter = limiter("1000/s initial 0");
    let mut writer = Throttled::new(sink(), Arc::clone(&limiter));
    assert!(timeout(ms(50), writer.write(&[0; 500])).await.is_err());
    drop(writer);
    assert_eq!(limiter.available(), 50);
}

#[tokio::test(start_paused = true)]
async fn a_rate_of_zero_fails_a_read_and_keeps_its_bytes() {
    let limiter = limiter("0/s");
    let (mut reader, mut text) =
        (Throttled::new(&b"kept"[..], Arc::clone(&limiter)), String::new());
    assert_eq!(reader.read_u8().await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(reader.buffer(), b"k");
    limiter.set_rate(10.0).unwrap();
    reader.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "kept");
}

#[tokio::test(start_paused = true)]
async fn a_copy_gets_150_megabytes_a_second() {
    let mut reader = Throttled::new(repeat(0), limiter("150MB/s initial 0")).take(15_000_000);
    let start = Instant::now();
    tokio::io::copy(&mut reader, &mut sink()).await.unwrap();
    assert_eq!(start.elapsed(), ms(100));
}

#[tokio::test(start_paused = true)]
async fn a_stream_pays_for_each_item_however_large() {
    let start = Instant::now();
    let items =
        ThrottledStream::new(stream::iter([10, 0, 35, 1]), limiter("10/s")).with_cost(|cost| *cost);
    let times: Vec<_> =
        items.map(|item| (item.unwrap(), start.elapsed().as_millis())).collect().await;
    assert_eq!(times, [(10, 0), (0, 0), (35, 3500), (1, 3600)]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_keeps_its_item_through_a_refusal_and_a_cancellation() {
    let limiter = limiter("0/s");
    // An async block makes the inner stream one that cannot be moved once polled.
    let slow =
        stream::iter(["a", "b"]).then(|item| async move { sleep(ms(1)).map(|()| item).await });
    let mut items = ThrottledStream::new(slow, Arc::clone(&limiter));
    assert_eq!(items.next().await.unwrap().unwrap_err().reason(), Reason::ZeroRate);
    limiter.set_rate(1.0).unwrap();
    assert!(timeout(ms(10), items.next()).await.is_err());
    assert_eq!(items.collect::<Vec<_>>().await, [Ok("a"), Ok("b")]);
}

#[tokio::test(start_paused = true)]
async fn writers_that_leave_or_stall_neither_share_a_slot_nor_hold_others_up() {
    let (limiter, start) = (limiter("1000/s burst 100 initial 0"), Instant::now());
    let mut stalled = Throttled::new(sink(), Arc::clone(&limiter));
    assert!(stalled.write(&[0; 100]).now_or_never().is_none());
    let write = |_| {
        let mut writer = Throttled::new(sink(), Arc::clone(&limiter));
        tokio::spawn(async move { writer.write_all(&[0; 100]).await.map(|()| start.elapsed()) })
    };
    let mut writers: Vec<_> = (0..100).map(write).collect();
    sleep(ms(1)).await;
    writers.drain(..50).for_each(|writer| writer.abort());
    writers.extend((0..50).map(write));
    for (turn, writer) in (1..).zip(writers) {
        // The first waits 2 ms for the stalled one.
        assert_eq!(writer.await.unwrap().unwrap(), (ms(100) * turn).max(ms(102)));
    }
}
