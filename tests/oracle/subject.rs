//! The one trait through which every limiter is driven.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tickbucket::{
    Balance, Clock, Denied, Quota, Receipt, Timestamp, TokioClock, Usage, WaitOptions,
};

use super::limit::Terms;
use super::script::{Door, Script, WEIGHTS, Wait};

/// The Unix time at which a script starts. It is that of the paused connection to Redis.
pub const START_MS: u64 = 21_000 * 86_400_000;

pub trait Subject {
    /// Nothing happens until the reply is polled.
    fn call(self: Rc<Self>, call: Call) -> Reply;
}

pub type Reply = Pin<Box<dyn Future<Output = Result<Answer, Denied>>>>;

/// Makes a script's subject, given the quota to start with.
pub type Make<'a> = &'a dyn Fn(&Script, Quota, &ScriptClock) -> Rc<dyn Subject>;

#[derive(Clone)]
pub struct Call {
    /// Calls are numbered as they begin. A receipt or a reservation goes by its call's number.
    pub number: usize,
    pub key: u8,
    pub terms: Arc<Terms>,
    pub instance: usize,
    pub verb: Verb,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Try(u64, Door),
    Spend(u64),
    Wait(Wait),
    Reserve(u64),
    /// Settles that call's receipt at a true cost, or cancels it if given none.
    Settle(usize, Option<u64>),
    Unreserve(usize),
    Available,
    Balances,
    Charge(u64),
    Refund(u64),
    Pause(Duration),
    Resume,
    PauseOther(Duration),
    DropHandle,
    SetQuota,
    Reset,
    /// Answers with the number of keys that are left.
    Sweep,
    CountKeys,
    Export,
    Restore(Usage),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// The limiter has no such verb, and nothing was done.
    NoSuchVerb,
    Done,
    Count(u64),
    Rows(Vec<(u8, Usage)>),
    Balances(Vec<Balance>),
    /// What a receipt says.
    Spent {
        quotas: Vec<Quota>,
        balances: Vec<Balance>,
        waited: Duration,
    },
    Reserved(Duration),
}

impl Call {
    pub fn with(&self, verb: Verb) -> Self {
        Self { verb, ..self.clone() }
    }

    pub fn quota(&self) -> Quota {
        self.terms.limits[0].quota
    }
}

impl Wait {
    pub fn max_wait(&self) -> Duration {
        self.max_wait_ms.map_or(Duration::MAX, Duration::from_millis)
    }

    pub fn options(&self) -> WaitOptions {
        let options = WaitOptions::new().with_priority(self.priority);
        let options = options.with_tenant(self.tenant as u64).with_weight(WEIGHTS[self.tenant]);
        self.max_wait_ms.map_or(options, |_| options.with_max_wait(self.max_wait()))
    }
}

/// The receipts that a subject has been given, by the number of their call.
#[derive(Default)]
pub struct Receipts(RefCell<BTreeMap<usize, Receipt>>);

impl Receipts {
    /// A refusal's receipt is kept too, since to cancel it must give nothing back.
    pub fn keep(&self, call: &Call, receipt: Receipt) -> Result<Answer, Denied> {
        let answer = receipt.result().map(|()| Answer::Spent {
            quotas: receipt.quotas().to_vec(),
            balances: receipt.balances().to_vec(),
            waited: receipt.waited(),
        });
        self.0.borrow_mut().insert(call.number, receipt);
        answer
    }

    pub fn take(&self, number: usize) -> Option<Receipt> {
        self.0.borrow_mut().remove(&number)
    }
}

/// Runs `work` on tokio's paused time.
pub fn on_paused_time<T>(work: impl AsyncFnOnce(ScriptClock) -> T) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(tokio::task::unconstrained(async { work(ScriptClock::default()).await }))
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
