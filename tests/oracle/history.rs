//! The record of what happened to one key, which is all that the checks see.

use std::cmp::Reverse;

use tickbucket::{Denied, Reason};

use super::limit::Limit;
use super::script::{Door, Kind, Script, Wait};

/// A time, with a count that orders what happens within one millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    pub ms: u64,
    pub order: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub key: u8,
    pub plan: usize,
    pub began: Moment,
    /// For a reservation, when it is due.
    pub ended: Moment,
    pub what: What,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum What {
    Request(Request),
    Charge(u64),
    Refund(u64),
    /// What a receipt gave back, of permits that were paid at `paid_ms`.
    GiveBack {
        permits: u64,
        calls: u64,
        paid_ms: u64,
    },
    Pause {
        until_ms: u64,
    },
    SetQuota,
    Reset,
    Restore,
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub permits: u64,
    pub manner: Manner,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    /// A try through a handle began when the handle was made, since its batch may be that old.
    Try(Door),
    Reserve,
    Wait {
        wait: Wait,
        was_neglected: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Granted,
    Refused(Denied),
    Dropped,
}

impl Event {
    pub fn request(&self) -> Option<Request> {
        if let What::Request(request) = self.what { Some(request) } else { None }
    }

    pub fn granted(&self) -> Option<Request> {
        self.request().filter(|request| request.outcome == Outcome::Granted)
    }

    pub fn manner(&self) -> Option<Manner> {
        self.request().map(|request| request.manner)
    }

    pub fn wait(&self) -> Option<Wait> {
        if let Manner::Wait { wait, .. } = self.manner()? { Some(wait) } else { None }
    }

    /// The wait, if it was polled whenever it was woken.
    pub fn polled_wait(&self) -> Option<Wait> {
        if let Manner::Wait { wait, was_neglected: false } = self.manner()? {
            Some(wait)
        } else {
            None
        }
    }

    /// Whether this wait is to be served before `other`, if both are in one line.
    pub fn goes_before(&self, other: &Self) -> bool {
        let rank = |event: &Self| (Reverse(event.wait().map(|wait| wait.priority)), event.began);
        rank(self) < rank(other)
    }

    /// Whether it was refused for a reason that a short wait would not mend.
    pub fn is_refused_for_good(&self) -> bool {
        let outcome = self.request().map(|request| request.outcome);
        matches!(outcome, Some(Outcome::Refused(denied)) if denied.reason() != Reason::NotYet)
    }

    /// Whether it says which plan the key is on.
    pub fn names_plan(&self) -> bool {
        !matches!(self.what, What::Pause { .. } | What::Reset | What::Restart)
    }

    pub fn overlaps(&self, from: Moment, to: Moment) -> bool {
        self.began <= to && self.ended >= from
    }
}

pub struct History<'a> {
    pub script: &'a Script,
    pub plans: &'a [Vec<Limit>],
    /// In the order in which they ended.
    pub events: Vec<Event>,
}

impl History<'_> {
    pub fn during(&self, from: Moment, to: Moment) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.overlaps(from, to))
    }

    /// Whether a waiter's claim may have had a debt put behind it before `until`. The claim cannot
    /// be released then: the waiter stays first, and its time stands through a change of quota.
    pub fn may_be_pinned(&self, waiter: &Event, until: Moment) -> bool {
        let is_debt = |other: &Event| {
            matches!(other.what, What::Charge(_) | What::Restore)
                || other.manner() == Some(Manner::Reserve)
        };
        matches!(self.script.kind, Kind::Single | Kind::Keyed)
            && waiter.wait().is_some()
            && waiter.began < until
            && self.during(waiter.began, until).any(is_debt)
    }

    /// Whether a waiter on Redis may have been given the reservation of a dropped waiter that began
    /// before `until`.
    pub fn may_inherit(&self, waiter: &Event, until: Moment) -> bool {
        let Some(wait) = waiter.wait().filter(|_| self.script.kind.is_on_redis()) else {
            return false;
        };
        self.events.iter().any(|other| {
            other.began < until
                && other.plan == waiter.plan
                && other.request().is_some_and(|request| request.outcome == Outcome::Dropped)
                && other.wait().is_some_and(|dropped| dropped.permits >= wait.permits)
        })
    }

    /// Whether the request's time was fixed when it began, so that nothing later moves it.
    pub fn is_reserved(&self, event: &Event) -> bool {
        match event.manner() {
            Some(Manner::Reserve | Manner::Try(Door::Handle)) => true,
            Some(Manner::Wait { .. }) => self.script.kind.is_on_redis(),
            _ => false,
        }
    }
}
