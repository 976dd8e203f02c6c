//! A count, and the time at which counts are read.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::arithmetic::Rules;
use crate::bucket::PreparedQuota;
use crate::plan::CountId;
use crate::units::Timestamp;

/// One moment, by the two clocks that quotas follow.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    /// For steady quotas and pauses.
    pub(crate) steady: Timestamp,
    /// For fixed windows.
    pub(crate) wall: Timestamp,
    /// How much longer `wall` will stand still, because the wall clock has stepped back.
    pub(crate) wall_lag: Duration,
}

#[derive(Clone)]
pub(crate) struct Count {
    pub(crate) id: CountId,
    /// The quota whose rate drains a steady count, or whose calendar and allowance a window has.
    pub(crate) quota: Arc<PreparedQuota>,
    pub(crate) tally: Tally,
    /// What a change of rate rounded off a steady count, in 2⁻⁶⁴ of a unit. The next change adds it back,
    /// so that going to and fro neither mints nor loses anything.
    pub(crate) fraction: u64,
    /// Tells this count from those before and after it, and from other keys' counts. Receipts name it.
    pub(crate) serial: u32,
}

/// The part of a count that each grant changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    /// For a steady count, the time of its last payment. For a window, the wall time at which it ends.
    pub(crate) at: Timestamp,
    /// For a steady count, its deficit at that time, in its quota's units. For a window, the permits used.
    pub(crate) amount: u64,
}

impl Now {
    /// The moment `at`, on a clock whose wall time is its only time.
    pub(crate) fn at(at: Timestamp) -> Self {
        Self { steady: at, wall: at, wall_lag: Duration::ZERO }
    }

    /// What the wall clock will read at the steady time `at`, or did. The last timestamp stays the last.
    pub(crate) fn wall_at(self, at: Timestamp) -> Timestamp {
        shifted(at, self.steady, self.wall)
    }

    /// The inverse of [`Self::wall_at`].
    pub(crate) fn steady_at(self, wall: Timestamp) -> Timestamp {
        shifted(wall, self.wall, self.steady)
    }

    /// How long it is until the wall clock reads `wall`; zero if it has.
    pub(crate) fn until_wall(self, wall: Timestamp) -> Duration {
        if wall > self.wall { self.wall.until(wall) + self.wall_lag } else { Duration::ZERO }
    }
}

impl Count {
    /// A count that begins now. It follows `before`, if the key had a count in this place.
    pub(super) fn begin(
        id: CountId,
        quota: &Arc<PreparedQuota>,
        tally: Tally,
        before: Option<&Self>,
    ) -> Self {
        /// 2³² over the golden ratio. Its multiples lie far apart, which leaves each room to count up.
        const SERIAL_STEP: u32 = 0x9e37_79b9;
        static LAST_SERIAL: AtomicU32 = AtomicU32::new(SERIAL_STEP);
        // Relaxed: the serials need only differ.
        let new_serial = || LAST_SERIAL.fetch_add(SERIAL_STEP, Relaxed);
        let serial = before.map_or_else(new_serial, |before| before.serial.wrapping_add(1));
        Self { id, quota: Arc::clone(quota), tally, fraction: 0, serial }
    }

    /// The permits that are used, rounded up. A steady count drains at its own rate.
    pub(crate) fn used(&self, now: Now) -> u64 {
        match self.id.is_window {
            true => self.rolled_to(now.wall).amount,
            false => self.read(now.steady).deficit_in(1),
        }
    }

    /// Whether this is the count that a caller under `quota` pays into, if that quota has `id`.
    pub(super) fn is_own(&self, id: CountId, quota: &PreparedQuota) -> bool {
        self.id == id && self.has_calendar_of(quota)
    }
}

impl Tally {
    /// The wall time from which the count is empty.
    pub(crate) fn empty_at(self, rules: &Rules, now: Now) -> Timestamp {
        let drained_at = || self.at.after(rules.wait(self.at.as_nanos(), self.amount).duration());
        rules.window.map_or_else(|| now.wall_at(drained_at()), |window| self.falls_to(&window, 0))
    }
}

/// A row of usage may hold any number, so a sum of counts stops at the largest.
pub(super) fn total(permits: impl Iterator<Item = u64>) -> u64 {
    permits.fold(0, u64::saturating_add)
}

pub(super) fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    Timestamp::from_nanos(time.as_nanos().saturating_sub(by.as_nanos() as u64))
}

/// `time` on a clock that reads `to` when the clock of `time` reads `from`.
fn shifted(time: Timestamp, from: Timestamp, to: Timestamp) -> Timestamp {
    let (nanos, by_nanos) = (time.as_nanos(), to.as_nanos().wrapping_sub(from.as_nanos()) as i64);
    let is_last = nanos == u64::MAX;
    if is_last { time } else { Timestamp::from_nanos(nanos.saturating_add_signed(by_nanos)) }
}

pub(super) fn just_before(time: Timestamp) -> Timestamp {
    earlier(time, Duration::from_nanos(1))
}
