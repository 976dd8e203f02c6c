//! One key of each limiter in process behind one type, so that a test holds for all three.

use std::sync::Mutex;

use futures_util::FutureExt;
use tickbucket::{Clock, Denied, KeyedLimiter, Plan, PlanLimiter, WaitOptions};

use super::*;

pub enum Subject<C: Clock = TokioClock> {
    Lone(Box<RateLimiter<C>>),
    Keyed(KeyedLimiter<u64, C>),
    /// The plan is the one that the key's callers bring at present.
    Planned(PlanLimiter<u64, C>, Mutex<Plan>),
}

/// Makes each limiter only when its turn comes, so that each starts at the time zero.
pub fn every(quota: &str) -> impl Iterator<Item = Arc<Subject>> {
    every_on(quota, TokioClock::new)
}

pub fn every_on<C: Clock>(
    quota: &str,
    clock: impl Fn() -> C,
) -> impl Iterator<Item = Arc<Subject<C>>> {
    ["RateLimiter", "KeyedLimiter", "PlanLimiter"].into_iter().map(move |name| {
        println!("{name}");
        let (lone, plan) = (quota.parse().unwrap(), Mutex::new(quota.parse().unwrap()));
        Arc::new(match name {
            "RateLimiter" => Subject::Lone(RateLimiter::with_clock(lone, clock()).into()),
            "KeyedLimiter" => Subject::Keyed(KeyedLimiter::with_clock(lone, clock()).unwrap()),
            _ => Subject::Planned(PlanLimiter::with_clock(clock()), plan),
        })
    })
}

/// Calls a verb that takes the key, and under plans the plan too.
macro_rules! call {
    ($subject:expr, $verb:ident($($argument:expr),*) $(.$suffix:tt)?) => {
        match $subject {
            Subject::Lone(limiter) => limiter.$verb($($argument),*)$(.$suffix)?,
            Subject::Keyed(limiter) => limiter.$verb(&0, $($argument),*)$(.$suffix)?,
            Subject::Planned(limiter, plan) => {
                let plan = plan.lock().unwrap().clone();
                limiter.$verb(&0, &plan, $($argument),*)$(.$suffix)?
            }
        }
    };
}

impl<C: Clock> Subject<C> {
    pub async fn wait(&self, cost: u64, options: WaitOptions) -> Result<Duration, Denied> {
        call!(self, acquire_async_with(cost, options).await)
    }

    /// Starts a wait in a task. It ends with the milliseconds that it took, or with its refusal.
    pub async fn start(
        self: &Arc<Self>,
        cost: u64,
        options: WaitOptions,
    ) -> impl Future<Output = Result<u128, tickbucket::Reason>> + use<C> {
        let subject = Arc::clone(self);
        let task = start(async move { subject.wait(cost, options).await }).await;
        task.map(|answer| answer.unwrap().map(|wait| wait.as_millis()).map_err(|it| it.reason()))
    }

    /// A `PlanLimiter` has no verb that blocks.
    pub fn block(&self, cost: u64, max_wait: Duration) -> Result<Duration, Denied> {
        match self {
            Self::Lone(limiter) => limiter.acquire_within(cost, max_wait),
            Self::Keyed(limiter) => limiter.acquire_within(&0, cost, max_wait),
            Self::Planned(..) => unreachable!(),
        }
    }

    pub fn take(&self, cost: u64) -> Result<(), Denied> {
        call!(self, try_acquire_n(cost))
    }

    pub fn charge(&self, cost: u64) {
        call!(self, charge(cost)).unwrap();
    }

    pub fn refund(&self, cost: u64) {
        call!(self, refund(cost));
    }

    pub fn available(&self) -> u64 {
        call!(self, available())
    }

    /// Under plans, the change is a try under the new plan, which is refused and so takes nothing.
    pub fn change(&self, quota: &str) {
        match self {
            Self::Lone(limiter) => limiter.set_quota(quota.parse().unwrap()).unwrap(),
            Self::Keyed(limiter) => limiter.set_quota(quota.parse().unwrap()).unwrap(),
            Self::Planned(_, plan) => {
                *plan.lock().unwrap() = quota.parse().unwrap();
                self.take(u64::MAX).unwrap_err();
            }
        }
    }

    pub fn pause_for(&self, pause: Duration) {
        match self {
            Self::Lone(limiter) => limiter.pause_for(pause).unwrap(),
            Self::Keyed(limiter) => limiter.pause_for(&0, pause).unwrap(),
            Self::Planned(limiter, _) => limiter.pause_for(&0, pause).unwrap(),
        }
    }

    pub fn resume(&self) {
        match self {
            Self::Lone(limiter) => limiter.resume(),
            Self::Keyed(limiter) => limiter.resume(&0),
            Self::Planned(limiter, _) => limiter.resume(&0),
        }
    }
}

pub const PLAIN: WaitOptions = WaitOptions::new();
