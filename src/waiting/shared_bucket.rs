//! What reserving and queueing need of a limit, so that each is written once for every limiter.

use crate::arithmetic::{Reading, State};
use crate::clock::Clock;
use crate::error::Denied;

/// One bucket: a limiter's own, or a key's.
pub(crate) trait SharedBucket {
    type Clock: Clock;

    fn clock(&self) -> &Self::Clock;

    /// Runs `decide` on the current state, perhaps more than once, and stores the state that it
    /// returns, if any. Fails if `decide` does, or if there is nowhere to store that state.
    fn transact<T>(
        &self,
        decide: impl FnMut(&Reading<'_>) -> Result<(Option<State>, T), Denied>,
    ) -> Result<T, Denied>;

    /// Tells whoever is waiting to look again.
    fn wake_waiters(&self);

    fn add_charge(&self, permits: u64) -> Result<(), Denied> {
        match permits {
            0 => Ok(()),
            _ => self.transact(|reading| Ok((Some(reading.charge(permits)?), ()))),
        }
    }

    fn give_back(&self, permits: u64) {
        if permits > 0 && self.transact(|reading| Ok((Some(reading.refunded(permits)), ()))).is_ok()
        {
            self.wake_waiters();
        }
    }
}
