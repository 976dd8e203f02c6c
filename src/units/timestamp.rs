use core::time::Duration;

/// A moment, as nanoseconds from an origin of the caller's choice, such as the Unix epoch or the
/// start of a program. It comes from a clock's `now`, or from data that carries its own time.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::Timestamp;
///
/// assert_eq!(Timestamp::from(Duration::from_micros(2)), Timestamp::from_nanos(2000));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The moment `nanos` after the origin.
    #[inline]
    #[must_use]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// The nanoseconds since the origin.
    #[inline]
    #[must_use]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The moment `wait` later, or the last that there is.
    #[inline]
    pub(crate) fn after(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(Self::from(wait).0))
    }

    /// How long it is from this moment to `later`; zero if that is not later.
    pub(crate) fn until(self, later: Self) -> Duration {
        Duration::from_nanos(later.0.saturating_sub(self.0))
    }
}

/// The moment that long after the origin. The range ends after 584 years.
impl From<Duration> for Timestamp {
    #[inline]
    fn from(since_origin: Duration) -> Self {
        Self(u64::try_from(since_origin.as_nanos()).unwrap_or(u64::MAX))
    }
}
