//! What this instance remembers about keys, so that it need not ask the server each time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::script::{Request, Terms};
use crate::error::{Denied, Reason};
use crate::sync::lock;

/// Keys past this many are not remembered, and each of their calls goes to the server.
const MAX_KEYS: usize = 16_384;
/// The least time between two searches for entries that have run out.
const TIDYING_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct KeyCache {
    by_key: HashMap<Box<[u8]>, Arc<CachedKey>>,
    tidied: Option<Instant>,
}

#[derive(Default)]
pub(super) struct CachedKey {
    known: Mutex<Known>,
    /// Held while fetching a batch, so that the callers who find none make one trip between them.
    pub(super) fetching: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    /// The permits left of a batch, and when they lapse.
    batch: Option<(u64, Instant)>,
    /// What the callers who are waiting for a fetch have asked for.
    claimed_permits: u64,
    /// The request that the server last refused, why, and until when.
    refusal: Option<(u64, Reason, Instant)>,
    /// No batch is fetched before this, because the server could not fill one yet.
    next_fetch: Option<Instant>,
}

/// A caller's claim on the next fetch, which keeps later callers from taking its share.
pub(super) struct Claim<'a> {
    cached: &'a CachedKey,
    permits: u64,
    batch_permits: u64,
}

impl KeyCache {
    pub(super) fn get(&self, key: &[u8]) -> Option<Arc<CachedKey>> {
        self.by_key.get(key).cloned()
    }

    pub(super) fn get_or_add(&mut self, key: &[u8], now: Instant) -> Option<Arc<CachedKey>> {
        if let Some(cached) = self.get(key) {
            return Some(cached);
        }
        if self.tidied.is_none_or(|tidied| now >= tidied + TIDYING_INTERVAL) {
            self.by_key.retain(|_, cached| {
                Arc::strong_count(cached) > 1 || lock(&cached.known).matters(now)
            });
            self.tidied = Some(now);
        }
        (self.by_key.len() < MAX_KEYS)
            .then(|| Arc::clone(self.by_key.entry(key.into()).or_default()))
    }
}

impl CachedKey {
    /// The answer, if what is known here settles it. A caller with a claim says since when.
    pub(super) fn answer(
        &self,
        terms: &Terms,
        request: Request,
        now: Instant,
        claimed_at: Option<Instant>,
    ) -> Option<Result<(), Denied>> {
        let mut known = lock(&self.known);
        let spoken_for = if claimed_at.is_some() { 0 } else { known.claimed_permits };
        if let Some((held, lapses)) = &mut known.batch
            && now < *lapses
            && held.saturating_sub(spoken_for) >= request.permits
        {
            *held -= request.permits;
            return Some(Ok(()));
        }
        // Others can only have taken more since, so the true wait is no shorter than this.
        let refusal = known.refusal.filter(|(.., until)| now < *until).and_then(
            |(refused, reason, until)| {
                let wait = (until - now)
                    .saturating_add(terms.upfront_time(request.permits.saturating_sub(refused)))
                    .saturating_sub(terms.upfront_time(refused.saturating_sub(request.permits)));
                let stands = if reason == Reason::NotYet {
                    wait > request.max_wait
                } else {
                    request.permits >= refused
                };
                stands.then_some((reason, wait))
            },
        );
        // A fetch that came back short refuses all who were waiting for it, however soon the next is.
        let until_fetch = (known.next_fetch)
            .filter(|next| request.max_wait.is_zero() && claimed_at.unwrap_or(now) < *next)
            .map_or(Duration::ZERO, |next| (next - now).max(Duration::from_micros(1)));
        let (reason, wait) = refusal.unwrap_or((Reason::NotYet, Duration::ZERO));
        let wait = wait.max(until_fetch);
        (!wait.is_zero()).then(|| Err(Denied::new(reason, Some(wait))))
    }

    pub(super) fn refused(&self, permits: u64, reason: Reason, until: Instant) {
        lock(&self.known).refusal = Some((permits, reason, until));
    }

    pub(super) fn claim(&self, permits: u64, batch_permits: u64) -> Claim<'_> {
        lock(&self.known).claimed_permits += permits;
        Claim { cached: self, permits, batch_permits }
    }

    /// Adds a fetch to what is left, which all lapses together.
    pub(super) fn fetched(
        &self,
        permits: u64,
        lapses: Instant,
        next_fetch: Option<Instant>,
        now: Instant,
    ) {
        let mut known = lock(&self.known);
        if permits > 0 {
            known.batch = Some((known.held_permits(now) + permits, lapses));
        }
        known.next_fetch = next_fetch;
    }
}

impl Claim<'_> {
    /// What to fetch beside this caller's own permits, and whether the server was short last time.
    pub(super) fn permits_to_fetch(&self, now: Instant) -> (u64, bool) {
        let known = lock(&self.cached.known);
        let wanted = self.batch_permits + known.claimed_permits - self.permits;
        (wanted.saturating_sub(known.held_permits(now)), known.next_fetch.is_some())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut known = lock(&self.cached.known);
        known.claimed_permits -= self.permits;
        // What was fetched for a caller who has left must not make the batch larger.
        let most = self.batch_permits + known.claimed_permits;
        known.batch = known.batch.map(|(held, lapses)| (held.min(most), lapses));
    }
}

impl Known {
    fn held_permits(&self, now: Instant) -> u64 {
        self.batch.filter(|(_, lapses)| now < *lapses).map_or(0, |(held, _)| held)
    }

    fn matters(&self, now: Instant) -> bool {
        let ends = [
            self.batch.map(|(_, lapses)| lapses),
            self.refusal.map(|(.., until)| until),
            self.next_fetch,
        ];
        ends.into_iter().flatten().any(|end| now < end)
    }
}
