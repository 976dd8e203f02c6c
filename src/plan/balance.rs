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
    debt: u64,
    next_after_nanos: u64,
    full_after_nanos: u64,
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
    pub(crate) const EMPTY: Self =
        Self { remaining: 0, debt: 0, next_after_nanos: 0, full_after_nanos: 0 };

    #[inline]
    pub(crate) fn new(
        remaining: u64,
        debt: u64,
        next_after: Duration,
        full_after: Duration,
    ) -> Self {
        let nanos = |wait: Duration| u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX);
        let (next_after_nanos, full_after_nanos) = (nanos(next_after), nanos(full_after));
        Self { remaining, debt, next_after_nanos, full_after_nanos }
    }

    #[inline]
    pub(crate) fn of(reading: &Reading<'_>) -> Self {
        Self::new(
            reading.available(),
            reading.debt_permits(),
            reading.until_next_permit(),
            reading.until_full(),
        )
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
    /// if the quota is full, or has a rate of zero.
    #[inline]
    #[must_use]
    pub fn next_after(&self) -> Duration {
        Duration::from_nanos(self.next_after_nanos)
    }

    /// How long it is until the quota is full again. For a fixed window that is when it resets.
    #[inline]
    #[must_use]
    pub fn full_after(&self) -> Duration {
        Duration::from_nanos(self.full_after_nanos)
    }
}

impl fmt::Debug for Balance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Balance")
            .field("remaining", &self.remaining)
            .field("debt", &self.debt)
            .field("next_after", &self.next_after())
            .field("full_after", &self.full_after())
            .finish()
    }
}

impl Balances {
    pub(crate) const UNKNOWN: Self = Self::Few { balances: [Balance::EMPTY; 2], count: 0 };

    /// Lowers the balance at `index` to `other`, if `other` has less. `other` is the balance of a window
    /// from an earlier plan that also limits this quota, and which is full again in `full_after`.
    #[cfg(feature = "keyed")]
    pub(crate) fn tighten(&mut self, index: usize, other: Balance, full_after: Duration) {
        let place = match self {
            Self::Few { balances, .. } => &mut balances[index],
            Self::Many(balances) => &mut balances[index],
        };
        let own = *place;
        let rank =
            |balance: &Balance| (balance.remaining, std::cmp::Reverse(balance.next_after_nanos));
        let least = std::cmp::min_by_key(own, other, rank);
        *place = Balance::new(
            least.remaining,
            own.debt,
            least.next_after(),
            full_after.max(own.full_after()),
        );
    }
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
