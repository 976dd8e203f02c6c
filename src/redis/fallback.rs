//! What answers when the server does not.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::link::REST;
use super::reply::Reply;
use super::windows::WindowStarts;
use crate::clock::{Clock, DefaultClock};
use crate::error::{Denied, Reason, SetupError};
use crate::keyed::KeyedLimiter;
use crate::quota::{Policy, Quota};
use crate::sync::lock;
use crate::units::Timestamp;

/// The least time between two sweeps of the local buckets while the server answers.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn unavailable() -> Denied {
    Denied::new(Reason::Unavailable, Some(REST))
}

/// What answers a call when the server fails, or does not answer by the deadline.
///
/// It stands in for tries, waits, `charge`, `refund` and `available`. The server never hears what it
/// granted or charged. `reset`, `pause_for` and `balances` fail instead.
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

type LocalBuckets = Arc<KeyedLimiter<Vec<u8>>>;

/// Answers in place of the server, as its [`Fallback`] says.
#[derive(Default)]
pub(super) struct StandIn {
    fallback: Fallback,
    pub(super) max_keys: Option<usize>,
    /// The buckets of [`Fallback::Local`], from the first failure on.
    local: OnceLock<LocalBuckets>,
    last_sweep: Mutex<Option<Instant>>,
}

impl StandIn {
    pub(super) fn set_fallback(&mut self, fallback: Fallback) -> Result<(), SetupError> {
        if let Fallback::Local(quota) = fallback {
            quota.check_alone()?;
            quota.check_forgettable()?;
        }
        *self = Self { fallback, max_keys: self.max_keys, ..Self::default() };
        Ok(())
    }

    pub(super) async fn acquire(&self, key: &[u8], permits: u64, max_wait: Duration) -> Reply {
        // Read first: a time after the grant might lie in a later window than the one that paid.
        let asked_at = DefaultClock::new().now();
        let outcome = match self.buckets() {
            Ok(Some(buckets)) => (buckets.acquire_async_within(key, permits, max_wait).await)
                .map_err(Denied::by_fallback),
            without_buckets => without_buckets.map(|_| Duration::ZERO),
        };
        reply(outcome, asked_at)
    }

    /// [`acquire`](Self::acquire), but a request that would wait is charged at once.
    #[cfg(feature = "tower")]
    pub(super) async fn rehearse(&self, key: &[u8], permits: u64, max_wait: Duration) -> Reply {
        let tried = self.acquire(key, permits, Duration::ZERO).await;
        let not_yet = tried.outcome.err().filter(|denied| denied.reason() == Reason::NotYet);
        match not_yet.and_then(|denied| denied.retry_after()) {
            Some(wait) if wait <= max_wait => {
                reply(self.charge(key, permits).map(|()| wait), tried.paid_at)
            }
            _ => tried,
        }
    }

    pub(super) fn charge(&self, key: &[u8], permits: u64) -> Result<(), Denied> {
        let Some(buckets) = self.buckets()? else { return Ok(()) };
        buckets.charge(key, permits).map_err(Denied::by_fallback)
    }

    pub(super) fn refund(&self, key: &[u8], permits: u64) -> Result<(), Denied> {
        if let Some(buckets) = self.buckets()? {
            buckets.refund(key, permits);
        }
        Ok(())
    }

    pub(super) fn available(&self, key: &[u8]) -> Result<u64, Denied> {
        Ok(self.buckets()?.map_or(u64::MAX, |buckets| buckets.available(key)))
    }

    /// Gives back permits that the fallback granted, unless the fixed window that paid is over.
    pub(super) fn give_back(&self, key: &[u8], permits: u64, paid_at: Timestamp) {
        let Some(buckets) = self.local.get() else { return };
        let quota = buckets.quota();
        let window_at =
            |time: Timestamp| WindowStarts::of(&quota).window_at((time.as_nanos() / 1000) as f64);
        if quota.policy != Policy::FixedWindow
            || window_at(paid_at) >= window_at(DefaultClock::new().now())
        {
            buckets.refund(key, permits);
        }
    }

    pub(super) fn pause(&self, key: &[u8], pause: Duration) {
        if let Ok(Some(buckets)) = self.buckets() {
            let _the_call_fails_anyway = buckets.pause_for(key, pause);
        }
    }

    pub(super) fn reset(&self, key: &[u8]) {
        if let Some(buckets) = self.local.get() {
            buckets.reset(key);
        }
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
    fn buckets(&self) -> Result<Option<&LocalBuckets>, Denied> {
        let quota = match self.fallback {
            Fallback::Refuse => return Err(unavailable()),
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

fn reply(outcome: Result<Duration, Denied>, asked_at: Timestamp) -> Reply {
    let is_fallback = outcome.err().is_none_or(|denied| denied.is_fallback());
    let paid_at = asked_at.after(outcome.unwrap_or_default());
    Reply { is_fallback, paid_at, ..Reply::new(outcome) }
}
