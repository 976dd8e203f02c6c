//! A plan limiter's entries: 48 bytes for a key that has only the counts of a plan of one or two quotas,
//! and a box for any other.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::ledger::{Ledger, OpenKey, TryTime};
use crate::account::{Account, Count, Now, Tally};
use crate::bucket::PreparedQuota;
use crate::demand::Load;
use crate::error::Denied;
use crate::plan::{Balance, Balances, Plan, Receipt, Serials};
use crate::units::Timestamp;

const SMALL_COUNTS: usize = 2;

pub(crate) enum PlanEntry<C> {
    Small(SmallKey),
    Large(Box<OpenKey<C>>),
}

/// Each count has the plan's own quota. A plan of one leaves the second unused.
#[derive(Clone)]
pub(crate) struct SmallKey {
    plan: Plan,
    tallies: [Tally; SMALL_COUNTS],
    serials: [u32; SMALL_COUNTS],
}

pub(crate) struct PlanLedger<C>(pub(super) PhantomData<C>);

impl SmallKey {
    fn of<C>(key: &OpenKey<C>) -> Option<Self> {
        let (plan, counts) = (key.plan.as_ref()?, &key.account.counts);
        if !key.has_only_counts()
            || counts.len() != plan.quotas().len()
            || counts.len() > SMALL_COUNTS
        {
            return None;
        }
        let (mut tallies, mut serials) = <([Tally; SMALL_COUNTS], [u32; SMALL_COUNTS])>::default();
        for (index, (id, quota)) in plan.terms().enumerate() {
            let is_own = |count: &&Count| {
                count.id == id && count.fraction == 0 && count.quota.quota == quota.quota
            };
            let count = counts.iter().find(is_own)?;
            (tallies[index], serials[index]) = (count.tally, count.serial);
        }
        Some(Self { plan: plan.clone(), tallies, serials })
    }

    fn account(&self) -> Account {
        let counts = self.plan.terms().zip(self.tallies).zip(self.serials);
        let count = |(((id, quota), tally), serial)| Count {
            id,
            quota: Arc::clone(quota),
            tally,
            fraction: 0,
            serial,
        };
        Account { counts: counts.map(count).collect(), ..Account::default() }
    }

    #[inline(always)]
    fn check(&mut self, plan: &Plan, cost: u64, time: TryTime<'_>) -> Option<Result<(), Denied>> {
        let quotas = self.plan.is_clone_of(plan).then(|| plan.prepared())?;
        let first = try_count(self.tallies[0], quotas.first()?, cost, time)?;
        let second = match quotas.get(1) {
            Some(quota) => try_count(self.tallies[1], quota, cost, time)?,
            None => Ok((self.tallies[1], false)),
        };
        Some(match (first, second) {
            (Ok((first, first_begins)), Ok((second, second_begins))) => {
                self.tallies = [first, second];
                self.serials[0] = self.serials[0].wrapping_add(first_begins.into());
                self.serials[1] = self.serials[1].wrapping_add(second_begins.into());
                Ok(())
            }
            (Err(denied), Ok(_)) => Err(denied.in_quota(0)),
            (Ok(_), Err(denied)) => Err(denied.in_quota(1)),
            (Err(first), Err(second)) => Err(first.in_quota(0).longer(second.in_quota(1))),
        })
    }

    /// The balances just after a [`Self::check`] that gave an answer.
    #[inline]
    fn balances(&self, now: Now) -> Balances {
        let balance = |(tally, quota): (&Tally, &Arc<PreparedQuota>)| match &quota.rules.window {
            Some(window) => tally.rolled_to(window, now.wall).window_balance(window, now.wall),
            None => {
                Balance::of(&quota.rules.read(tally.state(&quota.rules), now.steady.as_nanos()))
            }
        };
        self.tallies.iter().zip(self.plan.prepared()).map(balance).collect()
    }
}

#[inline(always)]
fn try_count(
    tally: Tally,
    quota: &PreparedQuota,
    cost: u64,
    time: TryTime<'_>,
) -> Option<Result<(Tally, bool), Denied>> {
    let permits = quota.rules.permits_for(cost);
    match &quota.rules.window {
        Some(window) => tally.try_window(window, permits, time.wall.quick(time.now)?),
        None => tally.try_steady(&quota.rules, permits, time.now),
    }
}

/// A try on a large key, with the serials of a grant. A grant that might leave the key small, or that moves
/// it to another plan, is left to the full path.
#[inline(never)]
fn check_large<C>(
    key: &mut OpenKey<C>,
    plan: &Plan,
    cost: u64,
    time: TryTime<'_>,
) -> Option<Result<Serials, Denied>> {
    let now = Now {
        wall: time.wall.quick(time.now).filter(|_| key.waiting.is_none())?,
        ..Now::at(time.now)
    };
    if plan.quotas().len() > SMALL_COUNTS && key.plan.as_ref()?.is_clone_of(plan) {
        return Some(key.account.take(plan, cost, Duration::ZERO, now));
    }
    key.account.forecast(plan, Load::default(), cost, now).ok()?.not_yet.map(Err)
}

impl<C> Ledger for PlanLedger<C> {
    type Clock = C;
    type Entry = PlanEntry<C>;
    type View = ();
    type Terms = Plan;

    #[inline]
    fn view(&self) -> &() {
        &()
    }

    fn plan_of(plan: &Plan) -> Option<&Plan> {
        Some(plan)
    }

    #[inline(always)]
    fn check(
        (): &(),
        entry: &mut PlanEntry<C>,
        plan: &Plan,
        cost: u64,
        time: TryTime<'_>,
    ) -> Option<Result<(), Denied>> {
        match entry {
            PlanEntry::Small(key) => key.check(plan, cost, time),
            PlanEntry::Large(key) => {
                check_large(key, plan, cost, time).map(|answer| answer.map(drop))
            }
        }
    }

    #[inline]
    fn spend(
        (): &(),
        entry: &mut PlanEntry<C>,
        plan: &Plan,
        (cost, _): (u64, u32),
        time: TryTime<'_>,
    ) -> Option<Receipt> {
        let now = Now { wall: time.wall.quick(time.now)?, ..Now::at(time.now) };
        let (answer, balances) = match entry {
            PlanEntry::Small(key) => {
                let answer = key.check(plan, cost, time)?;
                let serial = |index| key.serials.get(index).copied().unwrap_or(0);
                (answer.map(|()| std::array::from_fn(serial)), key.balances(now))
            }
            PlanEntry::Large(key) => {
                (check_large(key, plan, cost, time)?, key.account.balances(plan, now))
            }
        };
        Some(Receipt::of_plan(plan, cost, answer, balances))
    }

    #[inline]
    fn any_word(entry: &PlanEntry<C>) -> u64 {
        // An entry often lies in two cache lines, so this reads from both of its ends.
        match entry {
            PlanEntry::Small(key) => key.serials[1].into(),
            PlanEntry::Large(_) => 0,
        }
    }

    fn copy(entry: &PlanEntry<C>) -> PlanEntry<C> {
        match entry {
            PlanEntry::Small(key) => PlanEntry::Small(key.clone()),
            PlanEntry::Large(key) => PlanEntry::Large(key.clone()),
        }
    }

    fn new_entry(&self) -> Option<PlanEntry<C>> {
        None
    }

    fn open(&self, entry: Option<&PlanEntry<C>>, _: Now) -> OpenKey<C> {
        match entry {
            Some(PlanEntry::Large(key)) => OpenKey::clone(key),
            Some(PlanEntry::Small(key)) => {
                OpenKey { account: key.account(), plan: Some(key.plan.clone()), waiting: None }
            }
            None => OpenKey { account: Account::default(), plan: None, waiting: None },
        }
    }

    fn close(&mut self, key: OpenKey<C>, _: Now) -> PlanEntry<C> {
        SmallKey::of(&key).map_or_else(|| PlanEntry::Large(Box::new(key)), PlanEntry::Small)
    }

    fn idle_at(&self, entry: &PlanEntry<C>, now: Now) -> Timestamp {
        match entry {
            PlanEntry::Small(key) => {
                let each = key.tallies.iter().zip(key.plan.prepared());
                each.map(|(tally, quota)| tally.empty_at(&quota.rules, now))
                    .max()
                    .unwrap_or_default()
            }
            PlanEntry::Large(key) => key.idle_at(now),
        }
    }
}
