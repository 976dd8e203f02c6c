//! A server that is well, at the end of a slow link.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use futures_util::future::join_all;
use tickbucket::redis::Fallback;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::*;

const DEADLINE: Duration = Duration::from_millis(1500);

/// A proxy on loopback. Relaxed: its fields are settings and counts, and publish nothing.
#[derive(Default)]
struct Link {
    delay_millis: AtomicU64,
    cuts_next_reply: AtomicBool,
    connections: AtomicU64,
}

impl Link {
    async fn to(server: &Server) -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (link, port) = (Arc::new(Self::default()), server.port());
        let serving = Arc::clone(&link);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                serving.connections.fetch_add(1, Relaxed);
                tokio::spawn(Arc::clone(&serving).carry(client, port));
            }
        });
        (link, url)
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream, port: u16) {
        let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let (sender, mut delayed) = mpsc::unbounded_channel();
        let read = async {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = from_server.read(&mut buffer).await
                && !self.cuts_next_reply.swap(false, Relaxed)
            {
                let due = Instant::now() + Duration::from_millis(self.delay_millis.load(Relaxed));
                sender.send((due, buffer[..length].to_vec())).unwrap();
            }
        };
        let write = async {
            while let Some((due, bytes)) = delayed.recv().await {
                sleep_until(due).await;
                _ = to_client.write_all(&bytes).await;
            }
        };
        tokio::select! { _ = copy(&mut from_client, &mut to_server) => (), () = read => (), () = write => () }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn callers_behind_a_slow_batch_are_charged_once_and_other_keys_go_on() {
    let server = Server::start();
    let (link, url) = Link::to(&server).await;
    let limiter = RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_batch(4, HOUR);
    let limiter = limiter.with_deadline(DEADLINE).with_fallback(Fallback::Allow).unwrap();
    time_until_granted(&limiter, "first").await;
    let before = (limiter.failures(), link.connections.load(Relaxed));

    // Several trips fit in the deadline in the first case, and only one in the second.
    for (key, delay_millis) in [("near", 270), ("far", 900)] {
        link.delay_millis.store(delay_millis, Relaxed);
        let other = async {
            sleep(DEADLINE + Duration::from_millis(50)).await;
            limiter.try_acquire(format!("beside {key}")).await
        };
        let (grants, other) =
            tokio::join!(join_all((0..20).map(|_| limiter.try_acquire(key))), other);
        assert!(grants.iter().chain([&other]).all(|grant| !grant.unwrap().is_fallback()), "{key}");
        assert_eq!(limiter.available(key).await, Ok(80), "{key}");
    }
    assert_eq!((limiter.failures(), link.connections.load(Relaxed)), before);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_first_call_that_runs_out_of_time_keeps_its_connection() {
    let server = Server::start();
    let (link, url) = Link::to(&server).await;
    link.delay_millis.store(900, Relaxed);
    let limiter =
        RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_deadline(DEADLINE);
    time_until_granted(&limiter, "k").await;
    assert!(limiter.failures() > 0 && link.connections.load(Relaxed) == 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_refund_whose_reply_is_lost_is_not_sent_again() {
    let server = Server::start();
    let (link, url) = Link::to(&server).await;
    let remote = RedisLimiter::new(&url, "test", quota("100/day")).unwrap().with_deadline(PATIENT);
    remote.charge("k", 50).await.unwrap();
    link.cuts_next_reply.store(true, Relaxed);
    assert_eq!(remote.refund("k", 10).await.unwrap_err().reason(), Reason::Unavailable);
    assert_eq!(limiter(&server, "100/day").available("k").await, Ok(60));
}
