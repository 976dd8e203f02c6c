//! Fetching permits ahead of their use, with one trip for all the callers who find none.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::key_cache::{CachedKey, Claim, MAX_MEMORY};
use super::link::Deadline;
use super::script::{Reply, Request};
use super::store::Store;
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::quota::CENTURY;

/// A caller waits for one part in this many of the deadline for its trip to start.
const PATIENCE_PARTS: u32 = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Batching {
    most_permits: u64,
    life: Duration,
}

impl Batching {
    pub(super) fn new(permits: u64, life: Duration) -> Self {
        Self { most_permits: if life.is_zero() { 0 } else { permits }, life: life.min(CENTURY) }
    }

    /// The size of a batch under these terms.
    pub(super) fn permits(&self, terms: &Terms) -> u64 {
        match self.most_permits {
            0 => 0,
            most => most.min(terms.least_burst() / 2),
        }
    }
}

impl Store {
    /// [`take`](Self::take) for a try that found the batch spent.
    ///
    /// Time spent behind other callers is not the server's, so each trip gets a whole deadline.
    /// Otherwise a slow link would send callers to the fallback while the server is well.
    pub(super) async fn take_in_batch(
        &self,
        key: &[u8],
        cached: &CachedKey,
        terms: &Terms,
        request: Request,
        deadline: Deadline,
    ) -> Option<Reply> {
        let claim = cached.claim(request.permits, self.batching.permits(terms));
        // In a block, so that a caller who gives up also leaves the lock's queue.
        let fetching = {
            let mut locking = pin!(cached.fetching.lock());
            match timeout(deadline.span / PATIENCE_PARTS, &mut locking).await {
                Err(_) if claim.is_being_fetched() => timeout(deadline.span, locking).await.ok(),
                locked => locked.ok(),
            }
        };
        if let Some(reply) = cached.answer(terms, request, Instant::now(), Some(deadline.started)) {
            return Some(reply);
        }
        if claim.has_failed() {
            return None;
        }
        if fetching.is_some() {
            return self.fetch(key, cached, &claim, terms, request).await;
        }
        drop(claim);
        self.take(key, terms, request, self.start_deadline()).await
    }

    /// Takes the caller's permits, those of all who wait behind it, and a batch.
    async fn fetch(
        &self,
        key: &[u8],
        cached: &CachedKey,
        claim: &Claim<'_>,
        terms: &Terms,
        request: Request,
    ) -> Option<Reply> {
        let (batch_permits, was_scarce) = claim.start_fetch();
        let request = Request { batch_permits, ..request };
        let Some(reply) = self.take(key, terms, request, self.start_deadline()).await else {
            cached.fetch_failed();
            return None;
        };
        let (size, left) =
            (self.batching.permits(terms), reply.standing().map_or(0, |(left, _)| left));
        let is_scarce = match reply.outcome {
            Ok(_) => reply.batch_permits < batch_permits || (was_scarce && left < size),
            Err(denied) => denied.reason() == Reason::NotYet,
        };
        // Going back before the server has a whole batch would make a trip for every few permits.
        let until_batch = (terms.earning_time(size.saturating_sub(left)))
            .filter(|_| is_scarce)
            .map(|time| time.min(self.batching.life).min(MAX_MEMORY));
        let now = Instant::now();
        let next_fetch = until_batch.map(|time| (now + time, terms.quota()));
        cached.fetched(reply.batch_permits, now + self.batching.life, next_fetch, now);
        Some(match reply.outcome {
            Ok(_) => Reply::GRANT,
            Err(denied) => {
                Reply::refusal(Denied::new(denied.reason(), denied.retry_after().max(until_batch)))
            }
        })
    }
}
