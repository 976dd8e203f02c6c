//! What this instance remembers about keys, so that it need not ask the server each time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::script::{Reply, Request, Standing};
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::plan::Plan;
use crate::quota::Quota;
use crate::sync::lock;

/// Keys past this many are not remembered, and each of their calls goes to the server.
const MAX_KEYS: usize = 16_384;
/// Nothing is refused from memory for longer, since another instance may have reset the key or
/// given permits back.
pub(super) const MAX_MEMORY: Duration = Duration::from_secs(3);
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
    refusal: Option<Refusal>,
    /// No batch is fetched before this, because the server could not fill one yet under this quota.
    next_fetch: Option<(Instant, Quota)>,
    /// When the last fetch was sent, and when the last one failed.
    fetch_sent: Option<Instant>,
    fetch_failed: Option<Instant>,
}

/// The server's last refusal.
struct Refusal {
    plan: Plan,
    permits: u64,
    denied: Denied,
    standings: Vec<Option<Standing>>,
    heard: Instant,
}

/// A caller's claim on the next fetch, which keeps later callers from taking its share.
pub(super) struct Claim<'a> {
    cached: &'a CachedKey,
    permits: u64,
    batch_permits: u64,
    made: Instant,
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
    ) -> Option<Reply> {
        let mut known = lock(&self.known);
        // A call on other terms moves the key to them, and what the server said no longer holds.
        known.refusal.take_if(|refusal| refusal.plan != terms.plan);
        let spoken_for = if claimed_at.is_some() { 0 } else { known.claimed_permits };
        if let Some((held, lapses)) = &mut known.batch
            && now < *lapses
            && held.saturating_sub(spoken_for) >= request.permits
        {
            *held -= request.permits;
            return Some(Reply::GRANT);
        }
        let refusal =
            known.refusal.as_ref().and_then(|refusal| refusal.repeat(terms, request, now));
        // A fetch that came back short refuses all who were waiting for it, however soon the next is.
        let until_fetch = (known.next_fetch)
            .filter(|(next, _)| request.max_wait.is_zero() && claimed_at.unwrap_or(now) < *next)
            .filter(|(_, quota)| *quota == terms.quota())
            .map(|(next, _)| (next - now).max(Duration::from_micros(1)));
        let refused_for = refusal.as_ref().and_then(|reply| reply.outcome.err()?.retry_after());
        if until_fetch > refused_for {
            return Some(Reply::refusal(Denied::new(Reason::NotYet, until_fetch)));
        }
        refusal
    }

    /// Keeps a refusal. A grant ends the last one, whose wait it has made too short.
    pub(super) fn remember(&self, terms: &Terms, permits: u64, reply: &Reply, now: Instant) {
        lock(&self.known).refusal = reply.outcome.err().map(|denied| Refusal {
            plan: terms.plan.clone(),
            permits,
            denied,
            standings: reply.standings.clone(),
            heard: now,
        });
    }

    /// For when this instance has changed the key, so that what the server said no longer holds.
    pub(super) fn forget_refusal(&self) {
        let mut known = lock(&self.known);
        (known.refusal, known.next_fetch) = (None, None);
    }

    /// The permits of the batch that nobody has claimed.
    pub(super) fn spare_permits(&self, now: Instant) -> u64 {
        lock(&self.known).spare_permits(now)
    }

    /// Takes as many of `permits` as the batch can spare, and says how many that is.
    pub(super) fn spend_spare(&self, permits: u64, now: Instant) -> u64 {
        let mut known = lock(&self.known);
        let spent = permits.min(known.spare_permits(now));
        known.batch = known.batch.map(|(held, lapses)| (held - spent, lapses));
        spent
    }

    pub(super) fn claim(&self, permits: u64, batch_permits: u64) -> Claim<'_> {
        let mut known = lock(&self.known);
        known.claimed_permits += permits;
        Claim { cached: self, permits, batch_permits, made: Instant::now() }
    }

    pub(super) fn fetch_failed(&self) {
        lock(&self.known).fetch_failed = Some(Instant::now());
    }

    /// Adds a fetch to what is left, which all lapses together.
    pub(super) fn fetched(
        &self,
        permits: u64,
        lapses: Instant,
        next_fetch: Option<(Instant, Quota)>,
        now: Instant,
    ) {
        let mut known = lock(&self.known);
        if permits > 0 {
            known.batch = Some((known.held_permits(now) + permits, lapses));
        }
        known.next_fetch = next_fetch;
    }
}

impl Refusal {
    /// The refusal that the server would give `request` now, if that follows from this one.
    fn repeat(&self, terms: &Terms, request: Request, now: Instant) -> Option<Reply> {
        if now >= self.forgotten() {
            return None;
        }
        // Others can only have taken more since, so the true wait is no shorter than this.
        let age = now - self.heard;
        let wait = (self.denied.retry_after()?.saturating_sub(age))
            .saturating_add(terms.upfront_time(request.permits.saturating_sub(self.permits))?)
            .saturating_sub(terms.upfront_time(self.permits.saturating_sub(request.permits))?);
        let stands = match self.denied.reason() {
            Reason::NotYet => wait > request.max_wait,
            _ => request.permits >= self.permits,
        };
        // A quota that has earned a permit since may have earned any number.
        let aged = |(left, until_more): Standing| match until_more {
            Duration::ZERO => Some((left, until_more)),
            _ => (until_more > age).then(|| (left, until_more - age)),
        };
        let denied = Denied::new(self.denied.reason(), Some(wait));
        stands.then(|| Reply {
            standings: self.standings.iter().map(|standing| standing.and_then(aged)).collect(),
            ..Reply::refusal(terms.blame(denied, self.denied.quota_index().unwrap_or(0)))
        })
    }

    fn forgotten(&self) -> Instant {
        self.heard + self.denied.retry_after().unwrap_or_default().min(MAX_MEMORY)
    }
}

impl Claim<'_> {
    /// What to fetch beside this caller's own permits, and whether the server was short last time.
    pub(super) fn start_fetch(&self) -> (u64, bool) {
        let (mut known, now) = (lock(&self.cached.known), Instant::now());
        known.fetch_sent = Some(now);
        let wanted = self.batch_permits + known.claimed_permits - self.permits;
        (wanted.saturating_sub(known.held_permits(now)), known.next_fetch.is_some())
    }

    /// Whether a fetch has been sent that asks for this caller's permits too.
    pub(super) fn is_being_fetched(&self) -> bool {
        lock(&self.cached.known).fetch_sent >= Some(self.made)
    }

    /// Whether the server has failed a fetch that this caller was waiting for.
    pub(super) fn has_failed(&self) -> bool {
        lock(&self.cached.known).fetch_failed > Some(self.made)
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

    fn spare_permits(&self, now: Instant) -> u64 {
        self.held_permits(now).saturating_sub(self.claimed_permits)
    }

    fn matters(&self, now: Instant) -> bool {
        let ends = [
            self.batch.map(|(_, lapses)| lapses),
            self.refusal.as_ref().map(Refusal::forgotten),
            self.next_fetch.map(|(next, _)| next),
        ];
        ends.into_iter().flatten().any(|end| now < end)
    }
}
