//! A plan limiter's view of its clock.

use std::time::Duration;

use crate::clock::{Clock, Sleep};
use crate::units::Timestamp;

/// A clock whose ticks are its timestamps, which is what bare buckets take.
#[derive(Clone, Debug)]
pub(crate) struct InNanos<C>(pub(super) C);

impl<C: Clock> Clock for InNanos<C> {
    const KEY_GRACE: Duration = C::KEY_GRACE;

    #[inline]
    fn now(&self) -> Timestamp {
        self.0.now()
    }

    fn sleep_until_async(&self, deadline: Timestamp) -> Option<Sleep> {
        self.0.sleep_until_async(deadline)
    }
}
