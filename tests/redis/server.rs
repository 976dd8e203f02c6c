//! A real server on a free loopback port. `REDIS_SERVER=valkey-server` picks another program.

#![allow(dead_code, reason = "the benchmark uses a part of this")]

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use redis::{Client, Connection, FromRedisValue, InfoDict};

pub struct Server {
    process: Child,
    port: u16,
    bus_port: Option<u16>,
    folder: PathBuf,
    settings: Vec<String>,
}

/// Waits for something that another process does, for up to 30 seconds.
#[track_caller]
pub fn eventually(mut is_done: impl FnMut() -> bool) {
    let done = (0..1500).any(|_| is_done() || (thread::sleep(Duration::from_millis(20)), false).1);
    assert!(done, "gave up waiting");
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn spawn(port: u16, bus_port: Option<u16>, folder: &PathBuf, settings: &[String]) -> Child {
    let program = env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(&program);
    command.args(settings);
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
    if let Some(bus_port) = bus_port {
        command.args(["--cluster-enabled", "yes", "--cluster-port", &bus_port.to_string()]);
        command.args(["--cluster-require-full-coverage", "no"]);
    }
    let started = command.current_dir(folder).stdout(Stdio::null()).spawn();
    started.unwrap_or_else(|error| panic!("cannot start {program}: {error}"))
}

impl Server {
    pub fn start() -> Self {
        Self::start_as(false, &[])
    }

    pub fn start_with(settings: &[&str]) -> Self {
        Self::start_as(false, settings)
    }

    /// A node that knows of no cluster yet.
    pub fn node() -> Self {
        Self::start_as(true, &[])
    }

    pub fn node_with(settings: &[&str]) -> Self {
        Self::start_as(true, settings)
    }

    /// Three nodes, each with a third of the slots.
    pub fn cluster() -> [Self; 3] {
        let nodes = [(); 3].map(|()| Self::node());
        Self::form_cluster(&nodes);
        nodes
    }

    pub fn form_cluster(nodes: &[Self; 3]) {
        for (index, (node, slots)) in
            nodes.iter().zip([["0", "5460"], ["5461", "10922"], ["10923", "16383"]]).enumerate()
        {
            let next = &nodes[(index + 1) % 3];
            node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1]]);
            node.meet(next);
        }
        eventually(|| {
            let mut states = nodes.iter().map(|node| node.query::<String>(&["CLUSTER", "INFO"]));
            states.all(|info| {
                info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
            })
        });
    }

    pub fn meet(&self, other: &Self) {
        let [port, bus_port] = [other.port, other.bus_port.unwrap()].map(|port| port.to_string());
        self.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port]);
    }

    fn start_as(is_node: bool, settings: &[&str]) -> Self {
        // Something else may take a port between our look and the server's start.
        for _ in 0..5 {
            let (port, bus_port) = (free_port(), is_node.then(free_port));
            let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR"))
                .join(format!("redis-{}-{port}", std::process::id()));
            fs::create_dir_all(&folder).unwrap();
            let settings: Vec<String> = settings.iter().map(|word| word.to_string()).collect();
            let process = spawn(port, bus_port, &folder, &settings);
            let mut server = Self { process, port, bus_port, folder, settings };
            if server.comes_up() {
                return server;
            }
        }
        panic!("the server keeps exiting at start");
    }

    fn comes_up(&mut self) -> bool {
        let (url, id) = (self.url(), self.process.id());
        let is_ours = || {
            let mut connection = Client::open(url.as_str()).unwrap().get_connection().ok()?;
            connection.set_read_timeout(Some(Duration::from_secs(1))).ok()?;
            redis::cmd("INFO").query::<InfoDict>(&mut connection).ok()?.get::<u32>("process_id")
        };
        eventually(|| self.process.try_wait().unwrap().is_some() || is_ours() == Some(id));
        self.process.try_wait().unwrap().is_none()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// A place for files that goes when the server does.
    pub fn file(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().into()
    }

    /// A field of `INFO`.
    pub fn info<T: FromRedisValue>(&self, field: &str) -> T {
        self.query::<InfoDict>(&["INFO"]).get(field).unwrap()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> Connection {
        Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connection()).unwrap()
    }

    /// How many times a script has been asked for by its hash, which every decision does once.
    pub fn round_trips(&self) -> u64 {
        let stats: String = self.query(&["INFO", "commandstats"]);
        let calls =
            stats.split_once("cmdstat_evalsha:calls=").and_then(|(_, rest)| rest.split_once(','));
        calls.map_or(0, |(calls, _)| calls.parse().unwrap())
    }

    pub fn stop(&mut self) {
        // It may have exited already.
        _ = self.process.kill();
        self.process.wait().unwrap();
    }

    pub fn restart(&mut self) {
        self.stop();
        eventually(|| {
            self.process = spawn(self.port, self.bus_port, &self.folder, &self.settings);
            self.comes_up()
        });
    }

    /// `STOP` stalls the server with its connections open, and `CONT` lets it go on.
    pub fn signal(&self, name: &str) {
        let kill = Command::new("sh")
            .args(["-c", r#"kill -s "$0" "$1""#, name, &self.process.id().to_string()])
            .status();
        assert!(kill.unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        _ = fs::remove_dir_all(&self.folder);
    }
}
