//! A key's buckets under a plan, and how they move to another plan.
//!
//! A bucket that the next plan cannot take over whole becomes a *leftover*. It refuses nothing, but
//! is kept until it is full again, so that a key which goes to another plan and back finds what it
//! had used still there.

use std::time::Duration;

use super::shard::Ledger;
use crate::arithmetic::Reading;
use crate::bucket::{Bucket, PreparedQuota};
use crate::error::Denied;
use crate::plan::{MAX_QUOTAS, Plan};
use crate::units::Timestamp;

/// A bare bucket can be read this far from the time of its last change, at any rate.
const READABLE_NANOS: u64 = 50 * 86_400 * 1_000_000_000;
const INLINE_BUCKETS: usize = 2;

/// One bucket for each of a plan's quotas, in their order. Any beyond those mean nothing.
type Buckets = [Bucket; MAX_QUOTAS];

#[derive(Clone, Default)]
pub(super) struct Account {
    /// `None` until the key first comes with a plan.
    plan: Option<Plan>,
    /// The latest time at which the buckets have been changed.
    changed_at: Timestamp,
    store: Store,
}

/// A plan of one or two quotas needs no allocation.
#[derive(Clone)]
enum Store {
    Inline([Bucket; INLINE_BUCKETS]),
    Boxed(Box<(Buckets, Vec<Leftover>)>),
}

type Leftover = (PreparedQuota, Bucket);

/// An account, and the time of the call that has opened it.
#[derive(Clone)]
pub(super) struct OpenAccount {
    account: Account,
    pub(super) now: Timestamp,
}

/// Its ticks and its idle times are both the nanoseconds of timestamps.
#[derive(Default)]
pub(super) struct PlanLedger {
    /// When the last key to be forgotten became full. No new key is full before that.
    forgotten_at: Timestamp,
}

impl Default for Store {
    fn default() -> Self {
        Self::Inline(Default::default())
    }
}

impl Account {
    /// Answers a try, and shows `look` the buckets after it. `None` leaves it to the full path.
    #[inline]
    pub(super) fn check(
        &mut self,
        plan: &Plan,
        permits: u64,
        now: Timestamp,
        look: &mut impl FnMut(&[Bucket], Timestamp),
    ) -> Option<Result<(), Denied>> {
        let is_readable = now.as_nanos().abs_diff(self.changed_at.as_nanos()) <= READABLE_NANOS;
        if !(is_readable && self.plan.as_ref()?.is_clone_of(plan) && self.leftovers().is_empty()) {
            return None;
        }
        let answer = self.change_all(
            plan,
            #[inline(always)]
            move |bucket, quota| bucket.try_acquire_n(quota, permits, now),
        );
        if answer.is_ok() {
            self.changed_at = self.changed_at.max(now);
        }
        look(self.buckets(), now);
        Some(answer)
    }

    /// Makes `change` to the bucket of each of the plan's quotas, or to none if any refuses.
    #[inline(always)]
    fn change_all(
        &mut self,
        plan: &Plan,
        change: impl Fn(&mut Bucket, &PreparedQuota) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        match &mut self.store {
            Store::Inline(buckets) => change_each(buckets, plan.prepared(), change),
            Store::Boxed(boxed) => change_each(&mut boxed.0, plan.prepared(), change),
        }
    }

    #[inline]
    fn buckets(&self) -> &[Bucket] {
        match &self.store {
            Store::Inline(buckets) => buckets,
            Store::Boxed(boxed) => &boxed.0,
        }
    }

    #[inline]
    fn leftovers(&self) -> &[Leftover] {
        match &self.store {
            Store::Inline(_) => &[],
            Store::Boxed(boxed) => &boxed.1,
        }
    }

    /// Every bucket with its quota, leftovers included.
    fn all(&self) -> impl Iterator<Item = (&PreparedQuota, Bucket)> {
        let current = self.plan.iter().flat_map(Plan::prepared).zip(self.buckets().iter().copied());
        current.chain(self.leftovers().iter().map(|(quota, bucket)| (quota, *bucket)))
    }

    /// Every bucket as it reads at `now`, or at its last change if the clock has stepped back.
    pub(super) fn readings(
        &self,
        now: Timestamp,
    ) -> impl Iterator<Item = (&PreparedQuota, Reading<'_>)> {
        self.all().map(move |(quota, bucket)| {
            let state = bucket.read(quota, self.changed_at).found;
            (quota, quota.rules.read(state, now.max(self.changed_at).as_nanos()))
        })
    }

    fn set(&mut self, plan: Option<Plan>, buckets: Buckets, mut leftovers: Vec<Leftover>) {
        leftovers.retain(|(quota, bucket)| bucket.read(quota, self.changed_at).deficit_in(1) > 0);
        let fits = leftovers.is_empty()
            && plan.as_ref().is_none_or(|plan| plan.quotas().len() <= INLINE_BUCKETS);
        self.store = match fits {
            true => Store::Inline(std::array::from_fn(|index| buckets[index])),
            false => Store::Boxed(Box::new((buckets, leftovers))),
        };
        self.plan = plan;
    }

    /// Replaces every bucket with what `change` makes of it, given whether it is a leftover.
    fn map_all(&mut self, change: impl Fn(&PreparedQuota, Bucket, bool) -> Bucket) {
        let current = self.plan.iter().flat_map(Plan::prepared);
        let (buckets, leftovers) = match &mut self.store {
            Store::Inline(buckets) => (&mut buckets[..], &mut [][..]),
            Store::Boxed(boxed) => (&mut boxed.0[..], &mut boxed.1[..]),
        };
        buckets
            .iter_mut()
            .zip(current)
            .for_each(|(bucket, quota)| *bucket = change(quota, *bucket, false));
        leftovers.iter_mut().for_each(|(quota, bucket)| *bucket = change(quota, *bucket, true));
    }
}

#[inline(always)]
fn change_each<const N: usize>(
    buckets: &mut [Bucket; N],
    quotas: &[PreparedQuota],
    change: impl Fn(&mut Bucket, &PreparedQuota) -> Result<(), Denied>,
) -> Result<(), Denied> {
    let mut next = *buckets;
    for (bucket, quota) in next.iter_mut().zip(quotas) {
        if change(bucket, quota).is_err() {
            return longest_refusal(buckets, quotas, change);
        }
    }
    *buckets = next;
    Ok(())
}

#[inline(never)]
fn longest_refusal(
    buckets: &[Bucket],
    quotas: &[PreparedQuota],
    change: impl Fn(&mut Bucket, &PreparedQuota) -> Result<(), Denied>,
) -> Result<(), Denied> {
    let refusals = buckets.iter().zip(quotas).enumerate().filter_map(|(index, (bucket, quota))| {
        Some(change(&mut { *bucket }, quota).err()?.in_quota(index))
    });
    refusals.reduce(Denied::longer).map_or(Ok(()), Err)
}

impl OpenAccount {
    pub(super) fn buckets(&self) -> &[Bucket] {
        self.account.buckets()
    }

    /// Puts the key on `plan`. A quota that it had before keeps its bucket. Any other takes over the
    /// most that was used under a quota of the same period.
    pub(super) fn move_to(&mut self, plan: &Plan) {
        let (account, at) = (&self.account, self.account.changed_at);
        if account.plan.as_ref() == Some(plan) && account.leftovers().is_empty() {
            return self.account.plan = Some(plan.clone());
        }
        let mut buckets = Buckets::default();
        for (bucket, to) in buckets.iter_mut().zip(plan.prepared()) {
            let kept = account.all().find(|(from, _)| from.quota == to.quota).map(|(_, kept)| kept);
            *bucket = kept.unwrap_or_else(|| {
                let alike = account.all().filter(|(from, _)| are_alike(from, to));
                let used_units =
                    alike.map(|(from, old)| old.read(from, at).carried_units(&to.rules));
                Bucket::with_deficit(to, used_units.max().unwrap_or(0), at)
            });
        }
        let is_taken_over = |from: &PreparedQuota, old: Bucket| {
            plan.prepared().iter().zip(buckets).any(|(to, new)| {
                let in_new_units = |bucket: Bucket, quota| {
                    bucket.read(quota, at).deficit_in(to.rules.permit_units())
                };
                let is_new_to_the_key = || account.all().all(|(had, _)| had.quota != to.quota);
                // A steady quota would earn back what a window must not have until it ends.
                let refills_sooner = from.rules.window.is_some() && to.rules.window.is_none();
                from.quota == to.quota
                    || (are_alike(from, to)
                        && is_new_to_the_key()
                        && !refills_sooner
                        && in_new_units(old, from) <= in_new_units(new, to))
            })
        };
        let leftovers = account.all().filter(|(from, old)| !is_taken_over(from, *old));
        let leftovers = leftovers.map(|(quota, bucket)| (quota.clone(), bucket)).collect();
        self.account.set(Some(plan.clone()), buckets, leftovers);
    }

    /// Takes `permits` from each of the quotas of `plan`, which the key is on, by `take`.
    pub(super) fn take(
        &mut self,
        plan: &Plan,
        permits: u64,
        take: impl Fn(&mut Bucket, &PreparedQuota, u64, Timestamp) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let now = self.now;
        self.account.change_all(plan, |bucket, quota| take(bucket, quota, permits, now))?;
        // A leftover is never put into debt by use under another plan.
        self.change_alike_leftovers(plan, |bucket, quota| {
            let _stored = bucket.charge(quota, permits.min(bucket.available(quota, now)), now);
        });
        Ok(())
    }

    pub(super) fn refund(&mut self, plan: &Plan, permits: u64) {
        let now = self.now;
        let refund =
            |bucket: &mut Bucket, quota: &PreparedQuota| bucket.refund(quota, permits, now);
        let _never_refused = self.account.change_all(plan, |bucket, quota| {
            refund(bucket, quota);
            Ok(())
        });
        self.change_alike_leftovers(plan, refund);
    }

    /// Adds a bucket from another process. What it has used carries over to the key's quotas of the
    /// same period, unless they have used more.
    pub(super) fn restore(&mut self, restored: impl FnOnce(Timestamp) -> Option<Leftover>) {
        let at = self.account.changed_at;
        let Some((from, restored)) = restored(at) else { return };
        let raised = |(quota, bucket): (&PreparedQuota, Bucket)| {
            let carried_units = if are_alike(&from, quota) {
                restored.read(&from, at).carried_units(&quota.rules)
            } else {
                0
            };
            let used_units = bucket.read(quota, at).deficit_units().max(carried_units);
            (quota.clone(), Bucket::with_deficit(quota, used_units, at))
        };
        let mut all: Vec<Leftover> = self.account.all().map(raised).collect();
        if all.iter().all(|(had, _)| had.quota != from.quota) {
            all.push((from, restored));
        }
        self.account.set(None, Buckets::default(), all);
    }

    /// Use under the current plan also counts for the leftovers of its periods.
    fn change_alike_leftovers(
        &mut self,
        plan: &Plan,
        change: impl Fn(&mut Bucket, &PreparedQuota),
    ) {
        self.account.map_all(|quota, mut bucket, is_leftover| {
            if is_leftover && plan.prepared().iter().any(|current| are_alike(quota, current)) {
                change(&mut bucket, quota);
            }
            bucket
        });
    }
}

/// Whether use carries over from one quota to the other.
fn are_alike(a: &PreparedQuota, b: &PreparedQuota) -> bool {
    a.rules.keeps_count()
        && b.rules.keeps_count()
        && a.quota.nominal_period() == b.quota.nominal_period()
}

impl Ledger for PlanLedger {
    type Entry = Account;
    type Open = OpenAccount;

    fn open(&mut self, entry: Option<&mut Account>, now_nanos: u64) -> OpenAccount {
        let mut account = entry.map_or_else(
            || Account { changed_at: self.forgotten_at, ..Account::default() },
            std::mem::take,
        );
        let (then, now) = (account.changed_at, Timestamp::from_nanos(now_nanos));
        if now > then {
            account.map_all(|quota, bucket, _| bucket.aged(quota, then, now));
            account.changed_at = now;
        }
        // After a longer step back than this, a refusal's wait is too short. It is still a refusal.
        let earliest = Timestamp::from_nanos(then.as_nanos().saturating_sub(READABLE_NANOS));
        OpenAccount { account, now: now.max(earliest) }
    }

    fn close(&mut self, open: OpenAccount) -> Account {
        open.account
    }

    fn is_blank(&self, open: &OpenAccount) -> bool {
        open.account.readings(open.now).all(|(_, reading)| reading.deficit_units() == 0)
    }

    fn idle_time(&self, account: &Account) -> u64 {
        let until_full = account
            .readings(account.changed_at)
            .map(|(_, reading)| reading.duration_until(reading.deficit_units()));
        account.changed_at.after(until_full.max().unwrap_or(Duration::ZERO)).as_nanos()
    }

    fn time_at(&self, now_nanos: u64) -> Option<u64> {
        Some(now_nanos)
    }

    fn first_tick_at(&self, nanos: u64) -> u64 {
        nanos
    }

    fn forget(&mut self, _: &Account, idle_nanos: u64) {
        self.forgotten_at = self.forgotten_at.max(Timestamp::from_nanos(idle_nanos));
    }
}
