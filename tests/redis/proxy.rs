//! A proxy on loopback, which puts a network's faults between a limiter and a test's own server.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};

use crate::server::Server;

/// Relaxed: the fields are settings and counts, and publish nothing.
#[derive(Default)]
pub struct Proxy {
    /// How long each reply is held back.
    pub delay_millis: AtomicU64,
    /// Closes the connection that the next reply comes on, in place of passing the reply on.
    pub cuts_next_reply: AtomicBool,
    /// Sets `cuts_next_reply` when the next script passes, so that no probe's reply is cut in its place.
    pub cuts_next_script: AtomicBool,
    /// How many connections have been accepted. Each has the count before it as its number.
    pub connections: AtomicU64,
    /// Connections with a lower number stay open, and lose all that is sent either way.
    pub silent_below: AtomicU64,
    /// How many scripts have been lost on silent connections.
    pub lost_scripts: AtomicU64,
    reset: Notify,
}

impl Proxy {
    /// The proxy, and the URL that leads through it.
    pub async fn to(server: &Server) -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (proxy, port) = (Arc::new(Self::default()), server.port());
        let serving = Arc::clone(&proxy);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let number = serving.connections.fetch_add(1, Relaxed);
                tokio::spawn(Arc::clone(&serving).carry(client, number, port));
            }
        });
        (proxy, url)
    }

    /// Makes `node` a whole cluster that announces the proxy's address, so that nothing goes round it.
    pub async fn to_lone_node(node: &Server) -> (Arc<Self>, String) {
        let (proxy, url) = Self::to(node).await;
        node.query::<()>(&[
            "CONFIG",
            "SET",
            "cluster-announce-port",
            url.rsplit(':').next().unwrap(),
        ]);
        node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        (proxy, url)
    }

    /// Silences the connections that are open, for good. New ones work.
    pub fn silence_open_connections(&self) {
        self.silent_below.store(self.connections.load(Relaxed), Relaxed);
    }

    /// Closes every open connection.
    pub fn reset_connections(&self) {
        self.reset.notify_waiters();
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream, number: u64, port: u16) {
        let reset = self.reset.notified();
        let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
        _ = (client.set_nodelay(true), server.set_nodelay(true));
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let is_silent = || number < self.silent_below.load(Relaxed);
        let pass_commands = async {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
                let scripts = buffer[..length].windows(4).filter(|word| word == b"EVAL").count();
                if is_silent() {
                    self.lost_scripts.fetch_add(scripts as u64, Relaxed);
                } else {
                    if scripts > 0 && self.cuts_next_script.swap(false, Relaxed) {
                        self.cuts_next_reply.store(true, Relaxed);
                    }
                    _ = to_server.write_all(&buffer[..length]).await;
                }
            }
        };
        let (sender, mut delayed) = mpsc::unbounded_channel();
        let read_replies = async {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = from_server.read(&mut buffer).await
                && !self.cuts_next_reply.swap(false, Relaxed)
            {
                let due = Instant::now() + Duration::from_millis(self.delay_millis.load(Relaxed));
                if !is_silent() {
                    sender.send((due, buffer[..length].to_vec())).unwrap();
                }
            }
        };
        let pass_replies = async {
            while let Some((due, bytes)) = delayed.recv().await {
                sleep_until(due).await;
                _ = to_client.write_all(&bytes).await;
            }
        };
        tokio::select! {
            () = pass_commands => (),
            () = read_replies => (),
            () = pass_replies => (),
            () = reset => (),
        }
    }
}
