//! Taking permits from the server ahead of their use.
//!
//! A *batch* is permits that the server has charged for and this instance holds. A *fetch* is a trip to
//! the server that refills the batch. A caller who finds the batch spent gets a *share* of the next
//! fetch, so that one trip serves all such callers.
//!
//! Take a batch size of 10, and three callers who each want 2. A finds no batch, and fetches 12. B and
//! C come meanwhile, and wait. When A's reply arrives, they take their 4 from the batch, which has 6 left.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::key_cache::{CachedKey, FetchShare, MAX_MEMORY};
use super::key_state::KeyState;
use super::keyspace::Keyspace;
use super::link::Deadline;
use super::reply::Reply;
use super::script::ScriptCall;
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::quota::CENTURY;

/// A caller waits a quarter of the deadline for an earlier fetch to end. Then it makes its own trip.
const PATIENCE_PARTS: u32 = 4;

/// A limiter's settings for batches. The default is to fetch none.
#[derive(Clone, Copy, Default)]
pub(super) struct Batching {
    most_permits: u64,
    life: Duration,
}

/// A try that found its key's batch spent.
pub(super) struct BatchTry<'a> {
    pub(super) keyspace: &'a Keyspace,
    pub(super) batching: Batching,
    pub(super) key: &'a [u8],
    pub(super) cached: &'a CachedKey,
    pub(super) terms: &'a Terms,
    pub(super) permits: u64,
    pub(super) deadline: Deadline,
}

impl Batching {
    pub(super) fn new(permits: u64, life: Duration) -> Self {
        Self { most_permits: if life.is_zero() { 0 } else { permits }, life: life.min(CENTURY) }
    }

    /// The size of a batch: what the user asked for, but at most half the burst.
    pub(super) fn permits(&self, terms: &Terms) -> u64 {
        match self.most_permits {
            0 => 0,
            most => most.min(terms.least_burst() / 2),
        }
    }
}

impl BatchTry<'_> {
    /// Fetches a batch, or shares in another caller's fetch. `None` if the server does not answer.
    pub(super) async fn take(self) -> Option<Reply> {
        let Self { cached, terms, permits, deadline, .. } = self;
        let share = cached.share_next_fetch(permits, self.batching.permits(terms));
        // The block drops `locking` after a time-out, which takes this caller out of the lock's queue.
        let fetching = {
            let mut locking = pin!(cached.fetching.lock());
            match timeout(deadline.span / PATIENCE_PARTS, &mut locking).await {
                Err(_) if share.is_being_fetched() => timeout(deadline.span, locking).await.ok(),
                locked => locked.ok(),
            }
        };
        let shared_since = Some(deadline.started);
        if let Some(reply) =
            cached.answer(terms, permits, Duration::ZERO, Instant::now(), shared_since)
        {
            return Some(reply);
        }
        if share.has_failed() {
            return None;
        }
        if fetching.is_some() {
            return self.fetch(&share).await;
        }
        drop(share);
        self.ask(0).await
    }

    /// Takes the caller's permits, those of all who wait behind the caller, and a batch.
    async fn fetch(&self, share: &FetchShare<'_>) -> Option<Reply> {
        let Self { cached, terms, batching, .. } = self;
        let (batch_permits, was_scarce) = share.start_fetch();
        let Some(reply) = self.ask(batch_permits).await else {
            cached.fetch_failed();
            return None;
        };
        let size = batching.permits(terms);
        let left =
            reply.state.as_ref().filter(|_| reply.outcome.is_ok()).map_or(0, KeyState::remaining);
        let is_scarce = match reply.outcome {
            Ok(_) => reply.batch_permits < batch_permits || (was_scarce && left < size),
            Err(denied) => denied.reason() == Reason::NotYet,
        };
        // While permits are scarce, the next fetch waits until the server has earned a whole batch.
        // Otherwise there would be a trip for every few permits.
        let until_batch = (terms.earning_time(size.saturating_sub(left)))
            .filter(|_| is_scarce)
            .map(|time| time.min(batching.life).min(MAX_MEMORY));
        let now = Instant::now();
        let next_fetch = until_batch.map(|time| (now + time, terms.quota()));
        cached.fetched(&reply, now + batching.life, next_fetch, now);
        let outcome = (reply.outcome)
            .map_err(|denied| Denied::new(denied.reason(), denied.retry_after().max(until_batch)));
        // The server's numbers leave the batch out, so they are not passed on.
        Some(Reply { outcome, state: None, ..reply })
    }

    /// Makes the trip, with a whole deadline however long the caller has waited for other callers'
    /// fetches. Otherwise a slow link would send callers to the fallback while the server is well.
    async fn ask(&self, batch_permits: u64) -> Option<Reply> {
        let call =
            ScriptCall::Take { permits: self.permits, max_wait: Duration::ZERO, batch_permits };
        self.keyspace.take(self.key, self.terms, call, Deadline::from_now(self.deadline.span)).await
    }
}
