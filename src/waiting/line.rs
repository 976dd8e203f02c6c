//! The waiters in their order, and how much is ahead of each.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::limit::{Demand, Load};
use super::place::Place;

const LANE_SHIFT: u32 = 56;

/// A waiter's turn, in one order for all queues. The top byte is its *lane*, where lane 0 has the
/// highest priority, and the rest counts arrivals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

#[derive(Default)]
pub(super) struct Line {
    pub(super) entries: BTreeMap<Ticket, Entry>,
    /// The sum of the loads in each lane that has waiters.
    lane_loads: BTreeMap<u8, Load>,
}

pub(super) struct Entry {
    pub(super) demand: Demand,
    pub(super) load: Load,
    /// The running total of the lane's loads, up to and with this one: waiters for 2, 5 and 3 have 2, 7
    /// and 10. A dropped waiter stays in the totals behind it until those are worked out again.
    pub(super) total: Load,
    /// When the waiter's timer ends, or when the waiter was woken.
    pub(super) wake_tick: u64,
    /// `None` once the waiter has been woken.
    pub(super) waker: Option<Waker>,
    /// How many timers the waiter has set.
    pub(super) sleeps: u32,
    /// Set if the waiter takes its own permits, so that the queue only keeps its place.
    pub(super) place: Option<Place>,
}

impl Ticket {
    pub(crate) fn next(priority: i8) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: if one call happens before another, it gets the lower count, as with any one atomic.
        Self(u64::from(i8::MAX.abs_diff(priority)) << LANE_SHIFT | NEXT.fetch_add(1, Relaxed))
    }

    pub(super) fn lane(self) -> u8 {
        (self.0 >> LANE_SHIFT) as u8
    }

    fn start_of_lane(self) -> Self {
        Self(self.0 >> LANE_SHIFT << LANE_SHIFT)
    }
}

impl Line {
    pub(super) fn entry_mut(&mut self, ticket: Ticket) -> &mut Entry {
        self.entries.get_mut(&ticket).expect("the caller has found the ticket in the line")
    }

    pub(super) fn load(&self) -> Load {
        self.lane_loads.values().fold(Load::default(), |sum, load| sum + *load)
    }

    /// The load ahead of `ticket`. A ticket that is not in the line counts as the last of its lane.
    pub(super) fn ahead_of(&self, ticket: Ticket) -> Load {
        let lanes = self.lane_loads.range(..=ticket.lane());
        let all = lanes.fold(Load::default(), |sum, (_, load)| sum + *load);
        let front = self.entries.range(ticket.start_of_lane()..).next();
        let Some((entry, (_, front))) = self.entries.get(&ticket).zip(front) else { return all };
        let lane = self.lane_loads[&ticket.lane()];
        let in_lane = (entry.total - entry.load) - (front.total - front.load);
        all - lane + in_lane.zip(lane - entry.load, |ahead, most| ahead.min(most).max(0))
    }

    pub(super) fn insert(&mut self, ticket: Ticket, demand: Demand, load: Load) {
        let before = self.entries.range(ticket.start_of_lane()..ticket).next_back();
        let after =
            self.entries.range(ticket..).next().filter(|(next, _)| next.lane() == ticket.lane());
        let total = match (before, after) {
            (Some((_, before)), _) => before.total + load,
            (None, Some((_, after))) => after.total - after.load,
            (None, None) => load,
        };
        let entry =
            Entry { demand, load, total, wake_tick: 0, waker: None, sleeps: 0, place: None };
        self.entries.insert(ticket, entry);
        self.add_to_lane(ticket, load);
    }

    pub(super) fn set_load(&mut self, ticket: Ticket, load: Load) {
        let growth = load - std::mem::replace(&mut self.entry_mut(ticket).load, load);
        self.add_to_lane(ticket, growth);
    }

    /// Works out the running total of `ticket` again, from the total of the waiter just ahead.
    pub(super) fn retotal(&mut self, ticket: Ticket) {
        let mut up_to = self.entries.range_mut(ticket.start_of_lane()..=ticket);
        if let (Some((_, entry)), Some((_, before))) = (up_to.next_back(), up_to.next_back()) {
            entry.total = before.total + entry.load;
        }
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Entry> {
        let entry = self.entries.remove(&ticket)?;
        match self.entries.range(ticket.start_of_lane()..).next() {
            Some((next, _)) if next.lane() == ticket.lane() => {
                self.add_to_lane(ticket, Load::default() - entry.load)
            }
            _ => _ = self.lane_loads.remove(&ticket.lane()),
        }
        Some(entry)
    }

    fn add_to_lane(&mut self, ticket: Ticket, load: Load) {
        let sum = self.lane_loads.entry(ticket.lane()).or_default();
        *sum = *sum + load;
    }
}
