//! What a reading says to a request that waits in a queue.

use core::time::Duration;

use super::reading::MAX_AHEAD_UNITS;
use super::saturation::saturate;
use super::{Reading, State};
use crate::demand::Forecast;
use crate::error::{Denied, Reason};

impl Reading<'_> {
    /// When `permits` should be due, behind `ahead_permits`. They must be no more than the largest request.
    pub(crate) fn forecast(&self, ahead_permits: u128, permits: u64) -> Forecast {
        let most_ahead = MAX_AHEAD_UNITS / self.rules.permit_units().max(1);
        let behind = self.resumed().charged(saturate(ahead_permits).min(most_ahead));
        let wait = behind.duration_until(behind.decide(permits).0);
        let not_yet = Denied::new(Reason::NotYet, Some(wait).filter(|wait| *wait < Duration::MAX));
        // A waiter reserves nothing, so the horizon can refuse it only when it is due.
        let is_final = |denied: &Denied| denied.reason() == Reason::QueueFull || wait.is_zero();
        let no_room = behind.take_resumed(permits, Duration::MAX).err();
        Forecast {
            not_yet: (!wait.is_zero()).then_some(not_yet),
            no_room: no_room.filter(is_final),
            window_wait: if self.rules.window.is_some() { wait } else { Duration::ZERO },
            stale_after: None,
        }
    }

    /// Takes `permits` if they are there now, and charges them as of `dated_back` ago. A caller who has been
    /// waiting that long then loses nothing to a late timer.
    #[inline]
    pub(crate) fn take_dated(&self, permits: u64, dated_back: Duration) -> Result<State, Denied> {
        let state = self.take(permits, Duration::ZERO)?.state;
        // Leased permits may have been taken a moment ago, and a window's must count in the present one.
        if dated_back.is_zero() || self.found.lease_left.is_some() || self.rules.window.is_some() {
            return Ok(state);
        }
        let permits = self.rules.permits_for(permits);
        let since_tick = self.tick.saturating_sub(self.rules.tick_length.ticks(dated_back));
        Ok(self
            .rules
            .read(self.found, since_tick.max(self.rules.resume_tick))
            .charged(permits)
            .settled())
    }
}
