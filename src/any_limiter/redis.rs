//! The limiters on Redis. A key becomes text before any `await`, so the key need not be `Sync`.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use super::Limiter;
use crate::error::Denied;
use crate::plan::{Plan, Receipt};
use crate::queue::WaitOptions;
use crate::redis::{RedisLimiter, RedisPlanLimiter};

impl<K: Display> Limiter<K> for RedisLimiter {
    fn spend_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send {
        self.key(key.to_string()).spend(cost, Some(options))
    }

    fn settle_async(
        &self,
        key: &K,
        receipt: Receipt,
        cost: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.key(key.to_string()).settle(receipt, cost, 0)
    }

    fn cancel_async(
        &self,
        key: &K,
        receipt: Receipt,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.settle_async(key, receipt, 0)
    }

    fn pause_for_async(
        &self,
        key: &K,
        pause: Duration,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.pause_for(key.to_string(), pause)
    }

    fn resume_async(&self, key: &K) -> impl Future<Output = Result<(), Denied>> + Send {
        self.resume(key.to_string())
    }

    fn rehearse_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send {
        self.key(key.to_string()).rehearse(cost, options.max_wait())
    }
}

impl<K: Display + 'static> Limiter<(K, Plan)> for RedisPlanLimiter {
    fn spend_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send {
        self.spend_async_with(key.to_string(), plan, cost, options)
    }

    fn settle_async(
        &self,
        (key, _): &(K, Plan),
        receipt: Receipt,
        cost: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.settle(key.to_string(), receipt, cost)
    }

    fn cancel_async(
        &self,
        (key, _): &(K, Plan),
        receipt: Receipt,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.cancel(key.to_string(), receipt)
    }

    fn pause_for_async(
        &self,
        (key, _): &(K, Plan),
        pause: Duration,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.pause_for(key.to_string(), pause)
    }

    fn resume_async(
        &self,
        (key, _): &(K, Plan),
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        self.resume(key.to_string())
    }

    fn rehearse_async(
        &self,
        (key, plan): &(K, Plan),
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send {
        self.key(key.to_string(), plan).rehearse(cost, options.max_wait())
    }

    fn shown_key((key, _): &(K, Plan)) -> &dyn Any {
        key
    }
}
