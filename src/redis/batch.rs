//! Taking permits from the server ahead of their use.
//!
//! A *batch* is permits that the server has charged for and this instance holds. A *fetch* is a trip to
//! the server that refills the batch. A caller who finds the batch spent gets a *share* of the next
//! fetch, so that one trip serves all such callers.
//!
//! Take a batch size of 10, and three callers who each want 2. A finds no batch, and fetches 12. B and
//! C come meanwhile, and wait. When A's reply arrives, they take their 4 from the batch, which has 6 left.

use std::sync::Mutex;

use crate::error::Denied;
use crate::plan::Serials;
use crate::sync::lock;
use crate::units::Timestamp;

#[derive(Default)]
pub(super) struct Batch {
    pub(super) stock: Mutex<Stock>,
    /// Held during a fetch.
    pub(super) fetching: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Stock {
    pub(super) permits: u64,
    pub(super) lapses_at: Timestamp,
    /// Those of the last fetch.
    pub(super) serials: Serials,
    /// The sum of all shares, which later callers may not take.
    pub(super) shared_permits: u64,
    /// Set while permits are scarce: when the key will have earned a whole batch. Until then tries are refused.
    pub(super) next_fetch_at: Option<Timestamp>,
    /// How many fetches have been sent, and the number and the cause of the last that failed.
    pub(super) fetches: u64,
    pub(super) failure: Option<(u64, Denied)>,
}

pub(super) struct Share<'a> {
    batch: &'a Batch,
    cost: u64,
    batch_size: u64,
}

impl Batch {
    /// The permits that are nobody's share.
    pub(super) fn spare(&self, now: Timestamp) -> u64 {
        lock(&self.stock).spare(now)
    }

    /// Takes as many of `permits` as the batch can spare, and says how many that is.
    pub(super) fn spend_spare(&self, permits: u64, now: Timestamp) -> u64 {
        let mut stock = lock(&self.stock);
        let spent = permits.min(stock.spare(now));
        stock.permits -= spent;
        spent
    }

    pub(super) fn share(&self, cost: u64, batch_size: u64) -> Share<'_> {
        lock(&self.stock).shared_permits += cost;
        Share { batch: self, cost, batch_size }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut stock = lock(&self.batch.stock);
        stock.shared_permits -= self.cost;
        // What was fetched for a caller who has left must not make the batch larger.
        stock.permits = stock.permits.min(self.batch_size + stock.shared_permits);
    }
}

impl Stock {
    pub(super) fn held(&self, now: Timestamp) -> u64 {
        if now < self.lapses_at { self.permits } else { 0 }
    }

    pub(super) fn spare(&self, now: Timestamp) -> u64 {
        self.held(now).saturating_sub(self.shared_permits)
    }
}
