//! What answers when the server does not.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::link::REST;
use super::script::bare_receipt;
use crate::error::{Denied, Reason, SetupError};
use crate::keyed::KeyedLimiter;
use crate::plan::{Balances, Plan, Receipt};
use crate::queue::WaitOptions;
use crate::quota::Quota;
use crate::sync::lock;

/// The least time between two sweeps of the local buckets while the server answers.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// What answers a call when the server fails, or does not answer by the deadline.
///
/// It stands in for tries, waits, `charge` and `refund`, and settles its own receipts. The server never
/// hears what it granted or charged. Every other verb fails instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// Refuse, with [`Reason::Unavailable`].
    #[default]
    Refuse,
    /// Grant, as an unlimited quota would.
    Allow,
    /// Give each key this quota, in this process.
    Local(Quota),
}

type LocalBuckets = Arc<KeyedLimiter<String>>;

/// Answers in place of the server, as its [`Fallback`] says.
#[derive(Default)]
pub(super) struct StandIn {
    fallback: Fallback,
    max_keys: Option<usize>,
    /// The buckets of [`Fallback::Local`], from the first failure on.
    pub(super) local: OnceLock<LocalBuckets>,
    last_sweep: Mutex<Option<Instant>>,
}

impl StandIn {
    pub(super) fn with_fallback(&self, fallback: Fallback) -> Result<Arc<Self>, SetupError> {
        if let Fallback::Local(quota) = fallback {
            Plan::lone(quota)?;
        }
        Ok(Arc::new(Self { fallback, max_keys: self.max_keys, ..Self::default() }))
    }

    pub(super) fn with_max_keys(&self, max_keys: usize) -> Arc<Self> {
        Arc::new(Self { fallback: self.fallback, max_keys: Some(max_keys), ..Self::default() })
    }

    /// The local bucket's balance is left out of the receipt, since it says nothing of the caller's plan.
    pub(super) async fn spend(
        &self,
        key: &str,
        plan: &Plan,
        cost: u64,
        options: WaitOptions,
    ) -> Receipt {
        let receipt = match self.buckets() {
            Ok(Some(buckets)) => buckets.key(key).spend_async(cost, options).await,
            Ok(None) => bare_receipt(plan, cost, Ok(())),
            Err(unavailable) => return bare_receipt(plan, cost, Err(unavailable)),
        };
        let result = receipt.result.map_err(Denied::by_fallback);
        Receipt { result, balances: Balances::UNKNOWN, is_fallback: true, ..receipt }
    }

    pub(super) fn settle(&self, key: &str, receipt: &Receipt, cost: u64) -> Result<(), Denied> {
        let Some(buckets) = self.local.get() else { return Ok(()) };
        buckets.key(key).settle(receipt, cost, 0).map_err(Denied::by_fallback)
    }

    pub(super) fn charge(&self, key: &str, permits: u64) -> Result<(), Denied> {
        let Some(buckets) = self.buckets()? else { return Ok(()) };
        buckets.charge(key, permits).map_err(Denied::by_fallback)
    }

    pub(super) fn refund(&self, key: &str, permits: u64) -> Result<(), Denied> {
        if let Some(buckets) = self.buckets()? {
            buckets.refund(key, permits);
        }
        Ok(())
    }

    /// Forgets the local keys that are full again. A keyed limiter sweeps in the course of its own
    /// calls, but the local limiter gets no calls while the server answers.
    pub(super) fn server_answered(&self) {
        let Some(buckets) = self.local.get().filter(|buckets| !buckets.is_empty()) else { return };
        let (mut last_sweep, now) = (lock(&self.last_sweep), Instant::now());
        if last_sweep.is_none_or(|last| now >= last + SWEEP_INTERVAL) {
            *last_sweep = Some(now);
            // Freeing a million keys would hold up the caller's thread.
            let buckets = Arc::clone(buckets);
            tokio::task::spawn_blocking(move || buckets.sweep());
        }
    }

    /// The local buckets, `None` under [`Fallback::Allow`], or the refusal of [`Fallback::Refuse`].
    pub(super) fn buckets(&self) -> Result<Option<&LocalBuckets>, Denied> {
        let quota = match self.fallback {
            Fallback::Refuse => return Err(Denied::new(Reason::Unavailable, Some(REST))),
            Fallback::Allow => return Ok(None),
            Fallback::Local(quota) => quota,
        };
        Ok(Some(self.local.get_or_init(|| {
            let buckets = KeyedLimiter::new(quota).expect("the quota was checked when it was set");
            Arc::new(match self.max_keys {
                Some(max_keys) => buckets.with_max_keys(max_keys),
                None => buckets,
            })
        })))
    }
}
