//! What this instance remembers about keys, so that it need not ask the server each time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::key_state::KeyState;
use super::reply::Reply;
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::plan::Plan;
use crate::quota::Quota;
use crate::sync::lock;
use crate::units::Timestamp;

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
    /// When the server was paid for the last fetch.
    batch_paid_at: Timestamp,
    /// What the callers who are waiting for a fetch have asked for.
    shared_permits: u64,
    refusal: Option<RememberedRefusal>,
    /// No batch is fetched before this, because the server could not fill one yet under this quota.
    next_fetch: Option<(Instant, Quota)>,
    /// When the last fetch was sent, and when the last one failed.
    fetch_sent: Option<Instant>,
    fetch_failed: Option<Instant>,
}

/// The key's state at the server's last refusal.
struct RememberedRefusal {
    plan: Plan,
    state: KeyState,
    heard: Instant,
    forgotten: Instant,
}

/// A caller's share of the next fetch, which later callers may not take.
pub(super) struct FetchShare<'a> {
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
    /// The answer, if what is known here settles it. A caller that has a share of the next fetch
    /// says since when.
    pub(super) fn answer(
        &self,
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        now: Instant,
        shared_since: Option<Instant>,
    ) -> Option<Reply> {
        let mut known = lock(&self.known);
        // A call on other terms moves the key to them, and what the server said no longer holds.
        known.refusal.take_if(|refusal| refusal.plan != terms.plan);
        let spoken_for = if shared_since.is_some() { 0 } else { known.shared_permits };
        if let Some((held, lapses)) = &mut known.batch
            && now < *lapses
            && held.saturating_sub(spoken_for) >= permits
        {
            *held -= permits;
            return Some(Reply { paid_at: known.batch_paid_at, ..Reply::new(Ok(Duration::ZERO)) });
        }
        let refusal = known
            .refusal
            .as_ref()
            .and_then(|refusal| refusal.repeat(terms, permits, max_wait, now));
        // A fetch that came back short refuses all who were waiting for it, however soon the next is.
        let until_fetch = (known.next_fetch)
            .filter(|(next, _)| max_wait.is_zero() && shared_since.unwrap_or(now) < *next)
            .filter(|(_, quota)| *quota == terms.quota())
            .map(|(next, _)| (next - now).max(Duration::from_micros(1)));
        let refused_for = refusal.as_ref().and_then(|reply| reply.outcome.err()?.retry_after());
        if until_fetch > refused_for {
            return Some(Reply::new(Err(Denied::new(Reason::NotYet, until_fetch))));
        }
        refusal
    }

    /// Keeps a refusal. A grant ends the last refusal, whose wait the grant has made too short.
    pub(super) fn remember(&self, terms: &Terms, reply: &Reply, now: Instant) {
        let retry_after = reply.outcome.err().and_then(|denied| denied.retry_after());
        lock(&self.known).refusal =
            retry_after.zip(reply.state.as_ref()).map(|(retry_after, state)| RememberedRefusal {
                plan: terms.plan.clone(),
                state: state.clone(),
                heard: now,
                forgotten: now + retry_after.min(MAX_MEMORY),
            });
    }

    /// For when this instance has changed the key, so that what the server said no longer holds.
    pub(super) fn forget_refusal(&self) {
        let mut known = lock(&self.known);
        (known.refusal, known.next_fetch) = (None, None);
    }

    /// The permits of the batch that are nobody's share.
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

    pub(super) fn share_next_fetch(&self, permits: u64, batch_permits: u64) -> FetchShare<'_> {
        let mut known = lock(&self.known);
        known.shared_permits += permits;
        FetchShare { cached: self, permits, batch_permits, made: Instant::now() }
    }

    pub(super) fn fetch_failed(&self) {
        lock(&self.known).fetch_failed = Some(Instant::now());
    }

    /// Adds a fetch to what is left, which all lapses together.
    pub(super) fn fetched(
        &self,
        fetch: &Reply,
        lapses: Instant,
        next_fetch: Option<(Instant, Quota)>,
        now: Instant,
    ) {
        let mut known = lock(&self.known);
        if fetch.batch_permits > 0 {
            known.batch = Some((known.held_permits(now) + fetch.batch_permits, lapses));
            known.batch_paid_at = fetch.paid_at;
        }
        known.next_fetch = next_fetch;
    }
}

impl RememberedRefusal {
    /// The refusal that the server would give now, if one follows from the remembered state. Other
    /// instances can only have taken more since, so the true wait is no shorter.
    fn repeat(
        &self,
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        now: Instant,
    ) -> Option<Reply> {
        if now >= self.forgotten {
            return None;
        }
        let state = self.state.clone().after(now - self.heard);
        let denied = state.quote(terms, permits, max_wait).err()?;
        Some(Reply::with_state(Err(denied), state))
    }
}

impl FetchShare<'_> {
    /// What to fetch beside this caller's own permits, and whether the server was short last time.
    pub(super) fn start_fetch(&self) -> (u64, bool) {
        let (mut known, now) = (lock(&self.cached.known), Instant::now());
        known.fetch_sent = Some(now);
        let wanted = self.batch_permits + known.shared_permits - self.permits;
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

impl Drop for FetchShare<'_> {
    fn drop(&mut self) {
        let mut known = lock(&self.cached.known);
        known.shared_permits -= self.permits;
        // What was fetched for a caller who has left must not make the batch larger.
        let most = self.batch_permits + known.shared_permits;
        known.batch = known.batch.map(|(held, lapses)| (held.min(most), lapses));
    }
}

impl Known {
    fn held_permits(&self, now: Instant) -> u64 {
        self.batch.filter(|(_, lapses)| now < *lapses).map_or(0, |(held, _)| held)
    }

    fn spare_permits(&self, now: Instant) -> u64 {
        self.held_permits(now).saturating_sub(self.shared_permits)
    }

    fn matters(&self, now: Instant) -> bool {
        let ends = [
            self.batch.map(|(_, lapses)| lapses),
            self.refusal.as_ref().map(|refusal| refusal.forgotten),
            self.next_fetch.map(|(next, _)| next),
        ];
        ends.into_iter().flatten().any(|end| now < end)
    }
}
