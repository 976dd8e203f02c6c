//! The limiters on Redis as subjects, on a real server whose scripts see paused time.

#[path = "../redis/mock_time.rs"]
mod mock_time;
#[path = "../redis/server.rs"]
mod server;

use std::rc::Rc;
use std::sync::Arc;

use mock_time::MockTime;
pub use server::Server;
use tickbucket::redis::{RedisLimiter, RedisPlanLimiter};
use tickbucket::{Limiter, Quota};

use super::fronts;
use super::script::{Kind, Script};
use super::subject::{Answer, Call, Receipts, Reply, Subject, Verb};

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Empties the server, and makes the script's instances.
pub fn subject(server: &Server, script: &Script) -> Rc<dyn Subject> {
    let time = MockTime::new(server);
    let instance = |_| {
        if script.kind == Kind::Redis {
            let limiter = Arc::new(time.limiter(script.plans[0][0]));
            let direct = (Arc::clone(&limiter), Receipts::default());
            fronts::wrap(script.front, direct, limiter, |call| call.key)
        } else {
            let limiter = Arc::new(time.plan_limiter());
            let direct = (Arc::clone(&limiter), Receipts::default());
            fronts::wrap(script.front, direct, limiter, |call| (call.key, call.terms.plan.clone()))
        }
    };
    Rc::new(Fleet((0..script.instances).map(instance).collect()))
}

/// Instances that share one server.
struct Fleet(Vec<Rc<dyn Subject>>);

impl Subject for Fleet {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Rc::clone(&self.0[call.instance]).call(call)
    }
}

/// It has the verbs of a plan limiter, some through the trait, so that it can be compared with one.
impl Subject for (Arc<RedisLimiter>, Receipts) {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let ((limiter, receipts), key) = (&*self, &call.key.to_string());
            match call.verb {
                Verb::Try(permits, _) => _ = limiter.try_acquire_n(key, permits).await?,
                Verb::Wait(wait) if wait.permits % 2 == 0 => {
                    _ = limiter.acquire_async_with(key, wait.permits, wait.options()).await?
                }
                Verb::Wait(wait) => {
                    let spend = limiter.spend_async(key, wait.permits, wait.options());
                    return receipts.keep(&call, spend.await);
                }
                Verb::Settle(number, true_cost) => match (receipts.take(number), true_cost) {
                    (Some(receipt), Some(cost)) => limiter.settle_async(key, receipt, cost).await?,
                    (Some(receipt), None) => limiter.cancel_async(key, receipt).await?,
                    (None, _) => return Ok(Answer::NoSuchVerb),
                },
                Verb::Available => return limiter.available(key).await.map(Answer::Count),
                Verb::Charge(permits) => limiter.charge(key, permits).await?,
                Verb::Refund(permits) => limiter.refund(key, permits).await?,
                Verb::Pause(pause) => limiter.pause_for(key, pause).await?,
                Verb::Resume => limiter.resume(key).await?,
                Verb::SetQuota => limiter.set_quota(call.quota()).unwrap(),
                Verb::Reset => limiter.reset(key).await?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

impl Subject for (Arc<RedisPlanLimiter>, Receipts) {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let (limiter, receipts) = &*self;
            let (key, plan) = (&call.key.to_string(), &call.terms.plan);
            match call.verb {
                Verb::Try(permits, _) => _ = limiter.try_acquire_n(key, plan, permits).await?,
                Verb::Spend(permits) => {
                    return receipts.keep(&call, limiter.spend(key, plan, permits).await);
                }
                Verb::Wait(wait) if wait.permits % 2 == 0 => {
                    _ = limiter.acquire_async_with(key, plan, wait.permits, wait.options()).await?
                }
                Verb::Wait(wait) => {
                    let spend = limiter.spend_async_with(key, plan, wait.permits, wait.options());
                    return receipts.keep(&call, spend.await);
                }
                Verb::Settle(number, true_cost) => match (receipts.take(number), true_cost) {
                    (Some(receipt), Some(cost)) => limiter.settle(key, receipt, cost).await?,
                    (Some(receipt), None) => limiter.cancel(key, receipt).await?,
                    (None, _) => return Ok(Answer::NoSuchVerb),
                },
                Verb::Available => return limiter.available(key, plan).await.map(Answer::Count),
                Verb::Balances => return limiter.balances(key, plan).await.map(Answer::Balances),
                Verb::Charge(permits) => limiter.charge(key, plan, permits).await?,
                Verb::Refund(permits) => limiter.refund(key, plan, permits).await?,
                Verb::Pause(pause) => limiter.pause_for(key, pause).await?,
                Verb::Resume => limiter.resume(key).await?,
                Verb::Reset => limiter.reset(key).await?,
                Verb::Restore(usage) => limiter.restore(key, &usage).await?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}
