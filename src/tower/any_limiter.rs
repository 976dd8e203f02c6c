//! A limiter and the function that picks a request's key, with their types hidden.

use std::any::Any;
use std::cell::LazyCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::aliases::BoxFuture;
use super::backend::Backend;
use super::policy::HeaderPolicies;
use super::verdict::{Payment, Report, Verdict};
use crate::error::Denied;

/// A request's key and the limiter's answer, as they are lent to the code that writes the headers and
/// calls the observer.
pub(super) struct Ruling<'a> {
    pub(super) key: &'a dyn Any,
    pub(super) answer: &'a Result<Duration, Denied>,
    pub(super) is_fallback: bool,
    /// The quotas and the balances. They may be worked out only when this is first dereferenced.
    pub(super) report: &'a dyn Deref<Target = Report>,
}

pub(super) trait AnyLimiter<Request>: Send + Sync {
    /// Tries for `permits` with no allocation, and calls `conclude` with the ruling. A limiter on Redis
    /// cannot answer at once, so for such a limiter nothing is taken and `conclude` is not called.
    ///
    /// Reading the balances costs more than the try, and a user's function for headers may never ask
    /// for them. So they are read in the same step as the try only once `is_report_read` is set. Until
    /// then, code that asks for the report causes a second look at the key, which sets the flag.
    fn check(
        &self,
        request: &Request,
        permits: u64,
        policies: &HeaderPolicies,
        is_report_read: &AtomicBool,
        conclude: &mut dyn FnMut(Ruling<'_>),
    );

    fn bill(self: Arc<Self>, request: &Request, permits: u64) -> Box<dyn Bill>;
}

/// One request's limiter, key and cost, kept for the steps that come after `Service::call` has returned:
/// a wait, a trip to Redis or a refund. Its verbs are those of [`Decide`](super::backend::Decide).
pub(super) trait Bill: Send {
    fn check(&self) -> Option<Verdict>;
    /// Reads the key's balances, and takes nothing. `None` for a limiter on Redis.
    fn look(&self) -> Option<Verdict>;
    fn acquire(&self, max_wait: Duration) -> BoxFuture<'_, Verdict>;
    fn rehearse(&self, max_wait: Duration) -> BoxFuture<'_, Verdict>;
    fn give_back(&self, payment: Payment) -> BoxFuture<'_, ()>;
    fn report(&self, verdict: Verdict, policies: &HeaderPolicies) -> Report;
    fn key(&self) -> &dyn Any;
}

pub(super) fn any_limiter<Request, K: Send + 'static>(
    limiter: impl Backend<K>,
    pick_key: impl Fn(&Request) -> K + Send + Sync + 'static,
) -> Arc<dyn AnyLimiter<Request>> {
    Arc::new(TypedLimiter { limiter, pick_key })
}

struct TypedLimiter<B, F> {
    limiter: B,
    pick_key: F,
}

struct TypedBill<B, F, K> {
    typed: Arc<TypedLimiter<B, F>>,
    key: K,
    permits: u64,
}

impl<Request, K, B, F> AnyLimiter<Request> for TypedLimiter<B, F>
where
    K: Send + 'static,
    B: Backend<K>,
    F: Fn(&Request) -> K + Send + Sync + 'static,
{
    fn check(
        &self,
        request: &Request,
        permits: u64,
        policies: &HeaderPolicies,
        is_report_read: &AtomicBool,
        conclude: &mut dyn FnMut(Ruling<'_>),
    ) {
        if !B::IS_LOCAL {
            return;
        }
        let (limiter, key) = (&self.limiter, &(self.pick_key)(request));
        let check = |permits| limiter.check(key, permits).expect("a local limiter answers at once");
        let report = |verdict| Report::new(limiter.policy(key, &verdict, policies), verdict);
        let mut conclude = |answer: &Result<Duration, Denied>,
                            report: &dyn Deref<Target = Report>| {
            conclude(Ruling { key: B::bare_key(key), answer, is_fallback: false, report });
        };
        // Relaxed: the flag only picks the cheaper of two ways to the same answer.
        if is_report_read.load(Relaxed) {
            let report = &report(check(permits));
            conclude(&report.verdict.answer, &report);
        } else if let Some(answer) = limiter.try_acquire(key, permits) {
            let answer = answer.map(|()| Duration::ZERO);
            let report = LazyCell::new(|| {
                is_report_read.store(true, Relaxed);
                report(Verdict { answer, ..check(0) })
            });
            conclude(&answer, &report);
        }
    }

    fn bill(self: Arc<Self>, request: &Request, permits: u64) -> Box<dyn Bill> {
        Box::new(TypedBill { key: (self.pick_key)(request), typed: self, permits })
    }
}

impl<K: Send + 'static, B: Backend<K>, F: Send + Sync> Bill for TypedBill<B, F, K> {
    fn check(&self) -> Option<Verdict> {
        self.typed.limiter.check(&self.key, self.permits)
    }

    fn look(&self) -> Option<Verdict> {
        self.typed.limiter.check(&self.key, 0)
    }

    fn acquire(&self, max_wait: Duration) -> BoxFuture<'_, Verdict> {
        Box::pin(self.typed.limiter.acquire(&self.key, self.permits, max_wait))
    }

    fn rehearse(&self, max_wait: Duration) -> BoxFuture<'_, Verdict> {
        Box::pin(self.typed.limiter.rehearse(&self.key, self.permits, max_wait))
    }

    fn give_back(&self, payment: Payment) -> BoxFuture<'_, ()> {
        Box::pin(self.typed.limiter.give_back(&self.key, self.permits, payment))
    }

    fn report(&self, verdict: Verdict, policies: &HeaderPolicies) -> Report {
        Report::new(self.typed.limiter.policy(&self.key, &verdict, policies), verdict)
    }

    fn key(&self) -> &dyn Any {
        B::bare_key(&self.key)
    }
}
