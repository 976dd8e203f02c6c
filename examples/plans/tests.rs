//! The whole service over loopback, on a manual clock.

mod billing;
mod on_redis;
mod strangers;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, process};

use reqwest::{Client, RequestBuilder, Response};
use tickbucket::ManualClock;
use tokio::net::TcpListener;

use crate::Error;
use crate::server::Server;

const PLANS: &str = include_str!("plans.toml");
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// What outlives a process: its files, and the time.
struct Machine {
    folder: PathBuf,
    clock: ManualClock,
}

struct Running {
    server: Server<ManualClock>,
    client: Client,
    url: String,
}

impl Machine {
    fn new(name: &str) -> Self {
        let folder = env::temp_dir().join(format!("tickbucket-plans-{}-{name}", process::id()));
        fs::create_dir(&folder).unwrap();
        let machine = Self { folder, clock: ManualClock::new() };
        machine.write("plans.toml", PLANS);
        machine
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.folder.join(file), text).unwrap();
    }

    fn open(&self) -> Result<Server<ManualClock>, Error> {
        let path = |file| self.folder.join(file);
        Server::open(path("plans.toml"), path("usage.toml"), self.clock.clone())
    }

    async fn start(&self) -> Running {
        let (server, listener) = (self.open().unwrap(), TcpListener::bind("127.0.0.1:0").await);
        let listener = listener.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(server.serve(listener));
        Running { server, client: Client::builder().no_proxy().build().unwrap(), url }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _left_to_the_system = fs::remove_dir_all(&self.folder);
    }
}

impl Running {
    async fn data(&self, api_key: &str) -> Response {
        send(self.client.get(format!("{}/data", self.url)).header("x-api-key", api_key)).await
    }

    async fn log_in(&self, password: &'static str) -> Response {
        send(self.client.post(format!("{}/login/hobby", self.url)).body(password)).await
    }

    /// How many of 60 requests at one moment are served.
    async fn served(&self, api_key: &str) -> usize {
        let mut served = 0;
        for _ in 0..60 {
            served += usize::from(self.data(api_key).await.status() == 200);
        }
        served
    }
}

async fn send(request: RequestBuilder) -> Response {
    request.send().await.unwrap()
}

#[tokio::test]
async fn the_api_key_picks_the_plan() {
    let machine = Machine::new("keys");
    let api = machine.start().await;
    assert_eq!((api.served("hobby-key").await, api.served("shop-key").await), (2, 50));
    assert_eq!(
        api.data("hobby-key").await.headers()["ratelimit-policy"],
        r#""default-1";q=2;w=1, "default-2";q=100;w=86400"#
    );
    for api_key in ["", "hobby"] {
        assert_eq!(api.data(api_key).await.status(), 401);
    }
}

#[tokio::test]
async fn an_upgrade_applies_at_once_and_keeps_what_was_used() {
    let machine = Machine::new("upgrade");
    let api = machine.start().await;
    assert_eq!(api.served("hobby-key").await, 2);

    let upgraded = PLANS.replace(r#""free""#, r#""paid""#).replace("hobby-key", "new-key");
    machine.write("plans.toml", &upgraded);
    api.server.reload().unwrap();
    assert_eq!((api.served("hobby-key").await, api.served("new-key").await), (0, 48));
}

#[tokio::test]
async fn a_bad_file_is_explained_and_changes_nothing() {
    let machine = Machine::new("bad");
    let api = machine.start().await;
    // Each bad file also has a good change, which must not be taken alone.
    let raised = PLANS.replace("2/s;", "9/s;");
    for (good, bad, explanation) in [
        ("100k/day", "100k/dya", "plans.paid: part 2"),
        ("5/15min", "five", "failed_logins: "),
        (r#""paid""#, r#""gold""#, "customers.shop: there is no plan \"gold\""),
        ("shop-key", "hobby-key", "used twice"),
        ("shop-key", "", "customers.shop: a secret is empty"),
        ("[customers.shop]", "[customer.shop]", "unknown field"),
        ("[plans]", "[plans", "line 6"),
        (&raised, "", "missing field"),
    ] {
        machine.write("plans.toml", &raised.replace(good, bad));
        let error = api.server.reload().unwrap_err().to_string();
        assert!(error.contains("plans.toml") && error.contains(explanation), "{error}");
        machine.clock.advance(SECOND);
        assert_eq!(api.served("hobby-key").await, 2, "{bad}");
    }
    machine.write("plans.toml", &raised);
    api.server.reload().unwrap();
    machine.clock.advance(SECOND);
    assert_eq!(api.served("hobby-key").await, 9);
}

#[tokio::test]
async fn only_failed_logins_count() {
    let machine = Machine::new("logins");
    let api = machine.start().await;
    for _ in 0..5 {
        for _ in 0..3 {
            assert_eq!(api.log_in("hobby-password").await.text().await.unwrap(), "hobby-key\n");
        }
        assert_eq!(api.log_in("shop-password").await.status(), 401);
    }
    let locked_out = api.log_in("hobby-password").await;
    assert_eq!(locked_out.status(), 429);
    assert_eq!(locked_out.headers()["retry-after"], "180");
    machine.clock.advance(180 * SECOND);
    assert_eq!(api.log_in("hobby-password").await.status(), 200);
}

#[tokio::test]
async fn the_daily_quota_survives_a_restart_and_ends_at_midnight() {
    let machine = Machine::new("restart");
    machine.write("plans.toml", &PLANS.replace("2/s; ", ""));
    machine.clock.set(9 * HOUR);
    let morning = machine.start().await;
    assert_eq!(morning.served("hobby-key").await, 60);
    morning.server.save().unwrap();

    machine.clock.set(22 * HOUR);
    // A process that serves nobody passes the usage on.
    machine.open().unwrap().save().unwrap();
    let evening = machine.start().await;
    assert_eq!(evening.served("hobby-key").await, 40);
    assert_eq!(evening.data("hobby-key").await.headers()["retry-after"], "7200");
    evening.server.save().unwrap();

    machine.clock.set(24 * HOUR);
    assert_eq!(machine.start().await.served("hobby-key").await, 60);
}

#[test]
fn damaged_usage_stops_the_start_and_is_left_as_it_is() {
    let machine = Machine::new("damaged");
    for text in ["", "[[usage]]\ncustomer = \"hobby\""] {
        machine.write("usage.toml", text);
        assert!(machine.open().err().unwrap().to_string().contains("cannot restore"));
        assert_eq!(fs::read_to_string(machine.folder.join("usage.toml")).unwrap(), text);
    }
}
