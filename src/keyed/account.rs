//! A key's buckets under a plan, and what each verb does to them.

use std::sync::Arc;
use std::time::Duration;

use super::Usage;
use crate::arithmetic::Reading;
use crate::bucket::{Bucket, PreparedQuota};
use crate::error::Denied;
use crate::plan::{Balance, Balances, Plan};
use crate::units::Timestamp;

const DAY_NANOS: u64 = 86_400 * 1_000_000_000;
/// A bare bucket can be read this far from the time of its last change, at any rate.
pub(super) const READABLE_NANOS: u64 = 50 * DAY_NANOS;

#[derive(Clone, Default)]
pub(super) struct Account {
    /// A bucket for each of the plan's quotas, in their order, and then the *remembered* buckets of
    /// earlier plans. `plan_change.rs` says which are remembered.
    pub(super) list: Box<[QuotaBucket]>,
    pub(super) provenance: Provenance,
    /// The latest time at which the key has been looked at.
    pub(super) seen_at: Timestamp,
    /// The end of a pause, or zero once the pause is over.
    pub(super) resume_at: Timestamp,
}

#[derive(Clone)]
pub(super) struct QuotaBucket {
    pub(super) quota: Arc<PreparedQuota>,
    pub(super) bucket: Bucket,
}

/// Where an account's list comes from. Unless it comes from a plan, every bucket is a remembered one.
#[derive(Clone, Default)]
pub(super) enum Provenance {
    Plan(Plan),
    /// The list has only rows of the export that was made at this time.
    Export(Timestamp),
    #[default]
    Other,
}

impl QuotaBucket {
    pub(super) fn read(&self, now: Timestamp) -> Reading<'_> {
        self.bucket.read(&self.quota, now)
    }

    pub(super) fn is_full(&self, now: Timestamp) -> bool {
        self.read(now).deficit_units() == 0
    }

    /// The allowance, if this is a fixed window.
    pub(super) fn allowance(&self) -> Option<u64> {
        self.quota.rules.window.map(|window| window.allowance)
    }

    /// Whether use carries over between this bucket and `other`.
    pub(super) fn is_alike(&self, other: &PreparedQuota) -> bool {
        self.quota.meter == other.meter
            && self.quota.rules.keeps_count()
            && other.rules.keeps_count()
    }

    /// Whether this remembered bucket also limits `planned`. A remembered fixed window does until it
    /// ends, so that a move to a window with other boundaries hands out no second allowance.
    fn binds(&self, planned: &Self) -> bool {
        self.is_alike(&planned.quota) && self.allowance().is_some() && planned.allowance().is_some()
    }

    /// Leaves the bucket at least `deficit_units` short of full at `now`.
    pub(super) fn raise_to(&mut self, deficit_units: u64, now: Timestamp) {
        if deficit_units > self.read(now).deficit_units() {
            self.bucket = Bucket::with_deficit(&self.quota, deficit_units, now);
        }
    }

    /// Charges this remembered bucket for use under the current plan, but only until it is empty. If the
    /// current plan is in debt until `paid_nanos`, this bucket may be in debt for as long.
    ///
    /// Without that debt, a key could take a free request at each visit to a pay-later plan.
    fn charge_along(&mut self, permits: u64, paid_nanos: u64, now: Timestamp) {
        let (reading, rules) = (self.read(now), &self.quota.rules);
        let debt_units = rules.moment(paid_nanos).units - rules.moment(now.as_nanos()).units;
        let most_units = u128::from(reading.deficit_up_to_empty(permits)) + debt_units;
        let cost_units = permits.saturating_mul(rules.permit_units());
        let in_full_units = reading.deficit_units().saturating_add(cost_units);
        self.raise_to(most_units.min(in_full_units.into()) as u64, now);
    }

    /// Charges the bucket at `now` so that it has at most one permit when a pause ends at `resume_at`.
    pub(super) fn hold_until(&mut self, resume_at: Timestamp, now: Timestamp) {
        let (_, state) = self.read(now).paused_until(resume_at.as_nanos());
        self.raise_to(self.quota.rules.read(state, now.as_nanos()).deficit_units(), now);
    }
}

impl Account {
    pub(super) fn plan(&self) -> Option<&Plan> {
        if let Provenance::Plan(plan) = &self.provenance { Some(plan) } else { None }
    }

    /// The plan's buckets, and the remembered ones.
    pub(super) fn split(&self) -> (&[QuotaBucket], &[QuotaBucket]) {
        self.list.split_at(self.planned_count())
    }

    pub(super) fn planned_count(&self) -> usize {
        self.plan().map_or(0, |plan| plan.quotas().len())
    }

    pub(super) fn is_paused(&self) -> bool {
        self.resume_at > self.seen_at
    }

    /// Brings the account up to `now`, and returns the time at which to answer. That time is `now`, unless
    /// the clock has stepped back by over 50 days. A refusal's wait is then too short.
    pub(super) fn advance_to(&mut self, now: Timestamp) -> Timestamp {
        let (then, planned_count) = (self.seen_at, self.planned_count());
        if self.is_paused() && self.resume_at <= now {
            let resume_at = std::mem::take(&mut self.resume_at);
            self.keep_readable(then, resume_at);
            self.list[..planned_count]
                .iter_mut()
                .for_each(|held| held.hold_until(resume_at, resume_at));
            self.keep_readable(resume_at, now);
        } else {
            self.keep_readable(then, now);
        }
        self.seen_at = then.max(now);
        self.forget_rested();
        now.max(Timestamp::from_nanos(then.as_nanos().saturating_sub(READABLE_NANOS)))
    }

    /// Forgets each remembered bucket once it and all the buckets that are alike to it are full.
    pub(super) fn forget_rested(&mut self) {
        self.forget_full(|held, account| {
            let mut alike = account.list.iter().filter(|other| other.is_alike(&held.quota));
            alike.all(|other| other.is_full(account.seen_at))
        });
    }

    /// Forgets those of the full remembered buckets that are `chosen`.
    fn forget_full(&mut self, chosen: impl Fn(&QuotaBucket, &Self) -> bool) {
        let (planned, remembered) = self.split();
        let goes = |held: &QuotaBucket| held.is_full(self.seen_at) && chosen(held, self);
        if remembered.iter().any(goes) {
            let kept = remembered.iter().filter(|held| !goes(held));
            self.list = planned.iter().chain(kept).cloned().collect();
        }
    }

    /// A bare bucket's time wraps, so once a day this moves the time of each long-full bucket up to a day
    /// ago. If the time were moved up to now, a late waiter could not be charged as of its due time.
    fn keep_readable(&mut self, then: Timestamp, now: Timestamp) {
        if now.as_nanos() / DAY_NANOS > then.as_nanos() / DAY_NANOS {
            let rested_at = Timestamp::from_nanos(now.as_nanos() - DAY_NANOS);
            for held in &mut self.list {
                held.bucket = held.bucket.aged(&held.quota, then.min(rested_at), rested_at);
            }
        }
    }

    /// Shows `look` the bucket as it reads at `now`, with the key's pause.
    fn read<T>(
        &self,
        held: &QuotaBucket,
        now: Timestamp,
        look: impl FnOnce(&Reading<'_>) -> T,
    ) -> T {
        if !self.is_paused() {
            return look(&held.read(now));
        }
        let (rules, state) = held.read(now).paused_until(self.resume_at.as_nanos());
        look(&rules.read(state, now.as_nanos()))
    }

    /// Shows `look` each limit that a request must pass, with the index of its quota: the quota's own
    /// bucket, and then each remembered window that binds it, cut down to the quota's allowance.
    pub(super) fn for_each_limit(
        &self,
        now: Timestamp,
        mut look: impl FnMut(usize, &QuotaBucket, &Reading<'_>),
    ) {
        let (planned, remembered) = self.split();
        for (index, own) in planned.iter().enumerate() {
            self.read(own, now, |reading| look(index, own, reading));
            for window in remembered.iter().filter(|held| held.binds(own) && !held.is_full(now)) {
                let excess =
                    window.allowance().unwrap_or(0).saturating_sub(own.allowance().unwrap_or(0));
                self.read(window, now, |reading| {
                    look(index, window, &reading.behind(excess.into()))
                });
            }
        }
    }

    /// The longest of the refusals that `decide` gives. Each limit is asked for `cost`, or for 1 if it
    /// counts calls.
    pub(super) fn longest_refusal(
        &self,
        cost: u64,
        now: Timestamp,
        mut decide: impl FnMut(&QuotaBucket, &Reading<'_>, u64) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let mut longest = None::<Denied>;
        self.for_each_limit(now, |index, held, reading| {
            if let Err(denied) = decide(held, reading, held.quota.quota.permits_for(cost)) {
                let denied = denied.in_quota(index);
                longest = Some(longest.map_or(denied, |longest| longest.longer(denied)));
            }
        });
        longest.map_or(Ok(()), Err)
    }

    /// Takes a `cost` above 0 from every quota if it is due within `max_wait`, and returns the wait.
    pub(super) fn take(
        &mut self,
        cost: u64,
        max_wait: Duration,
        now: Timestamp,
    ) -> Result<Duration, Denied> {
        let mut wait = Duration::ZERO;
        self.longest_refusal(cost, now, |_, reading, permits| {
            reading.take(permits, max_wait).map(|taken| wait = wait.max(taken.wait))
        })?;
        self.add_use(now, |held| {
            let permits = held.quota.quota.permits_for(cost);
            permits + if wait.is_zero() { 0 } else { held.read(now).forfeited(permits) }
        });
        Ok(wait)
    }

    /// Records work that is done against every quota of cost, or against none.
    pub(super) fn charge(&mut self, cost: u64, now: Timestamp) -> Result<(), Denied> {
        let permits = |held: &QuotaBucket| if held.quota.meter.counts_calls { 0 } else { cost };
        let refusals = self.split().0.iter().enumerate().filter_map(|(index, held)| {
            Some({ held.bucket }.charge(&held.quota, permits(held), now).err()?.in_quota(index))
        });
        refusals.reduce(Denied::longer).map_or(Ok(()), Err)?;
        self.add_use(now, permits);
        Ok(())
    }

    /// Charges the plan's buckets, which the caller has checked, and the remembered buckets that are alike
    /// to them. A full remembered bucket is forgotten instead, or a busy key would remember it for ever.
    fn add_use(&mut self, now: Timestamp, permits: impl Fn(&QuotaBucket) -> u64) {
        self.forget_full(|held, account| {
            permits(held) > 0 && account.split().0.iter().any(|own| held.is_alike(&own.quota))
        });
        let (planned_count, seen_at) = (self.planned_count(), self.seen_at);
        let (planned, remembered) = self.list.split_at_mut(planned_count);
        for held in &mut *planned {
            let permits = permits(held);
            let _checked_by_the_caller = held.bucket.charge(&held.quota, permits, now);
        }
        for held in remembered {
            let alike = planned.iter().filter(|own| held.is_alike(&own.quota));
            if let Some(paid_nanos) = alike.map(|own| own.read(seen_at).due_tick(0)).max() {
                held.charge_along(permits(held), paid_nanos, seen_at);
            }
        }
    }

    /// Gives back `cost`, and `calls` to the quotas that count calls. Only the plan's buckets and the
    /// windows that bind them gain. A fixed window that began after `paid_at` gains nothing.
    pub(super) fn give_back(&mut self, cost: u64, calls: u64, paid_at: Timestamp, now: Timestamp) {
        let planned_count = self.planned_count();
        let (planned, remembered) = self.list.split_at_mut(planned_count);
        let give_back = |held: &mut QuotaBucket| {
            if held.read(now).is_in_window_of(paid_at.as_nanos()) {
                let permits = if held.quota.meter.counts_calls { calls } else { cost };
                held.bucket.refund(&held.quota, permits, now);
            }
        };
        remembered
            .iter_mut()
            .filter(|held| planned.iter().any(|own| held.binds(own)))
            .for_each(give_back);
        planned.iter_mut().for_each(give_back);
    }

    pub(super) fn balances(&self, now: Timestamp) -> Balances {
        let own = self.split().0.iter().map(|held| self.read(held, now, Balance::of));
        let mut balances: Balances = own.collect();
        self.for_each_limit(now, |index, held, reading| {
            balances.tighten(
                index,
                Balance::of(reading),
                self.read(held, now, |own| own.until_full()),
            );
        });
        balances
    }

    /// When every bucket will be full and any pause over, so that the key can be forgotten.
    pub(super) fn idle_at(&self) -> Timestamp {
        let ((planned, remembered), now) = (self.split(), self.seen_at);
        let planned =
            planned.iter().map(|held| self.read(held, now, |reading| reading.until_full()));
        let until_full = planned.chain(remembered.iter().map(|held| held.read(now).until_full()));
        now.after(until_full.max().unwrap_or_default()).max(self.resume_at)
    }

    /// A row for each bucket that is short of full, and one for a pause. A bucket's row also holds the
    /// pause as a debt, so that a restored key comes back from the pause with at most one permit.
    ///
    /// A full bucket has a row too while an alike bucket is not full, or after a restore it would start with
    /// the other bucket's use. Among alike rows the last to fill comes first, since a full row adds no key.
    pub(super) fn usage(&self, now: Timestamp) -> impl Iterator<Item = Usage> {
        let read = |(index, held)| {
            let mut reading = QuotaBucket::read(held, self.seen_at);
            if self.is_paused() && index < self.planned_count() {
                let (_, state) = reading.paused_until(self.resume_at.as_nanos());
                reading = held.quota.rules.read(state, reading.tick);
            }
            (held, reading)
        };
        let readings: Vec<_> = self.list.iter().enumerate().map(read).collect();
        let (outlasted, lasting): (Vec<_>, Vec<_>) = readings.iter().partition(|(held, own)| {
            let mut alike = readings.iter().filter(|(other, _)| other.is_alike(&held.quota));
            alike.any(|(_, other)| other.until_full() > own.until_full())
        });
        let lasting = lasting.into_iter().filter(|(_, reading)| reading.deficit_units() > 0);
        let row =
            |(held, reading): (&QuotaBucket, _)| Usage::of_any(held.quota.quota, &reading, now);
        let rows: Vec<_> = lasting.chain(outlasted).map(row).collect();
        rows.into_iter().chain(Usage::of_pause(now.until(self.resume_at), now))
    }
}
