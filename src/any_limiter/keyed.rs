//! `KeyedLimiter` and `PlanLimiter`.

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Limiter;
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::{KeyedLimiter, PlanLimiter};
use crate::plan::{Plan, Receipt};
use crate::queue::WaitOptions;

impl<K, C: Clock, S> Limiter<K> for KeyedLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    async fn spend_async(&self, key: &K, cost: u64, options: WaitOptions) -> Receipt {
        self.key(key).spend_async(cost, options).await
    }

    async fn settle_async(&self, key: &K, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        self.key(key).settle(&receipt, cost, 0)
    }

    async fn cancel_async(&self, key: &K, receipt: Receipt) -> Result<(), Denied> {
        self.key(key).settle(&receipt, 0, 1)
    }

    async fn pause_for_async(&self, key: &K, pause: Duration) -> Result<(), Denied> {
        self.pause_for(key, pause)
    }

    async fn resume_async(&self, key: &K) -> Result<(), Denied> {
        self.resume(key);
        Ok(())
    }

    #[inline]
    fn spend_now(&self, key: &K, cost: u64, max_wait: Duration) -> Option<Receipt> {
        self.key(key).spend_now(cost, max_wait)
    }

    #[inline]
    fn check_now(&self, key: &K, cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, cost))
    }

    async fn rehearse_async(&self, key: &K, cost: u64, options: WaitOptions) -> Receipt {
        self.key(key).rehearse(cost, options.max_wait())
    }
}

impl<K, C: Clock, S> Limiter<(K, Plan)> for PlanLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    async fn spend_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        options: WaitOptions,
    ) -> Receipt {
        self.spend_async_with(key, plan, cost, options).await
    }

    async fn settle_async(
        &self,
        (key, _): &(K, Plan),
        receipt: Receipt,
        cost: u64,
    ) -> Result<(), Denied> {
        self.settle(key, receipt, cost)
    }

    async fn cancel_async(&self, (key, _): &(K, Plan), receipt: Receipt) -> Result<(), Denied> {
        self.cancel(key, receipt);
        Ok(())
    }

    async fn pause_for_async(&self, (key, _): &(K, Plan), pause: Duration) -> Result<(), Denied> {
        self.pause_for(key, pause)
    }

    async fn resume_async(&self, (key, _): &(K, Plan)) -> Result<(), Denied> {
        self.resume(key);
        Ok(())
    }

    #[inline]
    fn spend_now(&self, (key, plan): &(K, Plan), cost: u64, max_wait: Duration) -> Option<Receipt> {
        self.key(key, plan).spend_now(cost, max_wait)
    }

    #[inline]
    fn check_now(&self, (key, plan): &(K, Plan), cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, plan, cost))
    }

    async fn rehearse_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        options: WaitOptions,
    ) -> Receipt {
        self.key(key, plan).rehearse(cost, options.max_wait())
    }

    fn shown_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
