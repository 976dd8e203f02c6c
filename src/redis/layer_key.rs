//! What the tower layer needs of either limiter: waits that give a receipt, and dry runs.

use std::sync::Arc;
use std::time::Duration;

use super::store::RedisStore;
use super::terms::Terms;
use crate::plan::{Balances, Receipt};
use crate::units::Timestamp;

/// One request's key, with the limiter and the quotas that decide on it.
pub(crate) struct LayerKey<'a> {
    pub(super) store: &'a RedisStore,
    pub(super) key: String,
    pub(super) terms: Arc<Terms>,
}

impl LayerKey<'_> {
    /// Takes `permits` if they are due within `max_wait`. Gives the receipt and the time waited.
    pub(crate) async fn acquire(self, permits: u64, max_wait: Duration) -> (Receipt, Duration) {
        let reply = self.store.acquire(self.key.as_bytes(), &self.terms, permits, max_wait).await;
        reply.into_receipt(&self.terms, permits)
    }

    /// Reserves as a waiter would, and gives the wait without sleeping through it.
    pub(crate) async fn rehearse(self, permits: u64, max_wait: Duration) -> (Receipt, Duration) {
        let reply = self.store.rehearse(self.key.as_bytes(), &self.terms, permits, max_wait).await;
        reply.into_receipt(&self.terms, permits)
    }

    /// Undoes a grant, as cancelling its receipt would.
    pub(crate) async fn give_back(self, permits: u64, paid_at: Timestamp, is_fallback: bool) {
        let (plan, balances) = (self.terms.plan.clone(), Balances::UNKNOWN);
        let receipt = Receipt { result: Ok(()), balances, plan, permits, paid_at, is_fallback };
        let _counted_in_failures =
            self.store.give_back(self.key.as_bytes(), &self.terms, &receipt, permits, 1).await;
    }
}
