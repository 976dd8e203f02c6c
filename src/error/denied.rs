//! The answer to a request that is not granted.

use core::error::Error;
use core::fmt;
use core::time::Duration;

use crate::units::WaitInUnits;

/// A refusal, with its reason and the time after which asking again can help.
///
/// ```
/// use std::time::Duration;
/// use tickbucket::{ManualClock, Quota, RateLimiter, Reason};
///
/// let limiter = RateLimiter::with_clock(Quota::per_second(5).with_burst(1), ManualClock::new());
/// limiter.try_acquire()?;
///
/// let denied = limiter.try_acquire().unwrap_err();
/// assert_eq!(denied.reason(), Reason::NotYet);
/// assert_eq!(denied.retry_after(), Some(Duration::from_millis(200)));
/// # Ok::<(), tickbucket::Denied>(())
/// ```
#[derive(Clone, Copy)]
pub struct Denied(Refusal);

#[derive(Clone, Copy)]
enum Refusal {
    /// The common refusal, kept as cheap to make as it can be.
    NotYet { wait: WaitInUnits, quota_index: Option<u8> },
    Other {
        reason: Reason,
        retry_after: Option<Duration>,
        quota_index: Option<u8>,
        is_fallback: bool,
    },
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The wait is longer than the caller allowed.
    NotYet,
    /// The request is more than the token bucket can hold, less what handles have of it.
    ExceedsBurst,
    /// The rate is zero.
    ZeroRate,
    /// The leaky bucket's queue is too full for the request.
    QueueFull,
    /// The request would end further ahead than the limiter can count: at least 84 days at rates
    /// up to 10⁹ a second and 4 hours at 10¹², less the time that the burst takes to refill.
    BeyondHorizon,
    /// A keyed limiter holds as many keys as it may, and this is a new one.
    TooManyKeys,
    /// The server that holds the limit did not answer, and the limiter is set to refuse then.
    Unavailable,
    /// The key is longer than the 1,024 bytes that are allowed on Redis.
    KeyTooLong,
    /// The key's value on the server is of a format that a later release wrote.
    UnknownFormat,
    /// The key's value on the server is not a limiter's state.
    DamagedState,
    /// The request needs a wait, and the clock cannot sleep: it has no sleep of that kind, its time
    /// does not move, or a throttled transfer's runtime has shut down. Nothing was taken.
    CannotWait,
    /// A layer limits each client by its address, and the server did not give it the request's peer.
    NoPeerAddress,
    /// A row of usage has a time before 1971, as one does that was stored in seconds or milliseconds.
    NotUnixNanoseconds,
}

impl Reason {
    /// Whether the limiter, its server or its setup is at fault, and not the caller. A service should
    /// answer such a refusal with a 503 and not a 429.
    #[inline]
    #[must_use]
    pub fn is_fault(self) -> bool {
        match self {
            Self::NotYet
            | Self::ExceedsBurst
            | Self::ZeroRate
            | Self::QueueFull
            | Self::BeyondHorizon
            | Self::KeyTooLong => false,
            Self::TooManyKeys
            | Self::Unavailable
            | Self::UnknownFormat
            | Self::DamagedState
            | Self::CannotWait
            | Self::NoPeerAddress
            | Self::NotUnixNanoseconds => true,
        }
    }
}

impl Denied {
    #[inline]
    pub(crate) fn not_yet(wait: WaitInUnits) -> Self {
        Self(Refusal::NotYet { wait, quota_index: None })
    }

    #[inline]
    pub(crate) fn new(reason: Reason, retry_after: Option<Duration>) -> Self {
        Self(Refusal::Other { reason, retry_after, quota_index: None, is_fallback: false })
    }

    /// This refusal as that of a plan's quota.
    #[cfg(feature = "keyed")]
    #[inline]
    pub(crate) fn in_quota(mut self, index: usize) -> Self {
        let (Refusal::NotYet { quota_index, .. } | Refusal::Other { quota_index, .. }) =
            &mut self.0;
        *quota_index = u8::try_from(index).ok();
        self
    }

    /// This refusal as that of the local limiter which stands in for Redis.
    #[cfg(feature = "redis")]
    pub(crate) fn by_fallback(self) -> Self {
        let (reason, retry_after) = (self.reason(), self.retry_after());
        Self(Refusal::Other { reason, retry_after, quota_index: None, is_fallback: true })
    }

    /// Whichever refusal lasts longer, where one that waiting will not help lasts longest.
    pub(crate) fn longer(self, other: Self) -> Self {
        let wait = |denied: Self| denied.retry_after().unwrap_or(Duration::MAX);
        if wait(other) > wait(self) { other } else { self }
    }

    /// This refusal, with the time after which asking again can help.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tickbucket::{Denied, Reason};
    /// let outage = Denied::from(Reason::Unavailable).with_retry_after(Duration::from_secs(1));
    /// assert_eq!(outage.retry_after(), Some(Duration::from_secs(1)));
    /// ```
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        let (Refusal::NotYet { quota_index, .. } | Refusal::Other { quota_index, .. }) = self.0;
        let (reason, is_fallback) = (self.reason(), self.is_fallback());
        Self(Refusal::Other { reason, retry_after: Some(wait), quota_index, is_fallback })
    }

    /// Why the request was refused.
    #[inline]
    #[must_use]
    pub fn reason(&self) -> Reason {
        match self.0 {
            Refusal::Other { reason, .. } => reason,
            Refusal::NotYet { .. } => Reason::NotYet,
        }
    }

    /// How long after the refusal its reason stops holding, if nobody else takes permits first.
    /// For [`Reason::NotYet`] that is the whole wait. `None` means that waiting will not help,
    /// as under a pause that holds until `resume`.
    #[inline]
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        match self.0 {
            Refusal::NotYet { wait, .. } => Some(wait.duration()),
            Refusal::Other { retry_after, .. } => retry_after,
        }
    }

    /// Which of a plan's quotas refused, as an index into [`Plan::quotas`](crate::Plan::quotas). If
    /// several did, it is the one with the longest wait. `None` if no plan's quota is the cause.
    #[must_use]
    pub fn quota_index(&self) -> Option<usize> {
        let (Refusal::NotYet { quota_index, .. } | Refusal::Other { quota_index, .. }) = self.0;
        quota_index.map(usize::from)
    }

    /// Whether Redis did not answer, and the quota of `Fallback::Local` refused in its place.
    #[must_use]
    pub fn is_fallback(&self) -> bool {
        matches!(self.0, Refusal::Other { is_fallback: true, .. })
    }
}

/// A refusal with no [`retry_after`](Denied::retry_after), for a limiter of your own or a test.
impl From<Reason> for Denied {
    fn from(reason: Reason) -> Self {
        Self::new(reason, None)
    }
}

impl PartialEq for Denied {
    fn eq(&self, other: &Self) -> bool {
        let all = |it: &Self| (it.reason(), it.retry_after(), it.quota_index(), it.is_fallback());
        all(self) == all(other)
    }
}

impl Eq for Denied {}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied")
            .field("reason", &self.reason())
            .field("retry_after", &self.retry_after())
            .field("quota_index", &self.quota_index())
            .field("is_fallback", &self.is_fallback())
            .finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rate limited: {}", self.reason())?;
        self.retry_after().map_or(Ok(()), |wait| write!(f, "; retry after {wait:?}"))
    }
}

impl Error for Denied {}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotYet => "not yet",
            Self::ExceedsBurst => "the request exceeds the burst",
            Self::ZeroRate => "zero rate",
            Self::QueueFull => "queue full",
            Self::BeyondHorizon => "the wait is beyond the horizon",
            Self::TooManyKeys => "too many keys",
            Self::Unavailable => "the limit's server is unavailable",
            Self::KeyTooLong => "the key is longer than 1024 bytes",
            Self::UnknownFormat => "the key's stored state has an unknown format version",
            Self::DamagedState => "the key's stored state is damaged",
            Self::CannotWait => "the request needs a wait, and the clock cannot sleep",
            Self::NotUnixNanoseconds => "the row's time is not in Unix nanoseconds: store and restore `at().as_nanos()` whole",
            Self::NoPeerAddress => {
                "the request has no peer address, so its client is not known. In axum, serve \
                `app.into_make_service_with_connect_info::<SocketAddr>()`. In tonic, turn on \
                tickbucket's `tonic` feature. For a proxy on a Unix socket, name `unix` in \
                `with_proxies`. Elsewhere, put a `SocketAddr` in the request's extensions"
            }
        })
    }
}
