//! What a limiter keeps beside its word, under the lock that changes take.

use crate::arithmetic::{Rules, State};
use crate::atomic::RulesWriter;
use crate::clock::{Clock, Ticks};
use crate::quota::{CENTURY, Quota};

/// What the current rules were made from.
pub(super) struct RulesSource {
    pub(super) quota: Quota,
    pub(super) writer: RulesWriter,
    /// The part of the burst that is set aside for handles.
    pub(super) lent_permits: u64,
    /// The end of the latest pause.
    pub(super) resume_tick: Option<u64>,
    pub(super) kept: Kept,
}

/// What the last change of quota left over, because the word could not hold it.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept {
    /// Under `unlimited` or a rate of zero, the count of the last quota that had one. It goes on draining.
    pub(super) dormant: Option<(Rules, State)>,
    /// See [`Converted`](crate::arithmetic::Converted). The excess belongs to the window that began at `window_units`.
    pub(super) held_tick: u64,
    pub(super) excess_permits: u64,
    pub(super) window_units: u128,
}

impl RulesSource {
    pub(super) fn new(quota: Quota, writer: RulesWriter) -> Self {
        Self { quota, writer, lent_permits: 0, resume_tick: None, kept: Kept::default() }
    }
}

/// The rules for `quota` on `clock`, while handles have `lent_permits` of its burst.
pub(super) fn rules_on<C: Clock>(clock: &C, quota: &Quota, lent_permits: u64) -> Rules {
    Rules::new(quota, clock.tick_length(), C::DEFAULT_SLACK.min(CENTURY), lent_permits)
}
