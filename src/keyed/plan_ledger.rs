//! A plan limiter's entries. A *plain* key has only the counts of its last plan, and so needs little more than
//! their tallies. With one or two quotas those fit in the entry's 48 bytes.

use std::marker::PhantomData;
use std::sync::Arc;

use super::ledger::{Ledger, OpenKey, TryTime, out_of_line};
use crate::account::{Account, Count, Now, Tally};
use crate::bucket::PreparedQuota;
use crate::demand::Load;
use crate::error::Denied;
use crate::plan::{Balance, MAX_QUOTAS, Plan, Receipt};
use crate::units::Timestamp;

const SMALL_COUNTS: usize = 2;

pub(crate) enum PlanEntry<C> {
    Small(Plan, [PlainCount; SMALL_COUNTS]),
    Large(LargeKey<C>),
}

/// An enum of its own, since a third kind of entry would need a tag, and make every entry larger.
pub(crate) enum LargeKey<C> {
    Plain(Plan, Box<[PlainCount]>),
    Open(Box<OpenKey<C>>),
}

/// A count under the quota that has the same place in the key's plan.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(crate) struct PlainCount {
    tally: Tally,
    serial: u32,
}

pub(crate) struct PlanLedger<C>(pub(super) PhantomData<C>);

impl<C> PlanEntry<C> {
    /// `None` unless `key` is plain.
    fn plain(key: &OpenKey<C>) -> Option<Self> {
        let (plan, counts) = (key.plan.as_ref()?, &key.account.counts);
        if !key.has_only_counts() || counts.len() != plan.quotas().len() {
            return None;
        }
        let mut plain = [PlainCount::default(); MAX_QUOTAS];
        for (plain, (id, quota)) in plain.iter_mut().zip(plan.terms()) {
            let is_own = |it: &&Count| it.id == id && it.quota.quota == quota.quota;
            let count = counts.iter().find(is_own).filter(|count| count.fraction == 0)?;
            *plain = PlainCount { tally: count.tally, serial: count.serial };
        }
        Some(match counts.len() {
            ..=SMALL_COUNTS => Self::Small(plan.clone(), *plain.first_chunk()?),
            length => Self::Large(LargeKey::Plain(plan.clone(), plain[..length].into())),
        })
    }

    /// The plan and the counts of a plain key, or else the key in full.
    #[inline]
    fn parts(&self) -> Result<(&Plan, &[PlainCount]), &OpenKey<C>> {
        match self {
            Self::Small(plan, counts) => Ok((plan, counts)),
            Self::Large(LargeKey::Plain(plan, counts)) => Ok((plan, counts)),
            Self::Large(LargeKey::Open(key)) => Err(key),
        }
    }
}

impl<C> LargeKey<C> {
    /// A key that is not plain can only be refused here. Its grants are left to the full path.
    #[inline]
    fn check(&mut self, plan: &Plan, cost: u64, time: TryTime<'_>) -> Option<Result<(), Denied>> {
        let counts = match self {
            Self::Plain(own, counts) => own.is_clone_of(plan).then_some(counts)?,
            Self::Open(key) => {
                let now = time.both().filter(|_| key.waiting.is_none())?;
                return key
                    .account
                    .forecast(plan, Load::default(), cost, now)
                    .ok()?
                    .not_yet
                    .map(Err);
            }
        };
        let (mut paid, mut refusal) = ([PlainCount::default(); MAX_QUOTAS], None::<Denied>);
        for (index, (count, quota)) in counts.iter().zip(plan.prepared()).enumerate() {
            match count.try_paying(quota, cost, time)?.map_err(|denied| denied.in_quota(index)) {
                Ok(count) => paid[index] = count,
                Err(denied) => refusal = Some(refusal.map_or(denied, |first| first.longer(denied))),
            }
        }
        if refusal.is_none() {
            counts.iter_mut().zip(paid).for_each(|(count, paid)| *count = paid);
        }
        Some(refusal.map_or(Ok(()), Err))
    }
}

/// A try on a small key whose counts are those of `plan`. A loop would add a quarter to a refusal's work.
#[inline(always)]
fn check_small(
    counts: &mut [PlainCount; SMALL_COUNTS],
    plan: &Plan,
    cost: u64,
    time: TryTime<'_>,
) -> Option<Result<(), Denied>> {
    let first = counts[0].try_paying(plan.prepared().first()?, cost, time)?;
    let second = match plan.prepared().get(1) {
        Some(quota) => counts[1].try_paying(quota, cost, time)?,
        None => Ok(counts[1]),
    };
    Some(match (first, second) {
        (Ok(first), Ok(second)) => {
            *counts = [first, second];
            Ok(())
        }
        (Err(denied), Ok(_)) => Err(denied.in_quota(0)),
        (Ok(_), Err(denied)) => Err(denied.in_quota(1)),
        (Err(first), Err(second)) => Err(first.in_quota(0).longer(second.in_quota(1))),
    })
}

impl PlainCount {
    /// This count after a grant of `cost`.
    #[inline(always)]
    fn try_paying(
        self,
        PreparedQuota { rules, .. }: &PreparedQuota,
        cost: u64,
        time: TryTime<'_>,
    ) -> Option<Result<Self, Denied>> {
        let (Self { tally, serial }, permits) = (self, rules.permits_for(cost));
        let tried = match &rules.window {
            Some(window) => tally.try_window(window, permits, time.wall.quick(time.now)?)?,
            None => tally.try_steady(rules, permits, time.now)?,
        };
        Some(
            tried.map(|(tally, begins)| Self { tally, serial: serial.wrapping_add(begins.into()) }),
        )
    }

    /// The balance just after a try that [`Self::try_paying`] answered.
    #[inline]
    fn balance(self, PreparedQuota { rules, .. }: &PreparedQuota, now: Now) -> Balance {
        match &rules.window {
            Some(window) => self.tally.rolled_to(window, now.wall).window_balance(window, now.wall),
            None => Balance::of(&rules.read(self.tally.state(rules), now.steady.as_nanos())),
        }
    }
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
            PlanEntry::Small(own, counts) => {
                check_small(own.is_clone_of(plan).then_some(counts)?, plan, cost, time)
            }
            PlanEntry::Large(key) => out_of_line(move || key.check(plan, cost, time)),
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
        let (now, answer) = (time.both()?, Self::check(&(), entry, plan, cost, time)?);
        let (counts, balances) = match entry.parts() {
            Ok((_, counts)) => {
                let each = counts.iter().zip(plan.prepared());
                (counts, each.map(|(count, quota)| count.balance(quota, now)).collect())
            }
            Err(key) => (&[][..], key.account.balances(plan, now)),
        };
        let serials = std::array::from_fn(|index| counts.get(index).map_or(0, |it| it.serial));
        Some(Receipt::of_plan(plan, cost, answer.map(|()| serials), balances))
    }

    #[inline]
    fn any_word(entry: &PlanEntry<C>) -> u64 {
        // An entry often lies in two cache lines, so this reads from both of its ends.
        match entry {
            PlanEntry::Small(_, [.., last]) => last.serial.into(),
            PlanEntry::Large(_) => 0,
        }
    }

    fn copy(entry: &PlanEntry<C>) -> PlanEntry<C> {
        match entry {
            PlanEntry::Small(plan, counts) => PlanEntry::Small(plan.clone(), *counts),
            PlanEntry::Large(LargeKey::Plain(plan, counts)) => {
                PlanEntry::Large(LargeKey::Plain(plan.clone(), counts.clone()))
            }
            PlanEntry::Large(LargeKey::Open(key)) => PlanEntry::Large(LargeKey::Open(key.clone())),
        }
    }

    fn new_entry(&self) -> Option<PlanEntry<C>> {
        None
    }

    fn open(&self, entry: Option<&PlanEntry<C>>, _: Now) -> OpenKey<C> {
        let (plan, counts) = match entry.map(PlanEntry::parts) {
            Some(Ok(plain)) => plain,
            Some(Err(key)) => return key.clone(),
            None => return OpenKey { account: Account::default(), plan: None, waiting: None },
        };
        let counts =
            plan.terms().zip(counts).map(|((id, quota), &PlainCount { tally, serial })| Count {
                id,
                quota: Arc::clone(quota),
                tally,
                fraction: 0,
                serial,
            });
        let account = Account { counts: counts.collect(), ..Account::default() };
        OpenKey { account, plan: Some(plan.clone()), waiting: None }
    }

    fn close(&mut self, key: OpenKey<C>, _: Now) -> PlanEntry<C> {
        PlanEntry::plain(&key).unwrap_or_else(|| PlanEntry::Large(LargeKey::Open(key.into())))
    }

    fn idle_at(&self, entry: &PlanEntry<C>, now: Now) -> Timestamp {
        match entry.parts() {
            Ok((plan, counts)) => {
                let each = counts.iter().zip(plan.prepared());
                each.map(|(it, quota)| it.tally.empty_at(&quota.rules, now))
                    .max()
                    .unwrap_or_default()
            }
            Err(key) => key.idle_at(now),
        }
    }
}
