//! A script is a kind of limiter, a few plans and a list of steps. This file makes random ones.

use std::fmt;

use super::quotas::{COUNTING_CALLS, FOR_KEYS, NOT_FOR_KEYS, SAME_BURST};

/// Every quota grants a request of this size in time.
const SMALL_PERMITS: u64 = 5;
pub const KEYS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    Keyed,
    Plans,
    Redis,
    RedisPlans,
    /// A `PlanLimiter` and a `RedisPlanLimiter`, which must give the same answers.
    Twins,
}

impl Kind {
    /// Whether the plan comes with each call. The others have one quota, which `set_quota` changes.
    pub fn takes_plans(self) -> bool {
        matches!(self, Self::Plans | Self::RedisPlans | Self::Twins)
    }

    /// Redis is not asked about a plan with no limit, so only one twin would hear of a pause under it.
    pub fn can_play(self, plan: &[&str]) -> bool {
        self != Self::Twins || plan.iter().any(|text| *text != "unlimited")
    }

    pub fn is_on_redis(self) -> bool {
        matches!(self, Self::Redis | Self::RedisPlans | Self::Twins)
    }
}

/// What stands between the caller and the limiter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Front {
    Direct,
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
    pub door: Door,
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
    /// Tries for one permit, again and again.
    Flood {
        tries: u64,
        gap_ms: u64,
    },
    /// Goes from each plan to the next, and drains it.
    Tour {
        stops: u64,
        gap_ms: u64,
    },
    /// Looks, tries, and after a refusal comes back when it was told to.
    Probe(u64),
    /// Reads the balances, and comes back when that of this quota says there will be more.
    Look(usize),
    /// Tries, and refunds at once.
    Undo(u64),
    /// Spends, and cancels at once.
    Unspend(u64),
    Wait(Wait),
    /// Sleeps until the waiters that are polled have ended, or for two periods.
    Serve,
    /// Stops polling a waiter, or starts again.
    Neglect(usize),
    Drop(usize),
    Reserve(u64),
    /// A try that leaves a receipt.
    Spend(u64),
    /// Cancels a receipt or a reservation.
    Cancel(usize),
    /// Settles a receipt at a true cost.
    Settle(usize, u64),
    Charge(u64),
    Refund(u64),
    Pause {
        ms: u64,
    },
    /// Pauses the second limiter of [`Door::All`].
    PauseOther {
        ms: u64,
    },
    DropHandle,
    Reset,
    Sweep,
    /// Restores a usage of this many permits, under the plan's first quota.
    Restore(u64),
    /// Exports all usage, and imports it into a new limiter.
    Restart,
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

impl Script {
    pub fn choose(choices: &mut impl Choices, kind: Kind, front: Front, length: usize) -> Self {
        let family = choices.pick(FOR_KEYS);
        let counting_calls = choices.pick(COUNTING_CALLS);
        let family = match kind {
            Kind::Single => choices.pick(&[family, family, SAME_BURST, NOT_FOR_KEYS]),
            Kind::Keyed => choices.pick(&[family, family, SAME_BURST]),
            _ if kind.takes_plans() && choices.one_in(8) => counting_calls,
            _ => family,
        };
        let most_quotas = if kind.takes_plans() { choices.pick(&[1, 2, 3]) } else { 1 };
        let mut plans = vec![Vec::new(); choices.pick(&[1, 2, 2, 3, 4])];
        for plan in &mut plans {
            for index in 0..=choices.below(most_quotas) {
                let family = match index {
                    0 if !choices.one_in(8) => family,
                    1.. if choices.one_in(4) => counting_calls,
                    _ => choices.pick(FOR_KEYS),
                };
                plan.push(choices.pick(family.texts));
            }
            if !kind.can_play(plan) {
                plan.push("100/h");
            }
        }
        let has_cap = matches!(kind, Kind::Keyed | Kind::Plans) && choices.one_in(5);
        let has_two = matches!(kind, Kind::Redis | Kind::RedisPlans) && choices.one_in(2);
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

        // Each script has its own mix of steps, since resets and refunds in all would hide most
        // faults. Some do little but take all they can, which tests a bound, or build up a queue.
        let mut mix = vec![SLEEP, SLEEP, PLAN, TRY];
        for sort in 0..SORTS_OF_STEP {
            mix.extend(vec![sort; choices.pick(&[0, 0, 1, 2])]);
        }
        let (habit, length) = choices.pick(&[
            (None, length),
            (Some(TOUR), length / 4),
            (Some(WAIT), length / 2),
            (Some(ROLL_BACK), length / 8),
            (None, length),
        ]);
        for _ in 0..length {
            let sort = habit.filter(|_| !choices.one_in(3)).unwrap_or_else(|| choices.pick(&mix));
            match sort {
                ROLL_BACK if choices.one_in(3) => {
                    script.steps.extend(script.choose_late_cancel(choices))
                }
                ROLL_BACK if choices.one_in(3) => {
                    script.steps.extend(script.choose_two_roll_backs(choices))
                }
                ROLL_BACK if choices.one_in(3) => {
                    script.steps.extend(script.choose_cancels_beside_a_waiter(choices))
                }
                ROLL_BACK => script.steps.extend(script.choose_roll_back(choices, &mix)),
                _ => script.steps.push(script.choose_step(choices, sort)),
            }
        }
        script
    }

    /// Whether `set_quota` may leave a burst of zero, after which even new keys start empty.
    pub fn may_empty_new_keys(&self) -> bool {
        self.kind == Kind::Keyed && self.plans.iter().any(|plan| plan[0].contains("leaky"))
    }

    /// A waiter is served while it is neglected, and is dropped after something else has happened.
    /// Single steps would seldom fall in that order.
    fn choose_roll_back(&self, choices: &mut impl Choices, mix: &[u64]) -> [Step; 10] {
        let (permits, any) = (1 + choices.below(SMALL_PERMITS), choices.pick(mix));
        let meanwhile = choices.pick(&[DRAIN, PAUSE, any]);
        let [sleep, meanwhile, last_sleep] =
            [SLEEP, meanwhile, SLEEP].map(|sort| self.choose_step(choices, sort));
        let sleep = choices.pick(&[sleep, Step::Serve]);
        let (neglect, drop) = (Step::Neglect(0), Step::Drop(0));
        [
            Step::Drain,
            wait(permits),
            neglect,
            wait(1),
            sleep,
            meanwhile,
            drop,
            Step::Drain,
            last_sleep,
            Step::Drain,
        ]
    }

    /// Two neglected waiters are served. The first is dropped, and the second after the bucket has refilled.
    fn choose_two_roll_backs(&self, choices: &mut impl Choices) -> Vec<Step> {
        let neglected = [wait(1 + choices.below(SMALL_PERMITS)), Step::Neglect(0)];
        let sleep = Step::Sleep { ms: choices.below(self.period_ms) };
        let drops =
            [wait(1), Step::Serve, Step::Drop(1), sleep, Step::Drain, Step::Drop(0), Step::Drain];
        [&[Step::Drain][..], &neglected, &neglected, &drops].concat()
    }

    /// A receipt is cancelled after a sleep, which may have ended the window that paid for it.
    fn choose_late_cancel(&self, choices: &mut impl Choices) -> [Step; 5] {
        let spend = Step::Spend(1 + choices.below(SMALL_PERMITS));
        let sleep = Step::Sleep { ms: choices.below(2 * self.period_ms) };
        [spend, sleep, Step::Drain, Step::Cancel(0), Step::Drain]
    }

    /// Permits come back twice while a waiter may be due in a later window than the one that paid.
    fn choose_cancels_beside_a_waiter(&self, choices: &mut impl Choices) -> Vec<Step> {
        let spends = [(); 2].map(|()| Step::Spend(1 + choices.below(SMALL_PERMITS)));
        let first = choices.pick(&[Step::Cancel(0), Step::Refund(1)]);
        let rest =
            [Step::Drain, wait(SMALL_PERMITS), first, Step::Cancel(0), Step::Serve, Step::Drain];
        [&spends[..], &rest].concat()
    }

    fn choose_step(&self, choices: &mut impl Choices, sort: u64) -> Step {
        // Redis answers a request that can never pass without moving the key, so twins would part.
        let is_large = self.kind != Kind::Twins && choices.one_in(4);
        let permits = 1 + choices.below(if is_large { 30 } else { SMALL_PERMITS });
        let ms = match choices.below(4) {
            0 => self.period_ms / 10 * choices.below(21),
            _ => choices.below(2 * self.period_ms) >> choices.below(8),
        };
        let index = choices.below(8) as usize;
        let has_doors = self.kind == Kind::Single && self.front == Front::Direct;
        let has_priorities = self.front == Front::Direct && !self.kind.is_on_redis();
        let priority =
            if has_priorities { choices.pick(&[0, 0, 0, 0, 1, 1, i8::MIN, i8::MAX]) } else { 0 };
        let wait = Wait { permits, max_wait_ms: None, priority, door: Door::Plain };
        let mut door = |doors| if has_doors { choices.pick(doors) } else { Door::Plain };
        match sort {
            SLEEP => Step::Sleep { ms },
            1 if self.kind != Kind::Single => Step::Key(index as u8 % KEYS),
            PLAN => Step::Plan(index % self.plans.len()),
            DRAIN => Step::Drain,
            5 => Step::Flood { tries: 2 + index as u64, gap_ms: ms / 8 },
            6 => Step::Probe(permits),
            7 => Step::Undo(permits),
            WAIT | 9 | 10 if index < 2 && has_doors => {
                Step::Wait(Wait { door: Door::All, priority: 0, ..wait })
            }
            WAIT | 9 | 10 if index < 5 => Step::Wait(wait),
            WAIT | 9 | 10 => Step::Wait(Wait { max_wait_ms: Some((4 * ms).max(1)), ..wait }),
            11 => Step::Neglect(index),
            12 => Step::Drop(index),
            13 if has_doors => Step::Reserve(permits),
            14 => Step::Spend(permits),
            15 => Step::Cancel(index),
            16 => Step::Charge(permits),
            17 => Step::Refund(permits),
            PAUSE if has_doors && index < 2 => Step::PauseOther { ms },
            PAUSE => Step::Pause { ms },
            19 if has_doors => Step::DropHandle,
            19 => Step::Reset,
            20 => Step::Restore(permits),
            21 => Step::Restart,
            23 if self.kind.takes_plans() => Step::Look(index),
            24 => Step::Unspend(permits),
            // The layer can only cancel.
            25 if self.front == Front::RateLimitLayer => Step::Cancel(index),
            25 => Step::Settle(index, permits - 1),
            26 if self.kind != Kind::Single => Step::Sweep,
            // `set_quota` visits every shard of a `KeyedLimiter`, which is slow in a debug build.
            TOUR if self.kind == Kind::Keyed => Step::Drain,
            TOUR => Step::Tour { stops: 2 + 2 * index as u64, gap_ms: ms / 8 },
            _ => Step::Try(permits, door(&[Door::Plain, Door::Handle, Door::Handle, Door::All])),
        }
    }
}

fn wait(permits: u64) -> Step {
    Step::Wait(Wait { permits, max_wait_ms: None, priority: 0, door: Door::Plain })
}

/// Steps are drawn by number. These are the ones that a mix asks for by name.
const SLEEP: u64 = 0;
const PLAN: u64 = 2;
const TRY: u64 = 3;
const DRAIN: u64 = 4;
const WAIT: u64 = 8;
const PAUSE: u64 = 18;
const TOUR: u64 = 22;
const SORTS_OF_STEP: u64 = 27;
/// Stands for several steps, and so is only ever a script's habit.
const ROLL_BACK: u64 = SORTS_OF_STEP;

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
