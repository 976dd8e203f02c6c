//! The counts of fixed windows.
//!
//! A window's count is what was used in it, with its calendar and the largest allowance that has paid into
//! it. Use beyond that allowance is owed, and the later windows of that calendar pay it: 1,003 under
//! `1000/day fixed` leaves 3 used the next day.
//!
//! Each use is recorded in one window, that of the caller's calendar. But a caller is held to the sum of all
//! the key's windows of its period. A key that has used 4,000 of 5,000 when its billing date moves has 1,000
//! left, and gets the 4,000 back when the old window ends.

use std::sync::Arc;
use std::time::Duration;

use super::count::{Count, Now, Tally};
use crate::arithmetic::Window;
use crate::bucket::PreparedQuota;
use crate::demand::Forecast;
use crate::error::{Denied, Reason};
use crate::plan::{Balance, CountId};
use crate::units::Timestamp;

/// A key's windows of one period, as one caller sees them.
pub(super) struct Windows<'a> {
    pub(super) id: CountId,
    pub(super) caller: &'a Arc<PreparedQuota>,
    pub(super) window: Window,
    /// All of the key's counts.
    pub(super) counts: &'a [Count],
    pub(super) now: Now,
}

impl Windows<'_> {
    /// When `permits` fit in the caller's allowance, after `ahead_permits` more have been taken.
    pub(super) fn forecast(&self, ahead_permits: u128, permits: u64) -> Forecast {
        let allowance = self.window.allowance;
        let needed = u64::try_from(ahead_permits).unwrap_or(u64::MAX).saturating_add(permits);
        let mut due = self.falls_to(allowance.checked_sub(needed).unwrap_or(allowance - permits));
        if needed > allowance {
            let own = self.own_tally();
            due = due.max(
                Tally { amount: own.amount.min(allowance).saturating_add(needed), ..own }
                    .falls_to(&self.window, allowance),
            );
        }

        let wait = self.now.until_wall(due);
        let not_yet = (!wait.is_zero()).then(|| Denied::new(Reason::NotYet, Some(wait)));
        Forecast { not_yet, window_wait: wait, ..Forecast::default() }
    }

    /// The balance of a key that is paused for `pause` more.
    pub(super) fn balance(&self, pause: Duration) -> Balance {
        let (allowance, used) = (self.window.allowance, self.used_at(self.now.wall));
        let remaining = if pause.is_zero() { allowance.saturating_sub(used) } else { 0 };
        let until_used_is = |most| self.now.until_wall(self.falls_to(most)).max(pause);
        let owed: u64 = self.alike().map(|count| count.owed(self.now.wall)).sum();
        let next_after = until_used_is(allowance.saturating_sub(remaining + 1));
        Balance::new(
            remaining,
            owed.min(used.saturating_sub(allowance)),
            next_after,
            until_used_is(0),
        )
        .with_used(used)
        .with_window_end(self.now.until_wall(self.own_tally().at))
    }

    /// Refuses a charge that would leave more owed than a century of windows can pay.
    pub(super) fn admit_charge(&self, permits: u64) -> Result<(), Denied> {
        let Count { quota, tally, .. } = self.pay(0);
        let most = quota.rules.most_owed_permits().checked_sub(permits);
        let wait = most.map(|most| self.now.until_wall(tally.falls_to(&self.window, most)));
        if wait == Some(Duration::ZERO) {
            Ok(())
        } else {
            Err(Denied::new(Reason::BeyondHorizon, wait))
        }
    }

    /// The count of the caller's calendar, after a payment of `permits`.
    pub(super) fn pay(&self, permits: u64) -> Count {
        let (own, before) = (self.own(), self.own_tally());
        let tally = Tally { amount: before.amount.saturating_add(permits), ..before };
        let Some(own) = own.filter(|_| before.amount > 0) else {
            return Count::begin(self.id, self.caller, tally, own);
        };

        let (is_same_window, allowance) = (own.tally.at == before.at, self.window.allowance);
        // A debt that one of the caller's windows could not pay stays with the allowance that ran it up.
        let keeps_allowance =
            own.allowance() > allowance && (is_same_window || before.amount > allowance);
        let paid = Count::begin(
            self.id,
            if keeps_allowance { &own.quota } else { self.caller },
            tally,
            Some(own),
        );
        Count { serial: if is_same_window { own.serial } else { paid.serial }, ..paid }
    }

    pub(super) fn used_at(&self, wall: Timestamp) -> u64 {
        self.alike().map(|count| count.rolled_to(wall).amount).fold(0, u64::saturating_add)
    }

    fn alike(&self) -> impl Iterator<Item = &Count> {
        self.counts.iter().filter(|count| count.id == self.id)
    }

    fn own(&self) -> Option<&Count> {
        self.alike().find(|count| count.has_calendar_of(self.caller))
    }

    /// The present window of the caller's calendar.
    fn own_tally(&self) -> Tally {
        let untouched = || Tally::empty_window(&self.window, self.now.wall);
        self.own().map_or_else(untouched, |own| own.rolled_to(self.now.wall))
    }

    /// The wall time from which the sum is at most `most`. It may be in the past.
    fn falls_to(&self, most: u64) -> Timestamp {
        let each_falls_to =
            |most| self.alike().map(|count| count.falls_to(most)).max().unwrap_or_default();
        let mut early = each_falls_to(most).max(self.now.wall).as_nanos();
        let fits = |nanos| self.used_at(Timestamp::from_nanos(nanos)) <= most;
        if self.alike().nth(1).is_none() || fits(early) {
            return Timestamp::from_nanos(early);
        }

        // Each window fits alone, and together they do not. The sum only falls, so halve the interval.
        let mut late = each_falls_to(0).as_nanos();
        while late - early > 1 {
            let middle = early.midpoint(late);
            (early, late) = if fits(middle) { (early, middle) } else { (middle, late) };
        }
        Timestamp::from_nanos(late)
    }
}

impl Count {
    pub(super) fn allowance(&self) -> u64 {
        self.quota.rules.window.map_or(0, |window| window.allowance)
    }

    /// Whether this count and `quota` have windows that begin at the same times, or both have none.
    pub(super) fn has_calendar_of(&self, quota: &PreparedQuota) -> bool {
        let calendar =
            |quota: &PreparedQuota| quota.rules.window.map(|it| (it.boundaries.0, it.origin_nanos));
        calendar(&self.quota) == calendar(quota)
    }

    /// This window if it has not ended, or else the window of `wall`, with what is still owed.
    pub(crate) fn rolled_to(&self, wall: Timestamp) -> Tally {
        self.quota.rules.window.map_or(self.tally, |window| self.tally.rolled_to(&window, wall))
    }

    /// Whether a payment at the wall time `paid_at` can be given back to this count. It can to any steady
    /// count, and to the window that held that time, until that window ends.
    pub(crate) fn holds(&self, paid_at: Timestamp, now: Now) -> bool {
        self.quota.rules.window.is_none_or(|window| {
            now.wall < self.tally.at
                && window.number_at(paid_at) == self.tally.window_number(&window)
        })
    }

    pub(super) fn owed(&self, wall: Timestamp) -> u64 {
        self.rolled_to(wall).amount.saturating_sub(self.allowance())
    }

    /// The wall time from which this window, or a later one, has at most `most` used.
    pub(super) fn falls_to(&self, most: u64) -> Timestamp {
        self.quota.rules.window.map_or(self.tally.at, |window| self.tally.falls_to(&window, most))
    }
}

impl Tally {
    pub(crate) fn empty_window(window: &Window, wall: Timestamp) -> Self {
        Self { at: window.start_of(window.number_at(wall).saturating_add(1)), amount: 0 }
    }

    /// The number of the window that ends at `at`.
    pub(crate) fn window_number(self, window: &Window) -> u64 {
        window.number_at(Timestamp::from_nanos(self.at.as_nanos().saturating_sub(1)))
    }

    /// A try on the key's only window, which has the caller's own quota. Returns the new tally, and
    /// whether it begins a new count. `None` leaves the try to the account.
    #[inline(always)]
    pub(crate) fn try_window(
        self,
        window: &Window,
        permits: u64,
        wall: Timestamp,
    ) -> Option<Result<(Self, bool), Denied>> {
        let (present, most) =
            (self.rolled_to(window, wall), window.allowance.checked_sub(permits)?);
        if present.amount <= most {
            let begins = present.amount == 0 || present.at != self.at;
            return Some(Ok((Self { amount: present.amount + permits, ..present }, begins)));
        }
        let refusal = Denied::new(Reason::NotYet, Some(wall.until(present.at)));
        (present.amount <= window.allowance).then_some(Err(refusal))
    }

    /// The balance of a present window that is the key's only one, and owes nothing.
    #[inline]
    pub(crate) fn window_balance(self, window: &Window, wall: Timestamp) -> Balance {
        let ends_after = wall.until(self.at);
        let full_after = if self.amount > 0 { ends_after } else { Duration::ZERO };
        Balance::new(window.allowance - self.amount, 0, full_after, full_after)
            .with_used(self.amount)
            .with_window_end(ends_after)
    }

    #[inline(always)]
    pub(crate) fn rolled_to(self, window: &Window, wall: Timestamp) -> Self {
        if wall < self.at { self } else { self.rolled_past_end(window, wall) }
    }

    #[cold]
    fn rolled_past_end(self, window: &Window, wall: Timestamp) -> Self {
        let ended = window.number_at(wall).saturating_sub(self.window_number(window));
        let amount = self.amount.saturating_sub(ended.saturating_mul(window.allowance));
        Self { amount, ..Self::empty_window(window, wall) }
    }

    pub(crate) fn falls_to(self, window: &Window, most: u64) -> Timestamp {
        match self.amount.saturating_sub(most).div_ceil(window.allowance) {
            0 => Timestamp::default(),
            1 => self.at,
            windows => window.start_of(self.window_number(window).saturating_add(windows)),
        }
    }
}
