//! What answers when the server does not.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::link::REST;
use super::reply::Reply;
use super::windows::WindowStarts;
use crate::clock::{Clock, DefaultClock};
use crate::error::{Denied, Reason, SetupError};
use crate::keyed::KeyedLimiter;
use crate::quota::{CENTURY, Policy, Quota};
use crate::sync::lock;
use crate::units::Timestamp;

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

/// A [`Fallback`] at work.
#[derive(Default)]
pub(super) struct StandIn {
    fallback: Fallback,
    pub(super) max_keys: Option<usize>,
    /// The local buckets from the first failure on, and when they will all be full again.
    local: Mutex<Option<(LocalBuckets, Instant)>>,
}

impl StandIn {
    pub(super) fn set_fallback(&mut self, fallback: Fallback) -> Result<(), SetupError> {
        if let Fallback::Local(quota) = fallback {
            quota.check_alone()?;
            quota.check_forgettable()?;
        }
        *self = Self { fallback, max_keys: self.max_keys, local: Mutex::default() };
        Ok(())
    }

    pub(super) async fn acquire(&self, key: &[u8], permits: u64, max_wait: Duration) -> Reply {
        let buckets = match self.buckets() {
            Ok(Some(buckets)) => buckets,
            without_buckets => return reply(without_buckets.map(|_| Duration::ZERO)),
        };
        let outcome = buckets.acquire_async_within(key, permits, max_wait).await;
        self.keep_until_full(&buckets, key, permits);
        reply(outcome.map_err(Denied::by_fallback))
    }

    /// [`acquire`](Self::acquire), but a request that would wait is charged at once.
    #[cfg(feature = "tower")]
    pub(super) async fn rehearse(&self, key: &[u8], permits: u64, max_wait: Duration) -> Reply {
        let tried = self.acquire(key, permits, Duration::ZERO).await;
        let not_yet = tried.outcome.err().filter(|denied| denied.reason() == Reason::NotYet);
        match not_yet.and_then(|denied| denied.retry_after()) {
            Some(wait) if wait <= max_wait => reply(self.charge(key, permits).map(|()| wait)),
            _ => tried,
        }
    }

    pub(super) fn charge(&self, key: &[u8], permits: u64) -> Result<(), Denied> {
        if let Some(buckets) = self.buckets()? {
            buckets.charge(key, permits).map_err(Denied::by_fallback)?;
            self.keep_until_full(&buckets, key, permits);
        }
        Ok(())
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
        let Some(buckets) = self.buckets_in_use() else { return };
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
        if let Some(buckets) = self.buckets_in_use() {
            buckets.reset(key);
        }
    }

    /// Frees the local buckets once they are all full, since no call comes to forget them while the
    /// server answers. Any sooner, and a server that comes and goes would refill them.
    pub(super) fn server_answered(&self) {
        if let Fallback::Local(_) = self.fallback
            && let Some(idle) = lock(&self.local).take_if(|(buckets, full)| {
                Arc::strong_count(buckets) == 1 && *full <= Instant::now()
            })
        {
            // Freeing a million keys would hold up the caller's thread.
            tokio::task::spawn_blocking(|| drop(idle));
        }
    }

    fn buckets_in_use(&self) -> Option<LocalBuckets> {
        lock(&self.local).as_ref().map(|(buckets, _)| Arc::clone(buckets))
    }

    /// `None` if everything is allowed.
    fn buckets(&self) -> Result<Option<LocalBuckets>, Denied> {
        let quota = match self.fallback {
            Fallback::Refuse => return Err(unavailable()),
            Fallback::Allow => return Ok(None),
            Fallback::Local(quota) => quota,
        };
        let mut local = lock(&self.local);
        let (buckets, _) = local.get_or_insert_with(|| {
            let buckets = KeyedLimiter::new(quota).expect("the quota was checked when it was set");
            let buckets = match self.max_keys {
                Some(max_keys) => buckets.with_max_keys(max_keys),
                None => buckets,
            };
            (Arc::new(buckets), Instant::now())
        });
        Ok(Some(Arc::clone(buckets)))
    }

    /// Notes when `key`, which has just taken `permits`, will be full. Any debt from before those
    /// is left out, as the buckets do not tell it.
    fn keep_until_full(&self, buckets: &LocalBuckets, key: &[u8], permits: u64) {
        let quota = buckets.quota();
        let short_permits = match buckets.available(key) {
            0 => quota.burst() + permits as f64,
            stored => quota.burst() - stored as f64,
        };
        // An unlimited quota gives NaN, and has nothing to keep.
        let seconds = (short_permits / quota.rate()).clamp(0.0, CENTURY.as_secs_f64());
        let mut refill = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        if quota.policy == Policy::FixedWindow {
            refill += quota.period;
        }
        if let Some((_, full)) = &mut *lock(&self.local) {
            *full = (Instant::now() + refill).max(*full);
        }
    }
}

fn reply(outcome: Result<Duration, Denied>) -> Reply {
    let is_fallback = outcome.err().is_none_or(|denied| denied.is_fallback());
    Reply { is_fallback, paid_at: DefaultClock::new().now(), ..Reply::new(outcome) }
}
