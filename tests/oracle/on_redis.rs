//! The limiters on Redis as subjects, on a real server whose scripts see paused time.

#[path = "../redis/mock_time.rs"]
mod mock_time;
#[path = "../redis/server.rs"]
mod server;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use mock_time::MockTime;
pub use server::Server;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tickbucket::{Denied, Quota};

use super::fault::{ensure, excuse};
use super::probes::{are_same, is_same_time};
use super::script::{Kind, Script};
use super::subject::{Answer, Call, Reply, ScriptClock, Subject, Verb, spent};
use super::{layers, local};

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

pub fn subject(
    server: &Server,
    script: &Script,
    clock: &ScriptClock,
    first: &Call,
) -> Rc<dyn Subject> {
    let time = MockTime::new(server);
    let instance = |_| {
        if script.kind == Kind::Redis {
            let limiter = Arc::new(time.limiter(script.plans[0][0]));
            layers::wrap(script.front, Rc::new(Arc::clone(&limiter)), limiter, |call| call.key)
        } else {
            let limiter = Arc::new(time.plan_limiter());
            let key = |call: &Call| (call.key, call.plan.clone());
            layers::wrap(script.front, Rc::new(Arc::clone(&limiter)), limiter, key)
        }
    };
    let fleet = Rc::new(Fleet((0..script.instances).map(instance).collect()));
    match script.kind {
        Kind::Twins => Rc::new(Twins {
            in_rust: local::subject(script, first, clock),
            in_lua: fleet,
            have_parted: false.into(),
        }),
        _ => fleet,
    }
}

/// Instances that share one server.
struct Fleet(Vec<Rc<dyn Subject>>);

impl Subject for Fleet {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Rc::clone(&self.0[call.instance]).call(call)
    }
}

impl Subject for Arc<RedisLimiter> {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let key = &call.key.to_string();
            match call.verb {
                Verb::Try(permits, _) => _ = self.try_acquire_n(key, permits).await?,
                Verb::Wait(wait) => {
                    _ = self.acquire_async_within(key, wait.permits, wait.max_wait()).await?
                }
                Verb::Available => return self.available(key).await.map(Answer::Count),
                Verb::Charge(permits) => self.charge(key, permits).await?,
                Verb::Refund(permits) => self.refund(key, permits).await?,
                Verb::SetQuota => self.set_quota(call.quota).unwrap(),
                Verb::Pause(pause) => self.pause_for(key, pause).await?,
                Verb::Reset => self.reset(key).await?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

impl Subject for Arc<RedisPlanLimiter> {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let (key, plan) = (&call.key.to_string(), &call.plan);
            match call.verb {
                Verb::Try(permits, _) => _ = self.try_acquire_n(key, plan, permits).await?,
                Verb::Wait(wait) => {
                    _ = self.acquire_async_within(key, plan, wait.permits, wait.max_wait()).await?
                }
                Verb::Spend(permits) => {
                    let (receipt, key) = (self.spend(key, plan, permits).await, key.clone());
                    let (result, balances) = (receipt.result(), receipt.balances().to_vec());
                    return spent(result, balances, move |true_cost| async move {
                        match true_cost {
                            Some(true_cost) => self.settle(key, receipt, true_cost).await,
                            None => self.cancel(key, receipt).await,
                        }
                    })
                    .await;
                }
                Verb::Balances => return self.balances(key, plan).await.map(Answer::Balances),
                Verb::Available => return self.available(key, plan).await.map(Answer::Count),
                Verb::Charge(permits) => self.charge(key, plan, permits).await?,
                Verb::Refund(permits) => self.refund(key, plan, permits).await?,
                Verb::Pause(pause) => self.pause_for(key, pause).await?,
                Verb::Reset => self.reset(key).await?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

/// Makes each call on both, and compares the answers.
struct Twins {
    in_rust: Rc<dyn Subject>,
    in_lua: Rc<dyn Subject>,
    /// Once this is set, only the twin on Redis is called.
    have_parted: Cell<bool>,
}

impl Twins {
    /// Whether the twin in process lacks a permit only by rounding, which the contract allows. Under
    /// `3/s` it rounds a third of a second, and Redis does not, so the two may answer differently.
    async fn is_short_by_rounding(&self, call: &Call) -> bool {
        let look = Rc::clone(&self.in_rust).call(Call { verb: Verb::Balances, ..call.clone() });
        let Ok(Answer::Balances(balances)) = look.await else { unreachable!("it has balances") };
        balances.iter().any(|balance| {
            // A debt of a few nanoseconds counts as a whole permit, too.
            let nanos = balance.next_after().as_nanos();
            (1..=10).contains(&if balance.debt() > 0 { nanos % 1_000_000 } else { nanos })
        })
    }

    /// A key that is full may or may not have been forgotten. Only one that was forgotten comes back
    /// full from a pause.
    async fn pauses_a_full_key(&self, call: &Call) -> bool {
        let sweep = Rc::clone(&self.in_rust).call(Call { verb: Verb::Sweep, ..call.clone() });
        matches!(call.verb, Verb::Pause(_)) && matches!(sweep.await, Ok(Answer::Count(1..)))
    }
}

impl Subject for Twins {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            // One queues and the other reserves, so their waiters are not alike.
            if matches!(call.verb, Verb::Wait(_)) {
                excuse("Rust and Lua agree");
                return Ok(Answer::NoSuchVerb);
            }
            let in_lua = Rc::clone(&self.in_lua).call(call.clone()).await;
            if self.is_short_by_rounding(&call).await || self.pauses_a_full_key(&call).await {
                self.have_parted.set(true);
            }
            if matches!(in_lua, Ok(Answer::NoSuchVerb)) {
                return in_lua;
            }
            if self.have_parted.get() {
                excuse("Rust and Lua agree");
                return in_lua;
            }
            agree(Rc::clone(&self.in_rust).call(call).await, in_lua)
        })
    }
}

fn agree(
    in_rust: Result<Answer, Denied>,
    in_lua: Result<Answer, Denied>,
) -> Result<Answer, Denied> {
    let is_same = match (&in_rust, &in_lua) {
        (Ok(Answer::Count(a)), Ok(Answer::Count(b))) => a == b,
        (Ok(Answer::Balances(a)), Ok(Answer::Balances(b)))
        | (Ok(Answer::Spent(_, a)), Ok(Answer::Spent(_, b))) => are_same(a, b),
        (Ok(_), Ok(_)) => true,
        (Err(a), Err(b)) => {
            let waits = a.retry_after().zip(b.retry_after());
            (a.reason(), a.quota_index()) == (b.reason(), b.quota_index())
                && waits.is_none_or(|(a, b)| is_same_time(a, b))
        }
        _ => false,
    };
    let indexes = [&in_rust, &in_lua].map(|answer| answer.as_ref().err().map(Denied::quota_index));
    ensure!(is_same, "Rust and Lua agree", "{in_rust:?} and {in_lua:?}, by quotas {indexes:?}");
    match (in_rust, in_lua) {
        (Ok(Answer::Spent(in_rust, _)), Ok(Answer::Spent(in_lua, balances))) => {
            let both = |true_cost| -> Reply {
                Box::pin(async move { agree(in_rust(true_cost).await, in_lua(true_cost).await) })
            };
            Ok(Answer::Spent(Box::new(both), balances))
        }
        (_, in_lua) => in_lua,
    }
}
