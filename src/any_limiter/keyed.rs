//! `KeyedLimiter`.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use super::Limiter;
use super::bucket::{receipt, reserve, settle, sight, spend};
use crate::clock::Clock;
use crate::error::Denied;
use crate::keyed::KeyedLimiter;
use crate::plan::Receipt;
use crate::waiting::WaitOptions;

impl<K, C: Clock, S> Limiter<K> for KeyedLimiter<K, C, S>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    S: BuildHasher + Send + Sync + 'static,
{
    async fn spend_async(&self, key: &K, cost: u64, options: WaitOptions) -> Receipt {
        spend(&self.bucket(key), || self.quota(), cost, options).await
    }

    async fn settle_async(&self, key: &K, receipt: Receipt, cost: u64) -> Result<(), Denied> {
        settle(&self.bucket(key), &receipt, cost)
    }

    async fn cancel_async(&self, key: &K, receipt: Receipt) -> Result<(), Denied> {
        settle(&self.bucket(key), &receipt, 0)
    }

    async fn pause_for_async(&self, key: &K, pause: Duration) -> Result<(), Denied> {
        self.pause_for(key, pause)
    }

    #[inline]
    fn spend_now(&self, key: &K, cost: u64, max_wait: Duration) -> Option<Receipt> {
        let (bucket, mut seen) = (self.bucket(key), None);
        match bucket.check_and_look(cost, |reading| seen = Some(sight(reading))) {
            Some(result) if result.is_ok() || max_wait.is_zero() => {
                Some(receipt(self.quota(), cost, result.map(|()| Duration::ZERO), seen))
            }
            _ => max_wait.is_zero().then(|| reserve(&bucket, self.quota(), cost, max_wait)),
        }
    }

    #[inline]
    fn check_now(&self, key: &K, cost: u64) -> Option<Result<(), Denied>> {
        Some(self.try_acquire_n(key, cost))
    }

    async fn rehearse_async(&self, key: &K, cost: u64, max_wait: Duration) -> Receipt {
        reserve(&self.bucket(key), self.quota(), cost, max_wait)
    }
}
