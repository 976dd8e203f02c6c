//! An API that sells plans, and bills each customer by the month from their own billing date.
//!
//! The plans are read from a file that may be edited while the server runs. A request that fails is
//! not charged, `/usage` shows what was used and when the month ends, and failed logins have a limit of
//! their own.
//!
//! ```sh
//! cargo run --release --features tower --example plans -- \
//!     127.0.0.1:3000 examples/plans/plans.toml target/usage.toml
//! curl -i http://127.0.0.1:3000/login/studio -d studio-password
//! curl -i http://127.0.0.1:3000/data -H 'x-api-key: studio-key'
//! curl -i http://127.0.0.1:3000/broken -H 'x-api-key: studio-key'
//! curl -i http://127.0.0.1:3000/usage -H 'x-api-key: studio-key'
//! ```
//!
//! Usage survives a restart in the file that the last argument names. With a URL such as
//! `redis://127.0.0.1:6379` in place of that file, usage is kept on Redis, and any number of servers
//! share it. A response then does not wait for its refund, so `/usage` shows the refund a moment later.
//!
//! In a crate of your own, this program needs the features `tower`, `calendar` and `redis`.

mod api;
mod config;
mod ledger;
mod login;
mod server;
#[cfg(test)]
mod tests;
mod usage;

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use server::Server;
use tickbucket::DefaultClock;
use tokio::net::TcpListener;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// However the process ends, it forgets only the requests since the last save.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> ExitCode {
    run()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run() -> Result<(), Error> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [address, config_path, usage_place] = &arguments[..] else {
        return Err("usage: plans ADDRESS PLANS_FILE USAGE_FILE_OR_REDIS_URL, as in: \
            plans 127.0.0.1:3000 examples/plans/plans.toml target/usage.toml"
            .into());
    };
    let listener = TcpListener::bind(address.trim())
        .await
        .map_err(|error| format!("cannot listen on {address}: {error}"))?;
    let clock = DefaultClock::new();
    let server = if usage_place.contains("://") {
        Server::open_on_redis(config_path.into(), usage_place.trim(), clock)?
    } else {
        Server::open(config_path.into(), usage_place.into(), clock)?
    };
    let server = Arc::new(server);
    println!("http://{}/ sells the plans in {config_path}", listener.local_addr()?);

    let serving = server.serve(listener);
    thread::spawn(move || keep_up(&server));
    Ok(serving.await?)
}

/// Reloads the plans and saves the usage, for ever. A fault that lasts is reported once.
fn keep_up(server: &Server<DefaultClock>) {
    let mut reported = Vec::new();
    loop {
        thread::sleep(UPKEEP_INTERVAL);
        let faults: Vec<String> = [server.reload(), server.save(), server.check_redis()]
            .into_iter()
            .filter_map(|outcome| Some(outcome.err()?.to_string()))
            .collect();
        for fault in faults.iter().filter(|fault| !reported.contains(*fault)) {
            eprintln!("{fault}");
        }
        reported = faults;
    }
}
