//! The limiters that live in the process, as subjects.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use tickbucket::{
    Global, KeyedLimiter, LocalLimiter, PlanLimiter, Quota, RateLimiter, Reservation,
    acquire_all_async_with, try_acquire_all,
};

use super::fronts;
use super::script::{Door, Kind, Script};
use super::subject::{Answer, Call, Receipts, Reply, ScriptClock, Subject, Verb};

/// The script's limiter, behind its front.
pub fn subject(script: &Script, quota: Quota, clock: &ScriptClock) -> Rc<dyn Subject> {
    let max_keys = script.max_keys.unwrap_or(usize::MAX);
    match script.kind {
        Kind::Single => {
            let main = Arc::new(RateLimiter::with_clock(quota, clock.clone()));
            let single = Single {
                main: Arc::clone(&main),
                other: RateLimiter::with_clock(script.other_quota.parse().unwrap(), clock.clone()),
                handle: RefCell::default(),
                reservations: RefCell::default(),
            };
            fronts::wrap(script.front, single, main, |_| Global)
        }
        Kind::Keyed => {
            let limiter = KeyedLimiter::with_clock(quota, clock.clone()).unwrap();
            let limiter = Arc::new(limiter.with_max_keys(max_keys));
            fronts::wrap(script.front, Arc::clone(&limiter), limiter, |call| call.key)
        }
        _ => {
            let limiter = Arc::new(PlanLimiter::with_clock(clock.clone()).with_max_keys(max_keys));
            let direct = (Arc::clone(&limiter), Receipts::default());
            fronts::wrap(script.front, direct, limiter, |call| (call.key, call.terms.plan.clone()))
        }
    }
}

struct Single {
    main: Arc<RateLimiter<ScriptClock>>,
    other: RateLimiter<ScriptClock>,
    handle: RefCell<Option<LocalLimiter<'static, ScriptClock>>>,
    reservations: RefCell<BTreeMap<usize, Reservation>>,
}

impl Subject for Single {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let Self { main, other, handle, reservations } = &*self;
            match call.verb {
                Verb::Try(permits, Door::Plain) => main.try_acquire_n(permits)?,
                Verb::Try(permits, Door::All) => try_acquire_all([(main, permits), (other, 1)])?,
                Verb::Try(permits, Door::Handle) => {
                    let mut handle = handle.borrow_mut();
                    handle.get_or_insert_with(|| main.local_owned()).try_acquire_n(permits)?;
                }
                Verb::Wait(wait) if wait.door == Door::All => {
                    acquire_all_async_with([(other, 1), (main, wait.permits)], wait.options())
                        .await?;
                }
                Verb::Wait(wait) => {
                    _ = main.acquire_async_with(wait.permits, wait.options()).await?
                }
                Verb::Reserve(permits) => {
                    let reservation = main.reserve(permits)?;
                    let delay = reservation.delay();
                    reservations.borrow_mut().insert(call.number, reservation);
                    return Ok(Answer::Reserved(delay));
                }
                Verb::Unreserve(number) => {
                    let reservation = reservations.borrow_mut().remove(&number);
                    return Ok(Answer::Count(reservation.is_some_and(|it| main.cancel(it)).into()));
                }
                Verb::Available => return Ok(Answer::Count(main.available())),
                Verb::Charge(permits) => main.charge(permits)?,
                Verb::Refund(permits) => main.refund(permits),
                Verb::Pause(pause) => main.pause_for(pause)?,
                Verb::Resume => main.resume(),
                Verb::PauseOther(pause) => other.pause_for(pause)?,
                Verb::DropHandle => drop(handle.take()),
                Verb::SetQuota => main.set_quota(call.quota()).unwrap(),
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
                Verb::Resume => self.resume(key),
                Verb::SetQuota => self.set_quota(call.quota()).unwrap(),
                Verb::Reset => self.reset(key),
                Verb::Sweep => return Ok(Answer::Count((self.len() - self.sweep()) as u64)),
                Verb::CountKeys => return Ok(Answer::Count(self.len() as u64)),
                Verb::Export => return Ok(Answer::Rows(self.usage())),
                Verb::Restore(usage) => self.restore(key, &usage)?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}

impl Subject for (Arc<PlanLimiter<u8, ScriptClock>>, Receipts) {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let ((limiter, receipts), key, plan) = (&*self, &call.key, &call.terms.plan);
            match call.verb {
                Verb::Try(permits, _) => limiter.try_acquire_n(key, plan, permits)?,
                Verb::Spend(permits) => {
                    return receipts.keep(&call, limiter.spend(key, plan, permits));
                }
                Verb::Wait(wait) if wait.permits % 2 == 0 => {
                    _ = limiter.acquire_async_with(key, plan, wait.permits, wait.options()).await?
                }
                Verb::Wait(wait) => {
                    let spend = limiter.spend_async_with(key, plan, wait.permits, wait.options());
                    return receipts.keep(&call, spend.await);
                }
                Verb::Settle(number, true_cost) => match (receipts.take(number), true_cost) {
                    (Some(receipt), Some(cost)) => limiter.settle(key, receipt, cost)?,
                    (Some(receipt), None) => limiter.cancel(key, receipt),
                    (None, _) => return Ok(Answer::NoSuchVerb),
                },
                Verb::Available => return Ok(Answer::Count(limiter.available(key, plan))),
                Verb::Balances => return Ok(Answer::Balances(limiter.balances(key, plan))),
                Verb::Charge(permits) => limiter.charge(key, plan, permits)?,
                Verb::Refund(permits) => limiter.refund(key, plan, permits),
                Verb::Pause(pause) => limiter.pause_for(key, pause)?,
                Verb::Resume => limiter.resume(key),
                Verb::Reset => limiter.reset(key),
                Verb::Sweep => return Ok(Answer::Count((limiter.len() - limiter.sweep()) as u64)),
                Verb::CountKeys => return Ok(Answer::Count(limiter.len() as u64)),
                Verb::Export => return Ok(Answer::Rows(limiter.usage())),
                Verb::Restore(usage) => limiter.restore(key, &usage)?,
                _ => return Ok(Answer::NoSuchVerb),
            }
            Ok(Answer::Done)
        })
    }
}
