//! A plan limiter's entries: 32 bytes for a key with one or two buckets, and a box for any other.

use std::sync::Arc;
use std::time::Duration;

use super::account::{Account, Provenance, QuotaBucket, READABLE_NANOS};
use super::plan_queue::PlanQueues;
use super::shard::{Ledger, NEVER};
use crate::bucket::{Bucket, PreparedQuota};
use crate::error::Denied;
use crate::plan::{Balance, Balances, Plan};
use crate::units::Timestamp;

const SMALL_BUCKETS: usize = 2;

pub(super) enum PlanEntry {
    /// A key that has only its plan's buckets. A plan of one quota leaves the second unused.
    Small {
        plan: Plan,
        seen_at: Timestamp,
        buckets: [Bucket; SMALL_BUCKETS],
    },
    Large(Box<PlanState>),
}

/// All that is known of a key.
#[derive(Default)]
pub(super) struct PlanState {
    pub(super) account: Account,
    pub(super) queues: PlanQueues,
}

/// A key, and the time of the call that has opened it.
pub(super) struct OpenPlanKey {
    pub(super) state: PlanState,
    pub(super) now: Timestamp,
}

/// This ledger's ticks and idle times are both the nanoseconds of timestamps.
#[derive(Default)]
pub(super) struct PlanLedger {
    /// When the last key to be forgotten became full. No new key is full before that.
    forgotten_at: Timestamp,
}

impl PlanEntry {
    /// Answers a try for a key that is on a clone of `plan` and has no waiters. `None` leaves the try
    /// to the full path.
    #[inline]
    pub(super) fn check(
        &mut self,
        plan: &Plan,
        cost: u64,
        now: Timestamp,
    ) -> Option<Result<(), Denied>> {
        let (own_plan, seen_at, buckets) = match self {
            Self::Small { plan, seen_at, buckets } => (plan, seen_at, buckets),
            Self::Large(state) => return state.check(plan, cost, now),
        };
        if !own_plan.is_clone_of(plan)
            || now.as_nanos().abs_diff(seen_at.as_nanos()) > READABLE_NANOS
        {
            return None;
        }
        let ([mut first, mut second], quotas) = (*buckets, plan.prepared());
        let take = |bucket: &mut Bucket, quota: &PreparedQuota| {
            bucket.try_acquire_n(quota, quota.quota.permits_for(cost), now)
        };
        let answers = (
            take(&mut first, quotas.first()?),
            quotas.get(1).map_or(Ok(()), |quota| take(&mut second, quota)),
        );
        Some(match answers {
            (Ok(()), Ok(())) => {
                (*buckets, *seen_at) = ([first, second], now.max(*seen_at));
                Ok(())
            }
            (Err(denied), Ok(())) => Err(denied.in_quota(0)),
            (Ok(()), Err(denied)) => Err(denied.in_quota(1)),
            (Err(first), Err(second)) => Err(first.in_quota(0).longer(second.in_quota(1))),
        })
    }

    /// The balances just after a [`Self::check`] at `now`.
    #[inline]
    pub(super) fn balances(&self, now: Timestamp) -> Balances {
        match self {
            Self::Small { plan, buckets, .. } => (buckets.iter().zip(plan.prepared()))
                .map(|(bucket, quota)| Balance::of(&bucket.read(quota, now)))
                .collect(),
            Self::Large(state) => state.account.balances(now),
        }
    }

    pub(super) fn to_account(&self) -> Account {
        match self {
            Self::Small { plan, seen_at, buckets } => {
                let held = |(quota, bucket): (&Arc<_>, &Bucket)| QuotaBucket {
                    quota: Arc::clone(quota),
                    bucket: *bucket,
                };
                Account {
                    list: plan.prepared().iter().zip(buckets).map(held).collect(),
                    provenance: Provenance::Plan(plan.clone()),
                    seen_at: *seen_at,
                    resume_at: Timestamp::default(),
                }
            }
            Self::Large(state) => state.account.clone(),
        }
    }
}

impl PlanState {
    #[inline(never)]
    fn check(&mut self, plan: &Plan, cost: u64, now: Timestamp) -> Option<Result<(), Denied>> {
        let is_plain =
            self.account.plan()?.is_clone_of(plan) && self.queues.is_none() && !self.is_small();
        is_plain.then(|| {
            let now = self.account.advance_to(now);
            self.account.take(cost, Duration::ZERO, now).map(drop)
        })
    }

    fn is_small(&self) -> bool {
        let count = self.account.planned_count();
        (1..=SMALL_BUCKETS).contains(&count)
            && self.account.list.len() == count
            && !self.account.is_paused()
            && self.queues.is_none()
    }
}

impl Ledger for PlanLedger {
    type Entry = PlanEntry;
    type Open = OpenPlanKey;
    type View = ();

    #[inline]
    fn view(&self) -> &() {
        &()
    }

    #[inline]
    fn any_word(entry: &PlanEntry) -> u64 {
        matches!(entry, PlanEntry::Large(_)).into()
    }

    fn copy(entry: &PlanEntry) -> PlanEntry {
        match entry {
            PlanEntry::Small { plan, seen_at, buckets } => {
                PlanEntry::Small { plan: plan.clone(), seen_at: *seen_at, buckets: *buckets }
            }
            PlanEntry::Large(_) => PlanEntry::Large(Box::new(PlanState {
                account: entry.to_account(),
                ..PlanState::default()
            })),
        }
    }

    fn open(&mut self, entry: Option<&mut PlanEntry>, now_nanos: u64) -> OpenPlanKey {
        let with = |account| PlanState { account, ..PlanState::default() };
        let mut state = match entry {
            None => with(Account { seen_at: self.forgotten_at, ..Account::default() }),
            Some(PlanEntry::Large(state)) => std::mem::take(&mut **state),
            Some(small) => with(small.to_account()),
        };
        let now = state.account.advance_to(Timestamp::from_nanos(now_nanos));
        OpenPlanKey { state, now }
    }

    fn close(&mut self, OpenPlanKey { state, .. }: OpenPlanKey) -> PlanEntry {
        let (is_small, list, seen_at) =
            (state.is_small(), &state.account.list, state.account.seen_at);
        let buckets =
            std::array::from_fn(|index| list.get(index).map_or(Bucket::full(), |held| held.bucket));
        match state.account.provenance {
            Provenance::Plan(plan) if is_small => PlanEntry::Small { plan, seen_at, buckets },
            _ => PlanEntry::Large(Box::new(state)),
        }
    }

    fn is_blank(&self, OpenPlanKey { state, .. }: &OpenPlanKey) -> bool {
        state.queues.is_none() && state.account.idle_at() == state.account.seen_at
    }

    fn idle_time(&self, entry: &PlanEntry) -> u64 {
        match entry {
            PlanEntry::Small { plan, seen_at, buckets } => {
                let readings = buckets
                    .iter()
                    .zip(plan.prepared())
                    .map(|(bucket, quota)| bucket.read(quota, *seen_at));
                seen_at
                    .after(readings.map(|reading| reading.until_full()).max().unwrap_or_default())
                    .as_nanos()
            }
            PlanEntry::Large(state) if state.queues.is_none() => state.account.idle_at().as_nanos(),
            PlanEntry::Large(_) => NEVER,
        }
    }

    fn time_at(&self, now_nanos: u64) -> Option<u64> {
        Some(now_nanos)
    }

    fn first_tick_at(&self, nanos: u64) -> u64 {
        nanos
    }

    fn forget(&mut self, _: &PlanEntry, idle_nanos: u64) {
        self.forgotten_at = self.forgotten_at.max(Timestamp::from_nanos(idle_nanos));
    }
}
