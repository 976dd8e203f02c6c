//! The service's state, and the two files behind it.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tickbucket::{Clock, PlanLimiter};
use tokio::net::TcpListener;

use crate::config::LiveConfig;
use crate::{Error, routes, usage};

pub struct Server<C> {
    config_path: PathBuf,
    usage_path: PathBuf,
    config: Arc<LiveConfig>,
    limiter: Arc<PlanLimiter<String, C>>,
    clock: C,
}

impl<C: Clock> Server<C> {
    /// Reads the plans, and the usage that an earlier process saved.
    pub fn open(config_path: PathBuf, usage_path: PathBuf, clock: C) -> Result<Self, Error> {
        let config = LiveConfig::load(&config_path).map_err(cannot("load", &config_path))?;
        let limiter = PlanLimiter::with_clock(clock.clone());
        usage::restore(&limiter, &usage_path).map_err(cannot("restore", &usage_path))?;
        let (config, limiter) = (Arc::new(config), Arc::new(limiter));
        let server = Self { config_path, usage_path, config, limiter, clock };
        // A file that cannot be written is better found now.
        server.save().map(|()| server)
    }

    pub fn serve(&self, listener: TcpListener) -> impl Future<Output = io::Result<()>> + use<C> {
        let app = routes::data(Arc::clone(&self.config), Arc::clone(&self.limiter))
            .merge(routes::login(Arc::clone(&self.config), self.clock.clone()));
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future()
    }

    /// On an error the plans in force stay so.
    pub fn reload(&self) -> Result<(), Error> {
        self.config.reload(&self.config_path).map_err(cannot("reload", &self.config_path))
    }

    pub fn save(&self) -> Result<(), Error> {
        usage::save(&self.limiter, &self.usage_path).map_err(cannot("save", &self.usage_path))
    }
}

fn cannot(verb: &str, path: &Path) -> impl FnOnce(Error) -> Error {
    move |cause| format!("cannot {verb} {}: {cause}", path.display()).into()
}
