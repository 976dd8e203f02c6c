//! What the trait `Limiter` needs of either limiter: waits that give a receipt, and dry runs.

use std::sync::Arc;
use std::time::Duration;

use super::store::RedisStore;
use super::terms::Terms;
use crate::error::Denied;
use crate::plan::Receipt;

/// One request's key, with the limiter and the quotas that decide on it.
pub(crate) struct LayerKey<'a> {
    pub(super) store: &'a RedisStore,
    pub(super) key: String,
    pub(super) terms: Arc<Terms>,
}

impl LayerKey<'_> {
    /// Takes `permits` if they are due within `max_wait`.
    pub(crate) async fn spend(self, permits: u64, max_wait: Duration) -> Receipt {
        let reply = self.store.acquire(self.key.as_bytes(), &self.terms, permits, max_wait).await;
        reply.into_receipt(&self.terms, permits).0
    }

    /// Reserves as a waiter would, and gives the wait without sleeping through it.
    pub(crate) async fn rehearse(self, permits: u64, max_wait: Duration) -> Receipt {
        let reply = self.store.rehearse(self.key.as_bytes(), &self.terms, permits, max_wait).await;
        reply.into_receipt(&self.terms, permits).0
    }

    pub(crate) async fn settle(self, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        let (key, terms) = (self.key.as_bytes(), &*self.terms);
        match receipt.permits.checked_sub(cost) {
            Some(unused) => self.store.give_back(key, terms, &receipt, unused, 0).await,
            None if receipt.result.is_err() => Ok(()),
            None => self.store.charge(key, terms, cost - receipt.permits).await,
        }
    }
}
