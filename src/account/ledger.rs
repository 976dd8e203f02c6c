//! A key's counts and its pause, and what each verb does to them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::count::{Count, Now, Tally, earlier, total};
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
        let paused = not_yet(self.pause_left(now)).map(|denied| plan.blame(denied, 0));
        let mut all = Forecast { not_yet: paused, ..Forecast::default() };

        for (index, (id, quota)) in plan.terms().enumerate() {
            let blame = |denied| plan.blame(denied, index);
            let permits = quota.rules.permits_for(cost);
            let ahead = if quota.meter.counts_calls { ahead.calls.into() } else { ahead.permits };
            quota.rules.admit(permits).map_err(blame)?;

            match self.view(id, quota, now) {
                View::Steady(steady) => {
                    for (rules, state) in self.limits_of(&steady) {
                        let one = rules.read(state, now.steady.as_nanos()).forecast(ahead, permits);
                        all.not_yet = longer(all.not_yet, one.not_yet.map(blame));
                        all.no_room = longer(all.no_room, one.no_room.map(blame));
                    }
                }
                View::Windows(windows) => {
                    let wait = windows.wait(ahead, permits);
                    all.not_yet = longer(all.not_yet, not_yet(wait).map(blame));
                    all.window_wait = all.window_wait.max(wait);
                }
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
        let mut refusal = None;
        for (index, (id, quota)) in plan.terms().enumerate() {
            let admitted = match self.view(id, quota, now) {
                _ if quota.meter.counts_calls => continue,
                View::Steady(steady) => steady.admit_charge(cost, now.steady),
                View::Windows(windows) => windows.admit_charge(cost),
                View::Uncounted => quota.rules.admit(cost),
            };
            refusal = longer(refusal, admitted.err().map(|denied| plan.blame(denied, index)));
        }
        refusal.map_or(Ok(()), Err)?;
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
                    let since = paid_at.max(self.rested_at);
                    steady.pay(permits, since, now.steady, self.floor_of(quota))
                }
                View::Windows(windows) if permits > 0 && windows.are_too_many() => {
                    let merged = windows.merge_and_pay(permits);
                    self.counts.retain(|count| count.id != id);
                    merged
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
            count.serial == serials[index] && (!count.id.is_window || now.wall < count.tally.at)
        });
    }

    /// Takes `cost` and `calls` off those counts of `plan` that are `chosen`, given the index of their quota.
    /// The window of the quota's own calendar comes first, and then the one that ends last.
    pub(crate) fn subtract(
        &mut self,
        plan: &Plan,
        cost: u64,
        calls: u64,
        now: Now,
        chosen: impl Fn(usize, &Count) -> bool,
    ) {
        for (index, (id, quota)) in plan.terms().enumerate() {
            let permits = if quota.meter.counts_calls { calls } else { cost };
            let mut left = if quota.rules.keeps_count() { permits } else { 0 };
            let mut counts: Vec<&mut Count> =
                self.counts.iter_mut().filter(|it| it.id == id && chosen(index, it)).collect();
            counts.sort_by_key(|count| Reverse((count.is_own(id, quota), count.tally.at)));
            counts.into_iter().for_each(|count| left -= count.subtract(left, now));
        }
    }

    /// What is left of each quota of `plan`.
    pub(crate) fn balances(&self, plan: &Plan, now: Now) -> Balances {
        let read =
            |(rules, state): (Rules, _)| Balance::of(&rules.read(state, now.steady.as_nanos()));
        let balance = |(id, quota)| match self.view(id, quota, now) {
            View::Steady(steady) => {
                self.limits_of(&steady).map(read).reduce(Balance::held_to).unwrap_or(Balance::EMPTY)
            }
            View::Windows(windows) => windows.balance(self.pause_left(now)),
            View::Uncounted => {
                // A rate of zero has a period, so it shows what is used in that period.
                let alike = self.counts.iter().filter(|it| it.id == id && quota.quota.is_closed());
                let end = Window::of(&quota.quota).map(|it| Tally::empty_window(&it, now.wall).at);
                read((self.floor_of(quota).unwrap_or(quota.rules), State::at(0)))
                    .with_used(total(alike.map(|count| count.used(now))))
                    .with_window_end(end.map_or(Duration::MAX, |end| now.until_wall(end)))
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
        let counts = self.counts.iter().map(|count| count.tally.empty_at(&count.quota.rules, now));
        counts.chain(pause).max().unwrap_or_default()
    }

    /// Drops what can no longer change an answer. A waiter's grant may be dated back, so a count is kept
    /// until it has been empty for that long.
    pub(crate) fn forget_the_past(&mut self, now: Now) {
        let dated = Now { steady: earlier(now.steady, MAX_DATING), ..now };
        self.resume_at.take_if(|resume_at| resume_at.after(PAUSE_MEMORY) <= now.steady);
        self.counts.retain(|count| count.used(dated) > 0);
        while self.counts.len() > MAX_COUNTS {
            // The counts that were paid last are at the end, and stay.
            let older = self.counts[..self.counts.len() - MAX_QUOTAS].iter().enumerate();
            let soonest = older.min_by_key(|(_, it)| it.tally.empty_at(&it.quota.rules, now));
            self.counts.remove(soonest.map_or(0, |(index, _)| index));
        }
    }

    /// Puts `count` last, in place of the count with its id and calendar.
    pub(super) fn put(&mut self, count: Count) {
        self.counts.retain(|old| !old.is_own(count.id, &count.quota));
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

    /// The rules under which an unused bucket reads as what the key's pause has left.
    fn floor_of(&self, quota: &PreparedQuota) -> Option<Rules> {
        Some(quota.rules.paused_until(self.resume_at?.as_nanos(), &quota.quota))
    }
}

impl Count {
    /// Takes up to `permits` off, and returns the whole permits that came off. A steady count keeps its date,
    /// so what it has earned back since then may come off too.
    fn subtract(&mut self, permits: u64, now: Now) -> u64 {
        let permit_units = self.quota.rules.permit_units();
        let units = permits.saturating_mul(permit_units).min(self.rolled_to(now.wall).amount);
        self.tally.amount -= units;
        self.fraction = if self.tally.amount == 0 { 0 } else { self.fraction };
        units / permit_units
    }
}

/// The refusal of a request that has to wait, if it does. `Duration::MAX` is a wait with no known end.
fn not_yet(wait: Duration) -> Option<Denied> {
    (!wait.is_zero()).then(|| Denied::new(Reason::NotYet, (wait < Duration::MAX).then_some(wait)))
}

/// The refusal with the longer wait. On a tie it is the first.
fn longer(first: Option<Denied>, second: Option<Denied>) -> Option<Denied> {
    first.into_iter().chain(second).reduce(Denied::longer)
}
