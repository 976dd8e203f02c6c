//! The limiter that counts what customers use, in this process or on Redis.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::request::Parts;
use tickbucket::redis::RedisPlanLimiter;
use tickbucket::tower::RateLimitLayer;
use tickbucket::{Balance, Clock, Denied, Plan, PlanLimiter};

use crate::config::Customer;

#[derive(Clone)]
pub enum Ledger<C> {
    InProcess { limiter: Arc<PlanLimiter<String, C>>, usage_path: PathBuf },
    Redis(Arc<RedisPlanLimiter>),
}

impl<C: Clock> Ledger<C> {
    pub fn layer(&self, name_and_plan: fn(&Parts) -> (String, Plan)) -> RateLimitLayer {
        match self.clone() {
            Self::InProcess { limiter, .. } => RateLimitLayer::keyed(limiter, name_and_plan),
            Self::Redis(limiter) => RateLimitLayer::keyed(limiter, name_and_plan),
        }
    }

    pub async fn balances(&self, customer: &Customer) -> Result<Vec<Balance>, Denied> {
        match self {
            Self::InProcess { limiter, .. } => Ok(limiter.balances(&customer.name, &customer.plan)),
            Self::Redis(limiter) => limiter.balances(&customer.name, &customer.plan).await,
        }
    }
}
