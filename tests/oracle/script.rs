//! A script is a kind of limiter, a few plans and a list of steps. This file makes random ones.

use std::fmt;

use super::limit::{Limit, MS, PERMIT};
use super::quotas::{COUNTING_CALLS, FOR_KEYS, NOT_FOR_KEYS, WITH_SLACK};

/// Every quota with a rate grants a request of this size in time.
const SMALL_PERMITS: u64 = 5;
pub const KEYS: u8 = 3;
/// The weight of each tenant.
pub const WEIGHTS: [u32; 3] = [1, 1, 3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    Keyed,
    Plans,
    Redis,
    RedisPlans,
}

impl Kind {
    /// Whether the plan comes with each call. The others have one quota, which `set_quota` changes.
    pub fn takes_plans(self) -> bool {
        matches!(self, Self::Plans | Self::RedisPlans)
    }

    pub fn is_on_redis(self) -> bool {
        matches!(self, Self::Redis | Self::RedisPlans)
    }
}

/// What stands between the caller and the limiter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Front {
    Direct,
    Trait,
    RateLimitLayer,
    WaitLayer,
}

/// The way in which a request is made. Only a `RateLimiter` has any but the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Door {
    Plain,
    Handle,
    /// Together with a permit of a second limiter.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    pub permits: u64,
    pub max_wait_ms: Option<u64>,
    pub priority: i8,
    pub tenant: usize,
    pub door: Door,
}

impl Wait {
    pub fn of(permits: u64) -> Self {
        Self { permits, max_wait_ms: None, priority: 0, tenant: 0, door: Door::Plain }
    }
}

/// A number that picks a waiter or a receipt counts back from the newest, and round again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Sleep {
        ms: u64,
    },
    /// Later steps are for this key.
    Key(u8),
    /// Later steps come with this plan, or follow a `set_quota` to it.
    Plan(usize),
    Try(u64, Door),
    /// Tries for all that is available.
    Drain,
    /// Tries, and after a refusal comes back when it was told to.
    Retry(u64),
    /// Reads the balances under this plan.
    Look(usize),
    Wait(Wait),
    /// Sleeps until the waiters that are polled have ended, or for two periods.
    Serve,
    /// Stops polling a waiter, or starts again.
    Neglect(usize),
    Drop(usize),
    Reserve(u64),
    /// A try that leaves a receipt.
    Spend(u64),
    /// Settles a receipt at a true cost. Given none, it cancels a receipt or a reservation.
    Settle(usize, Option<u64>),
    /// Cancels a receipt under a key that did not pay for it.
    CancelElsewhere(usize),
    Charge(u64),
    Refund(u64),
    /// With no length, it lasts until `Resume`.
    Pause {
        ms: Option<u64>,
    },
    Resume,
    /// Pauses the second limiter of [`Door::All`].
    PauseOther {
        ms: u64,
    },
    DropHandle,
    Reset,
    Sweep,
    /// Restores a usage of this many permits, under the plan's first quota.
    Restore(u64),
}

#[derive(Clone, Debug)]
pub struct Script {
    pub kind: Kind,
    pub front: Front,
    pub plans: Vec<Vec<&'static str>>,
    /// The quota of the second limiter of [`Door::All`].
    pub other_quota: &'static str,
    pub max_keys: Option<usize>,
    /// On Redis, the plans are dealt out among this many instances.
    pub instances: usize,
    /// Sleeps and pauses are up to twice this long.
    pub period_ms: u64,
    pub steps: Vec<Step>,
}

/// A source of choices: a seeded generator, or a fuzzer's bytes.
pub trait Choices {
    /// A number below `end`.
    fn below(&mut self, end: u64) -> u64;

    fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == odds - 1
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u64) as usize]
    }
}

/// What a script does next. Some of these take several steps, which would seldom fall in that
/// order one by one.
#[derive(Clone, Copy, PartialEq)]
enum Move {
    Sleep,
    Key,
    Plan,
    Try,
    Drain,
    Retry,
    Look,
    Wait,
    Serve,
    Neglect,
    Drop,
    Reserve,
    Spend,
    Settle,
    Charge,
    Refund,
    Pause,
    Resume,
    Reset,
    Sweep,
    Restore,
    /// Tries for one permit again and again, past a waiter.
    Flood,
    /// A waiter with a `max_wait` is passed by a higher priority.
    Overtake,
    /// Goes from plan to plan, and drains each.
    Tour,
    /// Several tenants queue up.
    Crowd,
    /// A waiter is not polled when its turn comes.
    MissedTurn,
    /// A receipt is cancelled after its window may have ended, or its key was reset.
    LateCancel,
}

#[rustfmt::skip]
const MOVES: &[Move] = {
    use Move::*;
    &[
        Sleep, Key, Plan, Try, Drain, Retry, Look, Look, Wait, Wait, Wait, Serve, Neglect, Drop,
        Reserve, Spend, Settle, Settle, Charge, Refund, Pause, Resume, Reset, Sweep, Restore, Flood,
        Overtake,
    ]
};

impl Script {
    pub fn choose(choices: &mut impl Choices, kind: Kind, front: Front, length: usize) -> Self {
        let family = choices.pick(FOR_KEYS);
        let counting_calls = choices.pick(COUNTING_CALLS);
        let family = match kind {
            Kind::Single => choices.pick(&[family, family, family, WITH_SLACK, NOT_FOR_KEYS]),
            _ if kind.takes_plans() && choices.one_in(8) => counting_calls,
            _ => family,
        };
        let most_quotas = if kind.takes_plans() { choices.pick(&[1, 2, 3]) } else { 1 };
        let mut plans = vec![Vec::new(); choices.pick(&[1, 2, 2, 3, 4])];
        for plan in &mut plans {
            for index in 0..=choices.below(most_quotas) {
                if [WITH_SLACK.texts, NOT_FOR_KEYS.texts].contains(&family.texts) {
                    plan.push(choices.pick(family.texts));
                    continue;
                }
                let family = match index {
                    0 if !choices.one_in(8) => family,
                    1.. if choices.one_in(4) => counting_calls,
                    _ => choices.pick(FOR_KEYS),
                };
                plan.push(if choices.one_in(40) { "0/s" } else { choices.pick(family.texts) });
            }
        }
        let has_cap = matches!(kind, Kind::Keyed | Kind::Plans) && choices.one_in(5);
        let has_two = kind.is_on_redis() && choices.one_in(3);
        if has_two && choices.one_in(2) {
            plans.insert(0, plans[0].clone());
        }
        let mut script = Self {
            kind,
            front,
            plans,
            other_quota: choices.pick(&["8/s burst 2", "1000/s"]),
            max_keys: has_cap.then(|| choices.pick(&[1, 2])),
            instances: if has_two { 2 } else { 1 },
            period_ms: family.period_ms,
            steps: Vec::new(),
        };
        // A record does not show which refusals reached the server, and so converted a lone count.
        if kind == Kind::Redis && !script.has_one_count() {
            script.instances = 1;
        }

        // Each script has its own mix of moves, since resets and refunds in all would hide most
        // faults. Some also have a habit, which makes up a third of their moves.
        let mut mix = vec![Move::Sleep, Move::Sleep, Move::Plan, Move::Try, Move::Look];
        for &next in MOVES {
            mix.extend(vec![next; choices.pick(&[0, 0, 1, 2])]);
        }
        let habits =
            [Move::Tour, Move::Wait, Move::Flood, Move::Crowd, Move::MissedTurn, Move::LateCancel];
        let habit = (!choices.one_in(3)).then(|| choices.pick(&habits));
        while script.steps.len() < length {
            let next = habit.filter(|_| choices.one_in(3)).unwrap_or_else(|| choices.pick(&mix));
            script.steps.extend(script.choose_steps(choices, next, &mix));
        }
        // Redis is compared with the process only as long as every waiter is polled.
        if kind.is_on_redis() && habit != Some(Move::MissedTurn) && !choices.one_in(4) {
            script.steps.retain(|step| !matches!(step, Step::Neglect(_)));
        }
        script
    }

    /// Whether the first quotas of all plans share one count.
    pub fn has_one_count(&self) -> bool {
        let count = |plan: &Vec<&'static str>| Limit::new(plan[0]).id;
        self.plans.iter().all(|plan| count(plan) == count(&self.plans[0]))
    }

    fn choose_steps(&self, choices: &mut impl Choices, next: Move, mix: &[Move]) -> Vec<Step> {
        let small = 1 + choices.below(SMALL_PERMITS);
        let permits = if choices.one_in(4) { 1 + choices.below(30) } else { small };
        let ms = match choices.below(4) {
            0 => self.period_ms / 10 * choices.below(21),
            _ => choices.below(2 * self.period_ms) >> choices.below(8),
        };
        let (index, any) = (choices.below(8) as usize, choices.pick(mix));
        let (sleep, nap) = (Step::Sleep { ms }, Step::Sleep { ms: ms / 8 });
        let plan = |offset| Step::Plan((index + offset) % self.plans.len());
        let has_doors = self.kind == Kind::Single && self.front == Front::Direct;
        let step = match next {
            Move::Sleep => sleep,
            Move::Key if self.kind != Kind::Single => Step::Key(index as u8 % KEYS),
            Move::Plan => plan(0),
            Move::Try if has_doors => {
                Step::Try(permits, choices.pick(&[Door::Plain, Door::Handle, Door::All]))
            }
            Move::Drain => Step::Drain,
            Move::Retry => Step::Retry(permits),
            Move::Look => Step::Look(index % self.plans.len()),
            Move::Wait => Step::Wait(Wait {
                permits,
                max_wait_ms: choices.one_in(3).then_some(4 * ms),
                priority: choices.pick(&[0, 0, 0, 0, 1, 1, i8::MIN, i8::MAX]),
                tenant: choices.pick(&[0, 0, 0, 1, 2]),
                door: if has_doors && index < 2 { Door::All } else { Door::Plain },
            }),
            Move::Serve => Step::Serve,
            Move::Neglect => Step::Neglect(index),
            Move::Drop => Step::Drop(index),
            Move::Reserve if has_doors => Step::Reserve(permits),
            Move::Spend => Step::Spend(permits),
            Move::Settle if index < 2 && self.kind.takes_plans() => Step::CancelElsewhere(index),
            Move::Settle => Step::Settle(index / 2, choices.one_in(2).then_some(permits - 1)),
            Move::Charge => Step::Charge(permits),
            Move::Refund => Step::Refund(permits),
            Move::Pause if has_doors && index < 2 => Step::PauseOther { ms },
            Move::Pause if index == 7 => {
                let meanwhile = self.choose_steps(choices, any, mix);
                return [vec![Step::Pause { ms: None }], meanwhile, vec![sleep, Step::Resume]]
                    .concat();
            }
            Move::Pause => Step::Pause { ms: Some(ms) },
            Move::Resume => Step::Resume,
            Move::Reset if has_doors => Step::DropHandle,
            Move::Reset => Step::Reset,
            Move::Sweep => Step::Sweep,
            Move::Restore => Step::Restore(permits),
            Move::Flood => {
                // The tries take each permit as it is earned, and go on past the waiter's time.
                let limit = Limit::new(self.plans[index % self.plans.len()][0]);
                let is_steady = limit.counts() && !limit.id.is_window;
                let gap_ms = if is_steady { (PERMIT / limit.rate / MS) as u64 + 1 } else { ms / 8 };
                let tries = [Step::Sleep { ms: gap_ms }, Step::Try(1, Door::Plain)]
                    .repeat(2 * small as usize + 1);
                return [vec![plan(0), Step::Drain, Step::Wait(Wait::of(small))], tries].concat();
            }
            Move::Tour => return (0..4).flat_map(|stop| [plan(stop), Step::Drain, nap]).collect(),
            Move::Overtake => {
                let patient = Wait { max_wait_ms: Some(self.period_ms / 4), ..Wait::of(1) };
                let urgent = Wait { priority: 1, ..Wait::of(SMALL_PERMITS) };
                return vec![Step::Drain, Step::Wait(patient), Step::Wait(urgent), Step::Serve];
            }
            Move::Crowd => {
                let tenants = (0..WEIGHTS.len()).map(|turn| (turn + index) % WEIGHTS.len());
                let waits = tenants.flat_map(|tenant| {
                    let wait = Wait { tenant, ..Wait::of(1 + choices.below(small)) };
                    vec![Step::Wait(wait); choices.below(7) as usize]
                });
                return [Step::Drain].into_iter().chain(waits).chain([Step::Serve]).collect();
            }
            Move::MissedTurn => {
                let [first, second] = [small, 1].map(|permits| Step::Wait(Wait::of(permits)));
                let start = vec![Step::Drain, first, Step::Neglect(0), second, Step::Serve];
                let end = vec![choices.pick(&[Step::Drop(0), Step::Neglect(0)]), Step::Drain];
                return [start, self.choose_steps(choices, any, mix), end].concat();
            }
            Move::LateCancel => {
                let meanwhile = choices.pick(&[sleep, sleep, Step::Reset, plan(0)]);
                let cancel = Step::Settle(0, None);
                return vec![Step::Spend(small), meanwhile, Step::Drain, cancel, Step::Drain];
            }
            Move::Try | Move::Key | Move::Reserve => Step::Try(permits, Door::Plain),
        };
        vec![step]
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, front, other_quota, max_keys, instances, .. } = self;
        writeln!(f, "{kind:?}, {front:?}, max_keys {max_keys:?}, {instances} instance(s)")?;
        if *kind == Kind::Single {
            writeln!(f, "other limiter: {other_quota}")?;
        }
        (self.plans.iter().enumerate())
            .try_for_each(|(index, plan)| writeln!(f, "plan {index}: {}", plan.join("; ")))
    }
}
