//! What a key has left of each quota.

use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use crate::arithmetic::Reading;

/// What a key has left of one quota, at one instant. Needs the `keyed` or `async` feature.
///
/// Under `10/s`, a key that has just taken 4 has 6 [`remaining`](Self::remaining). It has a seventh
/// [after](Self::next_after) 100 ms, and is [full after](Self::full_after) 400 ms.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Balance {
    remaining: u64,
    used: u64,
    debt: u64,
    /// `u64::MAX` stands for `Duration::MAX` in each of these, and in the last for no window.
    next_after_nanos: u64,
    full_after_nanos: u64,
    window_ends_after_nanos: u64,
}

/// A balance for each of a plan's quotas, or none where the numbers are not known.
#[derive(Clone)]
pub(crate) enum Balances {
    /// The first `count` of two, which is enough for most plans, and needs no heap.
    Few {
        balances: [Balance; 2],
        count: u8,
    },
    Many(Vec<Balance>),
}

impl Balance {
    pub(crate) const EMPTY: Self = Self {
        remaining: 0,
        used: 0,
        debt: 0,
        next_after_nanos: 0,
        full_after_nanos: 0,
        window_ends_after_nanos: u64::MAX,
    };

    #[inline]
    pub(crate) fn new(
        remaining: u64,
        debt: u64,
        next_after: Duration,
        full_after: Duration,
    ) -> Self {
        let (next_after_nanos, full_after_nanos) = (nanos(next_after), nanos(full_after));
        Self { remaining, debt, next_after_nanos, full_after_nanos, ..Self::EMPTY }
    }

    #[inline]
    pub(crate) fn with_used(self, used: u64) -> Self {
        Self { used, ..self }
    }

    #[inline]
    pub(crate) fn with_window_end(self, after: Duration) -> Self {
        Self { window_ends_after_nanos: nanos(after), ..self }
    }

    #[inline]
    pub(crate) fn of(reading: &Reading<'_>) -> Self {
        let remaining = reading.available();
        let (next_after, full_after) = reading.until_next_and_full(remaining);
        Self::new(remaining, reading.debt_permits(), next_after, full_after)
            .with_used(reading.deficit_in(1))
            .with_window_end(reading.until_window_ends().unwrap_or(Duration::MAX))
    }

    /// This balance, where the key is held to `other` as well. What is used and owed stays.
    #[cfg(feature = "keyed")]
    pub(crate) fn held_to(self, other: Self) -> Self {
        let rank = |it: &Self| (it.remaining, std::cmp::Reverse(it.next_after_nanos));
        let Self { remaining, next_after_nanos, .. } = std::cmp::min_by_key(self, other, rank);
        let full_after_nanos = self.full_after_nanos.max(other.full_after_nanos);
        Self { remaining, next_after_nanos, full_after_nanos, ..self }
    }

    /// The permits that the key has used and not yet earned back, rounded up. A pause does not hide them,
    /// and they may be more than this plan allows: 3,000 used under `5000/month fixed` are still 3,000
    /// under `1000/month fixed`.
    #[inline]
    #[must_use]
    pub fn used(&self) -> u64 {
        self.used
    }

    /// For a fixed window, how long it is until the present window ends, even if nothing was used in it.
    #[inline]
    #[must_use]
    pub fn window_ends_after(&self) -> Option<Duration> {
        Some(duration(self.window_ends_after_nanos)).filter(|after| *after < Duration::MAX)
    }

    /// The whole permits that are stored. It is 0 while the key is paused, and otherwise `u64::MAX`
    /// for an unlimited quota.
    #[inline]
    #[must_use]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The permits that are owed beyond the burst, rounded up. A charge of 13 under `10/s` leaves 3.
    #[inline]
    #[must_use]
    pub fn debt(&self) -> u64 {
        self.debt
    }

    /// How long it is until there is one more permit, with any debt and any pause over. It is zero
    /// if the quota is full, or has a rate of zero, and `Duration::MAX` under a pause that holds until `resume`.
    #[inline]
    #[must_use]
    pub fn next_after(&self) -> Duration {
        duration(self.next_after_nanos)
    }

    /// How long it is until the quota is full again. For a fixed window that is when it resets.
    #[inline]
    #[must_use]
    pub fn full_after(&self) -> Duration {
        duration(self.full_after_nanos)
    }
}

#[inline]
fn nanos(wait: Duration) -> u64 {
    u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX)
}

#[inline]
fn duration(nanos: u64) -> Duration {
    if nanos == u64::MAX { Duration::MAX } else { Duration::from_nanos(nanos) }
}

impl fmt::Debug for Balance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Balance")
            .field("remaining", &self.remaining)
            .field("used", &self.used)
            .field("debt", &self.debt)
            .field("next_after", &self.next_after())
            .field("full_after", &self.full_after())
            .field("window_ends_after", &self.window_ends_after())
            .finish()
    }
}

impl Balances {
    pub(crate) const UNKNOWN: Self = Self::Few { balances: [Balance::EMPTY; 2], count: 0 };
}

impl FromIterator<Balance> for Balances {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Balance>>(balances: I) -> Self {
        let mut rest = balances.into_iter();
        let Some(first) = rest.next() else { return Self::UNKNOWN };
        let Some(second) = rest.next() else { return Self::Few { balances: [first; 2], count: 1 } };
        let Some(third) = rest.next() else {
            return Self::Few { balances: [first, second], count: 2 };
        };
        Self::Many([first, second, third].into_iter().chain(rest).collect())
    }
}

impl Deref for Balances {
    type Target = [Balance];

    #[inline]
    fn deref(&self) -> &[Balance] {
        match self {
            Self::Few { balances, count } => &balances[..usize::from(*count)],
            Self::Many(balances) => balances,
        }
    }
}

impl fmt::Debug for Balances {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
