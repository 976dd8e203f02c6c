//! The one trait through which every limiter is driven.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use tickbucket::{Balance, Clock, Denied, Plan, Quota, Timestamp, TokioClock, Usage, WaitOptions};

use super::script::{Door, Wait};

/// The Unix time at which a script starts. It is that of the paused connection to Redis.
pub const START_MS: u64 = 21_000 * 86_400_000;

#[derive(Clone)]
pub struct Call {
    pub key: u8,
    /// A limiter of plans is given the plan, and any other the quota.
    pub plan: Plan,
    pub quota: Quota,
    pub instance: usize,
    pub verb: Verb,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Try(u64, Door),
    Wait(Wait),
    Reserve(u64),
    Spend(u64),
    Available,
    Balances,
    Charge(u64),
    Refund(u64),
    Pause(Duration),
    PauseOther(Duration),
    DropHandle,
    SetQuota,
    Reset,
    Sweep,
    Export,
    Restore(Usage),
    CountKeys,
}

pub enum Answer {
    /// The limiter has no such verb, and nothing was done.
    NoSuchVerb,
    Done,
    Count(u64),
    Rows(Vec<(u8, Usage)>),
    Balances(Vec<Balance>),
    /// With the balances that it left.
    Spent(Receipt, Vec<Balance>),
    /// The delay, and a function that cancels the reservation and says whether it could.
    Reserved(Duration, Box<dyn FnOnce() -> bool>),
}

/// Settles a spend at a true cost, or cancels it if given none.
pub type Receipt = Box<dyn FnOnce(Option<u64>) -> Reply>;
pub type Reply = Pin<Box<dyn Future<Output = Result<Answer, Denied>>>>;

pub trait Subject {
    /// Nothing happens until the reply is polled.
    fn call(self: Rc<Self>, call: Call) -> Reply;
}

/// The answer to a spend. A refusal's receipt is cancelled at once, which must give nothing back.
pub async fn spent<F: Future<Output = Result<(), Denied>> + 'static>(
    result: Result<(), Denied>,
    balances: Vec<Balance>,
    close: impl FnOnce(Option<u64>) -> F + 'static,
) -> Result<Answer, Denied> {
    if let Err(denied) = result {
        return close(None).await.and(Err(denied));
    }
    let receipt = |true_cost| -> Reply {
        Box::pin(async move { close(true_cost).await.map(|()| Answer::Done) })
    };
    Ok(Answer::Spent(Box::new(receipt), balances))
}

impl Wait {
    pub fn max_wait(&self) -> Duration {
        self.max_wait_ms.map_or(Duration::MAX, Duration::from_millis)
    }

    pub fn options(&self) -> WaitOptions {
        let options = WaitOptions::new().with_priority(self.priority);
        self.max_wait_ms.map_or(options, |_| options.with_max_wait(self.max_wait()))
    }
}

/// tokio's paused time, counted from [`START_MS`].
#[derive(Clone, Debug, Default)]
pub struct ScriptClock(TokioClock);

impl ScriptClock {
    pub fn now_ms(&self) -> u64 {
        self.now().as_nanos() / 1_000_000
    }
}

impl Clock for ScriptClock {
    const KEY_GRACE: Duration = Duration::ZERO;

    fn now(&self) -> Timestamp {
        Timestamp::from_nanos(self.0.now().as_nanos() + START_MS * 1_000_000)
    }

    fn sleep_until_async(
        &self,
        deadline: Timestamp,
    ) -> Option<Pin<Box<dyn Future<Output = ()> + Send>>> {
        let nanos = deadline.as_nanos().saturating_sub(START_MS * 1_000_000);
        self.0.sleep_until_async(Timestamp::from_nanos(nanos))
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchVerb => f.write_str("no such verb"),
            Self::Done => f.write_str("done"),
            Self::Balances(balances) | Self::Spent(_, balances) => balances.fmt(f),
            Self::Count(count) => write!(f, "{count}"),
            Self::Rows(rows) => write!(f, "{} rows", rows.len()),
            Self::Reserved(delay, _) => write!(f, "due in {delay:?}"),
        }
    }
}
