//! A key's counts and its pause, and what each verb does to them.

use std::sync::Arc;
use std::time::Duration;

use super::count::{Count, Now, Tally};
use super::steady::Steady;
use super::window::Windows;
use crate::arithmetic::{PAUSE_MEMORY, Rules, State, Window, pause_end};
use crate::bucket::PreparedQuota;
use crate::demand::{Forecast, Load, MAX_DATING};
use crate::error::{Denied, Reason};
use crate::plan::{Balance, Balances, CountId, MAX_QUOTAS, Plan, Serials};
use crate::units::Timestamp;

/// Past this many counts, the one that will be empty soonest is dropped.
const MAX_COUNTS: usize = 64 + MAX_QUOTAS;

#[derive(Clone, Default)]
pub(crate) struct Account {
    pub(crate) counts: Vec<Count>,
    /// The end of the latest pause. The last timestamp stands for "until it is resumed".
    pub(crate) resume_at: Option<Timestamp>,
    /// The key may have had a steady count, which is now forgotten, that was not empty before this time.
    pub(crate) rested_at: Timestamp,
}

/// One quota of a plan, against the counts of its period.
enum View<'a> {
    Steady(Steady<'a>),
    Windows(Windows<'a>),
    /// `unlimited`, or a rate of zero.
    Uncounted,
}

impl Account {
    /// When `cost` should be due under every quota of `plan`, after the load `ahead` has been taken. Fails if
    /// it never can be. Behind others each quota is asked alone, so the forecast may be early.
    pub(crate) fn forecast(
        &self,
        plan: &Plan,
        ahead: Load,
        cost: u64,
        now: Now,
    ) -> Result<Forecast, Denied> {
        let pause = self.pause_left(now);
        let paused =
            Denied::new(Reason::NotYet, Some(pause).filter(|pause| *pause < Duration::MAX));
        let mut all = Forecast::default();

        for (index, (id, quota)) in plan.terms().enumerate() {
            let blame = |denied: Denied| plan.blame(denied, index);
            let mut add = |one: Forecast| {
                let longer = |a: Option<Denied>, b: Option<Denied>| {
                    a.into_iter().chain(b.map(blame)).reduce(Denied::longer)
                };
                all.not_yet = longer(all.not_yet, one.not_yet);
                all.no_room = longer(all.no_room, one.no_room);
                all.window_wait = all.window_wait.max(one.window_wait);
            };
            let permits = quota.rules.permits_for(cost);
            let ahead_permits =
                if quota.meter.counts_calls { ahead.calls.into() } else { ahead.permits };
            quota.rules.admit(permits).map_err(blame)?;

            add(Forecast { not_yet: (!pause.is_zero()).then_some(paused), ..Forecast::default() });
            match self.view(id, quota, now) {
                View::Steady(steady) => {
                    for (rules, state) in self.limits_of(&steady) {
                        add(rules
                            .read(state, now.steady.as_nanos())
                            .forecast(ahead_permits, permits));
                    }
                }
                View::Windows(windows) => add(windows.forecast(ahead_permits, permits)),
                View::Uncounted => {}
            }
        }
        Ok(all)
    }

    /// Takes a `cost` above 0 from every quota of `plan`, or from none. Steady counts are paid as of
    /// `dated_back` ago, but not before a pause ended or one of the plan's windows began.
    pub(crate) fn take(
        &mut self,
        plan: &Plan,
        cost: u64,
        dated_back: Duration,
        now: Now,
    ) -> Result<Serials, Denied> {
        let Forecast { not_yet, no_room, .. } = self.forecast(plan, Load::default(), cost, now)?;
        not_yet.or(no_room).map_or(Ok(()), Err)?;

        let windows = plan.prepared().iter().filter_map(|quota| quota.rules.window);
        let age = |window: Window| window.start_of(window.number_at(now.wall)).until(now.wall);
        let back =
            windows.filter(|_| !dated_back.is_zero()).map(age).fold(dated_back, Duration::min);
        let paid_at = earlier(now.steady, back).max(self.resume_at.unwrap_or_default());
        Ok(self.pay(plan, cost, 1, paid_at, now))
    }

    /// Records work that is done against every quota of `plan` that counts cost, or against none.
    pub(crate) fn charge(&mut self, plan: &Plan, cost: u64, now: Now) -> Result<(), Denied> {
        let of_cost = plan.terms().enumerate().filter(|(_, (_, quota))| !quota.meter.counts_calls);
        let refusals = of_cost.filter_map(|(index, (id, quota))| {
            let admitted = match self.view(id, quota, now) {
                View::Steady(it) => {
                    it.rules.read(it.state, now.steady.as_nanos()).charge(cost).map(drop)
                }
                View::Windows(windows) => windows.admit_charge(cost),
                View::Uncounted => quota.rules.admit(cost),
            };
            admitted.err().map(|denied| plan.blame(denied, index))
        });
        refusals.reduce(Denied::longer).map_or(Ok(()), Err)?;
        self.pay(plan, cost, 0, now.steady, now);
        Ok(())
    }

    /// Adds `cost` and `calls` to the counts of `plan`, with no test.
    pub(crate) fn pay(
        &mut self,
        plan: &Plan,
        cost: u64,
        calls: u64,
        paid_at: Timestamp,
        now: Now,
    ) -> Serials {
        let mut serials = Serials::default();
        for (serial, (id, quota)) in serials.iter_mut().zip(plan.terms()) {
            let permits = if quota.meter.counts_calls { calls } else { cost };
            let paid = match self.view(id, quota, now) {
                View::Steady(steady) if permits > 0 => {
                    let floor = self.floor_of(quota);
                    let least_units = |tick| {
                        floor.map_or(0, |rules| rules.read(State::at(0), tick).deficit_units())
                    };
                    steady.pay(permits, paid_at.max(self.rested_at), least_units)
                }
                View::Windows(windows) if permits > 0 => windows.pay(permits),
                _ => continue,
            };
            *serial = paid.serial;
            self.put(paid);
        }
        self.forget_the_past(now);
        serials
    }

    /// Gives back what a receipt with `serials` has paid, to the counts that it paid into.
    pub(crate) fn give_back(
        &mut self,
        plan: &Plan,
        cost: u64,
        calls: u64,
        serials: &Serials,
        now: Now,
    ) {
        self.subtract(plan, cost, calls, now, |index, count| {
            count.serial == serials[index] && (!count.is_window() || now.wall < count.tally.at)
        });
    }

    /// Takes `cost` and `calls` off those counts of `plan` that are `chosen`, given the index of their quota.
    /// The window of the quota's own calendar comes first.
    pub(crate) fn subtract(
        &mut self,
        plan: &Plan,
        cost: u64,
        calls: u64,
        now: Now,
        chosen: impl Fn(usize, &Count) -> bool,
    ) {
        for (index, (id, quota)) in
            plan.terms().enumerate().filter(|(_, (_, it))| it.rules.keeps_count())
        {
            let mut permits = if quota.meter.counts_calls { calls } else { cost };
            for is_own in [true, false] {
                let is_next =
                    |count: &&mut Count| count.id == id && count.has_calendar_of(quota) == is_own;
                for count in
                    self.counts.iter_mut().filter(is_next).filter(|count| chosen(index, count))
                {
                    // A permit is one unit of a window. Units that a steady count has since drained may go too.
                    let units = permits.saturating_mul(count.quota.rules.permit_units());
                    let units = units.min(count.rolled_to(now.wall).amount);
                    count.tally.amount -= units;
                    permits = permits.saturating_sub(units);
                }
            }
        }
    }

    /// What is left of each quota of `plan`.
    pub(crate) fn balances(&self, plan: &Plan, now: Now) -> Balances {
        let balance = |(id, quota): (CountId, &Arc<PreparedQuota>)| match self.view(id, quota, now)
        {
            View::Steady(steady) => {
                let of = |(rules, state): (Rules, State)| {
                    Balance::of(&rules.read(state, now.steady.as_nanos()))
                };
                self.limits_of(&steady).map(of).reduce(Balance::held_to).unwrap_or(Balance::EMPTY)
            }
            View::Windows(windows) => windows.balance(self.pause_left(now)),
            View::Uncounted => {
                let rules = self.floor_of(quota).unwrap_or(quota.rules);
                let alike =
                    self.counts.iter().filter(|count| count.id == id && quota.quota.is_closed());
                let balance = Balance::of(&rules.read(State::at(0), now.steady.as_nanos()))
                    .with_used(alike.map(|count| count.used(now)).sum());
                Window::of(&quota.quota).map_or(balance, |window| {
                    balance.with_window_end(
                        now.until_wall(window.start_of(window.number_at(now.wall) + 1)),
                    )
                })
            }
        };
        plan.terms().map(balance).collect()
    }

    /// Holds the key for `pause`, unless it is held for longer already.
    pub(crate) fn pause_for(&mut self, pause: Duration, now: Now) {
        if !pause.is_zero() {
            let end = pause_end(pause, |pause| now.steady.after(pause).as_nanos());
            self.resume_at = self.resume_at.max(Some(Timestamp::from_nanos(end)));
        }
    }

    pub(crate) fn resume(&mut self, now: Now) {
        self.resume_at = self.resume_at.map(|resume_at| resume_at.min(now.steady));
    }

    /// `Duration::MAX` if the key is paused until it is resumed.
    pub(crate) fn pause_left(&self, now: Now) -> Duration {
        match self.resume_at.unwrap_or_default() {
            resume_at if resume_at.as_nanos() == u64::MAX => Duration::MAX,
            resume_at => now.steady.until(resume_at),
        }
    }

    /// The wall time from which the key answers as a new key does, and so can be forgotten.
    pub(crate) fn idle_at(&self, now: Now) -> Timestamp {
        let pause = self.resume_at.map(|resume_at| now.wall_at(resume_at.after(PAUSE_MEMORY)));
        self.counts.iter().map(|count| count.empty_at(now)).chain(pause).max().unwrap_or_default()
    }

    /// Drops what can no longer change an answer. A waiter's grant may be dated back, so a count is kept
    /// until it has been empty for that long.
    pub(crate) fn forget_the_past(&mut self, now: Now) {
        let then = earlier(now.steady, MAX_DATING);
        self.resume_at.take_if(|resume_at| resume_at.after(PAUSE_MEMORY) <= now.steady);
        self.counts.retain(|count| match count.is_window() {
            true => count.rolled_to(now.wall).amount > 0,
            false => count.read(then).deficit_units() > 0,
        });
        if self.counts.len() > MAX_COUNTS {
            // The counts that were paid last are at the end, and stay.
            let older = self.counts[..MAX_COUNTS - MAX_QUOTAS].iter().enumerate();
            let soonest = older.min_by_key(|(_, count)| count.empty_at(now));
            self.counts.remove(soonest.map_or(0, |(index, _)| index));
            self.forget_the_past(now);
        }
    }

    /// Puts `count` last, in place of the count with its id and calendar.
    pub(crate) fn put(&mut self, count: Count) {
        self.counts.retain(|old| old.id != count.id || !old.has_calendar_of(&count.quota));
        self.counts.reserve_exact(1);
        self.counts.push(count);
    }

    fn view<'a>(&'a self, id: CountId, caller: &'a Arc<PreparedQuota>, now: Now) -> View<'a> {
        match caller.rules.window {
            Some(window) => {
                View::Windows(Windows { id, caller, window, counts: &self.counts, now })
            }
            None if caller.rules.keeps_count() => {
                let count = self.counts.iter().find(|count| count.id == id);
                View::Steady(Steady::new(id, caller, count, self.rested_at))
            }
            None => View::Uncounted,
        }
    }

    /// The buckets that a steady quota is held to: its count, and after a pause also a bucket that the
    /// pause has left with one permit. The second is worked out for each caller, since a pause has no plan.
    fn limits_of(&self, steady: &Steady<'_>) -> impl Iterator<Item = (Rules, State)> {
        let resume_tick = self.resume_at.unwrap_or_default().as_nanos();
        let floor = self.floor_of(steady.caller).map(|rules| (rules, State::at(0)));
        [(Rules { resume_tick, ..steady.rules }, steady.state)].into_iter().chain(floor)
    }

    fn floor_of(&self, quota: &PreparedQuota) -> Option<Rules> {
        Some(quota.rules.paused_until(self.resume_at?.as_nanos(), &quota.quota))
    }
}

impl Count {
    /// The permits that are used, rounded up. A steady count drains at its own rate.
    pub(crate) fn used(&self, now: Now) -> u64 {
        if self.is_window() {
            self.rolled_to(now.wall).amount
        } else {
            self.read(now.steady).deficit_in(1)
        }
    }

    fn empty_at(&self, now: Now) -> Timestamp {
        self.tally.empty_at(&self.quota.rules, now)
    }
}

impl Tally {
    /// The wall time from which the count is empty.
    pub(crate) fn empty_at(self, rules: &Rules, now: Now) -> Timestamp {
        match &rules.window {
            Some(window) => self.falls_to(window, 0),
            None => {
                now.wall_at(self.at.after(rules.wait(self.at.as_nanos(), self.amount).duration()))
            }
        }
    }
}

fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    Timestamp::from_nanos(time.as_nanos().saturating_sub(by.as_nanos() as u64))
}
