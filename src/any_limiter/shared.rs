//! A limiter in an `Arc`.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::Limiter;
use crate::error::Denied;
use crate::plan::Receipt;
use crate::queue::WaitOptions;

impl<K, L: Limiter<K>> Limiter<K> for Arc<L> {
    fn spend_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send {
        L::spend_async(self, key, cost, options)
    }

    fn settle_async(
        &self,
        key: &K,
        receipt: Receipt,
        cost: u64,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        L::settle_async(self, key, receipt, cost)
    }

    fn cancel_async(
        &self,
        key: &K,
        receipt: Receipt,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        L::cancel_async(self, key, receipt)
    }

    fn pause_for_async(
        &self,
        key: &K,
        pause: Duration,
    ) -> impl Future<Output = Result<(), Denied>> + Send {
        L::pause_for_async(self, key, pause)
    }

    fn resume_async(&self, key: &K) -> impl Future<Output = Result<(), Denied>> + Send {
        L::resume_async(self, key)
    }

    #[inline]
    fn spend_now(&self, key: &K, cost: u64, max_wait: Duration) -> Option<Receipt> {
        L::spend_now(self, key, cost, max_wait)
    }

    #[inline]
    fn check_now(&self, key: &K, cost: u64) -> Option<Result<(), Denied>> {
        L::check_now(self, key, cost)
    }

    fn rehearse_async(
        &self,
        key: &K,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Receipt> + Send
    where
        K: Sync,
    {
        L::rehearse_async(self, key, cost, options)
    }

    fn shown_key(key: &K) -> &dyn Any
    where
        K: 'static,
    {
        L::shown_key(key)
    }
}
