//! What this instance remembers about keys, so that it need not ask the server each time.
//!
//! There are two such things: the server's last refusal, and the permits of a batch. `batch.rs`
//! explains batches, fetches and shares.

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
/// The longest time that a refusal is repeated from memory. Another instance may reset the key or give
/// permits back, and this instance would not hear of that.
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
    memory: Mutex<KeyMemory>,
    /// Held while fetching a batch, so that the callers who find none make one trip between them.
    pub(super) fetching: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct KeyMemory {
    /// The permits left of a batch, and when they lapse.
    batch: Option<(u64, Instant)>,
    /// When the server was paid for the last fetch.
    batch_paid_at: Timestamp,
    /// The sum of all shares: the permits that the callers who wait for a fetch have asked for.
    shared_permits: u64,
    refusal: Option<RememberedRefusal>,
    /// When the key will have earned a whole batch again, and the quota that this time assumes.
    /// Until that time, tries are refused without a fetch.
    next_fetch: Option<(Instant, Quota)>,
    /// When the last fetch was sent, and when the last one failed.
    fetch_sent: Option<Instant>,
    fetch_failed: Option<Instant>,
}

/// The key's state at the server's last refusal.
struct RememberedRefusal {
    plan: Plan,
    state: KeyState,
    /// When the refusal came, and when it is no longer to be repeated.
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
                Arc::strong_count(cached) > 1 || lock(&cached.memory).matters(now)
            });
            self.tidied = Some(now);
        }
        (self.by_key.len() < MAX_KEYS)
            .then(|| Arc::clone(self.by_key.entry(key.into()).or_default()))
    }
}

impl CachedKey {
    /// A grant from the batch or a refusal from memory. `None` if the server must be asked.
    ///
    /// `shared_since` is when the caller got a share of a fetch, if it has one. Only such a caller may
    /// take the permits that were fetched for the shares.
    pub(super) fn answer(
        &self,
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
        now: Instant,
        shared_since: Option<Instant>,
    ) -> Option<Reply> {
        let mut memory = lock(&self.memory);
        // A call with another plan moves the key to that plan, and the old refusal no longer holds.
        memory.refusal.take_if(|refusal| refusal.plan != terms.plan);
        let spoken_for = if shared_since.is_some() { 0 } else { memory.shared_permits };
        if let Some((held, lapses)) = &mut memory.batch
            && now < *lapses
            && held.saturating_sub(spoken_for) >= permits
        {
            *held -= permits;
            return Some(Reply { paid_at: memory.batch_paid_at, ..Reply::new(Ok(Duration::ZERO)) });
        }
        let refusal = memory
            .refusal
            .as_ref()
            .and_then(|refusal| refusal.repeat(terms, permits, max_wait, now));
        // If a fetch brought too few permits, all who were waiting for it are refused, even if the next
        // fetch is due by now. Otherwise they would each make a trip, one after another.
        let until_fetch = (memory.next_fetch)
            .filter(|(next, _)| max_wait.is_zero() && shared_since.unwrap_or(now) < *next)
            .filter(|(_, quota)| *quota == terms.quota())
            .map(|(next, _)| (next - now).max(Duration::from_micros(1)));
        let refused_for = refusal.as_ref().and_then(|reply| reply.outcome.err()?.retry_after());
        if until_fetch > refused_for {
            return Some(Reply::new(Err(Denied::new(Reason::NotYet, until_fetch))));
        }
        refusal
    }

    /// Remembers a refusal. After a grant the last refusal is forgotten, since its wait is now too short.
    pub(super) fn remember(&self, terms: &Terms, reply: &Reply, now: Instant) {
        let retry_after = reply.outcome.err().and_then(|denied| denied.retry_after());
        lock(&self.memory).refusal =
            retry_after.zip(reply.state.as_ref()).map(|(retry_after, state)| RememberedRefusal {
                plan: terms.plan.clone(),
                state: state.clone(),
                heard: now,
                forgotten: now + retry_after.min(MAX_MEMORY),
            });
    }

    /// For when this instance has changed the key, so that what the server said no longer holds.
    pub(super) fn forget_refusal(&self) {
        let mut memory = lock(&self.memory);
        (memory.refusal, memory.next_fetch) = (None, None);
    }

    /// The permits of the batch that are nobody's share.
    pub(super) fn spare_permits(&self, now: Instant) -> u64 {
        lock(&self.memory).spare_permits(now)
    }

    /// Takes as many of `permits` as the batch can spare, and says how many that is.
    pub(super) fn spend_spare(&self, permits: u64, now: Instant) -> u64 {
        let mut memory = lock(&self.memory);
        let spent = permits.min(memory.spare_permits(now));
        memory.batch = memory.batch.map(|(held, lapses)| (held - spent, lapses));
        spent
    }

    pub(super) fn share_next_fetch(&self, permits: u64, batch_permits: u64) -> FetchShare<'_> {
        let mut memory = lock(&self.memory);
        memory.shared_permits += permits;
        FetchShare { cached: self, permits, batch_permits, made: Instant::now() }
    }

    pub(super) fn fetch_failed(&self) {
        lock(&self.memory).fetch_failed = Some(Instant::now());
    }

    /// Adds the fetched permits to what is left of the batch. All of them then lapse at `lapses`.
    pub(super) fn fetched(
        &self,
        fetch: &Reply,
        lapses: Instant,
        next_fetch: Option<(Instant, Quota)>,
        now: Instant,
    ) {
        let mut memory = lock(&self.memory);
        if fetch.batch_permits > 0 {
            memory.batch = Some((memory.held_permits(now) + fetch.batch_permits, lapses));
            memory.batch_paid_at = fetch.paid_at;
        }
        memory.next_fetch = next_fetch;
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
    /// Notes that a fetch is being sent. Returns the permits to fetch beside this caller's own, and
    /// whether the server had too few for the last fetch.
    pub(super) fn start_fetch(&self) -> (u64, bool) {
        let (mut memory, now) = (lock(&self.cached.memory), Instant::now());
        memory.fetch_sent = Some(now);
        let wanted = self.batch_permits + memory.shared_permits - self.permits;
        (wanted.saturating_sub(memory.held_permits(now)), memory.next_fetch.is_some())
    }

    /// Whether a fetch has been sent that asks for this caller's permits too.
    pub(super) fn is_being_fetched(&self) -> bool {
        lock(&self.cached.memory).fetch_sent >= Some(self.made)
    }

    /// Whether the server has failed a fetch that this caller was waiting for.
    pub(super) fn has_failed(&self) -> bool {
        lock(&self.cached.memory).fetch_failed > Some(self.made)
    }
}

impl Drop for FetchShare<'_> {
    fn drop(&mut self) {
        let mut memory = lock(&self.cached.memory);
        memory.shared_permits -= self.permits;
        // What was fetched for a caller who has left must not make the batch larger.
        let most = self.batch_permits + memory.shared_permits;
        memory.batch = memory.batch.map(|(held, lapses)| (held.min(most), lapses));
    }
}

impl KeyMemory {
    fn held_permits(&self, now: Instant) -> u64 {
        self.batch.filter(|(_, lapses)| now < *lapses).map_or(0, |(held, _)| held)
    }

    fn spare_permits(&self, now: Instant) -> u64 {
        self.held_permits(now).saturating_sub(self.shared_permits)
    }

    /// Whether anything here could still answer a call.
    fn matters(&self, now: Instant) -> bool {
        let ends = [
            self.batch.map(|(_, lapses)| lapses),
            self.refusal.as_ref().map(|refusal| refusal.forgotten),
            self.next_fetch.map(|(next, _)| next),
        ];
        ends.into_iter().flatten().any(|end| now < end)
    }
}
