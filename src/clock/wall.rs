//! The wall time of one limiter, for its fixed windows.

// Relaxed throughout: each value stands alone, and any recent one gives a time that is right to a second.
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Clock;
use crate::units::Timestamp;

const SECOND_NANOS: u64 = 1_000_000_000;
/// A clock that goes back by no more than this has jittered, and is waited for. One that goes back further
/// is taken to have been wrong, and is followed.
pub(crate) const MAX_STEP_BACK: Duration = Duration::from_secs(3600);
/// Two readings of a clock are a moment apart, so an offset is kept until it is out by this much.
const OFFSET_TOLERANCE_NANOS: i64 = 1_000_000;

/// Reading the wall clock would double a check's cost. So a limiter adds an offset to its steady time,
/// and reads the wall clock only when that sum enters another second.
pub(crate) struct WallClock {
    offset_nanos: AtomicU64,
    /// The start of the latest second that the wall time has reached.
    second_nanos: AtomicU64,
}

#[derive(Clone, Copy)]
pub(crate) struct WallTime {
    pub(crate) now: Timestamp,
    /// `now`, unless the wall clock has stepped back. Then it is the latest second that was reached.
    pub(crate) latest: Timestamp,
}

impl WallClock {
    pub(crate) fn new(clock: &impl Clock) -> Self {
        let wall = Self { offset_nanos: 0.into(), second_nanos: 0.into() };
        wall.read_again(clock, clock.now());
        wall
    }

    /// The wall time at the steady time `now`, unless the wall clock is due to be read.
    #[inline]
    pub(crate) fn quick(&self, now: Timestamp) -> Option<Timestamp> {
        let nanos = now.as_nanos().wrapping_add(self.offset_nanos.load(Relaxed));
        (nanos.wrapping_sub(self.second_nanos.load(Relaxed)) < SECOND_NANOS)
            .then_some(Timestamp::from_nanos(nanos))
    }

    /// The wall time at the steady time `now`, which has just been read from `clock`.
    #[inline]
    pub(crate) fn at(&self, clock: &impl Clock, now: Timestamp) -> WallTime {
        self.quick(now)
            .map_or_else(|| self.read_again(clock, now), |now| WallTime { now, latest: now })
    }

    #[cold]
    fn read_again(&self, clock: &impl Clock, before: Timestamp) -> WallTime {
        // The wall clock was read between the two steady times, so the true offset lies between these.
        let (wall, after) = (clock.wall_time().as_nanos(), clock.now().as_nanos());
        let (least, most) = (wall.wrapping_sub(after), wall.wrapping_sub(before.as_nanos()));
        let mut offset_nanos = self.offset_nanos.load(Relaxed);
        let is_below = |a: u64, b: u64| (b.wrapping_sub(a) as i64) > OFFSET_TOLERANCE_NANOS;
        if (is_below(offset_nanos, least) && is_below(offset_nanos, most))
            || (is_below(least, offset_nanos) && is_below(most, offset_nanos))
        {
            offset_nanos = least;
            self.offset_nanos.store(least, Relaxed);
        }

        let now = Timestamp::from_nanos(before.as_nanos().wrapping_add(offset_nanos));
        let second_nanos = now.as_nanos() - now.as_nanos() % SECOND_NANOS;
        let latest = Timestamp::from_nanos(self.second_nanos.fetch_max(second_nanos, Relaxed));
        if now.until(latest) > MAX_STEP_BACK {
            self.second_nanos.store(second_nanos, Relaxed);
            return WallTime { now, latest: now };
        }
        WallTime { now, latest: latest.max(now) }
    }
}
