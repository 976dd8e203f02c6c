//! Two servers on one Redis. `REDIS_SERVER=valkey-server` picks another program.
#![cfg(unix)]

use std::process::{Child, Command, Stdio};

use super::*;

struct Redis(Child);

impl Drop for Redis {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Machine {
    /// Redis listens only on a socket in the machine's folder.
    fn start_redis(&self) -> Redis {
        let mut command = Command::new(env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.args(["--port", "0", "--unixsocket", "redis.sock", "--save", ""]);
        Redis(command.current_dir(&self.folder).stdout(Stdio::null()).spawn().unwrap())
    }

    async fn start_on_redis(&self) -> Running {
        let redis_url = format!("redis+unix://{}/redis.sock", self.folder.display());
        let config_path = self.folder.join("plans.toml");
        let server = Server::open_on_redis(config_path, &redis_url, self.clock.clone()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(server.serve(listener));
        Running { server, client: Client::builder().no_proxy().build().unwrap(), url }
    }
}

/// Waits for up to 20 s, for Redis to start or for a refund to reach it.
async fn eventually(is_done: impl AsyncFn() -> bool) {
    for _ in 0..1000 {
        if is_done().await {
            return;
        }
        tokio::time::sleep(SECOND / 50).await;
    }
    panic!("gave up waiting");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_servers_share_one_allowance_and_its_refunds() {
    let machine = Machine::new("shared");
    // Redis keeps the real time, so the window is long enough never to end during the test.
    let plans = PLANS.replace("20/s; 5000/month", "70/50 years");
    machine.write("plans.toml", &plans.replace("2027-01-31", "2020-01-31"));
    let _redis = machine.start_redis();
    let (first, second) = (machine.start_on_redis().await, machine.start_on_redis().await);
    for api in [&first, &second] {
        eventually(async || api.get("/usage", "studio-key").await.status() == 200).await;
    }
    assert_eq!(first.served("studio-key").await, 60);
    assert_eq!(first.get("/broken", "studio-key").await.status(), 500);
    eventually(async || second.usage("studio-key").await[0]["remaining"] == 10).await;
    assert_eq!(second.served("studio-key").await, 10);
    assert_eq!(first.data("studio-key").await.status(), 429);
}

#[tokio::test]
async fn nothing_is_served_unbilled_while_redis_is_down() {
    let machine = Machine::new("down");
    let api = machine.start_on_redis().await;
    for path in ["/data", "/usage"] {
        assert_eq!(api.get(path, "studio-key").await.status(), 503);
    }
    assert!(api.server.check_redis().unwrap_err().to_string().contains("Redis failed"));
    assert_eq!(api.log_in("hobby-password").await.status(), 200);
}
