//! Who goes next: by priority, then by turns between tenants, then by arrival.
//!
//! Each tenant that is waiting has a *tag*: its start, plus its first waiter's cost over its weight. The
//! lowest tag goes first, and a grant makes that tag the tenant's start. A tenant that arrives starts at
//! the last tag that was granted. With costs of 6, a tenant of weight 3 has the tags 2, 4 and 6, and so
//! is served three times by when a tenant of weight 1 is served once. Only a grant moves a start, so a
//! tenant loses nothing by a dropped wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::options::WaitOptions;
use crate::demand::Load;

/// A tag counts in 2⁻³² of a permit, so that a cost of 1 over the largest weight is still above zero.
const TAG_FRACTION_BITS: u32 = 32;

type Priority = Reverse<i8>;

/// A waiter's identity. Its number counts arrivals at all queues from 1, so queues agree on who came first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub(super) priority: Priority,
    tenant: u64,
    number: u64,
    weight: u32,
}

/// Waiters in their order, each with its cost and an `Entry`.
#[derive(Default)]
pub(super) struct Line<Entry> {
    entries: BTreeMap<Ticket, (u64, Entry)>,
    tenants: BTreeMap<(Priority, u64), Tenant>,
    /// The first waiter of each tenant, in the order in which they will go.
    turns: BTreeSet<Turn>,
    lanes: BTreeMap<Priority, Lane>,
}

/// A priority, a tag, the number of the ticket to break a tie, and the ticket.
type Turn = (Priority, u128, u64, Ticket);

#[derive(Default)]
struct Tenant {
    load: Load,
    start: u128,
    turn: Option<Turn>,
}

/// The waiters of one priority.
#[derive(Default)]
struct Lane {
    load: Load,
    last_granted_tag: u128,
}

impl Ticket {
    pub(super) fn next(WaitOptions { priority, tenant, weight, .. }: WaitOptions) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // Relaxed: if one call happens before another, it gets the lower number, as with any one atomic.
        Self { priority: Reverse(priority), tenant, number: NEXT.fetch_add(1, Relaxed), weight }
    }

    /// The ticket of a waiter whose turn has moved its tenant's tag. If it comes back, as after a refusal by
    /// a server, it does not pay for a second turn.
    pub(super) fn with_turn_paid(self) -> Self {
        Self { weight: 0, ..self }
    }

    fn tag(self, start: u128, cost: u64) -> u128 {
        let length = (u128::from(cost) << TAG_FRACTION_BITS).checked_div(self.weight.into());
        start.saturating_add(length.unwrap_or(0))
    }
}

impl<Entry: Default> Line<Entry> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn first(&self) -> Option<Ticket> {
        self.turns.first().map(|(.., ticket)| *ticket)
    }

    /// The first waiter, and then the others in about their order.
    pub(super) fn front(&self) -> impl Iterator<Item = Ticket> {
        self.turns.iter().flat_map(|(.., first)| self.of_tenant(*first).map(|(ticket, _)| ticket))
    }

    pub(super) fn entry(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        self.entries.get_mut(&ticket).map(|(_, entry)| entry)
    }

    /// Two loads that bound what is ahead of the last waiter of `ticket`'s tenant, that waiter included.
    /// Both have all higher priorities. The least adds only that tenant, and the most adds every tenant.
    pub(super) fn least_and_most_load(&self, ticket: Ticket) -> (Load, Load) {
        let higher = self.lanes.range(..ticket.priority);
        let higher = higher.fold(Load::default(), |sum, (_, lane)| sum.plus(lane.load));
        let own = self.tenants[&(ticket.priority, ticket.tenant)].load;
        (higher.plus(own), higher.plus(self.lanes[&ticket.priority].load))
    }

    /// The entry of `ticket`, which is added if need be. A waiter that `has_stood` here, and has no entry,
    /// was passed at the front. If its tenant was forgotten meanwhile, it comes back to the front.
    pub(super) fn join(&mut self, ticket: Ticket, cost: u64, has_stood: bool) -> &mut Entry {
        if !self.entries.contains_key(&ticket) {
            let lane = self.lanes.entry(ticket.priority).or_default();
            let start = if has_stood { 0 } else { lane.last_granted_tag };
            let tenant = self.tenants.entry((ticket.priority, ticket.tenant));
            let tenant = tenant.or_insert(Tenant { start, ..Tenant::default() });
            lane.load = lane.load.plus(Load::of(cost));
            tenant.load = tenant.load.plus(Load::of(cost));
            self.entries.insert(ticket, (cost, Entry::default()));
            self.file_tenant_of(ticket);
        }
        &mut self.entries.entry(ticket).or_default().1
    }

    pub(super) fn remove(&mut self, ticket: Ticket, is_granted: bool) -> Option<Entry> {
        let (cost, entry) = self.entries.remove(&ticket)?;
        let lane = self.lanes.get_mut(&ticket.priority)?;
        let tenant = self.tenants.get_mut(&(ticket.priority, ticket.tenant))?;
        lane.load = lane.load.less(Load::of(cost));
        tenant.load = tenant.load.less(Load::of(cost));
        if is_granted {
            tenant.start = ticket.tag(tenant.start, cost).max(lane.last_granted_tag);
            lane.last_granted_tag = tenant.start;
        }
        if lane.load.calls == 0 {
            self.lanes.remove(&ticket.priority);
        }
        self.file_tenant_of(ticket);
        Some(entry)
    }

    /// Files a tenant under the tag of its first waiter, or forgets a tenant that has no waiter.
    fn file_tenant_of(&mut self, ticket: Ticket) {
        let (name, first) = ((ticket.priority, ticket.tenant), self.of_tenant(ticket).next());
        let Some(tenant) = self.tenants.get_mut(&name) else { return };
        if let Some(turn) = &tenant.turn {
            self.turns.remove(turn);
        }
        let Some((first, cost)) = first else {
            self.tenants.remove(&name);
            return;
        };
        let turn = (first.priority, first.tag(tenant.start, cost), first.number, first);
        tenant.turn = Some(turn);
        self.turns.insert(turn);
    }

    /// The tickets and costs of `ticket`'s tenant, in order.
    fn of_tenant(&self, ticket: Ticket) -> impl Iterator<Item = (Ticket, u64)> {
        let numbered = |number| Ticket { number, ..ticket };
        let entries = self.entries.range(numbered(0)..numbered(u64::MAX));
        entries.map(|(ticket, (cost, _))| (*ticket, *cost))
    }
}
