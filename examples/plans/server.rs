//! The service's state, and the files behind it.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tickbucket::redis::RedisPlanLimiter;
use tickbucket::{Clock, PlanLimiter};
use tokio::net::TcpListener;

use crate::config::LiveConfig;
use crate::ledger::Ledger;
use crate::{Error, api, login, usage};

const MAX_LOGIN_ADDRESSES: usize = 1_000_000;

pub struct Server<C> {
    config_path: PathBuf,
    config: Arc<LiveConfig>,
    ledger: Ledger<C>,
    clock: C,
}

impl<C: Clock> Server<C> {
    /// Reads the plans, and the usage that an earlier process saved.
    pub fn open(config_path: PathBuf, usage_path: PathBuf, clock: C) -> Result<Self, Error> {
        // Only customers reach this limiter, so it needs no cap, and none of them is ever shut out.
        let limiter = Arc::new(PlanLimiter::with_clock(clock.clone()).with_max_keys(usize::MAX));
        usage::restore(&limiter, &usage_path).map_err(cannot("restore", &usage_path))?;
        let server = Self::new(config_path, Ledger::InProcess { limiter, usage_path }, clock)?;
        // A file that cannot be written is better found now.
        server.save().map(|()| server)
    }

    /// While Redis does not answer, customers get a 503, so that nothing is served unbilled.
    pub fn open_on_redis(config_path: PathBuf, url: &str, clock: C) -> Result<Self, Error> {
        let limiter = Arc::new(RedisPlanLimiter::new(url, "plans")?);
        Self::new(config_path, Ledger::Redis(limiter), clock)
    }

    fn new(config_path: PathBuf, ledger: Ledger<C>, clock: C) -> Result<Self, Error> {
        let config = LiveConfig::load(&config_path).map_err(cannot("load", &config_path))?;
        Ok(Self { config_path, config: Arc::new(config), ledger, clock })
    }

    pub fn serve(&self, listener: TcpListener) -> impl Future<Output = io::Result<()>> + use<C> {
        let login =
            login::routes(Arc::clone(&self.config), self.clock.clone(), MAX_LOGIN_ADDRESSES);
        let app = api::routes(Arc::clone(&self.config), self.ledger.clone()).merge(login);
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future()
    }

    /// On an error the plans in force stay so.
    pub fn reload(&self) -> Result<(), Error> {
        self.config.reload(&self.config_path).map_err(cannot("reload", &self.config_path))
    }

    /// On Redis there is nothing to save.
    pub fn save(&self) -> Result<(), Error> {
        let Ledger::InProcess { limiter, usage_path } = &self.ledger else { return Ok(()) };
        usage::save(limiter, usage_path).map_err(cannot("save", usage_path))
    }

    /// Fails with the reason why Redis last did not answer, if that has ever happened.
    pub fn check_redis(&self) -> Result<(), Error> {
        let Ledger::Redis(limiter) = &self.ledger else { return Ok(()) };
        limiter.last_failure().map_or(Ok(()), |cause| Err(format!("Redis failed: {cause}").into()))
    }
}

fn cannot(verb: &str, path: &Path) -> impl FnOnce(Error) -> Error {
    move |cause| format!("cannot {verb} {}: {cause}", path.display()).into()
}
