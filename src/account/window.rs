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

use super::count::{Count, Now, Tally, just_before, total};
use crate::arithmetic::Window;
use crate::bucket::PreparedQuota;
use crate::error::{Denied, Reason};
use crate::plan::{Balance, CountId};
use crate::quota::Quota;
use crate::units::Timestamp;

/// The most windows of one period that a key has at once.
const MAX_CALENDARS: usize = 8;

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
    /// How long it is until `permits` fit in the caller's allowance, after `ahead_permits` more are taken.
    /// They must be no more than that allowance.
    pub(super) fn wait(&self, ahead_permits: u128, permits: u64) -> Duration {
        let allowance = self.window.allowance;
        let needed = u64::try_from(ahead_permits).unwrap_or(u64::MAX).saturating_add(permits);
        if needed <= allowance {
            // Beside another calendar's use, what those ahead take may come back first, as the caller's window ends.
            let is_alone = self.alike().all(|count| count.has_calendar_of(self.caller));
            let due = self.falls_to(allowance - needed);
            let renewed = || self.falls_to(allowance - permits).max(self.own_tally().at);
            return self.now.until_wall(if is_alone { due } else { due.min(renewed()) });
        }
        // Those ahead fill whole windows of the caller's calendar, as a debt would.
        let own = self.own_tally();
        let queued = Tally { amount: own.amount.min(allowance).saturating_add(needed), ..own };
        let due = queued.falls_to(&self.window, allowance).max(self.falls_to(allowance - permits));
        self.now.until_wall(due)
    }

    /// The balance of a key that is paused for `pause` more.
    pub(super) fn balance(&self, pause: Duration) -> Balance {
        let (allowance, used) = (self.window.allowance, self.used_at(self.now.wall));
        let remaining = if pause.is_zero() { allowance.saturating_sub(used) } else { 0 };
        let until_used_is = |most| self.now.until_wall(self.falls_to(most)).max(pause);
        let next_after = until_used_is(allowance.saturating_sub(remaining + 1));
        let owed = total(self.alike().map(|count| count.owed(self.now)));
        let debt = owed.min(used.saturating_sub(allowance));
        Balance::new(remaining, debt, next_after, until_used_is(0))
            .with_used(used)
            .with_window_end(self.now.until_wall(self.own_tally().at))
    }

    /// Refuses a charge that would leave more owed than a century of windows can pay.
    pub(super) fn admit_charge(&self, permits: u64) -> Result<(), Denied> {
        let rules = &self.quota_after_payment().rules;
        let most = rules.most_owed_permits().checked_sub(permits);
        let due =
            most.map(|most| self.own_tally().falls_to(&rules.window.unwrap_or(self.window), most));
        match due.map(|due| self.now.until_wall(due)) {
            Some(Duration::ZERO) => Ok(()),
            wait => Err(Denied::new(Reason::BeyondHorizon, wait)),
        }
    }

    /// The count of the caller's calendar, after a payment of `permits`.
    pub(super) fn pay(&self, permits: u64) -> Count {
        let present = self.own_tally();
        let tally = Tally { amount: present.amount.saturating_add(permits), ..present };
        let new = Count::begin(self.id, self.quota_after_payment(), tally, self.own());
        let continued = self.own().filter(|own| own.tally.at == present.at && present.amount > 0);
        Count { serial: continued.map_or(new.serial, |own| own.serial), ..new }
    }

    /// Whether the key has so many other calendars that a payment must merge them. Were the surplus dropped
    /// instead, a key that brings a new billing date with each call would have no limit.
    pub(super) fn are_too_many(&self) -> bool {
        let others = self.alike().filter(|count| !count.has_calendar_of(self.caller));
        others.filter(|count| count.used(self.now) > 0).count() >= MAX_CALENDARS
    }

    /// One count in place of all: the caller's window, with all their use and the largest of their allowances.
    pub(super) fn merge_and_pay(&self, permits: u64) -> Count {
        let live = self.alike().filter(|count| count.used(self.now) > 0);
        let quota = widened(self.caller, live.map(Count::allowance).max().unwrap_or(0));
        let amount = self.used_at(self.now.wall).saturating_add(permits);
        Count::begin(self.id, &quota, Tally { amount, ..self.own_tally() }, None)
    }

    /// A larger allowance than the caller's stays for the rest of the window in which it paid. After that it
    /// stays only with a debt that one of the caller's windows could not pay.
    fn quota_after_payment(&self) -> &Arc<PreparedQuota> {
        let (present, allowance) = (self.own_tally(), self.window.allowance);
        let stays = |own: &&Count| {
            let least = if own.tally.at == present.at { 0 } else { allowance };
            own.allowance() > allowance && present.amount > least
        };
        self.own().filter(stays).map_or(self.caller, |own| &own.quota)
    }

    fn used_at(&self, wall: Timestamp) -> u64 {
        total(self.alike().map(|count| count.rolled_to(wall).amount))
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
        let alone = |count: &Count, most| {
            count.quota.rules.window.map(|it| count.tally.falls_to(&it, most))
        };
        let each_falls_to =
            |most| self.alike().filter_map(|it| alone(it, most)).max().unwrap_or_default();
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

/// The fixed window `quota`, with `allowance` if that is larger and in range.
pub(super) fn widened(quota: &Arc<PreparedQuota>, allowance: u64) -> Arc<PreparedQuota> {
    let is_wider = allowance as f64 > quota.quota.burst();
    let is_in_range = Quota::fixed_window(allowance, quota.quota.period).is_ok();
    let wider = (is_wider && is_in_range).then(|| quota.quota.with_allowance(allowance));
    wider.and_then(|it| it.prepare_for_plan().ok()).map_or_else(|| Arc::clone(quota), Arc::new)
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

    /// The permits that are used beyond the count's own allowance or burst.
    pub(super) fn owed(&self, now: Now) -> u64 {
        match self.id.is_window {
            true => self.used(now).saturating_sub(self.allowance()),
            false => self.read(now.steady).debt_permits(),
        }
    }
}

impl Tally {
    pub(crate) fn empty_window(window: &Window, wall: Timestamp) -> Self {
        Self { at: window.start_of(window.number_at(wall).saturating_add(1)), amount: 0 }
    }

    /// The number of the window that ends at `at`.
    pub(crate) fn window_number(self, window: &Window) -> u64 {
        window.number_at(just_before(self.at))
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
        Balance::new(window.allowance.saturating_sub(self.amount), 0, full_after, full_after)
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

    /// The wall time from which this window, or a later one, has at most `most` used.
    pub(crate) fn falls_to(self, window: &Window, most: u64) -> Timestamp {
        match self.amount.saturating_sub(most).div_ceil(window.allowance) {
            0 => Timestamp::default(),
            1 => self.at,
            windows => window.start_of(self.window_number(window).saturating_add(windows)),
        }
    }
}
