//! A limiter and the function that picks a request's key, with their types hidden.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::BoxFuture;
use super::backend::Backend;
use super::policy::{Policies, PolicyRef};
use super::verdict::Verdict;
use crate::error::Denied;

pub(super) trait AnyLimiter<Request>: Send + Sync {
    /// Tries for `permits` with no allocation, and shows `conclude` the key, the policy and the
    /// verdict. It does nothing at all if a server would have to be asked.
    fn check(
        &self,
        request: &Request,
        permits: u64,
        policies: &Policies,
        conclude: &mut dyn FnMut(&dyn Any, PolicyRef, &Verdict),
    );

    fn bill(self: Arc<Self>, request: &Request, permits: u64) -> Box<dyn Bill>;
}

/// One request's key and cost, for whatever outlasts `call`. Its verbs are those of
/// [`Decide`](super::backend::Decide).
pub(super) trait Bill: Send {
    fn check(&self) -> Option<Verdict>;
    /// The standing now, if that needs no server.
    fn look(&self) -> Option<Verdict>;
    fn acquire(&self, max_wait: Duration) -> BoxFuture<'_, Verdict>;
    fn charge(&self) -> BoxFuture<'_, Result<(), Denied>>;
    fn refund(&self) -> BoxFuture<'_, ()>;
    fn policy(&self, verdict: &Verdict, policies: &Policies) -> PolicyRef;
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
        policies: &Policies,
        conclude: &mut dyn FnMut(&dyn Any, PolicyRef, &Verdict),
    ) {
        if B::IS_LOCAL {
            let key = (self.pick_key)(request);
            if let Some(verdict) = &self.limiter.check(&key, permits) {
                conclude(B::bare_key(&key), self.limiter.policy(&key, verdict, policies), verdict);
            }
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

    fn charge(&self) -> BoxFuture<'_, Result<(), Denied>> {
        Box::pin(self.typed.limiter.charge(&self.key, self.permits))
    }

    fn refund(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.typed.limiter.refund(&self.key, self.permits))
    }

    fn policy(&self, verdict: &Verdict, policies: &Policies) -> PolicyRef {
        self.typed.limiter.policy(&self.key, verdict, policies)
    }

    fn key(&self) -> &dyn Any {
        B::bare_key(&self.key)
    }
}
