//! The outcomes that the exact model gives when a race's calls are made one at a time.

use std::time::Duration;

use num_traits::ToPrimitive;

use crate::exact::{Exact, Limit, Model, Policy, exact};
use crate::quota;
use crate::race::{Answer, Call, Outcome, Race};

/// A warm-up's store is a rounded number. The buckets' answers differ by far more or not at all.
const TOLERANCE_NANOS: u64 = 100;

impl Race {
    /// Asserts that every execution has the outcome of some order of the calls.
    pub fn assert_sequential(mut self) {
        // Reveals the debt and the store that the race has left.
        self.after.extend([Call::Available, Call::Reserve(1), Call::Reserve(1), Call::Reserve(1)]);
        let mut start = World::new(self.quota, self.threads.len());
        let main = self.threads.len();
        for call in &self.before {
            start.call(main, *call);
        }
        let mut inherited = std::mem::take(&mut start.reservations[main]).into_iter();
        for (thread, calls) in self.threads.iter().enumerate() {
            if matches!(calls[0], Call::Cancel) {
                start.reservations[thread].extend(inherited.next());
            }
        }
        let mut allowed = Vec::new();
        let end_nanos = start.orders(&self, &mut vec![Vec::new(); main], &mut allowed);
        self.explore(move |outcome| {
            let agrees = |other: &Outcome| {
                outcome
                    .iter()
                    .flatten()
                    .zip(other.iter().flatten())
                    .all(|(a, b)| same(a, b, end_nanos))
            };
            allowed.iter().any(agrees)
        });
    }
}

/// A call may count at any moment inside it, so times within the race are not told apart.
fn same(ours: &Answer, model: &Answer, end_nanos: u64) -> bool {
    let close = |a: u64, b: u64| a.max(end_nanos).abs_diff(b.max(end_nanos)) <= TOLERANCE_NANOS;
    match (*ours, *model) {
        (Answer::Granted(a, a_due), Answer::Granted(b, b_due)) => a == b && close(a_due, b_due),
        (Answer::Refused(Some(a)), Answer::Refused(Some(b))) => close(a, b),
        _ => ours == model,
    }
}

#[derive(Clone)]
struct World {
    model: Model,
    now_nanos: u64,
    /// Names the model's state: a cancel brings the earlier name back.
    version: u64,
    versions_used: u64,
    /// For each thread: the version that a reservation made, and the version and model before it.
    reservations: Vec<Vec<(u64, u64, Model)>>,
}

fn limit(text: &str) -> Limit {
    let quota = crate::race::quota(text);
    let policy = match quota.policy {
        quota::Policy::PayFirst => Policy::PayFirst,
        quota::Policy::WarmUp { period, .. } => {
            Policy::WarmUp { period: exact(period.as_nanos()), cold_factor: exact(3) }
        }
        _ => Policy::PayLater,
    };
    let interval = exact(quota.period.as_nanos()) / exact(quota.permits.0 as u64);
    Limit { policy, interval, burst: exact(quota.burst() as u64) }
}

impl World {
    fn new(text: &str, threads: usize) -> Self {
        let limit = limit(text);
        let stored = if limit.policy == Policy::PayLater { exact(0) } else { limit.capacity() };
        let model = Model::new(limit, stored, &exact(0));
        Self {
            model,
            now_nanos: 0,
            version: 0,
            versions_used: 0,
            reservations: vec![Vec::new(); threads + 1],
        }
    }

    /// Adds the outcome of each way to go on from `so_far`. Returns the time at the end.
    fn orders(&self, race: &Race, so_far: &mut Outcome, outcomes: &mut Vec<Outcome>) -> u64 {
        let mut end_nanos = None;
        for (thread, calls) in race.threads.iter().enumerate() {
            if let Some(call) = calls.get(so_far[thread].len()) {
                let mut next = self.clone();
                so_far[thread].push(next.call(thread, *call));
                end_nanos = Some(next.orders(race, so_far, outcomes));
                so_far[thread].pop();
            }
        }
        end_nanos.unwrap_or_else(|| {
            let mut last = self.clone();
            let after =
                race.after.iter().map(|call| last.call(race.threads.len(), *call)).collect();
            outcomes.push(so_far.iter().cloned().chain([after]).collect());
            self.now_nanos
        })
    }

    fn call(&mut self, thread: usize, call: Call) -> Answer {
        let now = exact(self.now_nanos);
        let whole = |value: Exact| value.to_integer().to_u64().unwrap();
        match call {
            Call::Try(permits) | Call::Reserve(permits) => {
                if self.model.limit.policy == Policy::PayFirst
                    && exact(permits) > self.model.limit.burst
                {
                    return Answer::Refused(None);
                }
                let due_nanos = self.now_nanos + whole(self.model.wait(permits, &now));
                if matches!(call, Call::Try(_)) && due_nanos > self.now_nanos {
                    return Answer::Refused(Some(due_nanos));
                }
                self.reservations[thread].push((
                    self.versions_used + 1,
                    self.version,
                    self.model.clone(),
                ));
                self.changed().take(permits, &now);
                return Answer::Granted(permits, due_nanos);
            }
            Call::UpTo(_) | Call::Available => {
                let mut model = self.model.clone();
                model.advance(&now);
                let has_store = model.free_at == now
                    && model.paused_for(&now) == exact(0)
                    && !matches!(model.limit.policy, Policy::WarmUp { .. });
                let stored = if has_store { whole(model.stored) } else { 0 };
                let Call::UpTo(permits) = call else { return Answer::Count(stored) };
                if stored > 0 {
                    self.changed().take(permits.min(stored), &now);
                }
                return Answer::Granted(permits.min(stored), self.now_nanos);
            }
            Call::Cancel => {
                let last =
                    self.reservations[thread].pop().filter(|(made, ..)| *made == self.version);
                let restored =
                    last.map(|(_, version, model)| (self.version, self.model) = (version, model));
                return Answer::Cancelled(restored.is_some());
            }
            Call::Charge(permits) => self.changed().take(permits, &now),
            Call::Refund(permits) => self.changed().refund(permits, &now),
            Call::Change(text) => self.changed().change(limit(text), &now),
            Call::Pause(pause) => self.changed().pause(&now, &now + exact(pause.as_nanos())),
            Call::Advance(by) => self.now_nanos += by.as_nanos() as u64,
            Call::Resume => unreachable!("the exact model cannot resume"),
            Call::Local(_) | Call::DropLocal => {
                unreachable!("handles need slack, and so have no exact order")
            }
        }
        Answer::Nothing
    }

    fn changed(&mut self) -> &mut Model {
        self.versions_used += 1;
        self.version = self.versions_used;
        &mut self.model
    }
}
