//! The limiters that live in the process, as subjects.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tickbucket::{
    KeyedLimiter, LocalLimiter, PlanLimiter, RateLimiter, acquire_all_async, try_acquire_all,
};

use super::layers;
use super::script::{Door, Kind, Script};
use super::subject::{Answer, Call, Reply, ScriptClock, Subject, Verb, spent};

/// The script's limiter, behind its layer if it has one. `first` has the quota to start with.
pub fn subject(script: &Script, first: &Call, clock: &ScriptClock) -> Rc<dyn Subject> {
    let max_keys = script.max_keys.unwrap_or(usize::MAX);
    match script.kind {
        Kind::Single => {
            let main = Arc::new(RateLimiter::with_clock(first.quota, clock.clone()));
            let other = RateLimiter::with_clock(script.other_quota.parse().unwrap(), clock.clone());
            let single = Single { main: Arc::clone(&main), other, handle: RefCell::default() };
            layers::wrap_global(script.front, Rc::new(single), main)
        }
        Kind::Keyed => {
            let limiter = KeyedLimiter::with_clock(first.quota, clock.clone()).unwrap();
            let limiter = Arc::new(limiter.with_max_keys(max_keys));
            layers::wrap(script.front, Rc::new(Arc::clone(&limiter)), limiter, |call| call.key)
        }
        _ => {
            let limiter = Arc::new(PlanLimiter::with_clock(clock.clone()).with_max_keys(max_keys));
            let key = |call: &Call| (call.key, call.plan.clone());
            layers::wrap(script.front, Rc::new(Arc::clone(&limiter)), limiter, key)
        }
    }
}

struct Single {
    main: Arc<RateLimiter<ScriptClock>>,
    other: RateLimiter<ScriptClock>,
    handle: RefCell<Option<LocalLimiter<'static, ScriptClock>>>,
}

impl Subject for Single {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let Self { main, other, handle } = &*self;
            match call.verb {
                Verb::Try(permits, Door::Plain) => main.try_acquire_n(permits)?,
                Verb::Try(permits, Door::All) => try_acquire_all([(main, permits), (other, 1)])?,
                Verb::Try(permits, Door::Handle) => {
                    let mut handle = handle.borrow_mut();
                    handle.get_or_insert_with(|| main.local_owned()).try_acquire_n(permits)?;
                }
                Verb::Wait(wait) if wait.door == Door::All => {
                    acquire_all_async([(other, 1), (main, wait.permits)]).await?;
                }
                Verb::Wait(wait) => {
                    _ = main.acquire_async_with(wait.permits, wait.options()).await?
                }
                Verb::Reserve(permits) => {
                    let (held, main) = (main.reserve(permits)?, Arc::clone(main));
                    return Ok(Answer::Reserved(held.delay(), Box::new(move || main.cancel(held))));
                }
                Verb::Available => return Ok(Answer::Count(main.available())),
                Verb::Charge(permits) => main.charge(permits)?,
                Verb::Refund(permits) => main.refund(permits),
                Verb::Pause(pause) => main.pause_for(pause)?,
                Verb::PauseOther(pause) => other.pause_for(pause)?,
                Verb::DropHandle => drop(handle.take()),
                Verb::SetQuota => main.set_quota(call.quota).unwrap(),
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

impl Subject for Arc<KeyedLimiter<u8, ScriptClock>> {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let key = &call.key;
            match call.verb {
                Verb::Try(permits, _) => self.try_acquire_n(key, permits)?,
                Verb::Wait(wait) => {
                    _ = self.acquire_async_with(key, wait.permits, wait.options()).await?
                }
                Verb::Available => return Ok(Answer::Count(self.available(key))),
                Verb::Charge(permits) => self.charge(key, permits)?,
                Verb::Refund(permits) => self.refund(key, permits),
                Verb::Pause(pause) => self.pause_for(key, pause)?,
                Verb::SetQuota => self.set_quota(call.quota).unwrap(),
                Verb::Reset => self.reset(key),
                Verb::Sweep => return Ok(Answer::Count(self.sweep() as u64)),
                Verb::Export => return Ok(Answer::Rows(self.usage())),
                Verb::Restore(usage) => self.restore(key, &usage)?,
                Verb::CountKeys => return Ok(Answer::Count(self.len() as u64)),
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

impl Subject for Arc<PlanLimiter<u8, ScriptClock>> {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let (key, plan) = (&call.key, &call.plan);
            match call.verb {
                Verb::Try(permits, _) => self.try_acquire_n(key, plan, permits)?,
                Verb::Wait(wait) => {
                    _ = self.acquire_async_with(key, plan, wait.permits, wait.options()).await?
                }
                Verb::Spend(permits) => {
                    let (receipt, key) = (self.spend(key, plan, permits), call.key);
                    let (result, balances) = (receipt.result(), receipt.balances().to_vec());
                    return spent(result, balances, move |true_cost| async move {
                        match true_cost {
                            Some(true_cost) => self.settle(&key, receipt, true_cost)?,
                            None => self.cancel(&key, receipt),
                        }
                        Ok(())
                    })
                    .await;
                }
                Verb::Balances => return Ok(Answer::Balances(self.balances(key, plan))),
                Verb::Pause(pause) => self.pause_for(key, pause)?,
                Verb::Available => return Ok(Answer::Count(self.available(key, plan))),
                Verb::Charge(permits) => self.charge(key, plan, permits)?,
                Verb::Refund(permits) => self.refund(key, plan, permits),
                Verb::Reset => self.reset(key),
                Verb::Sweep => return Ok(Answer::Count(self.sweep() as u64)),
                Verb::Export => return Ok(Answer::Rows(self.usage())),
                Verb::Restore(usage) => self.restore(key, &usage)?,
                Verb::CountKeys => return Ok(Answer::Count(self.len() as u64)),
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}
